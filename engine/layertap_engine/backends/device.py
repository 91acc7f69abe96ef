"""What the two GPU back ends share: the layout of a batch, the sums that come back, and living within memory."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from layertap_engine.config.options import Options
from layertap_engine.system.errors import LayertapError, log
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Bools, Floats, Ints, Stored
from layertap_kernels.moments import Moments
from .protocol import Finished

GPU_BATCH_TOKENS = 1 << 17
"""Counted with every input as long as the longest. A whole block of sentences then fits in one batch."""
NO_MEMORY = re.compile("failed to allocate|out of memory|ALLOC_FAILED|smaller than requested bytes", re.IGNORECASE)
"""How CUDA, cuBLAS and ONNX Runtime say it."""


class OutOfMemory(Exception):
    """The device cannot hold this batch."""


@dataclass(frozen=True)
class Results:
    """What a device sends back for some taps of one width. The first axis is the tap."""

    sums: Floats
    """(taps, 5, width), over the whole rows: the arguments of `Moments.from_sums`, from `shift` on."""
    norms: Floats
    """Of each whole row. They also bound its values."""
    pieces: Floats
    vectors: Stored | None = None


def results_of(outputs: Sequence[Any], options: Options) -> list[Results]:
    """From the fields of each, end to end."""
    fields = 3 if options.no_vectors else 4
    return [Results(*outputs[first : first + fields]) for first in range(0, len(outputs), fields)]


class Runner(Protocol):
    name: str

    def __call__(self, batch: PackedBatch, whole: Ints, pieces: Ints) -> list[Results]:
        """`whole` and `pieces` are numbers of spans, and neither is empty. May raise `OutOfMemory`."""


class DeviceBackend:
    """A `Backend` and a `Finisher`. When memory runs out it halves the batch, and keeps to that size."""

    def __init__(self, runner: Runner, batch_tokens: int) -> None:
        self.name, self.batch_tokens, self.least_tokens = runner.name, batch_tokens, batch_tokens
        self._runner, self._limit = runner, batch_tokens

    def run(self, batch: PackedBatch) -> list[Floats]:
        halves = self._halves(batch, np.zeros(len(batch.starts), bool))
        return _joined([[pieces for alike in results for pieces in alike.pieces] for results, _ in halves])

    def finish(self, batch: PackedBatch, whole: Bools) -> Finished | None:
        moments: list[list[Moments]] = []
        vectors, pieces = [], []
        for results, is_whole in self._halves(batch, whole):
            if (count := int(is_whole.sum())) and not all(map(_is_finite, results)):
                return None
            moments.append([one for alike in results for one in _moments(alike, count)])
            vectors.append([tap[:count] for alike in results if alike.vectors is not None for tap in alike.vectors])
            pieces.append([tap[: len(is_whole) - count] for alike in results for tap in alike.pieces])
        return Finished([sum(tap[1:], tap[0]) for tap in zip(*moments, strict=True)], _joined(vectors), _joined(pieces))

    def _halves(self, batch: PackedBatch, whole: Bools) -> Iterator[tuple[list[Results], Bools]]:
        lengths = np.diff(batch.offsets)
        size = int(len(lengths) * lengths.max())
        if size <= self._limit or len(lengths) == 1:
            # Kernels dislike empty arrays, so the first span stands in where there is none. Callers cut it off.
            numbers = (np.flatnonzero(kind) if kind.any() else np.zeros(1, np.int64) for kind in (whole, ~whole))
            try:
                results = self._runner(batch, *numbers)
            except OutOfMemory:
                if len(lengths) == 1:
                    raise LayertapError(
                        f"The GPU has no memory for one input of {size} tokens. Free some, or use another --device. "
                        "Finished parts are kept."
                    ) from None
                log.warning("The GPU ran out of memory. Going on with batches of %d tokens.", size // 2)
                self._limit = min(self._limit, size // 2)
            else:
                yield results, whole
                return
        for half, spans in batch.halves():
            yield from self._halves(half, whole[spans]) if len(half.starts) else ()


def _is_finite(results: Results) -> bool:
    """Also once it is stored."""
    largest = np.finfo(np.float32 if results.vectors is None else results.vectors.dtype).max
    return bool(np.isfinite(results.sums).all() and results.norms.max() <= largest)


def _moments(results: Results, count: int) -> list[Moments]:
    by_tap = zip(results.norms.sum(axis=1, dtype=np.float64), results.sums.astype(np.float64), strict=True)
    return [Moments.from_sums(count, float(norm_sum), *sums) for norm_sum, sums in by_tap]


def _joined(halves: Sequence[list[Any]]) -> list[Any]:
    """For each tap, the rows of all."""
    return halves[0] if len(halves) == 1 else list(map(np.concatenate, zip(*halves, strict=True)))


def grid_of(offsets: Ints) -> tuple[Ints, Bools]:
    """For attention that needs one input a row: the token in each cell, and which cells are not padding.

    Padding repeats its own input's first token, so that no value can cross from one input to another.
    """
    lengths = np.diff(offsets)
    columns = np.arange(lengths.max())
    filled = columns < lengths[:, None]
    return offsets[:-1, None] + columns * filled, filled
