"""Stream a view's vectors in shuffled batches, for `Store.batches` and `Store.dataset`."""

from collections.abc import Iterator, Sequence

import numpy as np

from layertap.views.reader import VectorReader, min_read_rows
from layertap.views.view import Scaling, View
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.featurize import Stack
from .sampler import RUNS_PER_WINDOW, WHOLE_PASS, Sampler, Share

_WINDOW_BYTES, _MAX_WINDOW_ROWS = 128 << 20, 1 << 20
_MIN_RUNS_PER_WINDOW, _PARQUET_RUNS_PER_WINDOW = 16, 8
_MIN_RUNS_PER_PASS = 512

NumberedVectors = tuple[Ints, dict[int, Floats]]
"""One batch: its rows' numbers in the view, and their vectors by layer."""


class BatchStream:
    """The rows of a view in batches of `size`. It holds one window of vectors at a time. See `sampler.py`."""

    def __init__(self, view: View, layers: Sequence[int], scaling: Scaling, size: int) -> None:
        self.view, self._layers, self._scaling = view, layers, scaling
        window_rows = min(_WINDOW_BYTES // (4 * view.width * len(layers)), _MAX_WINDOW_ROWS)
        batches_per_window = max(1, window_rows // size)
        self.sampler = Sampler(len(view), size, batches_per_window, _run_length(view, batches_per_window * size))

    def batches(self, seed: int | None, epoch: int = 0, share: Share = WHOLE_PASS) -> Iterator[NumberedVectors]:
        """Yield one `share` of a pass over the rows. Without a `seed`, the rows come in order."""
        if not (count := self.sampler.count):
            return
        rng = None if seed is None else np.random.default_rng([seed, epoch])
        # The first run starts at a random row, so that neighbours do not stay together in every epoch.
        first_row = 0 if rng is None else rng.integers(count)
        columns = [self.view.column(layer) for layer in self._layers]
        reader = VectorReader(self.view.contents, [*columns, "n_tokens"] if self._scaling else columns)
        for window in self.sampler.windows(rng, share):
            if len(window.items):
                rows = np.sort((window.items + first_row) % count)
                yield from self._deal(reader, rows, np.split(window.order, window.cuts))

    def _deal(self, reader: VectorReader, rows: Ints, batches: list[Ints]) -> Iterator[NumberedVectors]:
        """Read a window's `rows`, and yield its `batches`, which are given as indices into `rows`.

        The vectors stay in their stored type, and mapped where they can be, until a batch takes them.
        """
        stored = [one.arrays for one in reader.read(self.view.numbers_of(rows))]
        stacks = {layer: Stack([arrays[index] for arrays in stored]) for index, layer in enumerate(self._layers)}
        if self._scaling:
            has_no_tokens = np.concatenate([arrays[-1] for arrays in stored]) == 0
        for batch in filter(len, batches):
            vectors = {layer: stack.take(batch) for layer, stack in stacks.items()}
            for layer, transform in self._scaling.items():
                transform.apply(vectors[layer], vectors[layer])
                vectors[layer][has_no_tokens[batch]] = 0
            yield rows[batch], vectors


def _run_length(view: View, window_rows: int) -> int:
    """Choose how many neighbouring rows are read together. Short runs mix better, and long ones are read faster."""
    if view.contents.manifest.file_format == "parquet":  # each run costs the decoding of a whole chunk
        return max(1, min(window_rows, len(view)) // _PARQUET_RUNS_PER_WINDOW)
    worth_a_request = min(min_read_rows(view.width), window_rows // _MIN_RUNS_PER_WINDOW)
    length = max(window_rows // RUNS_PER_WINDOW, worth_a_request)
    # A small store still needs many runs, so that each rank and worker gets rows from all over it.
    return max(1, min(length, len(view) // _MIN_RUNS_PER_PASS))
