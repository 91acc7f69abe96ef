"""SIMD vectors of 16 lanes, for use inside kernels.

LLVM maps a vector onto one 512-bit register or two 256-bit ones. Every operation has one IEEE meaning and sums have a
fixed order, so a result depends on neither the processor nor LLVM's auto-vectoriser. `+`, `-`, `*` and `/` work lane by
lane, and a number stands for a vector filled with that number. Nothing here checks bounds.

Each `_type_*` function is a Numba intrinsic: it returns a signature, and a function that generates the LLVM code.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
I32 = ir.IntType(32)

Vector = Any
Emit = Callable[..., Any]


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lane: Any) -> None:
        self.lane = lane
        super().__init__(f"{lane}x{LANES}")


def _model(manager: Any, kind: VectorType) -> Any:
    return models.PrimitiveModel(manager, kind, ir.VectorType(manager.lookup(kind.lane).get_value_type(), LANES))


register_model(VectorType)(_model)
FLOATS = VectorType(types.float32)


def address(context: Any, builder: Any, kind: Any, array: Any, index: list[Any]) -> Any:
    """Generate a pointer to array[index]."""
    return cgutils.get_item_pointer(context, builder, kind, context.make_array(kind)(context, builder, array), index)


def broadcast(builder: Any, value: Any, lanes: int = LANES) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, I32(0))
    return builder.shuffle_vector(single, single, ir.Constant(ir.VectorType(I32, lanes), None))


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Generate a pointer to the vector that starts at array[index]. Those two are the first `arguments`."""
    kind, index_kinds = signature.args[:2]
    values = cgutils.unpack_tuple(builder, arguments[1])
    index = [
        context.cast(builder, value, index_kind, types.intp)
        for value, index_kind in zip(values, index_kinds, strict=True)
    ]
    vector = context.get_value_type(VectorType(kind.dtype))
    return builder.bitcast(address(context, builder, kind, arguments[0], index), vector.as_pointer())


def _type_load(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_vector_pointer(context, builder, signature, arguments), align=1)

    return (VectorType(array.dtype)(array, index), generate) if len(index) == array.ndim else None


def _type_store(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _vector_pointer(context, builder, signature, arguments), align=1)

    fits = vector == VectorType(array.dtype) and len(index) == array.ndim and array.mutable
    return (types.void(array, index, vector), generate) if fits else None


def _type_prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = builder.bitcast(_vector_pointer(context, builder, signature, arguments), cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), place, I32(0), I32(2), I32(1))  # data to read, into L2

    return types.void(array, index), generate


def _type_pointer(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(_vector_pointer(context, builder, signature, arguments), ir.IntType(64))

    return types.int64(array, index), generate


def _type_transpose(typing_context: Any, source: Any, corner: Any, target: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def rows(first: int) -> list[Any]:
            kinds, given = signature.args[first : first + 2], arguments[first : first + 2]
            start = _vector_pointer(context, builder, types.void(*kinds), given)
            stride = builder.extract_value(context.make_array(kinds[0])(context, builder, given[0]).strides, 0)
            return [cgutils.pointer_add(builder, start, builder.mul(stride, stride.type(n))) for n in range(LANES)]

        def shuffled(one: Any, other: Any, lanes: list[int]) -> Any:
            return builder.shuffle_vector(one, other, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))

        def joined(parts: list[Any]) -> Any:
            if len(parts) == 1:
                return parts[0]
            halves = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
            return shuffled(*halves, list(range(4 * len(parts))))

        # Shuffles are cheap only within four lanes. So loads gather each 4 by 4 block, and shuffles transpose it.
        sources, targets, four = rows(0), rows(2), ir.VectorType(ir.FloatType(), 4).as_pointer()
        masks = [[i // 4 * 4 + half + i % 4 // 2 + LANES * (i % 2) for i in range(LANES)] for half in (0, 2)]
        for block in range(LANES // 4):
            fours = [builder.load(builder.gep(builder.bitcast(row, four), [I32(block)]), align=1) for row in sources]
            vectors = [joined(fours[first::4]) for first in range(4)]
            for _ in range(2):
                vectors = [shuffled(vectors[first], vectors[first + 2], mask) for first in (0, 1) for mask in masks]
            for vector, row in zip(vectors, targets[4 * block :], strict=False):
                builder.store(vector, row, align=1)

    return types.void(source, corner, target, place), generate


def _loader(stored: Any, widen: Emit) -> Any:
    """Return a function for kernels that loads 16 values of the LLVM type `stored` from an address, as float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = builder.inttoptr(arguments[0], ir.VectorType(stored, LANES).as_pointer())
        return widen(builder, builder.load(place, align=1), ir.VectorType(ir.FloatType(), LANES))

    return intrinsic(lambda typing_context, place: (FLOATS(types.int64), generate))


def _from_bfloat16(builder: Any, bits: Any, floats: Any) -> Any:
    words = builder.zext(bits, ir.VectorType(I32, LANES))
    return builder.bitcast(builder.shl(words, ir.Constant(words.type, [16] * LANES)), floats)


float32s_at = _loader(ir.FloatType(), lambda builder, values, floats: values)
float16s_at = _loader(ir.HalfType(), lambda builder, values, floats: builder.fpext(values, floats))
bfloat16s_at = _loader(ir.IntType(16), _from_bfloat16)
transpose = intrinsic(_type_transpose)
"""transpose(a, (i, j), b, (k, l)) sets b[k : k + 16, l : l + 16] to a[i : i + 16, j : j + 16].T."""
pointer = intrinsic(_type_pointer)
"""pointer(array, (i, j)) is that element's address."""
prefetch = intrinsic(_type_prefetch)
"""prefetch(array, (i, j)) starts fetching that element's cache line. It may lie outside the array."""
load = intrinsic(_type_load)
"""load(array, (i, j)) is array[i, j : j + 16]."""
store = intrinsic(_type_store)
"""store(array, (i, j), vector) sets array[i, j : j + 16]."""


def _lower(emit: Emit) -> Callable[..., Any]:
    """Return a code generator that calls emit(builder, *vectors). It first broadcasts any number to a vector."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lane = next((kind.lane for kind in signature.args if isinstance(kind, VectorType)), types.float32)
        vectors = [
            value if isinstance(kind, VectorType) else broadcast(builder, context.cast(builder, value, kind, lane))
            for value, kind in zip(arguments, signature.args, strict=True)
        ]
        return emit(builder, *vectors)

    return generate


def _operator(function: Any, on_floats: str, on_integers: str) -> None:
    """Define a Python operator on vectors, by the names of its LLVM instructions."""

    def result(left: Any, right: Any) -> Any:
        vectors = {kind for kind in (left, right) if isinstance(kind, VectorType)}
        return vectors.pop() if len(vectors) == 1 else None

    def emit(builder: Any, left: Any, right: Any) -> Any:
        return getattr(builder, on_integers if isinstance(left.type.element, ir.IntType) else on_floats)(left, right)

    type_callable(function)(lambda context: result)
    for kinds in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(function, *kinds)(_lower(emit))


_operator(operator.add, "fadd", "add")
_operator(operator.sub, "fsub", "sub")
_operator(operator.mul, "fmul", "mul")
_operator(operator.truediv, "fdiv", "sdiv")


def _function(result: Any) -> Callable[[Emit], Any]:
    """Return a decorator that turns `emit(builder, *vectors)` into a function of one to three vectors for kernels."""

    def define(emit: Emit) -> Any:
        typers = [
            lambda context, a: (result(a), _lower(emit)),
            lambda context, a, b: (result(a, b), _lower(emit)),
            lambda context, a, b, c: (result(a, b, c), _lower(emit)),
        ]
        return intrinsic(typers[emit.__code__.co_argcount - 2])

    return define


def _integers(bits: int) -> Any:
    return ir.VectorType(ir.IntType(bits), LANES)


def _swap_lanes(builder: Any, x: Any, distance: int) -> Any:
    """Swap each lane with the lane `distance` away."""
    return builder.shuffle_vector(x, x, ir.Constant(_integers(32), [lane ^ distance for lane in range(LANES)]))


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fma.v{LANES}f32", a.type, a, b, c)


def _maximum(builder: Any, x: Any, floor: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", floor, x), floor, x)


fma = _function(FLOATS)(_fma)
"""fma(a, b, c) is a * b + c, rounded once."""
at_least = _function(FLOATS)(_maximum)
"""at_least(x, floor) is the larger of the two in each lane. A NaN in x is kept."""


@_function(FLOATS)
def at_most(builder: Any, x: Any, ceiling: Any) -> Any:
    """Return the smaller of the two in each lane. A NaN in x is kept."""
    return builder.select(builder.fcmp_ordered("<", ceiling, x), ceiling, x)


@_function(FLOATS)
def splat(builder: Any, number: Any) -> Any:
    """Return a vector that has the number in every lane."""
    return number


@_function(FLOATS)
def magnitude(builder: Any, x: Any) -> Any:
    return call(builder, f"llvm.fabs.v{LANES}f32", x.type, x)


@_function(types.float32)
def total(builder: Any, x: Any) -> Any:
    """Return the sum of the lanes."""
    for distance in (8, 4, 2, 1):
        x = builder.fadd(x, _swap_lanes(builder, x, distance))
    return builder.extract_element(x, I32(0))


@_function(types.float32)
def largest(builder: Any, x: Any) -> Any:
    for distance in (8, 4, 2, 1):
        x = _maximum(builder, x, _swap_lanes(builder, x, distance))
    return builder.extract_element(x, I32(0))


@_function(FLOATS)
def hadamard(builder: Any, x: Any) -> Any:
    """Multiply the lanes by Sylvester's 16 by 16 Hadamard matrix of ones and minus ones."""
    for distance in (1, 2, 4, 8):
        signs = ir.Constant(x.type, [-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        x = _fma(builder, x, signs, _swap_lanes(builder, x, distance))
    return x


@_function(FLOATS)
def to_floats(builder: Any, integers: Any) -> Any:
    return builder.sitofp(integers, ir.VectorType(ir.FloatType(), LANES))


@_function(VectorType(types.int16))
def round_to_int16(builder: Any, x: Any) -> Any:
    """Round to the nearest integer, with ties to even. Every lane must fit in int16."""
    rounded = call(builder, f"llvm.rint.v{LANES}f32", x.type, x)
    return builder.trunc(builder.fptosi(rounded, _integers(32)), _integers(16))


@_function(FLOATS)
def exponent_from_low_bits(builder: Any, x: Any) -> Any:
    """Return the float whose exponent field is the lowest bits of x's mantissa."""
    return builder.bitcast(
        builder.shl(builder.bitcast(x, _integers(32)), ir.Constant(_integers(32), [23] * LANES)), x.type
    )


@_function(VectorType(types.int32))
def cross_terms(builder: Any, first: Any, second: Any) -> Any:
    """Given two vectors of int16, return a c + b d for every four values a, b, c, d, with a zero after each."""
    halves = []
    for x in (first, second):
        later = builder.lshr(builder.bitcast(x, wide := ir.VectorType(ir.IntType(64), 4)), ir.Constant(wide, [32] * 4))
        halves.append(call(builder, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), x, builder.bitcast(later, x.type)))
    return builder.shuffle_vector(*halves, ir.Constant(_integers(32), list(range(LANES))))


@_function(VectorType(types.int32))
def add_pairs(builder: Any, x: Any, y: Any, sign: Any) -> Any:
    """Return x + y, or x - y where `sign` is -1. Each int32 is taken as two separate int16. Otherwise `sign` is 0."""
    halves = ir.VectorType(ir.IntType(16), 2 * LANES)
    a, b, mask = (builder.bitcast(one, halves) for one in (x, y, sign))
    return builder.bitcast(builder.add(a, builder.sub(builder.xor(b, mask), mask)), x.type)


@_function(types.int32)
def integer_total(builder: Any, x: Any) -> Any:
    """Return the sum of the lanes, modulo 2**32."""
    return call(builder, f"llvm.vector.reduce.add.v{LANES}i32", I32, x)
