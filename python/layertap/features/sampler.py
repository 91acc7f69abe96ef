"""The one sampler of shuffled batches. It deals in item numbers only, and reads nothing.

A full shuffle would read the disk at random. So the items are cut into *runs* of neighbours, and the runs are put in a
random order. That order is cut into *windows* that fit in memory, and the items of each window are shuffled. A window
therefore mixes items from all over the store, and yet takes only a few long reads.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from layertap_kernels.arrays import Ints

WINDOW_BYTES = 64 << 20
"""The size of a window of examples, as float32 features."""
RUNS_PER_WINDOW = 64


@dataclass(frozen=True)
class Share:
    """Which share of a pass one process takes: its rank among the trainers, and its place among that rank's workers."""

    rank: int = 0
    ranks: int = 1
    worker: int = 0
    workers: int = 1


WHOLE_PASS = Share()


class Window(NamedTuple):
    """Some items that are read together, and then dealt into batches."""

    items: Ints
    """The items' numbers, run after run."""
    order: Ints
    """The shuffled order, as indices into `items`."""
    cuts: Ints
    """Where in `order` each batch but the first starts."""


@dataclass(frozen=True)
class Sampler:
    """Deals the numbers from 0 to `count` - 1 into batches, so that a pass has each of them once."""

    count: int
    batch_size: int
    batches_per_window: int
    run_length: int

    def batches_per_rank(self, ranks: int) -> int:
        """Every rank gets equally many batches, since the others would wait for ever for one that stopped early."""
        return -(-self.count // (self.batch_size * ranks))

    def windows(self, rng: np.random.Generator | None, share: Share = WHOLE_PASS) -> Iterator[Window]:
        """Yield the windows of one `share` of a pass. Without an `rng`, the items come in order.

        The processes that share a pass must each give an `rng` in the same state.
        """
        runs = None if rng is None else rng.permutation(math.ceil(self.count / self.run_length))
        per_rank = self.batches_per_rank(share.ranks)
        first_batch = share.rank * per_rank + per_rank * share.worker // share.workers
        stop_batch = share.rank * per_rank + per_rank * (share.worker + 1) // share.workers
        for batch in range(first_batch, stop_batch, self.batches_per_window):
            batches = np.arange(batch, min(batch + self.batches_per_window, stop_batch) + 1)
            starts = self._batch_starts(batches, share.ranks)
            positions = np.arange(starts[0], starts[-1])
            items = positions if runs is None else self._items_at(positions, runs)
            order = np.arange(len(items)) if rng is None else rng.permutation(len(items))
            yield Window(items, order, starts[1:-1] - starts[0])

    def _batch_starts(self, batches: Ints, ranks: int) -> Ints:
        """Return the position in the pass at which each of the `batches` starts.

        With several ranks, the last two batches for each rank share the remaining items evenly, so that none is empty.
        """
        if ranks == 1:
            return np.minimum(batches * self.batch_size, self.count)
        total = ranks * self.batches_per_rank(ranks)
        full = max(0, total - 2 * ranks)
        remaining = self.count - full * self.batch_size
        smaller_starts = full * self.batch_size + (batches - full) * remaining // (total - full)
        return np.where(batches <= full, batches * self.batch_size, smaller_starts)

    def _items_at(self, positions: Ints, runs: Ints) -> Ints:
        """Return the items at some `positions` of a pass that takes the `runs` in the order given."""
        # The last run may be short. Positions after it are moved up, as if it had its full length.
        shortfall = -self.count % self.run_length
        short_run_end = (runs.argmax() + 1) * self.run_length - shortfall
        positions = np.where(positions < short_run_end, positions, positions + shortfall)
        run_index, offset = np.divmod(positions, self.run_length)
        return np.asarray(runs[run_index] * self.run_length + offset)


def shuffled_windows(count: int, width: int, size: int, rng: np.random.Generator) -> Iterator[Ints]:
    """Yield the numbers of `count` examples of this `width`, shuffled, in windows that hold whole batches of `size`."""
    batches_per_window = math.ceil(WINDOW_BYTES / (4 * width * size))
    sampler = Sampler(count, size, batches_per_window, max(1, batches_per_window * size // RUNS_PER_WINDOW))
    return (window.items[window.order] for window in sampler.windows(rng))
