"""The native back end's matrix product in float32. It reads the weights where they lie in the checkpoint.

The tiles of `tiles.py` take one operand by rows, and the other as panels of 32 columns. Here the weights are the rows
and the tokens are the columns. So the weights need no packing and no second copy, and a few tokens cost little more
than reading the weights once. Every sum has a fixed order, so a token's result does not depend on the others.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .activations import IDENTITY, activate
from .arrays import BFLOAT16, Bytes, Floats, pad_columns, to_float32
from .jit import inlined, kernel, subroutine
from .product import NO_RESIDUAL, multiply_panel, own_block
from .program import Array, Program, Share
from .simd import LANES, Vector, bfloat16s_at, float16s_at, float32s_at, load, pointer, splat, store, transpose
from .tiles import PANEL, ROW_BYTES, STEP_BYTES, Code, Tile

_TYPES = np.dtype(np.float32), np.dtype(np.float16), BFLOAT16
_BLOCK = ROW_BYTES // 4
"""How many inputs a tile takes at once."""
_ROWS = 48
"""How many rows of the weights are in hand at once. It is a multiple of 16 and of every tile's height."""
_STRIPE_PANELS = 8


def readable(weight: NDArray[Any]) -> NDArray[Any]:
    """Return weights in a form that `multiply_floats` reads directly. Most have it already, and are not copied."""
    if weight.dtype in _TYPES and weight.flags.c_contiguous and weight.shape[1] % LANES == 0:
        return weight
    return pad_columns(to_float32(weight), LANES)


def weights_source(weight: NDArray[Any]) -> tuple[Bytes, int]:
    """Return weights as `load_weights` takes them: the bytes of each row, and a number for their type."""
    weight = readable(weight)
    return weight.view(np.uint8), _TYPES.index(weight.dtype)


@inlined
def load_weights(source: Any, row: int, column: int) -> Vector:
    """Load 16 weights as float32."""
    stored, kind = source
    if kind == 0:
        return float32s_at(pointer(stored, (row, 4 * column)))
    place = pointer(stored, (row, 2 * column))
    return float16s_at(place) if kind == 1 else bfloat16s_at(place)


def multiply_floats(
    program: Program,
    tile: Tile,
    x: Array,
    weight: NDArray[Any],
    bias: Floats,
    out: Array,
    left: int = 0,
    activation: int = IDENTITY,
    residual: Array | None = None,
) -> None:
    """Set out[:, left : left + len(bias)] = activation(x @ weight.T + bias) + residual.

    `x` may be wider than the weights. `bias` is padded with zeros to a multiple of 16, and so is the result.
    """
    weight = readable(weight)
    outputs_fit = (
        len(weight) <= len(bias) <= out.shape[1] - left and len(bias) % LANES == 0 and x.shape[0] == out.shape[0]
    )
    if weight.shape[1] > x.shape[1] or not outputs_fit or (residual is not None and residual.shape != out.shape):
        raise ValueError("the input, the weights, the bias and the output differ in shape")
    tiles = Code.of(tile.for_floats()), Code.of(tile.for_floats(LANES))
    panels = _STRIPE_PANELS
    shapes = (panels, weight.shape[1], PANEL), (panels, _ROWS, PANEL), (_ROWS, _BLOCK), (_ROWS, PANEL), (LANES, LANES)
    scratch = program.scratch(*((shape, np.float32) for shape in shapes))
    epilogue = bias, activation, NO_RESIDUAL if residual is None else residual
    program.add(_multiply, tiles, x, weights_source(weight), epilogue, scratch, out, left)


@kernel
def _multiply(
    share: Share, tiles: Any, x: Floats, source: Any, epilogue: Any, scratch: Any, out: Floats, left: int
) -> None:
    columns, totals, rows, sums, square = scratch
    bias, activation, residual = epilogue
    start, stop, first_group, last_group = own_block(share, len(x), PANEL, -(-len(bias) // _ROWS))
    for top in range(start, stop if first_group < last_group else start, len(columns) * PANEL):
        tokens = min(len(columns) * PANEL, stop - top)
        for token in range(0, tokens, LANES):
            for j in range(0, columns.shape[1], LANES):
                for i in range(LANES):  # the last token fills any lanes that are left over
                    store(square, (i, 0), load(x, (min(top + token + i, len(x) - 1), j)))
                transpose(square, (0, 0), columns[token // PANEL], (j, token % PANEL))
        for first in range(first_group * _ROWS, last_group * _ROWS, _ROWS):
            count = min(_ROWS, len(bias) - first)
            _multiply_rows(tiles, source, first, count, tokens, columns, rows, sums, totals)
            for token in range(0, tokens, LANES):
                for j in range(0, count, LANES):
                    transpose(totals[token // PANEL], (j, token % PANEL), square, (0, 0))
                    for i in range(min(LANES, tokens - token)):
                        place = top + token + i, left + first + j
                        y = activate(load(square, (i, 0)) + load(bias, (first + j,)), activation)
                        store(out, place, y + load(residual, place) if len(residual) else y)


@subroutine
def _multiply_rows(
    tiles: tuple[Code, Code],
    source: Any,
    first: int,
    count: int,
    tokens: int,
    columns: Floats,
    rows: Floats,
    sums: Floats,
    totals: Floats,
) -> None:
    """Set `totals` to the product of `count` rows of the weights, from row `first`, with the tokens' `columns`."""
    stored, inputs = source[0], columns.shape[1]
    item, following = stored.shape[1] // inputs, pointer(stored, (first + _ROWS, 0))
    for start in range(0, inputs, _BLOCK):
        size = min(_BLOCK, inputs - start)
        for i in range(count):
            for j in range(0, size, LANES):
                is_weight = first + i < len(stored)
                store(rows, (i, j), load_weights(source, first + i, start + j) if is_weight else splat(0))
        ahead = following + _ROWS * item * start, following + _ROWS * item * (start + size)
        for panel in range(-(-tokens // PANEL)):
            lanes = PANEL if tokens - panel * PANEL > LANES else LANES
            code = tiles[0] if lanes == PANEL else tiles[1]
            operands = pointer(rows, (0, 0)), pointer(columns, (panel, start, 0)), pointer(sums, (0, 0))
            multiply_panel(code, (count, lanes, size * STEP_BYTES), operands, (size, size), ahead)
            for i in range(count):
                for j in range(0, lanes, LANES):
                    before = load(totals, (panel, i, j)) if start else splat(0)
                    store(totals, (panel, i, j), before + load(sums, (i, j)))
