"""Steps that move whole rows of tokens: looking up embeddings, copying rows, and adding, scaling or editing them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Floats, Ints
from .float_product import load_weights, weights_source
from .jit import kernel
from .program import Array, Program, Share, own_range, strided
from .simd import LANES, fma, load, splat, store, total

_NO_ROWS = np.empty(0, np.int64)


def embed(program: Program, table: NDArray[Any], ids: Array, out: Array, *, added: bool, clip: bool = False) -> None:
    """Set out = table[ids], or add it to `out`. With `clip`, an id past the table gets its last row.

    The table is `readable`, and `out` may be wider. Its further columns are taken as zeros.
    """
    if ids.shape[0] != out.shape[0] or table.shape[1] > out.shape[1] or out.shape[1] % LANES:
        raise ValueError("the table, the ids and the output differ in shape")
    program.add(_embed, weights_source(table), table.shape[1], ids, added, clip, out)


@kernel
def _embed(share: Share, table: Any, width: int, ids: Ints, added: bool, clip: bool, out: Floats) -> None:
    rows = len(table[0])
    for i in range(*own_range(share, len(out), 1)):
        row = min(ids[i], rows - 1) if clip else ids[i]
        if not 0 <= row < rows:
            raise IndexError
        for j in range(0, out.shape[1], LANES):
            values = load_weights(table, row, j) if j < width else splat(0)
            store(out, (i, j), load(out, (i, j)) + values if added else values)


def scale_rows(program: Program, x: Array, factors: Array) -> None:
    """Multiply each row by its factor, in place."""
    if x.shape[:1] != factors.shape or x.shape[1] % LANES:
        raise ValueError("the rows and the factors differ in shape")
    program.add(_scale_rows, x, factors)


@kernel
def _scale_rows(share: Share, x: Floats, factors: Floats) -> None:
    for i in range(*own_range(share, len(x), 1)):
        for j in range(0, x.shape[1], LANES):
            store(x, (i, j), load(x, (i, j)) * factors[i])


def edit_rows(program: Program, x: Array, removed: Floats, added: Floats, out: Array) -> None:
    """Set each row of `out` to x - (x . removed) removed + added."""
    if x.shape != out.shape or not x.shape[1] == len(removed) == len(added) or x.shape[1] % LANES:
        raise ValueError("the rows, the directions and the output differ in shape")
    program.add(_edit_rows, x, removed, added, out)


@kernel
def _edit_rows(share: Share, x: Floats, removed: Floats, added: Floats, out: Floats) -> None:
    for i in range(*own_range(share, len(x), 1)):
        products = splat(0)
        for j in range(0, x.shape[1], LANES):
            products = fma(load(x, (i, j)), load(removed, (j,)), products)
        along = total(products)
        for j in range(0, x.shape[1], LANES):
            store(out, (i, j), fma(load(removed, (j,)), -along, load(x, (i, j))) + load(added, (j,)))


def copy_rows(
    program: Program, x: Array, out: Array, *, sources: Array | None = None, targets: Array | None = None
) -> None:
    """Set out[targets] = x[sources]. Either may be left out, and then stands for every row."""
    counts = (x if sources is None else sources).shape[0], (out if targets is None else targets).shape[0]
    if counts[0] != counts[1] or x.shape[1] != out.shape[1] or out.shape[1] % LANES:
        raise ValueError("the rows and their numbers differ in shape")
    indices = (_NO_ROWS if rows is None else rows for rows in (sources, targets))
    program.add(_copy_rows, strided(x), *indices, strided(out), sources is None, targets is None)


@kernel
def _copy_rows(
    share: Share, x: Floats, sources: Ints, targets: Ints, out: Floats, all_sources: bool, all_targets: bool
) -> None:
    for i in range(*own_range(share, len(x) if all_sources else len(sources), 1)):
        source, target = i if all_sources else sources[i], i if all_targets else targets[i]
        if not (0 <= source < len(x) and 0 <= target < len(out)):
            raise IndexError
        for j in range(0, out.shape[1], LANES):
            store(out, (target, j), load(x, (source, j)))


def scale_and_add(program: Program, x: Array, factors: Floats, y: Array | None, out: Array) -> None:
    """Set out = x * factors + y, with one factor for each column."""
    if x.shape != out.shape or (y is not None and y.shape != out.shape) or len(factors) != out.shape[1]:
        raise ValueError("the rows, the factors and the output differ in shape")
    program.add(_scale_and_add, x, factors, np.empty((0, 0), np.float32) if y is None else y, out)


@kernel
def _scale_and_add(share: Share, x: Floats, factors: Floats, y: Floats, out: Floats) -> None:
    for i in range(*own_range(share, len(out), 1)):
        for j in range(0, out.shape[1], LANES):
            scaled = load(x, (i, j)) * load(factors, (j,))
            store(out, (i, j), scaled + load(y, (i, j)) if len(y) else scaled)


def measure_lengths(program: Program, x: Array, out: Array) -> None:
    """Set `out` to the norm of each row of `x`."""
    if x.shape[:1] != out.shape or x.shape[1] % LANES:
        raise ValueError("the rows and the output differ in shape")
    program.add(_measure_lengths, x, out)


@kernel
def _measure_lengths(share: Share, x: Floats, out: Floats) -> None:
    for i in range(*own_range(share, len(x), 1)):
        squares = splat(0)
        for j in range(0, x.shape[1], LANES):
            squares = fma(load(x, (i, j)), load(x, (i, j)), squares)
        out[i] = np.sqrt(total(squares))
