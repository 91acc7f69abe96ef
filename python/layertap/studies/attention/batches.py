"""Run batches through one or two models, and sum up what their heads do."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from layertap_engine.backends.onnx.backend import OnnxBackend
from layertap_engine.config.taps import taps_of
from layertap_engine.corpus.block import place_of
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.system.errors import InputError
from layertap_engine.tokenize.align import Alignment
from layertap_engine.tokenize.batch import PackedBatch, longest_first
from layertap_engine.tokenize.rows import fit_tokens, rearranged
from layertap_engine.tokenize.tokens import Tokens
from layertap_kernels.arrays import Doubles, Ints
from layertap_kernels.cosines import unit_rows
from layertap_kernels.ragged import offsets_of, owners, places, ranges
from .maps_file import MapsFile
from .profile import MEASURES, InputProfiler
from .results import PATTERNS


@dataclass(frozen=True, eq=False)
class Totals:
    measures: Doubles
    """(models, blocks, heads, `MEASURES`), summed over tokens."""
    patterns: Doubles
    """(models, blocks, heads, `PATTERNS`): how many records have each."""
    cosines: Doubles
    """(blocks, heads), summed over records."""

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(self.measures + other.measures, self.patterns + other.patterns, self.cosines + other.cosines)


def tokens_of(block: pa.RecordBatch, extractors: Sequence[Extractor]) -> tuple[Tokens, int]:
    """What the models are given, which must be the same for both, and how many records are truncated."""
    first = extractors[0]
    tokens, long = fit_tokens(block, first.tokenizer, first.options)
    for other in extractors[1:]:
        theirs = fit_tokens(block, other.tokenizer, other.options)[0]
        unequal = np.flatnonzero(theirs.lengths != tokens.lengths)
        if not len(unequal):
            unequal = owners(tokens.lengths)[theirs.ids != tokens.ids]
        if len(unequal):
            raise InputError(
                f"{place_of(block, unequal[0])} has other tokens in {other.model.card.name} than in "
                f"{first.model.card.name}, so their maps cannot be compared. Run each --model by itself."
            )
    if "order" in first.options.ablate:
        tokens, _ = rearranged(block, tokens, Alignment.of(block, tokens), first.tokenizer, first.options)
    return tokens, long


class BatchProfiler:
    """Attention is computed in float32. The softmax would magnify the error of the int16 back end past its limit."""

    def __init__(self, extractors: Sequence[Extractor], layers: Sequence[int]) -> None:
        self._layers, self._networks = layers, [one.running.network for one in extractors]
        self._tokenizer, taps = extractors[0].tokenizer, taps_of(layers, ("query", "key"))
        self._backends = [OnnxBackend(one.running, taps, maximum=False) for one in extractors]

    def empty(self) -> Totals:
        shape = len(self._backends), len(self._layers), self._networks[0].heads
        return Totals(np.zeros((*shape, len(MEASURES))), np.zeros((*shape, len(PATTERNS))), np.zeros(shape[1:]))

    def batches(self, tokens: Tokens) -> Iterator[Ints]:
        """The block's records that have tokens, the longest first."""
        filled = np.flatnonzero(tokens.lengths)
        return longest_first(filled, tokens.lengths[filled], self._backends[0].batch_tokens)

    def profile(
        self,
        tokens: Tokens,
        batch: Ints,
        records: Ints,
        kept: Collection[int],
        file: MapsFile | None,
        tick: Callable[[float], None],
    ) -> Totals:
        """`records` are the numbers of the block's, and the maps of those that are `kept` go into the `file`."""
        lengths, totals, blocks = tokens.lengths[batch], self.empty(), len(self._layers)
        sources, offsets = ranges(tokens.offsets[batch], lengths), offsets_of(lengths)
        each, special = np.arange(len(sources)), tokens.kinds[sources] % 2 == 0
        inputs = PackedBatch(tokens.ids[sources], places(lengths), tokens.types[sources], offsets, each, each + 1)
        outputs = [backend.run(inputs) for backend in self._backends]
        for record, span in zip(records[batch].tolist(), map(slice, offsets, offsets[1:]), strict=True):
            profile, saved = InputProfiler(special[span], tokens.segments[sources[span]]), []
            for block, layer in enumerate(self._layers):
                maps = []
                for model, taps in enumerate(outputs):
                    head_maps, measures, patterns = profile(
                        taps[block][span], taps[blocks + block][span], self._networks[model].attention(layer)
                    )
                    totals.measures[model, block] += measures
                    totals.patterns[model, block, np.arange(len(patterns)), patterns] += 1
                    maps.append(head_maps)
                if len(maps) == 2:
                    totals.cosines[block] += np.vecdot(*(unit_rows(one.reshape(len(one), -1)) for one in maps))
                saved += [maps] if record in kept else []
            if not np.isfinite(totals.measures).all():
                raise InputError(f"The model gives NaN or infinity for record {record}. Check its weights.")
            if file and saved:
                file.add(record, self._tokenizer.strings(inputs.ids[span]).to_pylist(), list(zip(*saved, strict=True)))
            tick(span.stop - span.start)
        return totals
