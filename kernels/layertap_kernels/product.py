"""The native back end's matrix product in int16, with the bias, the activation and the residual folded in.

The inputs are taken one block at a time. In the fastest form, a block goes through four steps:

1. `quantise.py` rounds the tokens and the weights to int16. The weights are rounded only once, in `pack_weights`.
2. Both become the seven operands of one level of Strassen's method. Take the tokens in pairs, cut the block in half,
   and cut each group of 64 outputs in half. That makes a 2 by 2 product of matrices, which Strassen does with seven
   products instead of eight. In integers this is exact, so a token's result does not depend on its partner. The
   weights are stored as their four quarters, and each operand is formed just before it is used.
3. The assembly code of `tiles.py` multiplies the operands.
4. `_finish` combines the seven products, scales them back to float32, and adds them to the output.

The `fine` precision leaves out Strassen's method, and gives the spare bits to the values.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .activations import IDENTITY, activate
from .arrays import Floats, pad_columns
from .jit import inlined, kernel, subroutine
from .program import PARTS_PER_CORE, Array, Program, Share, own_range
from .quantise import BLOCK, FINE_BLOCK, GROUP, quantise, quantise_row
from .simd import LANES, Vector, add_pairs, cross_terms, fma, integer_total, load, pointer, prefetch, store, to_floats
from .tiles import PANEL, ROW_BYTES, STEP_BYTES, Code, Tile, run_tile

Shorts = NDArray[np.int16]
Words = NDArray[np.int32]

NO_RESIDUAL = np.empty((0, 0), np.float32)
_NO_CROSS = np.empty(0, np.int32)
_FINE, _FASTEST = np.True_, np.False_  # Numba would compile `quantise_row` again for each literal True or False
_LEAST_TOKENS = 144
"""Cores share a product by its tokens if each gets this many, since each then reads all the weights."""
Epilogue = tuple[Floats, bool, int, Floats]
"""What a block's last step needs: the bias, whether this is the first block, the activation and the residual."""

_WEIGHT_OPERANDS = (0, 3, 1), (0, 0, 0), (1, 3, -1), (2, 0, -1), (3, 3, 0), (0, 1, 1), (2, 3, 1)
"""Each of Strassen's operands of the weights is one quarter plus another times a sign. The quarters are numbered
b11, b12, b21, b22, where the first digit is the half of the inputs and the second is the half of the outputs."""


class Operands(NamedTuple):
    """The packed weights for one block of inputs."""

    values: Words
    """Panels of (pairs of inputs, 32 outputs). Each int32 holds the two int16 of a pair, as `pmaddwd` reads them.
    In the fastest form, each group of 64 outputs has four panels, which are its quarters.
    """
    scales: Floats
    """The quantisation scale of each output."""
    cross: Words
    """For each row of a Strassen operand, the term that Winograd's form must add: minus the sum of its a1 a2. See
    `tiles.py`. It is empty in the `fine` precision.
    """

    @property
    def is_fine(self) -> bool:
        return not len(self.cross)

    @property
    def inputs(self) -> int:
        return int(self.values.shape[1]) * (2 if self.is_fine else 4)


def pack_weights(weight: Floats, *, fine: bool = False, affine: Floats | None = None) -> list[Operands]:
    """Pack the weights of y = x @ weight.T, after multiplying their columns by affine[0] and adding affine[1].

    The inputs and the outputs are both padded to multiples of 64.
    """
    if len(weight) % GROUP:
        weight = np.pad(weight, ((0, -len(weight) % GROUP), (0, 0)))
    weight = pad_columns(weight, GROUP)
    outputs, inputs = weight.shape
    affine = identity_affine(inputs) if affine is None else affine
    block = FINE_BLOCK if fine else BLOCK
    packed = []
    for first in range(0, inputs, block):
        size = min(block, inputs - first)
        integers, scales = np.empty((outputs, size), np.int16), np.empty(outputs, np.float32)
        quantise(weight, first, affine, np.empty(size, np.float32), integers, scales, fine)
        if fine:
            panels = integers.view(np.int32).reshape(-1, PANEL, size // 2).swapaxes(1, 2).copy()
            packed.append(Operands(panels, scales, _NO_CROSS))
            continue
        quarters = (
            integers.reshape(-1, 2, PANEL, 2, size // 2).transpose(0, 3, 1, 2, 4).reshape(-1, 4, PANEL, size // 2)
        )
        quarters = np.ascontiguousarray(quarters)
        cross = np.empty((len(quarters), 7, PANEL), np.int32)
        _weight_cross_terms(quarters, np.empty((1, size // 2), np.int16), cross)
        panels = quarters.view(np.int32).reshape(-1, PANEL, size // 4).swapaxes(1, 2).copy()
        packed.append(Operands(panels, scales, cross))
    return packed


@functools.cache
def identity_affine(width: int) -> Floats:
    """Return the scales and the shifts that leave an input as it is."""
    return np.repeat(np.array([[1], [0]], np.float32), width, axis=1)


@subroutine
def _pack_tokens(x: Floats, first: int, affine: Floats, scratch: tuple[Floats, Shorts], packed: Any) -> None:
    """Quantise one block of x * affine[0] + affine[1], from column `first`, and pack it as Strassen's operands.

    `packed` receives the operands, (7, pairs of tokens, BLOCK / 2), each token's scale, and Winograd's cross terms.
    """
    rotated, pair_integers = scratch
    values, scales, cross = packed
    half = pair_integers.shape[1] // 2
    for pair in range((len(x) + 1) // 2):
        for side in range(2):  # if the count is odd, the last token is its own partner
            row = min(2 * pair + side, len(x) - 1)
            for j in range(first, first + 2 * half, LANES):
                prefetch(x, (row + 2, j))
            scales[2 * pair + side] = quantise_row(x, row, first, affine, rotated, pair_integers[side], _FASTEST)
        for j in range(0, half, LANES):
            a11, a12 = load(pair_integers, (0, j)), load(pair_integers, (0, half + j))
            a21, a22 = load(pair_integers, (1, j)), load(pair_integers, (1, half + j))
            store(values, (0, pair, j), a11 + a22)
            store(values, (1, pair, j), a21 + a22)
            store(values, (2, pair, j), a11)
            store(values, (3, pair, j), a22)
            store(values, (4, pair, j), a11 + a12)
            store(values, (5, pair, j), a21 - a11)
            store(values, (6, pair, j), a12 - a22)
        for product in range(7):
            cross[product, pair] = _cross_term(values[product], pair, half)


@kernel
def _cross_term(values: Shorts, row: int, count: int) -> np.int32:
    sums = cross_terms(load(values, (row, 0)), load(values, (row, LANES)))
    for j in range(2 * LANES, count, 2 * LANES):
        sums = sums + cross_terms(load(values, (row, j)), load(values, (row, j + LANES)))
    return np.int32(-integer_total(sums))


@kernel
def _weight_cross_terms(quarters: Shorts, operand: Shorts, out: Words) -> None:
    """Write the cross term of every row of the weights' operands. `operand` is scratch space for one row."""
    for group in range(len(quarters)):
        for p in range(7):
            one, other, sign = _WEIGHT_OPERANDS[p]
            for row in range(PANEL):
                for j in range(0, operand.shape[1], LANES):
                    added = load(quarters, (group, other, row, j)) * sign
                    store(operand, (0, j), load(quarters, (group, one, row, j)) + added)
                out[group, p, row] = _cross_term(operand, len(operand) - 1, operand.shape[1])


class Variant(NamedTuple):
    """One way to run the product. Variants differ in speed, and all give the same bits."""

    tile: Tile
    stripe: int
    """How many pairs of tokens pass over the weights together. At 5.4 kB a pair, they should fit in the L2 cache."""

    @property
    def name(self) -> str:
        return f"{self.tile.name}/{self.stripe}"


def multiply(
    program: Program,
    variant: Variant,
    x: Array,
    weights: Sequence[Operands],
    bias: Floats,
    out: Array,
    activation: int = IDENTITY,
    residual: Array | None = None,
    affine: Floats | None = None,
) -> None:
    """Set out = activation((x * affine[0] + affine[1]) @ weight.T + bias) + residual.

    All the arrays are as wide as the padded weights. The tokens are packed one stripe at a time, so that they are
    still in the processor's cache when they are multiplied.
    """
    if affine is None:
        affine = identity_affine(x.shape[1])
    inputs_fit = x.shape[1] == sum(w.inputs for w in weights) and affine.shape == (2, x.shape[1])
    outputs_fit = out.shape == (x.shape[0], len(bias)) and len(bias) == len(weights[0].scales)
    if not (inputs_fit and outputs_fit) or (residual is not None and residual.shape != out.shape):
        raise ValueError("the input, the weights, the bias and the output differ in shape")
    tile = variant.tile.for_fine() if weights[0].is_fine else variant.tile
    code, first = Code.of(tile), 0
    for w in weights:
        if first + w.inputs == x.shape[1]:  # only the last block applies the activation and adds the residual
            epilogue = bias, first == 0, activation, NO_RESIDUAL if residual is None else residual
        else:
            epilogue = bias, first == 0, IDENTITY, NO_RESIDUAL
        if w.is_fine:
            rows = 4 * variant.stripe
            scratch = program.scratch(
                ((w.inputs,), np.float32),
                ((rows, ROW_BYTES // 2), np.int16),
                ((rows,), np.float32),
                ((4 * tile.rows, PANEL), np.float32),
            )
            program.add(_fine_product, code, (x, first, affine), w[:2], epilogue, scratch, out)
        else:
            rows = (variant.stripe + tile.rows) | 1  # odd, so that the seven operands fall in different cache sets
            scratch = program.scratch(
                ((w.inputs,), np.float32),
                ((2, w.inputs), np.int16),
                ((7, rows, ROW_BYTES // 2), np.int16),
                ((2 * rows,), np.float32),
                ((7, rows), np.int32),
                ((BLOCK // 4, PANEL), np.int32),
                ((7, rows, PANEL), np.int32),
            )
            source = x, first, affine
            program.add(_strassen_product, code, variant.stripe, source, w, epilogue, scratch, out)
        first += w.inputs


@subroutine
def own_block(share: Share, tokens: int, unit: int, columns: int) -> tuple[int, int, int, int]:
    """Divide a product among the cores. Returns where a part's tokens start and stop, and then its `columns`.

    Many tokens are divided among all the parts, in multiples of `unit`. Few tokens give each core one part, with some
    of the columns.
    """
    part, parts = share
    cores = (parts + PARTS_PER_CORE - 1) // PARTS_PER_CORE
    down, across = min(parts, max(1, tokens // _LEAST_TOKENS)), 1
    if down >= cores:
        down -= down % cores
    else:
        while cores % down:
            down -= 1
        across = cores // down
    top, bottom = own_range((part // across, down), tokens, unit)
    left, right = own_range((part % across, across), columns, 1)
    return top, bottom, left, right


@kernel
def _strassen_product(
    share: Share,
    code: Code,
    stripe: int,
    source: Any,
    w: Any,
    epilogue: Epilogue,
    scratch: Any,
    out: Floats,
) -> None:
    """Add one block's product to `out`."""
    x, first, affine = source
    rotated, pair_integers, a, x_scales, x_cross, operand, sums = scratch
    b, w_scales, w_cross = w
    rows, size = len(code[0]), b.strides[0]
    start, stop, first_group, last_group = own_block(share, (len(x) + 1) // 2 * 2, 2 * rows, len(w_cross))
    pairs = (stop - start) // 2
    height = rows * -(-pairs // (max(1, -(-pairs // stripe)) * rows))  # stripes of one size, in whole tiles
    for top in range(start // 2, stop // 2, max(1, height)):
        count = min(height, stop // 2 - top)
        _pack_tokens(x[2 * top : 2 * (top + count)], first, affine, (rotated, pair_integers), (a, x_scales, x_cross))
        for group in range(first_group, last_group):
            following = pointer(b, (4 * group + 4, 0, 0))
            for p in range(7):
                quarters, (one, other, sign) = b[4 * group :], _WEIGHT_OPERANDS[p]
                panel = pointer(quarters, (one, 0, 0))
                if sign:
                    panel = pointer(operand, (0, 0))
                    for step in range(b.shape[1]):
                        for j in range(0, PANEL, LANES):
                            formed = add_pairs(
                                load(quarters, (one, step, j)), load(quarters, (other, step, j)), sign >> 1
                            )
                            store(operand, (step, j), formed)
                operands = pointer(a, (p, 0, 0)), panel, pointer(sums, (p, 0, 0))
                cross = pointer(x_cross, (p, 0)), pointer(w_cross, (group, p, 0))
                ahead = following + 4 * size * p // 7, following + 4 * size * (p + 1) // 7
                multiply_panel(code, (count, PANEL, size), operands, cross, ahead)
            _finish(sums, top, count, group, x_scales, w_scales, epilogue, out)


@kernel
def _fine_product(share: Share, code: Code, source: Any, w: Any, epilogue: Epilogue, scratch: Any, out: Floats) -> None:
    """Add one block's product to `out`, in the `fine` precision."""
    x, first, affine = source
    rotated, a, x_scales, sums = scratch
    b, w_scales = w
    residual, size = epilogue[3], b.strides[0]
    start, stop, first_panel, last_panel = own_block(share, len(x), len(code[0]), len(b))
    for top in range(start, stop, len(a)):
        count = min(len(a), stop - top)
        quantise(x[top : top + count], first, affine, rotated, a, x_scales, _FINE)
        for panel in range(first_panel, last_panel):
            left, weights = panel * PANEL, pointer(b, (panel, 0, 0))
            for row in range(0, count, len(sums)):  # so few rows that their sums stay in the L1 cache
                rows = min(len(sums), count - row)
                for i in range(top + row, top + row + rows):  # the hardware prefetcher misses this stride
                    for j in range(left, left + PANEL, LANES):
                        prefetch(out, (i, j))
                        if len(residual):
                            prefetch(residual, (i, j))
                operands = pointer(a, (row, 0)), weights, pointer(sums, (0, 0))
                ahead = weights + size, weights + 2 * size
                multiply_panel(code, (rows, PANEL, size), operands, (size, size), ahead)
                for i in range(rows):
                    for j in range(0, PANEL, LANES):
                        scaled = load(sums, (i, j)) * load(w_scales, (left + j,))
                        _emit(scaled, x_scales[row + i], epilogue, out, top + row + i, left + j)


@subroutine
def multiply_panel(code: Code, shape: Any, operands: Any, cross: Any, prefetched: Any) -> None:
    """Multiply some rows by a panel. `shape` has their number, the panel's columns in use, and its size in bytes.

    Meanwhile the memory between the two `prefetched` addresses is fetched, a little in each call of the tile.
    """
    (count, columns, size), (a, w, sums), (a_cross, w_cross) = shape, operands, cross
    addresses, width, calls_to_fetch = code
    fetched = size // calls_to_fetch
    ahead, last = prefetched[0], prefetched[1] - fetched
    for column in range(0, 4 * columns, 4 * width):
        for row in range(0, count, len(addresses)):
            left, right, result = a + row * ROW_BYTES, w + column, sums + row * STEP_BYTES + column
            arguments = left, right, w + size, ahead, result, a_cross + 4 * row, w_cross + column
            run_tile(addresses[min(len(addresses), count - row) - 1], arguments)
            ahead = min(ahead + fetched, last)


@subroutine
def _finish(
    sums: Words, top: int, count: int, group: int, x_scales: Floats, w_scales: Floats, epilogue: Epilogue, out: Floats
) -> None:
    """Combine Strassen's seven products into the four quarters of the result."""
    residual = epilogue[3]

    def emit(integers: Vector, row: int, column: int) -> None:
        _emit(to_floats(integers) * load(w_scales, (column,)), x_scales[row - 2 * top], epilogue, out, row, column)

    for pair in range(count):
        row = 2 * (top + pair)
        for j in range(group * GROUP, (group + 1) * GROUP, LANES):  # the hardware prefetcher misses this stride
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
def _emit(sums: Vector, scale: np.float32, epilogue: Epilogue, out: Floats, row: int, column: int) -> None:
    """Add sums * scale to the bias, or after the first block to the output so far. Then apply the epilogue."""
    bias, is_first, activation, residual = epilogue
    y = activate(fma(sums, scale, load(bias, (column,)) if is_first else load(out, (row, column))), activation)
    store(out, (row, column), y + load(residual, (row, column)) if len(residual) else y)
