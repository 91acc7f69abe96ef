"""What the two GPU back ends share: the results that a device returns, and splitting batches that do not fit on it.

Attention runs in one of two ways. Packed attention takes the inputs end to end. The other kind needs a grid, in which
each input is one row, padded to the length of the longest.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from layertap_engine.config.choices import BackendName
from layertap_engine.config.options import Options
from layertap_engine.models.network import Network
from layertap_engine.system.errors import LayertapError, log
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Bools, Floats, Ints, Stored
from layertap_kernels.moments import Moments
from .protocol import Finished, Finisher
from .risk import NeuronReading, Watch

GRID_TOKENS, PACKED_TOKENS = 1 << 17, 1 << 19
"""The size of a batch on a GPU, counted as if every input were as long as the longest. Only a grid pays for that."""
MAX_INPUTS = 65_535
"""FlashAttention launches one row of CUDA thread blocks for each input, and CUDA allows this many rows."""
MAX_ELEMENTS = 2**31 - 1
"""ONNX Runtime's kernels index a tensor with 32 bits."""
NO_MEMORY = re.compile("failed to allocate|out of memory|ALLOC_FAILED|smaller than requested bytes", re.IGNORECASE)
"""Matches the messages with which CUDA, cuBLAS and ONNX Runtime report that memory has run out."""


class OutOfMemory(Exception):
    """The device cannot hold this batch."""


@dataclass(frozen=True)
class Results:
    """What a device sends back for the taps that have one width. The first axis of every field is the tap."""

    sums: Floats
    """Sums over the whole rows, (taps, 5, width). The five are the arguments of `Moments.from_sums` from `shift` on."""
    norms: Floats
    """The norm of each whole row. It is also an upper bound on the row's values."""
    partials: Floats
    """The pooled vectors of the spans that are only a part of their row."""
    vectors: Stored | None = None
    """The whole rows in the storage type, unless the run stores no vectors."""


class Outputs(NamedTuple):
    """All that a `Runner` returns for a batch."""

    results: list[Results]
    """One for each width."""
    readings: dict[int, NeuronReading]
    recomputed: int = 0


def outputs_of(arrays: Sequence[Any], options: Options, watch: Watch) -> Outputs:
    """Group a flat list of a device's arrays: the fields of each watched block's reading, and then of each result."""
    readings = {layer: NeuronReading(*arrays[2 * place : 2 * place + 2]) for place, layer in enumerate(watch)}
    fields = 3 if options.no_vectors else 4
    firsts = range(2 * len(watch), len(arrays), fields)
    return Outputs([Results(*arrays[first : first + fields]) for first in firsts], readings)


class Runner(Protocol):
    """Runs batches on a device. The torch and ONNX back ends each have one."""

    name: BackendName
    packed: bool
    """Whether attention is packed, and so needs no grid."""

    def __call__(self, batch: PackedBatch, whole: Ints, partials: Ints) -> Outputs:
        """Run a batch. `whole` and `partials` are indices of its spans, and neither is empty.

        Raises `OutOfMemory` if the device cannot hold the batch.
        """


class DeviceBackend(Finisher):
    """A back end around a `Runner`. If memory runs out, it halves the batch and keeps to that size."""

    def __init__(self, runner: Runner, batch_tokens: int, network: Network) -> None:
        widest = max(sum(w.outputs for w in product) for product in network.products.values())
        batch_tokens = min(batch_tokens, MAX_ELEMENTS // widest)
        self.name = runner.name
        self.batch_tokens = self.least_tokens = batch_tokens
        self._runner = runner
        self._heads = network.attention(1).heads
        self._limit = batch_tokens

    def run_and_count(self, batch: PackedBatch) -> tuple[list[Floats], int]:
        # With no whole rows, every span comes back pooled.
        sub_batches = [outputs for outputs, *_ in self._run_sub_batches(batch, np.zeros(0, np.int64))]
        pooled = [[tap for group in outputs.results for tap in group.partials] for outputs in sub_batches]
        return _concatenate_taps(pooled), sum(outputs.recomputed for outputs in sub_batches)

    def read_neurons(self, batch: PackedBatch) -> list[dict[int, NeuronReading]]:
        """Return the readings of the runner's watched neurons, for each sub-batch."""
        return [outputs.readings for outputs, *_ in self._run_sub_batches(batch, np.arange(len(batch.starts)))]

    def finish(self, batch: PackedBatch, whole: Ints) -> Finished | None:
        moments: list[list[Moments]] = []
        vectors, partials, order = [], [], []
        recomputed = 0
        for outputs, places, partial_count in self._run_sub_batches(batch, whole):
            results, count = outputs.results, len(places)
            recomputed += outputs.recomputed
            if count and not all(map(_is_finite, results)):
                return None
            moments.append([one for group in results for one in _moments(group, count)])
            vectors.append([tap[:count] for group in results if group.vectors is not None for tap in group.vectors])
            partials.append([tap[:partial_count] for group in results for tap in group.partials])
            order.append(places)
        if len(order) == 1:
            rows = vectors[0]
        else:
            rows = [tap[np.argsort(np.concatenate(order))] for tap in _concatenate_taps(vectors)]
        merged = [sum(tap[1:], tap[0]) for tap in zip(*moments, strict=True)]
        return Finished(merged, rows, _concatenate_taps(partials), recomputed)

    def _run_sub_batches(self, batch: PackedBatch, whole: Ints) -> Iterator[tuple[Outputs, Ints, int]]:
        """Run a batch, halving it again and again until the sub-batches fit on the device.

        For each, yield its outputs, the places in `whole` of its whole rows, and its number of partial spans.
        """
        lengths = np.diff(batch.offsets)
        size = int(len(lengths) * lengths.max())
        scores = 0 if self._runner.packed else size * self._heads * int(lengths.max())
        fits = size <= self._limit and len(lengths) <= MAX_INPUTS and scores <= MAX_ELEMENTS
        if fits or len(lengths) == 1:
            partials = np.delete(np.arange(len(batch.starts)), whole)
            try:
                outputs = self._runner(batch, _not_empty(whole), _not_empty(partials))
            except OutOfMemory:
                if len(lengths) == 1:
                    raise LayertapError(
                        f"The GPU has no memory for one input of {size} tokens. Free some, or use another --device. "
                        "Finished parts are kept."
                    ) from None
                log.warning("The GPU ran out of memory. Going on with batches of %d tokens.", size // 2)
                self._limit = min(self._limit, size // 2)
            else:
                yield outputs, np.arange(len(whole)), len(partials)
                return
        for half, in_half in map(batch.inputs, np.array_split(np.arange(len(lengths)), 2)):
            if in_half.any():
                own = np.flatnonzero(in_half[whole])
                first_span = in_half.argmax()
                for outputs, places, count in self._run_sub_batches(half, whole[own] - first_span):
                    yield outputs, own[places], count


def _not_empty(spans: Ints) -> Ints:
    """GPU kernels cannot take empty arrays, so span 0 stands in where there is none. Its results are dropped."""
    return spans if len(spans) else np.zeros(1, np.int64)


def _is_finite(results: Results) -> bool:
    """Return whether the whole rows are finite, and stay so in the storage type."""
    largest = np.finfo(np.float32 if results.vectors is None else results.vectors.dtype).max
    return bool(np.isfinite(results.sums).all() and results.norms.max() <= largest)


def _moments(results: Results, count: int) -> list[Moments]:
    by_tap = zip(results.norms.sum(axis=1, dtype=np.float64), results.sums.astype(np.float64), strict=True)
    return [Moments.from_sums(count, float(norm_sum), *sums) for norm_sum, sums in by_tap]


def _concatenate_taps(sub_batches: Sequence[list[Any]]) -> list[Any]:
    """Given a list of matrices for each sub-batch, return one matrix for each tap."""
    return sub_batches[0] if len(sub_batches) == 1 else list(map(np.concatenate, zip(*sub_batches, strict=True)))


def grid_of(offsets: Ints) -> tuple[Ints, Bools]:
    """Lay a batch out as a grid. Returns the token in each cell, and which cells are not padding.

    Padding repeats the first token of its own input, so that no value can cross from one input to another.
    """
    lengths = np.diff(offsets)
    columns = np.arange(lengths.max())
    filled = columns < lengths[:, None]
    return offsets[:-1, None] + columns * filled, filled
