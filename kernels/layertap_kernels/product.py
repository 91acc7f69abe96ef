"""The native back end's matrix product, in int16 or float32, with the bias, activation and residual folded in.

The inputs are taken one block at a time. In int16, a block goes through four steps:

1. `quantise.py` rounds the tokens and the weights to int16. The weights are rounded only once, in `pack_weights`.
2. Both are packed as the seven operands of one level of Strassen's method. Take the tokens in pairs, cut the block in
   half, and cut each group of 64 outputs in half. That makes a 2 by 2 product of matrices, which Strassen does with
   seven products instead of eight. In integers this is exact, so a token's result does not depend on its partner.
3. The assembly code of `tiles.py` multiplies the operands.
4. `_finish` combines the seven products, scales them back to float32, and adds them to the output.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .activations import IDENTITY, activate
from .arrays import Floats, Ints, aligned, pad_columns
from .jit import inlined, kernel
from .quantise import BLOCK, GROUP, quantise, quantise_row
from .simd import LANES, Vector, cross_terms, fma, integer_total, load, pointer, prefetch, store, to_floats
from .tiles import PANEL, ROW_BYTES, STEP_BYTES, Tile, addresses, run_tile

FLOAT_BLOCK = ROW_BYTES // 4
Shorts = NDArray[np.int16]
Words = NDArray[np.int32]

_NO_SCALES, _NO_CROSS = np.empty(0, np.float32), np.empty(0, np.int32)
_NO_RESIDUAL = np.empty((0, 0), np.float32)
Epilogue = tuple[Floats, bool, int, Floats]
"""What a block's last step needs: the bias, whether this is the first block, the activation and the residual."""


class Operands(NamedTuple):
    """The packed weights for one block of inputs."""

    values: NDArray[Any]
    """In int16, the shape is (groups of outputs, 7, pairs of inputs, 32 outputs, 2 inputs), as `pmaddwd` reads it.
    In float32, it is (panels of outputs, inputs, 32 outputs).
    """
    scales: Floats = _NO_SCALES
    """The quantisation scale of each output."""
    cross: Words = _NO_CROSS
    """For each row of an operand, the term that Winograd's form must add: minus the sum of its a1 a2. See
    `tiles.py`.
    """


def pack_weights(weight: Floats, block: int | None = BLOCK) -> list[Operands]:
    """Pack the weights of y = x @ weight.T, in int16 blocks of this size, or in float32 if `block` is None.

    The inputs and the outputs are both padded to multiples of 64.
    """
    if len(weight) % GROUP:
        weight = np.pad(weight, ((0, -len(weight) % GROUP), (0, 0)))
    weight = pad_columns(weight, GROUP)
    if block is None:
        panels = weight.reshape(-1, PANEL, weight.shape[1]).swapaxes(1, 2)
        return [Operands(panels[:, first : first + size].copy()) for first, size in _blocks(weight, FLOAT_BLOCK)]
    blocks = []
    for first, size in _blocks(weight, block):
        integers, scales = np.empty((len(weight), size), np.int16), np.empty(len(weight), np.float32)
        quantise(weight, first, identity_affine(weight.shape[1]), np.empty(size, np.float32), integers, scales)
        (b11, b12), (b21, b22) = integers.reshape(-1, 2, PANEL, 2, size // 2).transpose(3, 1, 0, 2, 4)
        seven = np.stack([b11 + b22, b11, b12 - b22, b21 - b11, b22, b11 + b12, b21 + b22], axis=1)
        seven = np.ascontiguousarray(seven)
        cross = np.empty(seven.shape[:3], np.int32)
        _cross_terms(seven.reshape(-1, size // 2), cross.reshape(-1))
        # Viewing each pair of inputs as one int32 keeps the pair together while the axes are swapped.
        values = seven.view(np.int32).swapaxes(2, 3).copy()[..., None].view(np.int16)
        blocks.append(Operands(values, scales, cross))
    return blocks


@functools.cache
def identity_affine(width: int) -> Floats:
    """Return the scales and the shifts that leave an input as it is."""
    return np.repeat(np.array([[1], [0]], np.float32), width, axis=1)


def _blocks(matrix: Floats, size: int) -> list[tuple[int, int]]:
    """Return the first column and the width of each block of a matrix's columns."""
    return [(first, min(size, matrix.shape[1] - first)) for first in range(0, matrix.shape[1], size)]


@kernel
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
            scales[2 * pair + side] = quantise_row(x, row, first, affine, rotated, pair_integers[side])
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
def _cross_terms(values: Shorts, out: Words) -> None:
    for row in range(len(values)):
        out[row] = _cross_term(values, row, values.shape[1])


class Variant(NamedTuple):
    """One way to run the product. Variants differ in speed, and all give the same bits."""

    tile: Tile
    stripe: int
    """How many pairs of tokens pass over the weights together. At 5.4 kB a pair, they should fit in the L2 cache."""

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
    """Set out = activation(x @ weight.T + bias) + residual. All the arrays are as wide as the padded weights.

    In int16, x * affine[0] + affine[1] is multiplied in place of x. It is packed one stripe at a time, so that it is
    still in the processor's cache when it is multiplied.
    """
    if affine is None:
        affine = identity_affine(x.shape[1])
    floats = weights[0].values.dtype == np.float32
    sizes = [w.values.shape[1] if floats else 4 * w.values.shape[2] for w in weights]
    outputs = len(weights[0].values) * (PANEL if floats else GROUP)
    inputs_fit = x.shape[1] == sum(sizes) and affine.shape == (2, x.shape[1])
    outputs_fit = out.shape == (len(x), outputs) and len(bias) == outputs
    if not (inputs_fit and outputs_fit) or (residual is not None and residual.shape != out.shape):
        raise ValueError("the input, the weights, the bias and the output differ in shape")
    tile = variant.tile.for_floats() if floats else variant.tile
    code = addresses(tile)
    rows = (variant.stripe + tile.rows) | 1  # odd, so that the seven operands fall in different cache sets
    values, sums = aligned((7, rows, BLOCK // 2), np.int16), aligned((7, rows, PANEL), np.int32)
    packed = values, np.empty(2 * rows, np.float32), np.empty((7, rows), np.int32)
    first = 0
    for w, size in zip(weights, sizes, strict=True):
        if first + size == x.shape[1]:  # only the last block applies the activation and adds the residual
            epilogue = bias, first == 0, activation, _NO_RESIDUAL if residual is None else residual
        else:
            epilogue = bias, first == 0, IDENTITY, _NO_RESIDUAL
        if floats:
            a, totals = (one.view(np.float32).reshape(7 * rows, -1)[: 2 * variant.stripe] for one in (values, sums))
            _float_product(code, tile.outputs, x, first, w.values, epilogue, a, totals, out)
        else:
            source = x, first, affine, (np.empty(size, np.float32), np.empty((2, size), np.int16))
            _int16_product(code, tile.outputs, variant.stripe, source, packed, tuple(w), epilogue, sums, out)
        first += size


@kernel
def _int16_product(
    code: Ints, width: int, stripe: int, source: Any, packed: Any, w: Any, epilogue: Epilogue, sums: Words, out: Floats
) -> None:
    """Add one block's product to `out`. `code` has the addresses of a tile that is `width` outputs wide."""
    x, first, affine, scratch = source
    a, x_scales, x_cross = packed
    b, w_scales, w_cross = w
    pairs, rows = (len(x) + 1) // 2, len(code)
    height = rows * -(-pairs // (max(1, -(-pairs // stripe)) * rows))  # stripes of one size, in whole tiles
    for top in range(0, pairs, max(1, height)):
        count = min(height, pairs - top)
        _pack_tokens(x[2 * top : 2 * (top + count)], first, affine, scratch, packed)
        for group in range(len(b)):
            for p in range(7):
                operands = pointer(a, (p, 0, 0)), pointer(b, (group, p, 0, 0, 0)), pointer(sums, (p, 0, 0))
                cross = pointer(x_cross, (p, 0)), pointer(w_cross, (group, p, 0))
                _multiply_panel(code, width, count, b.strides[1], operands, cross)
            _finish(sums, top, count, group, x_scales, w_scales, epilogue, out)


@kernel
def _float_product(
    code: Ints, width: int, x: Floats, first: int, b: Floats, epilogue: Epilogue, a: Floats, sums: Floats, out: Floats
) -> None:
    """Add one block's product to `out`, in float32. `a` and `sums` are scratch space."""
    for top in range(0, len(x), len(a)):
        count = min(len(a), len(x) - top)
        for row in range(count):
            for j in range(0, b.shape[1], LANES):
                store(a, (row, j), load(x, (top + row, first + j)))
        for panel in range(len(b)):
            operands = pointer(a, (0, 0)), pointer(b, (panel, 0, 0)), pointer(sums, (0, 0))
            _multiply_panel(code, width, count, b.strides[0], operands, (0, 0))
            for row in range(count):
                for j in range(0, PANEL, LANES):
                    before = _running_total(epilogue, out, top + row, panel * PANEL + j)
                    _store_result(before + load(sums, (row, j)), epilogue, out, top + row, panel * PANEL + j)


@kernel
def _multiply_panel(code: Ints, width: int, count: int, size: int, operands: Any, cross: Any) -> None:
    """Multiply `count` rows by a panel of weights of `size` bytes, while prefetching the panel that follows it."""
    (a, w, sums), (a_cross, w_cross) = operands, cross
    ahead, last = w + size, w + 2 * size - size // 2  # each call of a tile prefetches half a panel
    for column in range(0, STEP_BYTES, 4 * width):
        for row in range(0, count, len(code)):
            left, right, result = a + row * ROW_BYTES, w + column, sums + row * STEP_BYTES + column
            arguments = left, right, w + size, ahead, result, a_cross + 4 * row, w_cross + column
            run_tile(code[min(len(code), count - row) - 1], arguments)
            ahead = min(ahead + size // 2, last)


@kernel
def _finish(
    sums: Words, top: int, count: int, group: int, x_scales: Floats, w_scales: Floats, epilogue: Epilogue, out: Floats
) -> None:
    """Combine Strassen's seven products into the four quarters of the result."""
    residual = epilogue[3]

    def emit(integers: Vector, row: int, column: int) -> None:
        scaled = to_floats(integers) * load(w_scales, (column,))
        _store_result(
            fma(scaled, x_scales[row - 2 * top], _running_total(epilogue, out, row, column)), epilogue, out, row, column
        )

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
def _running_total(epilogue: Epilogue, out: Floats, row: int, column: int) -> Vector:
    """Return what a block's product is added to: the bias for the first block, and the output so far for the others."""
    return load(epilogue[0], (column,)) if epilogue[1] else load(out, (row, column))


@inlined
def _store_result(y: Vector, epilogue: Epilogue, out: Floats, row: int, column: int) -> None:
    y, residual = activate(y, epilogue[2]), epilogue[3]
    store(out, (row, column), y + load(residual, (row, column)) if len(residual) else y)
