"""Every row of a view once, in a random order, in bounded memory, and shared out among readers.

As in `shuffled_windows`, a window is a shuffle of some runs of neighbours from all over the store, so that files are
read in long stretches. Here the order of the runs is computed as it is needed, since there may be millions.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layertap.views.view import Scaling, View
from layertap_engine.store.contents import Piece
from layertap_engine.system.ahead import ahead
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.featurize import Recipe, featurize
from layertap_kernels.ragged import offsets_of

WINDOW_BYTES, _WINDOW_ROWS = 128 << 20, 1 << 20
_RUNS, _FEWEST_RUNS, _PARQUET_RUNS, _LEAST_READ = 128, 16, 8, 256 << 10
_RUNS_IN_ALL, _ROUNDS = 4096, 6


@dataclass(frozen=True)
class Share:
    """A reader's place: among the processes that train, and among the workers that load for its own."""

    rank: int = 0
    ranks: int = 1
    worker: int = 0
    workers: int = 1


class Epoch:
    """One pass, in batches of `size`. Without a `seed` the rows come in order.

    Every rank gets equally many batches, or the others would wait for ever. So with several, the last few are smaller.
    """

    def __init__(
        self, view: View, layers: Sequence[int], scaling: Scaling, size: int, seed: Sequence[int] | None
    ) -> None:
        self._view, self._layers, self._scaling, self._size, self._seed = view, layers, scaling, size, seed
        self._count, self._starts = len(view), offsets_of(view.counts)
        self._window = max(1, min(WINDOW_BYTES // (4 * view.width * len(layers)), _WINDOW_ROWS) // size)
        """In batches."""
        rows = self._window * size
        run = min(
            max(rows // _RUNS, min(_LEAST_READ // (2 * view.width), rows // _FEWEST_RUNS)), self._count // _RUNS_IN_ALL
        )
        if view.contents.manifest.file_format == "parquet":  # it is decoded a whole piece at a time
            run = min(rows, self._count) // _PARQUET_RUNS
        self._run = max(1, run)

    def batches_per_rank(self, ranks: int) -> int:
        return -(-self._count // (self._size * ranks))

    def batches(self, share: Share) -> Iterator[tuple[Ints, dict[int, Floats]]]:
        """The rows' numbers in the view, and their vectors by layer."""
        each = self.batches_per_rank(share.ranks)
        first, stop = (share.rank * each + each * (share.worker + step) // share.workers for step in (0, 1))
        for start in range(first, stop, self._window):
            edges = [self._edge(batch, share.ranks) for batch in range(start, min(start + self._window, stop) + 1)]
            rows = np.sort(self._rows_at(np.arange(edges[0], edges[-1])))
            places = np.arange(len(rows))
            if self._seed is not None:
                np.random.default_rng([*self._seed, start + 1]).shuffle(places)
            numbers, vectors = np.empty_like(rows), self._gather(rows, places)
            numbers[places] = rows
            for batch in (slice(low - edges[0], high - edges[0]) for low, high in itertools.pairwise(edges)):
                if batch.start < batch.stop:
                    yield numbers[batch], {layer: values[batch] for layer, values in vectors.items()}

    def _edge(self, batch: int, ranks: int) -> int:
        """Where a batch starts in the order."""
        total = ranks * self.batches_per_rank(ranks)
        full = total if ranks == 1 else max(0, total - 2 * ranks)
        if batch <= full:
            return min(batch * self._size, self._count)
        return full * self._size + (batch - full) * (self._count - full * self._size) // (total - full)

    def _rows_at(self, places: Ints) -> Ints:
        """The runs start from a random row, so that each seed cuts them elsewhere. A last, short one stays last."""
        if self._seed is None or not len(places):
            return places
        chance, count = np.random.default_rng([*self._seed, 0]), self._count // self._run
        runs, within = np.divmod(places, self._run)
        moved = np.arange(runs[0], runs[-1] + 1)
        moved[moved < count] = permuted(moved[moved < count], count, chance)
        return np.asarray((moved[runs - runs[0]] * self._run + within + chance.integers(self._count)) % self._count)

    def _gather(self, rows: Ints, places: Ints) -> dict[int, Floats]:
        """Puts each of the sorted `rows` in its place."""
        view, valid = self._view, np.empty(len(rows), bool)
        vectors = {layer: np.empty((len(rows), view.width), np.float32) for layer in self._layers}
        columns = [*map(view.column, self._layers), *["n_tokens"] * bool(self._scaling)]
        as_stored = Recipe(np.zeros((1, view.width), np.float32), np.ones((1, view.width), np.float32))

        def read(stretch: tuple[Piece, Ints, Ints]) -> tuple[list[NDArray[Any]], Ints, Ints]:
            piece, own, their_places = stretch
            return view.contents.arrays(piece, columns, slice(own[0], own[-1] + 1)), own - own[0], their_places

        for arrays, own, their_places in ahead(read, self._stretches(rows, places), view.contents.requests):
            for stored, out in zip(arrays, vectors.values(), strict=False):
                featurize([[stored]], own[:, None], as_stored, out, their_places)
            if self._scaling:
                valid[their_places] = arrays[-1][own] > 0
        for layer, affine in self._scaling.items():
            affine.apply(vectors[layer], vectors[layer])
            vectors[layer][~valid] = 0
        return vectors

    def _stretches(self, rows: Ints, places: Ints) -> Iterator[tuple[Piece, Ints, Ints]]:
        """Rows that are read together: their piece, their numbers in it, and their places."""
        view, bounds = self._view, np.searchsorted(rows, self._starts)
        if not (parts := np.flatnonzero(np.diff(bounds)).tolist()):
            return
        # What lies between two runs is not fetched. A mapped or decoded piece is at hand as a whole.
        apart = view.contents.requests > 1 and view.contents.manifest.file_format == "arrow"
        for part, pieces in itertools.groupby(view.contents.pieces(parts), lambda piece: piece.part):
            span = slice(bounds[part], bounds[part + 1])
            own, start = rows[span] - self._starts[part], 0
            own = own if view.chosen is None else np.flatnonzero(view.chosen[part])[own]
            for piece in pieces:
                low, high = np.searchsorted(own, [start, start + piece.rows])
                gaps = low + 1 + np.flatnonzero(np.diff(own[low:high]) * 2 * view.width > _LEAST_READ) if apart else ()
                for first, stop in itertools.pairwise([low, *gaps, high] if low < high else []):
                    yield piece, own[first:stop] - start, places[span][first:stop]
                start += piece.rows


def permuted(numbers: Ints, count: int, chance: np.random.Generator) -> Ints:
    """Where a random permutation of range(count) takes some numbers.

    It is a Feistel network on the next even power of two, repeated for each number until that lands in the range.
    """
    half = np.uint64(max(1, ((count - 1).bit_length() + 1) // 2))
    keys, low = chance.integers(1 << 63, size=_ROUNDS, dtype=np.uint64), (np.uint64(1) << half) - np.uint64(1)
    values, waiting = numbers.astype(np.uint64), np.ones(len(numbers), bool)
    while waiting.any():
        left, right = values[waiting] >> half, values[waiting] & low
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        values[waiting] = (left << half) | right
        waiting = values >= count
    return values.astype(np.int64)
