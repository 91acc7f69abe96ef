"""Record calls of kernels as a flat list of steps, which `team.py` then runs any number of times without the GIL.

A step's arguments may be real arrays, such as weights, or placeholders. A placeholder has columns and a type, but its
rows and its memory are known only when the program runs. So shapes are checked once, when a step is recorded.

Numba passes an array to compiled code as a few machine words: its address, its shape and its strides. Recording turns
all of a step's arguments into such words. Each is `constant + variable + factor * rows`, and a run supplies the
variables and the numbers of rows.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import DTypeLike, NDArray

from .arrays import CACHE_LINE, Ints
from .jit import inlined, machine_code

Share = tuple[int, int]
"""The first argument of every step: which part of the step's work to do, and how many parts there are."""
PARTS_PER_CORE = 8
"""When several cores share a step, it has this many parts for each. A step may leave some of its parts empty."""

Variable = object
"""Anything that a run gives a value to. Only its identity matters."""
ZERO, SCRATCH = object(), object()
"""The variable that is always zero, and the address of the scratch space of the core that runs a step."""


class Word(NamedTuple):
    """One machine word of a step's arguments."""

    constant: int = 0
    variable: Variable = ZERO
    factor: int = 0
    rows: Variable = ZERO


class Rows:
    """A number of rows that is known only when a program runs, such as the number of tokens in a batch."""

    def __init__(self) -> None:
        self.memory: Variable = object()
        """The address of the block of memory that holds the `buffer`s."""
        self.row_bytes = 0
        """The size of that block, for each row."""
        self._in_use: dict[int, int] = {}

    def given(self, dtype: DTypeLike, *columns: int) -> "Placeholder":
        """Return a placeholder for an input or an output, which each run binds to an array of its own."""
        return Placeholder.contiguous((self, *columns), dtype, Word(variable=object()))

    def buffer(self, columns: int) -> "Placeholder":
        """Return a float32 matrix for a result that later steps read.

        Once the placeholder and its slices are gone, no further step can name it, so later buffers reuse its memory.
        """
        start, size = 0, _whole_lines(4 * columns)
        for taken, end in sorted(self._in_use.copy().items()):  # a copy, since a buffer may be freed at any time
            if taken - start >= size:
                break
            start = end
        self._in_use[start] = start + size
        self.row_bytes = max(self.row_bytes, start + size)
        buffer = Placeholder.contiguous((self, columns), np.float32, Word(0, self.memory, start, self))
        weakref.finalize(buffer, self._in_use.pop, start)
        return buffer


@dataclass(frozen=True, eq=False)
class Placeholder:
    """Stands for an array while a program is recorded."""

    shape: tuple[Any, ...]
    """The first entry may be a `Rows`."""
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    address: Word
    base: "Placeholder | None" = None
    """The matrix that this is a slice of."""

    @classmethod
    def contiguous(cls, shape: tuple[Any, ...], dtype: DTypeLike, address: Word) -> "Placeholder":
        strides = tuple(np.dtype(dtype).itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(shape, strides, np.dtype(dtype), address)

    def columns(self, left: int, right: int) -> "Placeholder":
        """Return the slice [:, left:right] of a matrix."""
        address = self.address._replace(constant=self.address.constant + left * self.dtype.itemsize)
        return replace(self, shape=(self.shape[0], right - left), address=address, base=self)


Array = NDArray[Any] | Placeholder


def strided(x: Array) -> Array:
    """Give a matrix the type that slices have. A kernel that is passed both kinds then compiles only once."""
    return x.columns(0, x.shape[1]) if isinstance(x, Placeholder) else x


@dataclass
class Program:
    """A list of steps. A step is a kernel that takes a `Share` and then the recorded arguments, and returns nothing."""

    scratch_bytes: int = 0
    """The scratch space that each core needs."""
    kernels: list[Callable[..., None]] = field(default_factory=list)
    _steps: list[tuple[int, int, int]] = field(default_factory=list)
    _words: list[Word] = field(default_factory=list)
    _arguments: list[Any] = field(default_factory=list)
    """The real arrays, which must live for as long as the program has their addresses."""

    def add(self, kernel: Callable[..., None], *arguments: Any) -> None:
        """Record a call. The arguments are arrays, placeholders, numbers, and tuples of those."""
        first = len(self._words)
        self._words += self._words_of(((0, 1), *arguments))
        code = _entry(kernel, tuple(map(_type_of, ((0, 1), *arguments))), len(self._words) - first)
        self._steps.append((code, first, len(self._words)))
        self.kernels.append(kernel)

    def scratch(self, *arrays: tuple[tuple[int, ...], DTypeLike]) -> tuple[Placeholder, ...]:
        """Return scratch arrays of these shapes and types for the next step. Each core has its own, with old values."""
        placeholders, size = [], 0
        for shape, dtype in arrays:
            placeholders.append(Placeholder.contiguous(shape, dtype, Word(size, SCRATCH)))
            size += _whole_lines(math.prod(shape) * np.dtype(dtype).itemsize)
        self.scratch_bytes = max(self.scratch_bytes, size)
        return tuple(placeholders)

    @functools.cached_property
    def tables(self) -> tuple[Ints, Ints, list[Variable]]:
        """The finished program: each step's code and range of words, the words, and the variables that they number."""
        numbers = dict[Variable, int]()
        words = [
            (constant, numbers.setdefault(variable, len(numbers)), factor, numbers.setdefault(rows, len(numbers)))
            for constant, variable, factor, rows in self._words
        ]
        return np.array(self._steps, np.int64).reshape(-1, 3), np.array(words, np.int64).reshape(-1, 4), list(numbers)

    def _words_of(self, value: Any) -> Iterator[Word]:
        if isinstance(value, tuple):
            for member in value:
                yield from self._words_of(member)
        elif isinstance(value, np.ndarray | Placeholder):
            if isinstance(value, np.ndarray):
                self._arguments.append(value)
            # The first three words are the array's owners and its `size`, which no step uses.
            yield from (Word(), Word(), Word(), Word(value.dtype.itemsize))
            yield value.address if isinstance(value, Placeholder) else Word(value.ctypes.data)
            yield from (Word(variable=n) if isinstance(n, Rows) else Word(n) for n in (*value.shape, *value.strides))
        else:
            yield Word(int.from_bytes(np.array(value).tobytes(), "little", signed=True))


def _whole_lines(size: int) -> int:
    return size + -size % CACHE_LINE


def _type_of(value: Any) -> Any:
    """Return Numba's type for an argument. Read-only arrays count as writable, or kernels would compile for each."""
    if isinstance(value, tuple):
        return numba.types.Tuple([_type_of(member) for member in value])
    if isinstance(value, np.ndarray):
        return _array_type(value.dtype, value.ndim, value.flags.c_contiguous)
    if isinstance(value, Placeholder):
        return _array_type(value.dtype, len(value.shape), value.base is None)
    return numba.typeof(value)


@functools.cache
def _array_type(dtype: np.dtype[Any], dimensions: int, is_contiguous: bool) -> Any:
    return numba.types.Array(numba.from_dtype(dtype), dimensions, "C" if is_contiguous else "A")


@functools.cache
def _entry(kernel: Any, types: tuple[Any, ...], word_count: int) -> int:
    """Compile a kernel, and return the address of a function that calls it with the words at some address.

    That function returns Numba's status, which is not zero if the kernel raised an exception.
    """
    kernel.compile(types)
    compiled, word = kernel.overloads[types], ir.IntType(64)
    signature = compiled.target_context.call_conv.get_function_type(compiled.signature.return_type, types)
    result, exception, *parameters = signature.args
    if len(parameters) != word_count:
        raise RuntimeError("this version of Numba passes arguments in a way that layertap does not know")
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(signature.return_type, [word.as_pointer()]), "entry")
    builder = ir.IRBuilder(function.append_basic_block())
    arguments = [cgutils.alloca_once(builder, kind.pointee) for kind in (result, exception)]
    for number, kind in enumerate(parameters):
        arguments.append(
            builder.load(builder.bitcast(builder.gep(function.args[0], [word(number)]), kind.as_pointer()))
        )
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    builder.ret(builder.call(builder.inttoptr(word(address), signature.as_pointer()), arguments))
    return machine_code(module)[0]


@inlined
def own_range(share: Share, count: int, unit: int) -> tuple[int, int]:
    """Return where a part's share of `count` items starts and stops. Shares start at multiples of `unit`."""
    units = (count + unit - 1) // unit
    return min(count, units * share[0] // share[1] * unit), min(count, units * (share[0] + 1) // share[1] * unit)
