"""Gather any rows of a store, in any order, and turn their vectors into features."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from layertap.views.choices import Combine, Join
from layertap.views.reader import StoredRows, VectorReader
from layertap.views.view import Scaling, View
from layertap_engine.config.choices import check_choice
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.featurize import FeatureRecipe, featurize
from layertap_kernels.moments import Moments
from layertap_kernels.ragged import owners

BLOCK_VALUES = 1 << 20
"""Features are processed about this many values at a time."""
_READ_VALUES = 1 << 22
"""A `Gatherer` holds about this many stored values at a time."""


def recipe_for(
    view: View,
    layers: Sequence[int],
    scaling: Scaling,
    combine: Combine = "concat",
    join: Join = "concat",
    weights: Sequence[float] | None = None,
) -> FeatureRecipe:
    """Describe to the kernel how to transform the `layers`, weight and combine them, and join the rows of a pair."""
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
    transforms = [scaling[layer] for layer in layers] if scaling else []
    shift, scale = np.zeros((len(layers), view.width)), np.ones((len(layers), view.width))
    # The kernel can shift and scale each dimension. A transform that mixes dimensions is applied before it.
    before = tuple(transform for transform in transforms if transform.mixes)
    if not before:
        for index, transform in enumerate(transforms):
            shift[index], scale[index] = transform.shift, transform.scale
    scale *= factors[:, None]
    return FeatureRecipe(shift.astype(np.float32), scale.astype(np.float32), combine != "concat", join, before=before)


class Gatherer:
    """Makes features from some `layers` of a store, by a `recipe`. Threads and forked processes may share it.

    Give `scattered` if successive calls will jump about the store, so that more of the store is kept open.
    """

    def __init__(self, view: View, layers: Sequence[int], recipe: FeatureRecipe, *, scattered: bool = False) -> None:
        view.require_vectors()
        self.view, self.layers, self.recipe = view, tuple(layers), recipe
        columns = [view.column(layer) for layer in layers]
        self._reader = VectorReader(view.contents, columns, cache="large" if scattered else "small")

    def following(self, recipe: FeatureRecipe) -> "Gatherer":
        """Return a gatherer of the same layers that follows another `recipe`."""
        return Gatherer(self.view, self.layers, recipe)

    def __call__(self, rows: Ints, threads: int = 1) -> Floats:
        """Return the features of some examples. `rows` is (examples, 1 or 2), as numbered in the whole store."""
        out = np.empty((len(rows), self.recipe.width(rows.shape[1])), np.float32)
        in_store_order = np.argsort(rows[:, 0], kind="stable")
        threads = min(threads, out.size // _READ_VALUES)
        if threads <= 1:
            self._fill(out, rows, in_store_order)
            return out
        # Each thread has a gatherer of its own, so that none evicts from the cache what another is using.
        with ThreadPoolExecutor(threads, "layertap-gather") as pool:
            shares = np.array_split(in_store_order, threads)
            list(pool.map(lambda share: self.following(self.recipe)._fill(out, rows, share), shares))
        return out

    def vectors(self, rows: Ints) -> Floats:
        """Return the features of examples that are one row each."""
        return self(rows[:, None])

    def _fill(self, out: Floats, rows: Ints, examples: Ints) -> None:
        """Write the features of some of the `examples` into their rows of `out`, a block at a time."""
        size = max(1, _READ_VALUES // (rows.shape[1] * len(self.layers) * self.view.width))
        for start in range(0, len(examples), size):
            block = examples[start : start + size]
            self._fill_block(out, rows[block], block)

    def _fill_block(self, out: Floats, rows: Ints, examples: Ints) -> None:
        """Read the `rows` of one block of `examples`, and write their features into `out`."""
        distinct, inverse = np.unique(rows.ravel(), return_inverse=True)
        inverse = inverse.reshape(rows.shape)
        chunks = self._reader.read(distinct)
        if self.recipe.before:
            chunks = [self._transformed(chunks)]
        if len(chunks) == 1:
            featurize([chunks[0].arrays] * rows.shape[1], chunks[0].indices[inverse], self.recipe, out, examples)
            return
        # For each of the rows: which chunk holds it, and its index in that chunk's arrays.
        chunk_of = owners(np.array([len(chunk.rows) for chunk in chunks]))[inverse]
        index_of = np.concatenate([chunk.indices for chunk in chunks])[inverse]
        # The kernel reads the arrays in place. So each call takes the examples whose rows lie in the same chunks.
        keys = chunk_of[:, 0] * len(chunks) + chunk_of[:, -1]
        order = np.argsort(keys, kind="stable")
        for same in np.split(order, 1 + np.flatnonzero(np.diff(keys[order]))):
            sources = [chunks[number].arrays for number in chunk_of[same[0]]]
            featurize(sources, index_of[same], self.recipe, out, examples[same])

    def _transformed(self, chunks: Sequence[StoredRows]) -> StoredRows:
        """Return the rows of all the `chunks` as one, after the transforms that mix dimensions."""
        rows = np.concatenate([chunk.rows for chunk in chunks])
        layers = [np.empty((len(rows), self.view.width), np.float32) for _ in self.layers]
        for index, transform in enumerate(self.recipe.before):
            transform.apply(np.concatenate([chunk.arrays[index][chunk.indices] for chunk in chunks]), layers[index])
        return StoredRows(rows, layers, np.arange(len(rows)))


def measure(gather: Callable[[Ints], Floats], rows: Ints, width: int) -> Moments:
    """Return the statistics of the features that `gather` makes of the `rows`, reading a block at a time."""
    return sum((Moments.of(gather(rows[block])) for block in blocks(len(rows), width)), Moments.empty(width))


def blocks(count: int, width: int) -> list[slice]:
    """Cut `count` examples of this `width` into consecutive blocks of about `BLOCK_VALUES` values."""
    size = max(1, BLOCK_VALUES // width)
    return [slice(start, start + size) for start in range(0, count, size)]
