"""Read any rows of a store, in any order, as features."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from layertap.views.choices import Combine, Join
from layertap.views.view import Scaling, View
from layertap_engine.config.choices import check_choice
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Floats, Ints, Stored
from layertap_kernels.featurize import Recipe, featurize
from layertap_kernels.moments import Moments
from layertap_kernels.ragged import offsets_of, ranges

BLOCK_VALUES = 1 << 20
WINDOW_BYTES = 64 << 20
_RUNS, _FEW_ROWS = 64, 16
_KEPT_BYTES, _SCATTERED_BYTES = 64 << 20, 1 << 30
_MOST_MAPS = 16_384  # Linux allows a process 65,530 maps


def recipe_for(
    view: View,
    layers: Sequence[int],
    scaling: Scaling,
    combine: Combine = "concat",
    join: Join = "concat",
    weights: Sequence[float] | None = None,
) -> Recipe:
    check_choice("combine", combine, Combine)
    check_choice("join", join, Join)
    factors = np.ones(len(layers)) if weights is None else np.array(weights, np.float64)
    if factors.shape != (len(layers),) or not np.isfinite(factors).all():
        raise InputError(
            f"There are {len(layers)} layers, and the weights are {weights!r:.80}. Give a number for each."
        )
    if combine == "mean":
        if not factors.sum():
            raise InputError('The weights add up to zero, so they give no mean. Use combine="sum".')
        factors /= factors.sum()
    shift, scale = np.zeros((len(layers), view.width)), np.ones((len(layers), view.width))
    before = tuple(scaling[layer] for layer in layers if scaling and scaling[layer].mixes)
    for place, layer in enumerate(layers if scaling and not before else ()):
        shift[place], scale[place] = scaling[layer].shift, scaling[layer].scale
    scale *= factors[:, None]
    return Recipe(shift.astype(np.float32), scale.astype(np.float32), combine != "concat", join, before=before)


class Gatherer:
    """Call it with (examples, sides) row numbers of the whole store. It has no lock, so forks may share it."""

    def __init__(self, view: View, layers: Sequence[int], recipe: Recipe, *, scattered: bool = False) -> None:
        """Expect `scattered` reads, and pieces stay open for the next one. Otherwise only the last few do."""
        view.require_vectors()
        self.view, self.layers, self.recipe = view, tuple(layers), recipe
        self._pieces = view.whole.pieces
        self._starts = offsets_of([piece.rows for piece in self._pieces])
        self._open: dict[int, list[Stored]] = {}
        self._reads: Counter[int] = Counter()
        """How many rows of each piece have been asked for."""
        # What is decoded or fetched takes memory.
        self._mapped = mapped = view.contents.manifest.file_format == "arrow" and view.contents.requests == 1
        columns = sum(view.contents.manifest.columns.values()) if mapped else view.width * len(layers)
        budget = _SCATTERED_BYTES if scattered else _KEPT_BYTES
        fitting = budget // (4 * columns * max(1, *(piece.rows for piece in self._pieces)))
        self._keep = _MOST_MAPS if scattered and mapped else min(max(2, fitting), _MOST_MAPS if scattered else 64)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": {}}

    def following(self, recipe: Recipe) -> "Gatherer":
        return Gatherer(self.view, self.layers, recipe)

    def __call__(self, rows: Ints, threads: int = 1) -> Floats:
        out = np.empty((len(rows), self.recipe.width(rows.shape[1])), np.float32)
        if not self.recipe.before:
            self._fill(out, rows, self.recipe, slice(None), threads)
            return out
        for block in blocks(len(rows), self.view.width * rows.shape[1]):
            sources = [self._transformed(side, threads) for side in rows[block].T]
            places = np.arange(len(sources[0][0]))
            featurize(sources, np.column_stack([places] * len(sources)), self.recipe, out[block], places)
        return out

    def vectors(self, rows: Ints) -> Floats:
        """For examples of one row each."""
        return self(rows[:, None])

    def _transformed(self, rows: Ints, threads: int) -> list[Floats]:
        """Each layer of these rows, after `recipe.before`."""
        ones = np.ones((1, self.view.width), np.float32)
        layers = [np.empty((len(rows), self.view.width), np.float32) for _ in self.layers]
        for place, (values, affine) in enumerate(zip(layers, self.recipe.before, strict=True)):
            self._fill(values, rows[:, None], Recipe(0 * ones, ones), slice(place, place + 1), threads)
            affine.apply(values, values)
        return layers

    def _fill(self, out: Floats, rows: Ints, recipe: Recipe, layers: slice, threads: int) -> None:
        pieces = np.searchsorted(self._starts, rows, "right") - 1
        keys = pieces[:, 0] * len(self._pieces) + pieces[:, -1]
        order = np.argsort(keys, kind="stable")
        bounds = np.flatnonzero(np.diff(keys[order], prepend=-1, append=-1)) if len(rows) else ()

        def fill(places: Ints) -> None:
            own = rows[places] - self._starts[sides := pieces[places[0]]]
            sources = [self._layers_of(piece, used)[layers] for piece, used in zip(sides, own.T, strict=True)]
            featurize(sources, own, recipe, out, places)

        groups = [order[start:stop] for start, stop in pairwise(bounds)]
        if threads > 1 and len(groups) > 1:
            with ThreadPoolExecutor(threads, "layertap-gather") as pool:
                list(pool.map(fill, groups))
        else:
            list(map(fill, groups))

    def _layers_of(self, piece: int, used: Ints) -> list[Stored]:
        """Checking a whole piece would read it all from the disk, so its first few rows are checked one by one."""
        if (layers := self._open.pop(piece, None)) is None:
            read = partial(self.view.contents.arrays, self._pieces[piece], list(map(self.view.column, self.layers)))
            self._reads[piece] += len(used)
            if self._mapped and self._reads[piece] <= _FEW_ROWS:
                return read(used=used)
            layers = read()
        self._open[piece] = layers
        for stale in list(self._open)[: -self._keep] if len(self._open) > self._keep else ():
            self._open.pop(stale, None)
        return layers


def measure(gather: Callable[[Ints], Floats], rows: Ints, width: int) -> Moments:
    return sum((Moments.of(gather(rows[block])) for block in blocks(len(rows), width)), Moments.empty(width))


def blocks(count: int, width: int) -> list[slice]:
    """Some examples at a time, in order."""
    size = max(1, BLOCK_VALUES // width)
    return [slice(start, start + size) for start in range(0, count, size)]


def shuffled_windows(count: int, width: int, size: int, chance: np.random.Generator) -> Iterator[Ints]:
    """Every example's number once, in windows that fit in memory and hold whole batches of `size`.

    A window is a shuffle of some runs of neighbours, taken from all over. So the disk is read in long stretches.
    """
    window = size * math.ceil(WINDOW_BYTES / (4 * width * size))
    starts = chance.permutation(np.arange(0, count, run := max(1, window // _RUNS)))
    order = ranges(starts, np.minimum(run, count - starts))
    return (chance.permutation(order[start : start + window]) for start in range(0, count, window))
