"""Lay out the two sides of a product for the tiles, a block of inputs at a time.

In int16 those are the seven operands of one level of Strassen's method. Take tokens in pairs, cut each block of inputs
in half, and cut each group of 64 outputs in half. That makes a 2 by 2 product of matrices, which Strassen does with
seven products instead of eight. In integers this is exact, so a token's result does not depend on its partner.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .arrays import Floats
from .buffers import pad_columns
from .jit import kernel
from .quantise import BLOCK, GROUP, quantise, quantise_row
from .simd import LANES, cross_terms, integer_total, load, prefetch, store
from .tiles import PANEL, ROW_BYTES

FLOAT_BLOCK = ROW_BYTES // 4
Shorts = NDArray[np.int16]
Words = NDArray[np.int32]

_NO_SCALES, _NO_CROSS = np.empty(0, np.float32), np.empty(0, np.int32)


class Operands(NamedTuple):
    """The weights for one block of inputs."""

    values: NDArray[Any]
    """In int16: (groups of outputs, 7, pairs of inputs, 32 outputs, 2 inputs), as `pmaddwd` reads them.
    In float32: (panels of outputs, inputs, 32 outputs).
    """
    scales: Floats = _NO_SCALES
    """For each output."""
    cross: Words = _NO_CROSS
    """For each row of an operand, what Winograd's form must add: minus the sum of its a1 a2."""


def pack_weights(weight: Floats, block: int | None = BLOCK) -> list[Operands]:
    """For y = x @ weight.T, in int16 blocks of this size, or in float32. Both sides are padded to multiples of 64."""
    weight = pad_columns(np.pad(weight, ((0, -len(weight) % GROUP), (0, 0))) if len(weight) % GROUP else weight, GROUP)
    if block is None:
        panels = weight.reshape(-1, PANEL, weight.shape[1]).swapaxes(1, 2)
        return [Operands(panels[:, first : first + size].copy()) for first, size in _blocks(weight, FLOAT_BLOCK)]
    blocks = []
    for first, size in _blocks(weight, block):
        integers, scales = np.empty((len(weight), size), np.int16), np.empty(len(weight), np.float32)
        quantise(weight, first, identity(weight.shape[1]), np.empty(size, np.float32), integers, scales)
        (b11, b12), (b21, b22) = integers.reshape(-1, 2, PANEL, 2, size // 2).transpose(3, 1, 0, 2, 4)
        seven = np.stack([b11 + b22, b11, b12 - b22, b21 - b11, b22, b11 + b12, b21 + b22], axis=1)
        seven = np.ascontiguousarray(seven)
        _crosses(seven.reshape(-1, size // 2), (cross := np.empty(seven.shape[:3], np.int32)).reshape(-1))
        blocks.append(Operands(seven.view(np.int32).swapaxes(2, 3).copy()[..., None].view(np.int16), scales, cross))
    return blocks


@functools.cache
def identity(width: int) -> Floats:
    return np.repeat(np.array([[1], [0]], np.float32), width, axis=1)


def _blocks(matrix: Floats, size: int) -> list[tuple[int, int]]:
    """The first column and the width of each."""
    return [(first, min(size, matrix.shape[1] - first)) for first in range(0, matrix.shape[1], size)]


@kernel
def pack_tokens(x: Floats, first: int, affine: Floats, scratch: tuple[Floats, Shorts], packed: Any) -> None:
    """x * affine[0] + affine[1], from column `first`. The operands are (7, pairs of tokens, BLOCK / 2)."""
    (rotated, two), (values, scales, cross) = scratch, packed
    half = two.shape[1] // 2
    for pair in range((len(x) + 1) // 2):
        for side in range(2):  # an odd token out is its own partner
            row = min(2 * pair + side, len(x) - 1)
            for j in range(first, first + 2 * half, LANES):
                prefetch(x, (row + 2, j))
            scales[2 * pair + side] = quantise_row(x, row, first, affine, rotated, two[side])
        for j in range(0, half, LANES):
            a11, a12 = load(two, (0, j)), load(two, (0, half + j))
            a21, a22 = load(two, (1, j)), load(two, (1, half + j))
            store(values, (0, pair, j), a11 + a22)
            store(values, (1, pair, j), a21 + a22)
            store(values, (2, pair, j), a11)
            store(values, (3, pair, j), a22)
            store(values, (4, pair, j), a11 + a12)
            store(values, (5, pair, j), a21 - a11)
            store(values, (6, pair, j), a12 - a22)
        for product in range(7):
            cross[product, pair] = _cross(values[product], pair, half)


@kernel
def _cross(values: Shorts, row: int, count: int) -> np.int32:
    sums = cross_terms(load(values, (row, 0)), load(values, (row, LANES)))
    for j in range(2 * LANES, count, 2 * LANES):
        sums = sums + cross_terms(load(values, (row, j)), load(values, (row, j + LANES)))
    return np.int32(-integer_total(sums))


@kernel
def _crosses(values: Shorts, out: Words) -> None:
    for row in range(len(values)):
        out[row] = _cross(values, row, values.shape[1])
