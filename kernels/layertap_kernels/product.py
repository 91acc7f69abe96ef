"""The matrix product, in int16 or in float32, with bias, activation and residual folded into its last step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .activations import IDENTITY, activate
from .arrays import Floats, Ints
from .assembler import addresses, run_tile
from .buffers import aligned
from .jit import inlined, kernel
from .operands import Operands, Words, identity, pack_tokens
from .quantise import BLOCK, GROUP
from .simd import LANES, Vector, fma, load, pointer, prefetch, store, to_floats
from .tiles import PANEL, ROW_BYTES, STEP_BYTES, Tile

_NO_RESIDUAL = np.empty((0, 0), np.float32)

Ending = tuple[Floats, bool, int, Floats]
"""The bias, whether this is the first block, the activation and the residual."""


class Variant(NamedTuple):
    """A way to multiply. The result does not depend on it."""

    tile: Tile
    stripe: int
    """Pairs of tokens that pass over the weights together. Their operands, 5.4 kB each, should stay in the L2 cache."""

    @property
    def name(self) -> str:
        return f"{self.tile.name}/{self.stripe}"


def multiply(
    variant: Variant,
    x: Floats,
    weights: Sequence[Operands],
    bias: Floats,
    out: Floats,
    activation: int = IDENTITY,
    residual: Floats | None = None,
    affine: Floats | None = None,
) -> None:
    """out[:] = activation(x @ weight.T + bias) + residual. All are as wide as the padded weights.

    In int16, x * affine[0] + affine[1] stands for x. It is packed a stripe at a time, which so stays in the cache.
    """
    floats, affine = weights[0].values.dtype == np.float32, identity(x.shape[1]) if affine is None else affine
    sizes = [w.values.shape[1] if floats else 4 * w.values.shape[2] for w in weights]
    outputs = len(weights[0].values) * (PANEL if floats else GROUP)
    fits = out.shape == (len(x), outputs) == (len(out), len(bias)) and affine.shape == (2, x.shape[1]) == (
        2,
        sum(sizes),
    )
    if not fits or (residual is not None and residual.shape != out.shape):
        raise ValueError("the input, the weights, the bias and the output differ in shape")
    tile = variant.tile.for_floats() if floats else variant.tile
    code, first, rows = addresses(tile), 0, variant.stripe + tile.rows | 1  # odd, so that the seven share no cache sets
    values, sums = aligned((7, rows, BLOCK // 2), np.int16), aligned((7, rows, PANEL), np.int32)
    packed = values, np.empty(2 * rows, np.float32), np.empty((7, rows), np.int32)
    for w, size in zip(weights, sizes, strict=True):
        last = first + size == x.shape[1]
        ending = bias, not first, activation * last, residual if last and residual is not None else _NO_RESIDUAL
        if floats:
            a, totals = (one.view(np.float32).reshape(7 * rows, -1)[: 2 * variant.stripe] for one in (values, sums))
            _float_product(code, tile.outputs, x, first, w.values, ending, a, totals, out)
        else:
            scratch = np.empty(size, np.float32), np.empty((2, size), np.int16)
            _product(
                code, tile.outputs, variant.stripe, (x, first, affine, scratch), packed, tuple(w), ending, sums, out
            )
        first += size


@kernel
def _product(
    code: Ints, width: int, stripe: int, source: Any, packed: Any, w: Any, ending: Ending, sums: Words, out: Floats
) -> None:
    (x, first, affine, scratch), (a, x_scales, x_cross), (b, w_scales, w_cross) = source, packed, w
    pairs, rows = (len(x) + 1) // 2, len(code)
    height = rows * -(-pairs // (max(1, -(-pairs // stripe)) * rows))  # stripes of one size, in whole tiles
    for top in range(0, pairs, max(1, height)):
        count = min(height, pairs - top)
        pack_tokens(x[2 * top : 2 * (top + count)], first, affine, scratch, packed)
        for group in range(len(b)):
            for p in range(7):
                operands = pointer(a, (p, 0, 0)), pointer(b, (group, p, 0, 0, 0)), pointer(sums, (p, 0, 0))
                cross = pointer(x_cross, (p, 0)), pointer(w_cross, (group, p, 0))
                _sweep(code, width, count, b.strides[1], operands, cross)
            _finish(sums, top, count, group, x_scales, w_scales, ending, out)


@kernel
def _float_product(
    code: Ints, width: int, x: Floats, first: int, b: Floats, ending: Ending, a: Floats, sums: Floats, out: Floats
) -> None:
    for top in range(0, len(x), len(a)):
        count = min(len(a), len(x) - top)
        for row in range(count):
            for j in range(0, b.shape[1], LANES):
                store(a, (row, j), load(x, (top + row, first + j)))
        for panel in range(len(b)):
            operands = pointer(a, (0, 0)), pointer(b, (panel, 0, 0)), pointer(sums, (0, 0))
            _sweep(code, width, count, b.strides[0], operands, (0, 0))
            for row in range(count):
                for j in range(0, PANEL, LANES):
                    before = _before(ending, out, top + row, panel * PANEL + j)
                    _emit(before + load(sums, (row, j)), ending, out, top + row, panel * PANEL + j)


@kernel
def _sweep(code: Ints, width: int, count: int, size: int, operands: Any, cross: Any) -> None:
    """Multiply `count` rows by a panel of `size` bytes. Meanwhile the next panel, which follows it, is fetched."""
    (a, w, sums), (a_cross, w_cross) = operands, cross
    ahead, last = w + size, w + 2 * size - size // 2  # a tile fetches half a panel
    for column in range(0, STEP_BYTES, 4 * width):
        for row in range(0, count, len(code)):
            left, right, result = a + row * ROW_BYTES, w + column, sums + row * STEP_BYTES + column
            arguments = left, right, w + size, ahead, result, a_cross + 4 * row, w_cross + column
            run_tile(code[min(len(code), count - row) - 1], arguments)
            ahead = min(ahead + size // 2, last)


@kernel
def _finish(
    sums: Words, top: int, count: int, group: int, x_scales: Floats, w_scales: Floats, ending: Ending, out: Floats
) -> None:
    """Combine Strassen's seven products into the four quarters of the result."""
    residual = ending[3]

    def emit(integers: Vector, row: int, column: int) -> None:
        scaled = to_floats(integers) * load(w_scales, (column,))
        _emit(fma(scaled, x_scales[row - 2 * top], _before(ending, out, row, column)), ending, out, row, column)

    for pair in range(count):
        row = 2 * (top + pair)
        for j in range(group * GROUP, (group + 1) * GROUP, LANES):  # the processor does not foresee this stride
            prefetch(out, (row + 8, j))
            prefetch(out, (row + 9, j))
            if len(residual):
                prefetch(residual, (row + 8, j))
                prefetch(residual, (row + 9, j))
        for j in range(0, PANEL, LANES):
            m1, m2 = load(sums, (0, pair, j)), load(sums, (1, pair, j))
            m3, m4 = load(sums, (2, pair, j)), load(sums, (3, pair, j))
            m5, m6, m7 = load(sums, (4, pair, j)), load(sums, (5, pair, j)), load(sums, (6, pair, j))
            left, right = group * GROUP + j, group * GROUP + PANEL + j
            emit(m1 + m4 - m5 + m7, row, left)
            emit(m3 + m5, row, right)
            if row + 1 < len(out):
                emit(m2 + m4, row + 1, left)
                emit(m1 - m2 + m3 + m6, row + 1, right)


@inlined
def _before(ending: Ending, out: Floats, row: int, column: int) -> Vector:
    return load(ending[0], (column,)) if ending[1] else load(out, (row, column))


@inlined
def _emit(y: Vector, ending: Ending, out: Floats, row: int, column: int) -> None:
    y, residual = activate(y, ending[2]), ending[3]
    store(out, (row, column), y + load(residual, (row, column)) if len(residual) else y)
