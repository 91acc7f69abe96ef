"""What the two GPU back ends share: the layout of a batch, the sums that come back, and living within memory."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from layertap_engine.config.choices import BackendName
from layertap_engine.config.options import Options
from layertap_engine.models.network import Network
from layertap_engine.system.errors import LayertapError, log
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Bools, Floats, Ints, Stored
from layertap_kernels.moments import Moments
from .protocol import Finished

GRID_TOKENS, PACKED_TOKENS = 1 << 17, 1 << 19
"""In a batch on a GPU, counted with every input as long as the longest. Only attention on a grid pays for that."""
MOST_INPUTS, MOST_ELEMENTS = 65_535, 2**31 - 1
"""FlashAttention gives each input one of a CUDA grid's rows, and ONNX Runtime's kernels index a tensor in 32 bits."""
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
    name: BackendName
    packed: bool
    """Whether attention does without a grid."""

    def __call__(self, batch: PackedBatch, whole: Ints, pieces: Ints) -> list[Results]:
        """`whole` and `pieces` are numbers of spans, and neither is empty. May raise `OutOfMemory`."""


class DeviceBackend:
    """A `Backend` and a `Finisher`. When memory runs out it halves the batch, and keeps to that size."""

    def __init__(self, runner: Runner, batch_tokens: int, network: Network) -> None:
        widest = max(sum(w.outputs for w in product) for product in network.products.values())
        self._heads, batch_tokens = network.attention(1).heads, min(batch_tokens, MOST_ELEMENTS // widest)
        self.name, self.batch_tokens, self.least_tokens = runner.name, batch_tokens, batch_tokens
        self._runner, self._limit = runner, batch_tokens

    def run(self, batch: PackedBatch) -> list[Floats]:
        halves = self._halves(batch, np.zeros(0, np.int64))
        return _joined([[pieces for alike in results for pieces in alike.pieces] for results, *_ in halves])

    def finish(self, batch: PackedBatch, whole: Ints) -> Finished | None:
        moments: list[list[Moments]] = []
        vectors, pieces, order = [], [], []
        for results, places, piece_count in self._halves(batch, whole):
            if (count := len(places)) and not all(map(_is_finite, results)):
                return None
            moments.append([one for alike in results for one in _moments(alike, count)])
            vectors.append([tap[:count] for alike in results if alike.vectors is not None for tap in alike.vectors])
            pieces.append([tap[:piece_count] for alike in results for tap in alike.pieces])
            order.append(places)
        rows = vectors[0] if len(order) == 1 else [tap[np.argsort(np.concatenate(order))] for tap in _joined(vectors)]
        return Finished([sum(tap[1:], tap[0]) for tap in zip(*moments, strict=True)], rows, _joined(pieces))

    def _halves(self, batch: PackedBatch, whole: Ints) -> Iterator[tuple[list[Results], Ints, int]]:
        """For each stretch of the batch that fits: its results, which of `whole` it has, and how many pieces."""
        lengths = np.diff(batch.offsets)
        size = int(len(lengths) * lengths.max())
        scores = 0 if self._runner.packed else size * self._heads * int(lengths.max())
        if (size <= self._limit and len(lengths) <= MOST_INPUTS and scores <= MOST_ELEMENTS) or len(lengths) == 1:
            pieces = np.delete(np.arange(len(batch.starts)), whole)
            try:
                # Kernels dislike empty arrays, so the first span stands in where there is none. Callers cut it off.
                results = self._runner(batch, *(own if len(own) else np.zeros(1, np.int64) for own in (whole, pieces)))
            except OutOfMemory:
                if len(lengths) == 1:
                    raise LayertapError(
                        f"The GPU has no memory for one input of {size} tokens. Free some, or use another --device. "
                        "Finished parts are kept."
                    ) from None
                log.warning("The GPU ran out of memory. Going on with batches of %d tokens.", size // 2)
                self._limit = min(self._limit, size // 2)
            else:
                yield results, np.arange(len(whole)), len(pieces)
                return
        for half, spans in batch.halves():
            own = np.flatnonzero(spans[whole])
            for results, places, count in self._halves(half, whole[own] - spans.argmax()) if spans.any() else ():
                yield results, own[places], count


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
