"""Profile attention heads: run a model for its queries and keys, make the attention maps, and reduce each to numbers.

A map's mass on some tokens is the share of its attention that goes to them. docs/attention.md defines the measures and
the patterns. In this module, a block is one of the model's transformer blocks.
"""

import math
import threading
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layertap.output.files import writing
from layertap_engine.backends.onnx.backend import OnnxBackend
from layertap_engine.config.layers import taps_of
from layertap_engine.models.network import SelfAttention
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.storage.locations import Location
from layertap_engine.system.errors import InputError
from layertap_engine.tokenize.batch import PackedBatch, longest_first
from layertap_engine.tokenize.tokens import Tokens
from layertap_kernels.arrays import Bools, Doubles, Floats, Ints
from layertap_kernels.cosines import unit_rows
from layertap_kernels.ragged import offsets_of, places, ranges
from .results import PATTERNS

MEASURES = ("special", "first", "itself", "previous", "following", "segment", "distance", "entropy")
_STRIPE_LIFT = 0.25
"""The lift at which a map counts as vertical, or as diagonal."""
_BLOCK_LIFT = 0.5
"""The lift at which a map has the block pattern."""
_MIN_SCORE = -80.0
"""A score this far below its row's highest gets a weight of zero. Computing it would give slow subnormal numbers."""
_CELLS_AT_ONCE = 1 << 17


@dataclass(frozen=True, eq=False)
class Totals:
    """The sums over some records."""

    measures: Doubles
    """(models, blocks, heads, `MEASURES`): each measure, summed over tokens."""
    patterns: Doubles
    """(models, blocks, heads, `PATTERNS`): how many records have each pattern."""
    cosines: Doubles
    """(blocks, heads): the cosine between the two models' maps, summed over records."""

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(self.measures + other.measures, self.patterns + other.patterns, self.cosines + other.cosines)


class MapsFile:
    """The .npz file that holds the full maps of some records. Any thread may add to it."""

    def __init__(self, archive: zipfile.ZipFile, layers: Sequence[int]) -> None:
        self._archive = archive
        self._lock = threading.Lock()
        self._write("layers", np.array(layers))

    def add(self, record: int, tokens: Sequence[str], maps: Sequence[Sequence[Floats]]) -> None:
        """Write one record. `maps` has an array of (heads, tokens, tokens) for each block of each model."""
        self._write(f"tokens_{record}", np.array(tokens))
        for prefix, by_block in zip(("", "second_"), maps, strict=False):
            self._write(f"{prefix}attention_{record}", np.stack(by_block))

    def _write(self, name: str, array: NDArray[Any]) -> None:
        with self._lock, self._archive.open(f"{name}.npy", "w", force_zip64=True) as file:
            np.save(file, array, allow_pickle=False)


@contextmanager
def open_maps_file(path: Location, layers: Sequence[int]) -> Iterator[MapsFile]:
    """Yield a file that takes arrays one at a time. `np.savez` would need them all in memory at once."""
    with writing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        yield MapsFile(archive, layers)


class BatchProfiler:
    """Runs batches through one or two models, and sums up what their heads do.

    The models run in float32. The softmax would magnify the error of the int16 back end beyond its limit.
    """

    def __init__(
        self,
        extractors: Sequence[Extractor],
        layers: Sequence[int],
        saved_records: Collection[int],
        maps_file: MapsFile | None,
    ) -> None:
        """The full maps of the `saved_records` are written to the `maps_file`."""
        self._layers = layers
        self._saved_records = saved_records
        self._maps_file = maps_file
        self._tokenizer = extractors[0].tokenizer
        self._networks = [extractor.running.network for extractor in extractors]
        self._alike_blocks: dict[tuple[SelfAttention, ...], list[int]] = {}
        for block, layer in enumerate(layers):
            self._alike_blocks.setdefault(tuple(one.attention(layer) for one in self._networks), []).append(block)
        taps = taps_of(layers, ("query", "key"))
        self._backends = [OnnxBackend(extractor.running, taps, maximum=False) for extractor in extractors]

    def empty_totals(self) -> Totals:
        models, blocks, heads = len(self._backends), len(self._layers), self._networks[0].heads
        return Totals(
            measures=np.zeros((models, blocks, heads, len(MEASURES))),
            patterns=np.zeros((models, blocks, heads, len(PATTERNS))),
            cosines=np.zeros((blocks, heads)),
        )

    def batches(self, tokens: Tokens) -> Iterator[Ints]:
        """Yield batches of the records that have tokens, the longest first. A batch holds positions in `tokens`."""
        not_empty = np.flatnonzero(tokens.lengths)
        return longest_first(not_empty, tokens.lengths[not_empty], self._backends[0].batch_tokens)

    def profile(self, tokens: Tokens, batch: Ints, record_numbers: Ints, tick: Callable[[float], None]) -> Totals:
        """Return the totals of one batch. `record_numbers` has the corpus's number for each record of `tokens`."""
        lengths = tokens.lengths[batch]
        offsets = offsets_of(lengths)
        chosen = ranges(tokens.offsets[batch], lengths)
        ids, special, segments = tokens.ids[chosen], tokens.special[chosen], tokens.segments[chosen]
        starts = np.arange(len(ids))  # each token is pooled alone, which gives a row for each
        inputs = PackedBatch(ids, places(lengths), tokens.types[chosen], offsets, starts, starts + 1)
        outputs = [backend.run(inputs) for backend in self._backends]

        totals = self.empty_totals()
        for position, record in enumerate(record_numbers[batch].tolist()):
            span = slice(offsets[position], offsets[position + 1])
            profiler = InputProfiler(special[span], segments[span])
            record_outputs = [[vectors[span] for vectors in taps] for taps in outputs]
            maps = self._profile_record(profiler, record_outputs, totals, keep_maps=record in self._saved_records)
            if not np.isfinite(totals.measures).all():
                raise InputError(f"The model gives NaN or infinity for record {record}. Check its weights.")
            if self._maps_file and record in self._saved_records:
                self._maps_file.add(record, self._tokenizer.strings(ids[span]).to_pylist(), maps)
            tick(span.stop - span.start)
        return totals

    def _profile_record(
        self, profiler: "InputProfiler", outputs: Sequence[Sequence[Floats]], totals: Totals, *, keep_maps: bool
    ) -> list[list[Floats]]:
        """Add one record to the totals. With `keep_maps`, return its maps, by model and then by block.

        For each model, `outputs` has every block's queries, and then every block's keys.
        """
        kept: list[dict[int, Floats]] = [{} for _ in outputs]
        for blocks in self._groups_of_blocks(len(outputs[0][0])):
            flattened = []
            for model, taps in enumerate(outputs):
                query, key = (np.stack([taps[first + block] for block in blocks]) for first in (0, len(self._layers)))
                attention = self._networks[model].attention(self._layers[blocks[0]])
                maps, measures, patterns = profiler.profile(query, key, attention)
                totals.measures[model, blocks] += measures
                totals.patterns[model, blocks] += patterns[..., None] == np.arange(len(PATTERNS))
                flattened.append(maps.reshape(len(blocks) * attention.heads, -1))
                if keep_maps:
                    kept[model] |= zip(blocks, maps, strict=True)
            if len(flattened) == 2:
                cosines = np.vecdot(unit_rows(flattened[0]), unit_rows(flattened[1]))
                totals.cosines[blocks] += cosines.reshape(len(blocks), -1)
        return [[own[block] for block in sorted(own)] for own in kept]

    def _groups_of_blocks(self, length: int) -> Iterator[list[int]]:
        """Yield blocks that attend in the same way, and so can be profiled at once. For short inputs that is faster."""
        size = max(1, _CELLS_AT_ONCE // (self._networks[0].heads * length**2))
        for blocks in self._alike_blocks.values():
            yield from (blocks[first : first + size] for first in range(0, len(blocks), size))


class InputProfiler:
    """Computes the maps of one input, and each head's measures and pattern.

    Every measure but the entropy is a weighted sum of a map's cells, so one matrix product gives them all.
    """

    def __init__(self, special: Bools, segments: Ints) -> None:
        self._length = len(special)
        positions = np.arange(self._length)
        self._gaps = gaps = positions - positions[:, None]  # (from, to)
        same_text = segments == segments[:, None]
        sinks = special if special.any() else positions == 0
        for_measures = [special, positions == 0, gaps == 0, gaps == -1, gaps == 1, same_text, abs(gaps)]
        for_patterns = [sinks, (abs(gaps) <= 1) & ~sinks, same_text & ~sinks]
        columns = [np.broadcast_to(weights, gaps.shape).ravel() for weights in for_measures + for_patterns]
        self._cell_weights = np.stack(columns, axis=1, dtype=np.float32)
        self._measure_count = len(for_measures)
        self._biases: dict[SelfAttention, tuple[Floats, Doubles]] = {}

    def profile(self, query: Floats, key: Floats, attention: SelfAttention) -> tuple[Floats, Doubles, Ints]:
        """Return each head's map, its `MEASURES` summed over tokens, and its place in `PATTERNS`.

        The queries and the keys are (blocks, tokens, width), and each result begins with (blocks, heads).
        """
        bias, uniform_masses = self._bias(attention)
        query = self._by_head(query, attention)
        key = self._by_head(key, attention).repeat(attention.heads // attention.key_heads, axis=-3)
        scores = query @ key.mT * np.float32(attention.scale)  # (blocks, heads, from, to)
        if attention.cap:
            scores = np.tanh(scores / attention.cap) * attention.cap
        scores += bias
        scores -= scores.max(axis=-1, keepdims=True)
        np.maximum(scores, _MIN_SCORE, out=scores)
        maps = np.exp(scores) * (scores > _MIN_SCORE)
        normalisers = maps.sum(axis=-1, keepdims=True)
        maps /= normalisers

        # With p = exp(s) / Z, the entropy -Σ p log p is log Z - Σ p s.
        nats = np.log(normalisers[..., 0]) - np.vecdot(maps, scores)
        entropy = nats.sum(axis=-1, dtype=np.float64) / math.log(2)
        measures, pattern_sums = self._weighted_sums(maps)
        measures = np.concatenate([measures, entropy[..., None]], axis=-1)
        return maps, measures, _classify(pattern_sums / self._length, uniform_masses)

    def _by_head(self, vectors: Floats, attention: SelfAttention) -> Floats:
        """Reshape (blocks, tokens, width) to (blocks, heads, tokens, head width)."""
        return vectors.reshape(*vectors.shape[:-1], -1, attention.head_width).swapaxes(-3, -2)

    def _bias(self, attention: SelfAttention) -> tuple[Floats, Doubles]:
        """Return what is added to the scores, and the patterns' masses under uniform attention to the visible keys."""
        if attention not in self._biases:
            bias = attention.bias(self._gaps)
            visible = np.isfinite(bias[:1])
            uniform = (visible / visible.sum(axis=2, keepdims=True)).astype(np.float32)
            _, pattern_sums = self._weighted_sums(uniform)
            self._biases[attention] = bias, pattern_sums[0] / self._length
        return self._biases[attention]

    def _weighted_sums(self, maps: Floats) -> tuple[Doubles, Doubles]:
        """Return each map's sums for the measures, and its sums for the patterns."""
        sums = (maps.reshape(*maps.shape[:-2], -1) @ self._cell_weights).astype(np.float64)
        return sums[..., : self._measure_count], sums[..., self._measure_count :]


def _classify(masses: Doubles, uniform_masses: Doubles) -> Ints:
    """Return each head's place in `PATTERNS`, given its masses on the sinks, near the diagonal, and on its own text.

    The rules are about lifts. A mass has a lift of 0 if it is that of uniform attention, and of 1 if it is everything.
    """

    def shares(masses: Doubles) -> Doubles:
        sinks, diagonal, own_text = np.moveaxis(masses, -1, 0)
        own_text_share = own_text / np.maximum(1 - sinks, 1e-6)  # of the attention that does not go to sinks
        return np.stack([sinks, diagonal, own_text_share], axis=-1)

    uniform = shares(uniform_masses)
    headroom = np.where(uniform < 0.999, 1 - uniform, np.inf)  # where uniform attention has it all, there is no lift
    lifts = (shares(masses) - uniform) / headroom
    vertical, diagonal, block = np.moveaxis(lifts >= [_STRIPE_LIFT, _STRIPE_LIFT, _BLOCK_LIFT], -1, 0)
    rules = {"both": vertical & diagonal, "vertical": vertical, "diagonal": diagonal, "block": block}
    return np.select(list(rules.values()), [PATTERNS.index(name) for name in rules], PATTERNS.index("heterogeneous"))
