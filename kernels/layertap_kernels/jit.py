"""The decorators that compile kernels, and the cache of their compiled code.

Numba's own cache serves stale code after an edit in another file or an interrupted write, and raises an error when no
folder is writable. This cache is keyed by the source of every kernel, the compiler and the processor. An entry is one
file, which is published by renaming it. Any failure to read or write an entry only costs a compilation.
"""

import contextlib
import functools
import hashlib
import logging
import math
import pickle
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import compiler, serialize
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import register_jitable

import layertap_kernels
from .cache import cache_root, source_key

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}
"""Kernels allocate nothing, so Numba's runtime is turned off. Threads would contend for its reference counts."""
_REPORT_SECONDS = 3
_loaded_modules: set[str] = set()
_engines: list[Any] = []  # machine code lives only as long as its engine does


def kernel(function: Function) -> Function:
    """Compile `function` on first use, with IEEE arithmetic in the order written."""
    return _compile(function, fastmath=False)


def reduction(function: Function) -> Function:
    """Like `kernel`, but sums may be reordered and fused with products, so that they vectorise."""
    return _compile(function, fastmath={"reassoc", "contract"})


def subroutine(function: Function) -> Function:
    """Like `kernel`, for a function that only kernels call. It needs no entry from Python, so it compiles sooner."""
    return cast(Function, register_jitable(fastmath=False, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Like `subroutine`, but the function is inlined into each kernel that calls it."""
    return cast(Function, register_jitable(fastmath=False, forceinline=True, **_OPTIONS)(function))


def target() -> tuple[str, str, str]:
    """Return the target triple, the processor's name and the list of features that Numba compiles for."""
    return cast(tuple[str, str, str], cpu_target.target_context.codegen().magic_tuple())


def machine_code(module: ir.Module) -> list[int]:
    """Turn LLVM code into machine code as it stands, which takes milliseconds. Returns each function's address."""
    with global_compiler_lock:
        binding.initialize_native_asmparser()
        triple, processor, features = target()
        machine = binding.Target.from_triple(triple).create_target_machine(processor, features, opt=0, jit=True)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
        _engines.append(engine)
        engine.finalize_object()
        return [engine.get_function_address(function.name) for function in module.functions]


def _compile(function: Function, fastmath: bool | set[str]) -> Function:
    dispatcher = numba.njit(function, nogil=True, fastmath=fastmath, no_cfunc_wrapper=True, **_OPTIONS)
    dispatcher._cache = _CompiledCode(f"{function.__module__}.{function.__qualname__}")
    return cast(Function, dispatcher)


def has_compiled(module: str) -> bool:
    """Return whether a kernel of this module is in memory or in the cache."""
    return module in _loaded_modules or any(_folder().glob(f"{module}.*"))


class _Progress:
    """Reports on compiling, if the cache had no kernel at first. Later commands compile a few more silently."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._reported_at = folder, math.inf
        if not folder.exists():
            self._report("Compiling kernels for this processor. This happens once.")

    def advance(self) -> None:
        if time.monotonic() - self._reported_at >= _REPORT_SECONDS:
            self._report(f"Compiling kernels: {len(list(self._folder.glob('*')))} done.")

    def _report(self, message: str) -> None:
        logging.getLogger("layertap").info(message)
        self._reported_at = time.monotonic()


_progress_in = functools.cache(_Progress)


def _folder() -> Path:
    return cache_root() / "kernels" / _build_key()


@functools.cache
def _build_key() -> str:
    versions = (sys.version, numba.__version__, llvmlite.__version__, np.__version__, target())
    return f"{source_key(layertap_kernels)}-{hashlib.sha256(repr(versions).encode()).hexdigest()[:12]}"


class _CompiledCode:
    """The cache for one kernel. It implements the part of Numba's cache interface that a dispatcher calls."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def cache_path(self) -> Path:
        return _folder()

    def _entry(self, signature: object) -> Path:
        return self.cache_path / f"{self._name}-{hashlib.sha256(str(signature).encode()).hexdigest()[:16]}"

    def load_overload(self, signature: object, context: Any) -> Any:
        _loaded_modules.add(self._name.rpartition(".")[0])
        entry = b""
        with contextlib.suppress(OSError):
            entry = self._entry(signature).read_bytes()
        checksum, payload = entry[:32], entry[32:]
        if hashlib.sha256(payload).digest() != checksum:
            _progress_in(self.cache_path).advance()
            return None
        # Numba's own cache would refresh the context here. That loads the whole compiler, and takes half a second.
        return compiler.CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: object, compiled: Any) -> None:
        payload = serialize.dumps(compiled._reduce())
        draft = self.cache_path / f"{uuid.uuid4().hex}.tmp"
        with contextlib.suppress(OSError):
            draft.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(hashlib.sha256(payload).digest() + payload)
                draft.replace(self._entry(signature))
            finally:
                draft.unlink(missing_ok=True)

    def flush(self) -> None:
        """Entries never go stale, so there is nothing to drop."""
