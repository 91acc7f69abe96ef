"""Regroup vectors from the store's order into one array for each word, in one pass and in bounded memory."""

import io
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise

import numpy as np

from layertap.analysis.spaces import Space
from layertap_engine.system.errors import LayertapError
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.cosines import unit_rows
from layertap_kernels.ragged import group_bounds, offsets_of

_MEMORY_BYTES = 256 << 20
"""Vectors that take more than this go to a temporary file."""
_BLOCKS_AT_ONCE = 4
"""Reading more rows at a time makes the writes fewer and longer."""

UnitsOf = Callable[[int], Floats]
"""Returns the unit vectors of a word's rows. Threads may share it."""


@contextmanager
def units_by_word(space: Space, rows: Mapping[int, Ints], tick: Callable[[float], None]) -> Iterator[UnitsOf]:
    """Read the `rows` of every word, and yield a function that returns those of one. Each word's are ascending."""
    starts = dict(zip(rows, offsets_of([len(own) for own in rows.values()]).tolist(), strict=False))
    all_rows = np.concatenate(list(rows.values()))
    row_bytes = 4 * space.width
    total_bytes = row_bytes * len(all_rows)
    lock = threading.Lock()

    def units_of(word: int) -> Floats:
        units = np.empty((len(rows[word]), space.width), np.float32)
        with lock:
            file.seek(starts[word] * row_bytes)
            file.readinto(units.data)
        return units

    with io.BytesIO() if total_bytes <= _MEMORY_BYTES else tempfile.TemporaryFile() as file:
        for start, units in _runs(space, all_rows, tick):
            try:
                file.seek(start * row_bytes)
                file.write(units.data)
                file.flush()
            except OSError as error:
                raise LayertapError(
                    f"Cannot write {total_bytes / 1e9:.1f} GB of vectors to {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with more room, or use fewer --words or a smaller --sample."
                ) from error
        yield units_of


def _runs(space: Space, rows: Ints, tick: Callable[[float], None]) -> Iterator[tuple[int, Floats]]:
    """Read the `rows` in the store's order. Yield each run that lies together in `rows`, and where it starts there."""
    read = space.reader().vectors
    in_store_order = np.argsort(rows, kind="stable")
    size = _BLOCKS_AT_ONCE * space.block_rows
    for first in range(0, len(rows), size):
        places = np.sort(in_store_order[first : first + size])
        units = unit_rows(read(rows[places]))
        for start, stop in pairwise(group_bounds(places - np.arange(len(places))).tolist()):
            yield int(places[start]), units[start:stop]
        tick(0)
