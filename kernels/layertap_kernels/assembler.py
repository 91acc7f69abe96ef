"""Turn tiles into machine code, which kernels call by its address. That takes milliseconds, and Numba seconds."""

import functools
import time
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from .arrays import Ints
from .buffers import aligned
from .jit import kernel, target
from .tiles import ARGUMENTS, STEP_BYTES, TILES, Tile, assembly

_I64 = ir.IntType(64)
_SIGNATURE = ir.FunctionType(ir.VoidType(), [_I64] * len(ARGUMENTS))
_SPUN_STEPS = 192
_engines: list[Any] = []  # the code lives as long as they do


def usable_tiles() -> list[Tile]:
    """Those that this processor can run. None without AVX2."""
    features = {name[1:] for name in target()[2].split(",") if name.startswith("+")}
    return [tile for tile in TILES if tile.features <= features]


@functools.cache
def addresses(tile: Tile, *, loads: bool = True) -> Ints:
    """Of the tile's code, for each height from 1 to its own."""
    with global_compiler_lock:
        module = ir.Module()
        for height in range(1, tile.rows + 1):
            _define(ir.Function(module, _SIGNATURE, f"rows{height}"), tile, assembly(tile, height, loads=loads))
        binding.initialize_native_asmparser()
        triple, processor, features = target()
        machine = binding.Target.from_triple(triple).create_target_machine(processor, features, opt=0, jit=True)
        _engines.append(engine := binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine))
        engine.finalize_object()
        return np.array([engine.get_function_address(function.name) for function in module.functions], np.int64)


def _define(function: Any, tile: Tile, lines: list[str]) -> None:
    """Every argument is also an output, so that the loop may change it."""
    builder, count = ir.IRBuilder(function.append_basic_block()), len(ARGUMENTS)
    clobbered = (f"~{{{name}}}" for name in (*tile.registers, "memory", "flags"))
    constraints = ",".join([*["=r"] * count, *map(str, range(count)), *clobbered])
    signature = ir.FunctionType(ir.LiteralStructType([_I64] * count), [_I64] * count)
    builder.asm(signature, "\n".join(lines), constraints, function.args, side_effect=True)
    builder.ret_void()


def _type_run(typing_context: Any, code: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        values = [builder.extract_value(given[1], number) for number in range(len(ARGUMENTS))]
        builder.call(builder.inttoptr(given[0], _SIGNATURE.as_pointer()), values)

    return types.void(types.int64, types.UniTuple(types.int64, len(ARGUMENTS))), generate


run_tile = intrinsic(_type_run)
"""run_tile(address, arguments), in a kernel."""


def register_rate(tile: Tile, seconds: float) -> float:
    """Operations a second on this thread, when a tile loads nothing. A multiplication and its addition are two."""
    code, memory = addresses(tile, loads=False)[-1], aligned((1 << 16,), np.uint8)
    memory.fill(0)
    _spin(code, memory.ctypes.data, 1)
    start, tiles = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        _spin(code, memory.ctypes.data, 1000)
        tiles += 1000
    return tiles * 4 * _SPUN_STEPS * tile.rows * tile.outputs / elapsed


@kernel
def _spin(code: int, memory: int, count: int) -> None:
    for _ in range(count):
        run_tile(code, (memory, memory, memory + _SPUN_STEPS * STEP_BYTES, memory, memory + 32768, memory, memory))
