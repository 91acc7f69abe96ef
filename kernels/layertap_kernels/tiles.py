"""The inner loop of the matrix product, written in assembly for each instruction set. All give the same bits.

A tile is the part of the result that stays in registers: the sums of a few rows with 16 or 32 outputs. An int16 step
multiplies pairs of values, and adds each pair's products into an int32. A float32 step is one fused multiply-add.

Some rows may take two steps at once, by Winograd's a1 w1 + a2 w2 = (a1 + w2)(a2 + w1) - a1 a2 - w1 w2. Its last two
terms, the cross terms, are summed beforehand. That trades a multiplication for two additions, which pays on cores that
have more units for adding than for multiplying.

llvmlite turns the assembly into machine code in milliseconds, where Numba would take seconds. Kernels call that code by
its address.
"""

import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .arrays import Ints, aligned
from .jit import kernel, machine_code, target

ROW_BYTES = 768
"""The distance from one packed row of tokens to the next."""
PANEL = 32
"""How many outputs have their weights together in memory. Each output has 4 bytes for every step."""
STEP_BYTES = 4 * PANEL

ARGUMENTS = ("a", "w", "stop", "ahead", "sums", "a_cross", "w_cross")
"""A tile takes the addresses of the rows, the weights, their end, weights to prefetch, the result and the
cross terms.
"""
_A, _W, _STOP, _AHEAD, _SUMS, _A_CROSS, _W_CROSS = (f"${{{number}}}" for number in range(len(ARGUMENTS)))

Stages = list[list[str]]
"""The instructions for one sum. Each stage needs the results of the one before."""
_I64 = ir.IntType(64)
_SIGNATURE = ir.FunctionType(ir.VoidType(), [_I64] * len(ARGUMENTS))
_TIMED_STEPS = 192
_STEPS_AHEAD = 8
"""How far ahead a tile of 16 outputs fetches its own weights into the L1 cache. They fill only half of its sets."""


@dataclass(frozen=True)
class Tile:
    """The shape and the instructions of one inner loop."""

    instructions: Literal["avx2", "avx512", "avx512-vnni"]
    rows: int
    outputs: int
    winograd: str = "-"
    """Which rows use Winograd's form, as a pattern that repeats: `ww-` is two rows in three."""
    unroll: int = 1
    """How many pairs of steps one iteration of the loop takes."""
    floats: bool = False
    fine: bool = False
    """Whether the int32 sums are added to float32 sums after each iteration, so that the values may be larger."""

    @property
    def name(self) -> str:
        form = {"-": "", "w": "-winograd"}.get(self.winograd, "-mixed")
        return f"{self.instructions}{form}-{self.rows}x{self.outputs}"

    @property
    def features(self) -> set[str]:
        """The processor features that the tile needs."""
        features = {"avx2", "fma"}
        if self.instructions != "avx2":
            features |= {"avx512f", "avx512bw"}
        if self.instructions == "avx512-vnni":
            features.add("avx512vnni")
        return features

    @property
    def registers(self) -> list[str]:
        return [f"ymm{n}" for n in range(16)] if self.instructions == "avx2" else [f"zmm{n}" for n in range(32)]

    @property
    def broadcast(self) -> str:
        """The instruction that loads 4 bytes into every lane.

        On AVX2, `vbroadcastss` is a plain load, so integers use it too. At 512 bits, Zen 4 loses a third of its speed
        if that instruction feeds integer additions.
        """
        return "vbroadcastss" if self.floats or self.instructions == "avx2" else "vpbroadcastd"

    @property
    def fetched_lines(self) -> int:
        """How many cache lines of later weights one iteration fetches. A tile of 16 outputs has few loads to spare."""
        return -(-self.unroll // 2) if self.outputs < PANEL else 2 * self.unroll

    def for_floats(self, outputs: int = PANEL) -> "Tile":
        """Return the float32 tile for the same processor, at most so many `outputs` wide."""
        if self.instructions == "avx2":
            return Tile("avx2", 6, 16, floats=True)
        return Tile("avx512", 12, outputs, floats=True)

    def for_fine(self) -> "Tile":
        """Return the tile of the `fine` precision for the same processor.

        AVX-512 holds both sets of sums in registers. AVX2 keeps the float32 sums in memory, since a tile of three rows
        would spend its time on loading weights.
        """
        return Tile(self.instructions, 6, 16 if self.instructions == "avx2" else 32, unroll=4, fine=True)


TILES = (
    Tile("avx512-vnni", 12, 32),
    Tile("avx512-vnni", 12, 32, "ww-"),
    Tile("avx512", 12, 32),
    Tile("avx512", 12, 32, "w"),
    Tile("avx2", 6, 16),
    Tile("avx2", 4, 16, "w", unroll=4),  # keeps the weights in registers, for Zen 3 and others limited by loads
    Tile("avx2", 2, 32, "w", unroll=4),  # for Zen 1 and 2, which have one unit that multiplies
)


def assembly(tile: Tile, height: int, *, loads: bool = True) -> list[str]:
    """Return the assembly for the first `height` rows of a tile. Without `loads` it only computes, to show
    peak speed.
    """
    return _AssemblyWriter(tile, height, loads).write()


class _AssemblyWriter:
    def __init__(self, tile: Tile, height: int, loads: bool) -> None:
        self._tile, self._rows, self._loads = tile, range(height), loads
        self._columns = range(0, 4 * tile.outputs, 32 if tile.instructions == "avx2" else 64)  # in bytes
        free = [f"%{name}" for name in tile.registers]
        self._sums = {(row, column): free.pop() for row in self._rows for column in self._columns}
        self._outputs = {(row, column): f"{row * STEP_BYTES + column}({_SUMS})" for row, column in self._sums}
        self._results = self._sums
        """The registers that hold the result when the loop ends. There are none if it is summed in memory."""
        if tile.fine:
            self._results = {} if tile.instructions == "avx2" else {cell: free.pop() for cell in self._sums}
        del free[: (tile.rows - height) * len(self._columns)]
        self._pair = "w" in tile.winograd
        """Whether the values of two steps are needed at once, as in Winograd's form."""
        self._values = [free.pop() for _ in range(1 + self._pair)]
        held = [(step, column) for step in range(1 + self._pair) for column in self._columns]
        self._weights = {place: free.pop() for place in held} if len(free) >= len(held) + 1 + self._pair else {}
        self._spare = free

    def write(self) -> list[str]:
        steps = 2 * self._tile.unroll
        cells = [cell for step in range(0, steps, 1 + self._pair) for cell in self._step(step)]
        return [
            *(line for cell in self._sums for line in self._start(*cell)),
            ".p2align 5",
            "1:",
            *(f"prefetcht1 {64 * line}({_AHEAD})" for line in range(self._tile.fetched_lines) if self._loads),
            *self._schedule(cells),
            *(line for cell in self._sums if self._tile.fine for line in self._move_to_floats(cell)),
            f"add $${4 * steps}, {_A}",
            f"add $${64 * self._tile.fetched_lines}, {_AHEAD}",
            f"add $${STEP_BYTES * steps}, {_W}",
            f"cmp {_STOP}, {_W}",
            "jb 1b",
            *(f"vmovups {total}, {self._outputs[cell]}" for cell, total in self._results.items()),
        ]

    def _move_to_floats(self, cell: tuple[int, int]) -> list[str]:
        sums, output = self._sums[cell], self._outputs[cell]
        if total := self._results.get(cell):
            return [f"vcvtdq2ps {sums}, {sums}", f"vaddps {sums}, {total}, {total}"]
        return [f"vcvtdq2ps {sums}, {sums}", f"vaddps {output}, {sums}, {sums}", f"vmovups {sums}, {output}"]

    def _is_winograd(self, row: int) -> bool:
        return self._tile.winograd[row % len(self._tile.winograd)] == "w"

    def _start(self, row: int, column: int) -> list[str]:
        if not self._results:
            total = self._sums[row, column]
            return [f"vpsubd {total}, {total}, {total}", f"vmovups {total}, {self._outputs[row, column]}"]
        total = self._results[row, column]
        if not self._is_winograd(row):
            return [f"vpsubd {total}, {total}, {total}"]
        return [
            f"{self._tile.broadcast} {4 * row}({_A_CROSS}), {total}",
            f"vpaddd {column}({_W_CROSS}), {total}, {total}",
        ]

    def _step(self, step: int) -> Iterator[Stages]:
        """Yield the instructions of one step, or of two, for each sum. `<0>` and `<1>` stand for spare registers."""
        places = {(later, at): f"{(step + later) * STEP_BYTES + at}({_W})" for later in (0, 1) for at in self._columns}
        loads = [f"vmovups {places[place]}, {register}" for place, register in self._weights.items()]
        if self._tile.outputs < PANEL:
            ahead = range(step + _STEPS_AHEAD, step + _STEPS_AHEAD + 1 + self._pair)
            loads += [f"prefetcht0 {later * STEP_BYTES}({_W})" for later in ahead]
        for row in self._rows:
            loads += [
                f"{self._tile.broadcast} {row * ROW_BYTES + 4 * (step + later)}({_A}), {register}"
                for later, register in enumerate(self._values)
            ]
            for column in self._columns:
                total, weights = self._sums[row, column], [(places | self._weights)[later, column] for later in (0, 1)]
                if self._is_winograd(row):
                    sides = zip(self._values, reversed(weights), ("<0>", "<1>"), strict=True)
                    stages = [[f"vpaddw {w}, {a}, {spare}" for a, w, spare in sides], *self._add("<0>", "<1>", total)]
                elif self._tile.fine and step == 0:
                    stages = [[f"vpmaddwd {weights[0]}, {self._values[0]}, {total}"]]
                else:
                    stages = [
                        stage for a, w in zip(self._values, weights, strict=False) for stage in self._add(a, w, total)
                    ]
                yield [(loads if self._loads else []) + stages[0], *stages[1:]]
                loads = []

    def _add(self, a: str, w: str, total: str) -> Stages:
        if self._tile.floats:
            return [[f"vfmadd231ps {w}, {a}, {total}"]]
        if self._tile.instructions.endswith("vnni"):
            return [[f"vpdpwssd {w}, {a}, {total}"]]
        return [[f"vpmaddwd {w}, {a}, <0>"], [f"vpaddd <0>, {total}, {total}"]]

    def _schedule(self, cells: list[Stages]) -> list[str]:
        """Order the instructions, and assign the spare registers.

        With enough spare registers, each stage of Winograd's form runs one sum behind the stage before it, so that it
        need not wait for that stage's result.
        """
        lag = int(self._tile.winograd == "w" and len(self._spare) >= 6)
        timed = []
        for number, stages in enumerate(cells):
            first, second = (self._spare * 2)[2 * (number % 3) * lag :][:2]
            for stage, lines in enumerate(stages):
                timed += [
                    (number + stage * lag, -number, one.replace("<0>", first).replace("<1>", second)) for one in lines
                ]
        return [line for _, _, line in sorted(timed, key=lambda one: one[:2])]


def usable_tiles() -> list[Tile]:
    """Return the tiles that this processor can run. There are none without AVX2."""
    features = {name[1:] for name in target()[2].split(",") if name.startswith("+")}
    return [tile for tile in TILES if tile.features <= features]


@functools.cache
def addresses(tile: Tile, *, loads: bool = True) -> Ints:
    """Assemble a tile, and return the address of its code for each height from 1 to `tile.rows`."""
    module = ir.Module()
    for height in range(1, tile.rows + 1):
        _define(ir.Function(module, _SIGNATURE, f"rows{height}"), tile, assembly(tile, height, loads=loads))
    return np.array(machine_code(module), np.int64)


class Code(NamedTuple):
    """A tile as kernels take it."""

    addresses: Ints
    outputs: int
    calls_to_fetch: int
    """How many calls it takes to fetch as many later weights as a panel has."""

    @classmethod
    def of(cls, tile: Tile) -> "Code":
        return cls(addresses(tile), tile.outputs, 4 * tile.unroll // tile.fetched_lines)


def _define(function: Any, tile: Tile, lines: list[str]) -> None:
    """Make the assembly the function's body. Each argument is declared as an output too, since the loop
    changes them.
    """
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
"""Inside a kernel, run_tile(address, arguments) calls a tile's code."""


def register_rate(tile: Tile, seconds: float) -> float:
    """Return a tile's operations a second on this thread when it loads nothing. A multiply-add counts as two."""
    code, memory = addresses(tile, loads=False)[-1], aligned((1 << 16,), np.uint8)
    memory.fill(0)
    _repeat_tile(code, memory.ctypes.data, 1)
    start, tiles = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        _repeat_tile(code, memory.ctypes.data, 1000)
        tiles += 1000
    return tiles * 4 * _TIMED_STEPS * tile.rows * tile.outputs / elapsed


@kernel
def _repeat_tile(code: int, memory: int, count: int) -> None:
    for _ in range(count):
        run_tile(code, (memory, memory, memory + _TIMED_STEPS * STEP_BYTES, memory, memory + 32768, memory, memory))
