"""Lay out the two sides of the int16 product, as the seven operands of one level of Strassen's method.

Take tokens in pairs, cut each block of inputs in half, and cut each group of 64 outputs in half. That makes a 2 by 2
product of matrices, which Strassen does with seven products instead of eight. In integers this is exact, so a token's
result does not depend on its partner.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .arrays import Floats
from .buffers import aligned, pad_columns
from .jit import kernel
from .quantise import BLOCK, GROUP, quantise, quantise_row
from .simd import LANES, load, store

HALF = BLOCK // 2
Shorts = NDArray[np.int16]
Words = NDArray[np.int32]


@dataclass(frozen=True)
class Operands:
    """One block of inputs, of either side."""

    values: Shorts
    """Tokens: (7, pairs of tokens, HALF), of which the first `inputs / 2` are used.

    Weights: (groups of outputs, 7, 2 panels, pairs of inputs, 16 outputs, 2 inputs), as `pmaddwd` reads them.
    """
    scales: Floats
    """For each token, or each output."""
    cross: Words
    """The dot product of each operand's first half with its second, which Winograd's form must take away."""
    inputs: int


def pack_weights(weight: Floats) -> list[Operands]:
    """For y = x @ weight.T. Both of its sides are padded with zeros to multiples of 64."""
    weight = pad_columns(np.pad(weight, ((0, -len(weight) % GROUP), (0, 0))), GROUP)
    blocks = []
    for first in range(0, weight.shape[1], BLOCK):
        size = min(BLOCK, weight.shape[1] - first)
        integers, scales = np.empty((len(weight), size), np.int16), np.empty(len(weight), np.float32)
        quantise(weight, first, np.empty(size, np.float32), integers, scales)
        (b11, b12), (b21, b22) = integers.reshape(-1, 2, GROUP // 2, 2, size // 2).transpose(3, 1, 0, 2, 4)
        seven = np.stack([b11 + b22, b11, b12 - b22, b21 - b11, b22, b11 + b12, b21 + b22], axis=1)
        cross = np.einsum("...k,...k", *np.split(seven, 2, axis=-1), dtype=np.int32)
        pairs = np.ascontiguousarray(seven).view(np.int32).reshape(-1, 7, 2, LANES, size // 4).swapaxes(3, 4)
        values = np.ascontiguousarray(pairs)[..., None].view(np.int16)
        blocks.append(Operands(values, scales, np.ascontiguousarray(cross), size))
    return blocks


def pack_tokens(x: Floats) -> list[Operands]:
    """x must be a multiple of 64 wide. Rows of zeros fill it up to a multiple of four."""
    if x.shape[1] % GROUP:
        raise ValueError("the rows are not padded to a multiple of 64")
    pairs, blocks = 2 * -(-len(x) // 4), []
    for first in range(0, x.shape[1], BLOCK):
        size = min(BLOCK, x.shape[1] - first)
        block = Operands(
            aligned((7, pairs, HALF), np.int16), np.empty(2 * pairs, np.float32), np.empty((7, pairs), np.int32), size
        )
        _pack(
            x, first, np.empty(size, np.float32), np.empty((2, size), np.int16), block.values, block.scales, block.cross
        )
        blocks.append(block)
    return blocks


@kernel
def _pack(x: Floats, first: int, rotated: Floats, two: Shorts, values: Shorts, scales: Floats, cross: Words) -> None:
    half = two.shape[1] // 2
    for pair in range(values.shape[1]):
        for side in range(2):
            if 2 * pair + side < len(x):
                scales[2 * pair + side] = quantise_row(x, 2 * pair + side, first, rotated, two[side])
            else:
                for j in range(2 * half):
                    two[side, j] = 0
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
            cross[product, pair] = _dot(values[product, pair, : half // 2], values[product, pair, half // 2 : half])


@kernel
def _dot(a: Shorts, b: Shorts) -> np.int32:
    """Modulo 2**32."""
    result = np.int32(0)
    for j in range(len(a)):
        result = np.int32(result + np.int32(a[j]) * np.int32(b[j]))
    return result
