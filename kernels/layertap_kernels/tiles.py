"""The inner loop of the int16 product, for each instruction set. All give the same integers.

A tile keeps the sums of a few tokens with 16 or 32 outputs in registers. Its step is `pmaddwd`, which multiplies pairs
of int16 and adds each pair's products into an int32.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .buffers import CACHE_LINE
from .jit import target
from .operands import HALF
from .simd import I32, LANES, address, broadcast, call, emit_prefetch

_I64 = ir.IntType(64)


@dataclass(frozen=True)
class Variant:
    name: str
    features: frozenset[str]
    lanes: int
    """int32 lanes in a register."""
    rows: int
    panels: int
    """Of 16 outputs."""
    unroll: int = 1
    winograd: bool = False
    """Use a1 w1 + a2 w2 = (a1 + w2)(a2 + w1) - a1 a2 - w1 w2, whose last terms are summed beforehand.

    It trades half the multiplications for additions. That pays on Zen 1 and 2, where one pipe multiplies and three add.
    """

    @property
    def runs_here(self) -> bool:
        return self.features <= {name[1:] for name in target()[2].split(",") if name.startswith("+")}


_AVX2 = frozenset({"avx2", "fma"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw"}
VARIANTS = {
    variant.name: variant
    for variant in (
        Variant("avx512-vnni", _AVX512 | {"avx512vnni"}, lanes=16, rows=12, panels=2),
        Variant("avx512", _AVX512, lanes=16, rows=12, panels=2),
        Variant("avx2", _AVX2, lanes=8, rows=6, panels=1, unroll=2),
        Variant("avx2-winograd", _AVX2, lanes=8, rows=2, panels=2, unroll=4, winograd=True),
    )
}


def best_variant() -> Variant | None:
    """The fastest for this processor, or None if it has no AVX2."""
    best = next((variant for variant in VARIANTS.values() if variant.runs_here), None)
    return VARIANTS["avx2-winograd"] if best and best.name == "avx2" and target()[1] in ("znver1", "znver2") else best


def make_tile(variant: Variant, rows: int) -> Any:
    """tile(a, row, w, panel, out, ahead): out[row:, 16 * panel:] = a[row:] @ w[panel:], as far as the tile reaches.

    a is one operand of the tokens, and w one of a group of weights. While it works, the tile fetches a cache line at
    each step from the address `ahead`, which need not be valid.
    """

    def typer(typing_context: Any, a: Any, row: Any, w: Any, panel: Any, out: Any, ahead: Any) -> Any:
        return types.void(a, types.intp, w, types.intp, out, types.intp), generate

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        a, row, w, panel, out, ahead = arguments
        a_kind, _, w_kind, _, out_kind, _ = signature.args
        zero = _I64(0)
        binding.initialize_native_asmparser()
        emitter = _Emitter(builder, variant, rows)
        steps = builder.extract_value(context.make_array(w_kind)(context, builder, w).shape, 1)
        emitter.multiply(
            address(context, builder, a_kind, a, [row, zero]),
            address(context, builder, w_kind, w, [panel, zero, zero, zero]),
            steps,
            ahead,
        )
        emitter.save(address(context, builder, out_kind, out, [row, builder.mul(panel, _I64(LANES))]))

    return intrinsic(typer)


@dataclass(frozen=True)
class _Step:
    """Where one step's operands lie. Each method gives a pointer and an offset from it."""

    tokens: Any
    panels: list[Any]
    later: int
    """How many steps it comes after those pointers."""

    def token(self, row: int) -> tuple[Any, int]:
        return self.tokens, row * HALF * 2 + self.later * 4

    def weights(self, column: int) -> tuple[Any, int]:
        return self.panels[column // LANES], column % LANES * 4 + self.later * CACHE_LINE


class _Emitter:
    """Writes one tile's LLVM code. Offsets are in bytes, and a step is one pair of inputs."""

    def __init__(self, builder: Any, variant: Variant, rows: int) -> None:
        self._builder, self._variant, self._rows = builder, variant, range(rows)
        self._sums_type = ir.VectorType(I32, variant.lanes)
        self._pairs_type = ir.VectorType(ir.IntType(16), 2 * variant.lanes)
        self._columns = range(0, variant.panels * LANES, variant.lanes)
        zeros = ir.Constant(self._sums_type, None)
        self._sums = {cell: cgutils.alloca_once_value(builder, zeros) for cell in product(self._rows, self._columns)}

    def multiply(self, a: Any, w: Any, steps: Any, ahead: Any) -> None:
        builder, variant = self._builder, self._variant
        count = builder.lshr(steps, _I64(1)) if variant.winograd else steps  # always a multiple of 8

        def from_step(first: Any) -> list[_Step]:
            lines = (builder.add(first, builder.mul(steps, _I64(panel))) for panel in range(variant.panels))
            pointers = self._after(a, first, 4), [self._after(w, line, CACHE_LINE) for line in lines]
            return [_Step(*pointers, later) for later in range(variant.unroll)]

        with cgutils.for_range_slice(builder, _I64(0), count, _I64(variant.unroll)) as (first, _):
            for later in range(variant.unroll):
                line = builder.add(first, _I64(later))
                emit_prefetch(builder, self._after(builder.inttoptr(ahead, cgutils.voidptr_t), line, CACHE_LINE))
            if variant.winograd:
                self._winograd_steps(from_step(first), from_step(builder.add(first, count)))
            else:
                for step in from_step(first):
                    self._plain_step(step)

    def save(self, out: Any) -> None:
        for (row, column), total in self._sums.items():
            place = self._after(out, _I64(row * 2 * LANES + column), 4)
            self._builder.store(self._builder.load(total), self._builder.bitcast(place, total.type), align=4)

    def _plain_step(self, step: _Step) -> None:
        weights = [self._load(*step.weights(column), self._pairs_type) for column in self._columns]
        for row in self._rows:
            pair = self._broadcast(*step.token(row))
            for column, weight in zip(self._columns, weights, strict=True):
                total = self._sums[row, column]
                self._builder.store(self._builder.add(self._builder.load(total), self._madd(pair, weight)), total)

    def _winograd_steps(self, ones: list[_Step], twos: list[_Step]) -> None:
        """In assembly, because LLVM would hold the weights in registers, and spill the sums to make room.

        Each cell's multiplication trails its additions by one cell, and its accumulation by two.
        """
        cells, factors, products = list(product(zip(ones, twos, strict=True), self._sums)), {}, {}
        for turn in range(len(cells) + 2):
            if turn < len(cells):
                (one, two), (row, column) = cells[turn]
                if column == 0:
                    pairs = self._broadcast(*one.token(row)), self._broadcast(*two.token(row))
                factors[turn] = [
                    self._assembly(f"vpaddw {offset}($2), $1, $0", self._pairs_type, pair, base)
                    for pair, (base, offset) in zip(pairs, (two.weights(column), one.weights(column)), strict=True)
                ]
            if turn - 1 in factors:
                products[turn - 1] = self._assembly("vpmaddwd $2, $1, $0", self._sums_type, *factors[turn - 1])
            if turn - 2 in products:
                total = self._sums[cells[turn - 2][1]]
                addends = self._builder.load(total), products[turn - 2]
                self._builder.store(self._assembly("vpaddd $2, $1, $0", self._sums_type, *addends), total)

    def _broadcast(self, base: Any, offset: int) -> Any:
        if self._variant.lanes <= 8:  # a plain load; LLVM's choice, vpbroadcastd, may also need an arithmetic pipe
            return self._assembly(f"vbroadcastss {offset}($1), $0", self._pairs_type, base)
        pair = broadcast(self._builder, self._load(base, offset, I32), self._variant.lanes)
        return self._builder.bitcast(pair, self._pairs_type)

    def _madd(self, left: Any, right: Any) -> Any:
        """With VNNI, LLVM fuses this and the addition after it into `vpdpwssd`."""
        builder = self._builder
        if self._variant.runs_here:
            name = "llvm.x86.avx2.pmadd.wd" if self._variant.lanes == 8 else "llvm.x86.avx512.pmaddw.d.512"
            return call(builder, name, self._sums_type, left, right)
        # The same arithmetic in plain operations, so that tests can run the AVX-512 layout on any AVX2 processor.
        wide = ir.VectorType(I32, left.type.count)
        products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
        masks = (ir.Constant(self._sums_type, list(range(first, wide.count, 2))) for first in (0, 1))
        return builder.add(*(builder.shuffle_vector(products, products, mask) for mask in masks))

    def _after(self, base: Any, count: Any, size: int) -> Any:
        start = self._builder.bitcast(base, cgutils.voidptr_t)
        return self._builder.gep(start, [self._builder.mul(count, _I64(size))])

    def _load(self, base: Any, offset: int, kind: Any) -> Any:
        return self._builder.load(self._builder.bitcast(self._after(base, _I64(offset), 1), kind.as_pointer()), align=4)

    def _assembly(self, instruction: str, result: Any, *arguments: Any) -> Any:
        """Claiming a side effect keeps these instructions in the order written."""
        constraints = ",".join(["=x", *("x" if isinstance(one.type, ir.VectorType) else "r" for one in arguments)])
        signature = ir.FunctionType(result, [one.type for one in arguments])
        return self._builder.asm(signature, instruction, constraints, arguments, side_effect=True)
