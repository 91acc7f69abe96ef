"""The int16 matrix product, with bias, activation and residual folded into its last step."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from .activations import IDENTITY, activate
from .arrays import Floats
from .buffers import CACHE_LINE, aligned
from .jit import kernel
from .operands import Operands, Shorts, Words
from .quantise import GROUP
from .simd import LANES, Vector, fma, load, prefetch, store, to_floats
from .tiles import Variant, make_tile

STRIPE = 72
"""Pairs of tokens that pass over the weights together. Their operands, 390 kB, stay in the L2 cache."""

_NO_RESIDUAL = np.empty((0, 0), np.float32)


def multiply(
    variant: Variant,
    tokens: Sequence[Operands],
    weights: Sequence[Operands],
    bias: Floats,
    out: Floats,
    activation: int = IDENTITY,
    residual: Floats | None = None,
) -> None:
    """out[:] = activation(x @ weight.T + bias) + residual. All are as wide as the padded weights."""
    fits = out.shape[1] == len(bias) == len(weights[0].scales) and 0 <= len(tokens[0].scales) - len(out) < 4
    fits &= [x.inputs for x in tokens] == [w.inputs for w in weights]
    if not fits or (residual is not None and residual.shape != out.shape):
        raise ValueError("the operands, the bias and the output differ in shape")
    if not len(out):
        return
    sums = aligned((7, STRIPE, GROUP // 2), np.int32)
    for number, (x, w) in enumerate(zip(tokens, weights, strict=True)):
        first, last = number == 0, number == len(weights) - 1
        addend = residual if last and residual is not None else _NO_RESIDUAL
        ending = bias, first, activation if last else IDENTITY, addend
        block_product(variant)((x.values, x.scales, x.cross), (w.values, w.scales, w.cross), ending, sums, out)


Side = tuple[Shorts, Floats, Words]
Ending = tuple[Floats, bool, int, Floats]


@functools.cache
def block_product(variant: Variant) -> Callable[[Side, Side, Ending, Words, Floats], None]:
    """The kernel for one block of inputs."""
    tile, edge = make_tile(variant, variant.rows), make_tile(variant, 2)
    rows, panels, winograd = variant.rows, variant.panels, variant.winograd

    def product(x: Side, w: Side, ending: Ending, sums: Words, out: Floats) -> None:
        (a, x_scales, x_cross), (b, w_scales, w_cross) = x, w
        stripes = -(-a.shape[1] // STRIPE)
        height = rows * -(-a.shape[1] // (stripes * rows))
        fetched = CACHE_LINE * b.shape[3] // (2 if winograd else 1)  # by one tile
        for top in range(0, a.shape[1], height):
            count = min(height, a.shape[1] - top)
            for group in range(len(b)):
                for p in range(7):
                    left, right, result = a[p, top:], b[group, p], sums[p]
                    ahead = np.intp(right.ctypes.data) + b.strides[1]  # the next weights, from memory
                    last = ahead + b.strides[1] - fetched
                    for panel in range(0, 2, panels):
                        row = 0
                        while row < count:
                            if row + rows <= count:
                                tile(left, row, right, panel, result, ahead)
                                row += rows
                            else:
                                edge(left, row, right, panel, result, ahead)
                                row += 2
                            ahead = min(ahead + fetched, last)
                    if winograd:
                        _remove_cross_terms(result[:count], x_cross[p, top:], w_cross[group, p])
                _finish(sums, top, count, group, x_scales, w_scales, ending, out)

    product.__qualname__ = f"product_{variant.name.replace('-', '_')}"  # names its entry in the cache
    return kernel(product)


@kernel
def _remove_cross_terms(sums: Words, of_tokens: Words, of_weights: Words) -> None:
    for row in range(len(sums)):
        for j in range(0, GROUP // 2, LANES):
            store(sums, (row, j), load(sums, (row, j)) - load(of_weights, (j,)) - of_tokens[row])


@kernel
def _finish(
    sums: Words, top: int, count: int, group: int, x_scales: Floats, w_scales: Floats, ending: Ending, out: Floats
) -> None:
    """Combine Strassen's seven products into the four quarters of the result."""
    bias, first, activation, residual = ending

    def emit(integers: Vector, row: int, column: int) -> None:
        before = load(bias, (column,)) if first else load(out, (row, column))
        y = activate(fma(to_floats(integers) * load(w_scales, (column,)), x_scales[row], before), activation)
        store(out, (row, column), y + load(residual, (row, column)) if len(residual) else y)

    for pair in range(count):
        row = 2 * (top + pair)
        for j in range(group * GROUP, (group + 1) * GROUP, LANES):  # the processor does not foresee this stride
            prefetch(out, (row + 8, j))
            prefetch(out, (row + 9, j))
            if len(residual):
                prefetch(residual, (row + 8, j))
                prefetch(residual, (row + 9, j))
        for j in range(0, GROUP // 2, LANES):
            m1, m2 = load(sums, (0, pair, j)), load(sums, (1, pair, j))
            m3, m4 = load(sums, (2, pair, j)), load(sums, (3, pair, j))
            m5, m6, m7 = load(sums, (4, pair, j)), load(sums, (5, pair, j)), load(sums, (6, pair, j))
            left, right = group * GROUP + j, group * GROUP + GROUP // 2 + j
            if row < len(out):
                emit(m1 + m4 - m5 + m7, row, left)
                emit(m3 + m5, row, right)
            if row + 1 < len(out):
                emit(m2 + m4, row + 1, left)
                emit(m1 - m2 + m3 + m6, row + 1, right)
