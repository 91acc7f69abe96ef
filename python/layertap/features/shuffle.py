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
from layertap_kernels.ragged import offsets_of
from layertap_kernels.stack import Stack

WINDOW_BYTES, _WINDOW_ROWS = 128 << 20, 1 << 20
_RUNS, _FEWEST_RUNS, _PARQUET_RUNS, _LEAST_READ = 64, 16, 8, 256 << 10
_RUNS_IN_ALL, _FEW_ROWS, _ROUNDS = 512, 32, 6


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
        self._is_arrow = view.contents.manifest.file_format == "arrow"
        if not self._is_arrow:  # Parquet is decoded a whole piece at a time
            run = min(rows, self._count) // _PARQUET_RUNS
        self._run = max(1, run)

    def batches_per_rank(self, ranks: int) -> int:
        return -(-self._count // (self._size * ranks))

    def batches(self, share: Share) -> Iterator[tuple[Ints, dict[int, Floats]]]:
        """The rows' numbers in the view, and their vectors by layer."""
        each = self.batches_per_rank(share.ranks)
        first, stop = (share.rank * each + each * (share.worker + step) // share.workers for step in (0, 1))
        for start in range(first, stop, self._window):
            yield from self._window_of(
                [self._edge(one, share.ranks) for one in range(start, min(start + self._window, stop) + 1)], start
            )

    def _window_of(self, edges: list[int], first_batch: int) -> Iterator[tuple[Ints, dict[int, Floats]]]:
        """Its vectors stay as they are stored, and mapped if they can be, until a batch takes them."""
        if not len(rows := np.sort(self._rows_at(np.arange(edges[0], edges[-1])))):
            return
        by_column = list(zip(*ahead(self._read, self._stretches(rows), self._view.contents.requests), strict=True))
        stacks = {layer: Stack(matrices) for layer, matrices in zip(self._layers, by_column, strict=False)}
        invalid = np.concatenate(by_column[-1]) == 0 if self._scaling else np.empty(0, bool)
        order = np.arange(len(rows))
        if self._seed is not None:
            np.random.default_rng([*self._seed, first_batch + 1]).shuffle(order)
        for places in filter(len, np.split(order, np.array(edges[1:-1], int) - edges[0])):
            vectors = {layer: stack.take(places) for layer, stack in stacks.items()}
            for layer, affine in self._scaling.items():
                affine.apply(vectors[layer], vectors[layer])
                vectors[layer][invalid[places]] = 0
            yield rows[places], vectors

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

    def _read(self, stretch: tuple[Piece, Ints]) -> list[NDArray[Any]]:
        """Each layer, and under a transform `n_tokens`. A copy lets go of a decoded piece, or of a map for few rows."""
        (piece, own), view = stretch, self._view
        columns = [*map(view.column, self._layers), *["n_tokens"] * bool(self._scaling)]
        arrays = view.contents.arrays(piece, columns, slice(own[0], own[-1] + 1))
        is_kept = self._is_arrow and _FEW_ROWS <= len(own) == len(arrays[0])
        return arrays if is_kept else [array[own - own[0]] for array in arrays]

    def _stretches(self, rows: Ints) -> Iterator[tuple[Piece, Ints]]:
        """Of the sorted `rows`, those that are read together: their piece, and their numbers in it."""
        view, bounds = self._view, np.searchsorted(rows, self._starts)
        gap = max(1, _LEAST_READ // (2 * view.width))
        parts = np.flatnonzero(np.diff(bounds)).tolist()
        for part, pieces in itertools.groupby(view.contents.pieces(parts), lambda piece: piece.part):
            own = rows[bounds[part] : bounds[part + 1]] - self._starts[part]
            own = own if view.chosen is None else np.flatnonzero(view.chosen[part])[own]
            for piece in pieces:
                inside, own = own[own < piece.rows], own[own >= piece.rows] - piece.rows
                cuts = 1 + np.flatnonzero((np.diff(inside) > gap) & self._is_arrow)
                yield from ((piece, stretch) for stretch in np.split(inside, cuts) if len(stretch))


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
