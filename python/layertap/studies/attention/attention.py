"""`layertap.attention`: load the models, check and count the corpus, profile its records, and average the totals."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from layertap.analysis.raw_text import open_records
from layertap.analysis.saving import Saver
from layertap.analysis.workers import workers
from layertap.flags.studies import AttentionFlags
from layertap.output.files import check_output
from layertap_engine.config.ablations import parse_ablations
from layertap_engine.config.choices import as_list, split_commas
from layertap_engine.config.declare import takes
from layertap_engine.config.flags import ExtractorFlags
from layertap_engine.corpus.block import block_of, groups_of, place_of, text_columns
from layertap_engine.corpus.record import Record
from layertap_engine.corpus.spacing import as_written, multiwords_of
from layertap_engine.corpus.words import ControlTokenRule
from layertap_engine.models.loading.load import load_model
from layertap_engine.models.network import Network
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.system.errors import InputError, log
from layertap_engine.tokenize.rearrange import rearranged
from layertap_engine.tokenize.rows import fit_tokens, tokens_for_planning
from layertap_engine.tokenize.tokens import Alignment, Tokens
from layertap_kernels.ragged import owners
from .profile import MEASURES, BatchProfiler, Totals, open_maps_file
from .results import PATTERNS, Attention, Head, HeadSimilarity, ModelAttention

_MAX_RANGE = 100_000
"""The most records in one range of --records."""
_DEFAULT_MAX_LENGTH = 1024
"""The default --max-length for a model with no table of positions to limit it. A map grows with the length squared."""


@dataclass
class _CorpusCounts:
    records: int = 0
    """How many records have tokens."""
    tokens: int = 0
    truncated: int = 0
    paired: bool = False


@takes(AttentionFlags)
def attention(flags: AttentionFlags) -> Attention:
    """Measure what every head attends to, over a corpus.

    With two models, each head is also compared with the same head of the other. Only the full maps of `records` are
    kept, in the file `maps`.
    """
    saved_records = _parse_records(flags)
    saver = Saver(flags)
    maps_path = check_output(flags.maps, "--maps", [".npz"], overwrite=flags.overwrite) if flags.maps else None
    extractors = _load_extractors(flags)
    layers = [layer for layer in extractors[0].options.layers if layer > 0]
    if not layers:
        raise InputError("Layer 0 is the embeddings, which have no heads. Choose --layers from 1 up.")

    with ExitStack() as stack:
        read = stack.enter_context(open_records(flags.inputs, flags))
        counts = _check_corpus(_record_blocks(read(), extractors[0]), extractors, saved_records)
        maps_file = stack.enter_context(open_maps_file(maps_path, layers)) if maps_path else None
        profiler = BatchProfiler(extractors, layers, saved_records, maps_file)
        totals = _profile_corpus(_record_blocks(read(), extractors[0]), extractors, profiler, counts.tokens, flags)

    result = Attention(
        records=counts.records,
        tokens=counts.tokens,
        truncated=counts.truncated,
        paired=counts.paired,
        models=tuple(_describe_model(one, model, layers, totals, counts) for model, one in enumerate(extractors)),
        similarity=_head_similarities(layers, totals, counts) if len(extractors) == 2 else (),
    )
    return saver.save(result)


def _parse_records(flags: AttentionFlags) -> frozenset[int]:
    """Return the numbers of the records whose maps are saved."""
    if (flags.records is None) != (flags.maps is None):
        raise InputError("--records chooses the records whose maps go into the file --maps. Give both, or neither.")
    if flags.records is None:
        return frozenset()
    return frozenset(number for item in split_commas(flags.records) for number in _parse_range(item))


def _parse_range(item: str) -> range:
    if match := re.fullmatch(r"\s*(\d{1,18})(?:-(\d{1,18}))?\s*", item):
        first, last = int(match[1]), int(match[2] or match[1])
        if 0 <= last - first < _MAX_RANGE:
            return range(first, last + 1)
    raise InputError(f"Cannot read --records {item!r:.40}. Write numbers from 0 and short ranges, as in 0,5,9-12.")


def _load_extractors(flags: AttentionFlags) -> list[Extractor]:
    """Load the one or two models, with the same options for both."""
    names = as_list(flags.model)
    if len(names) not in (1, 2) or not all(isinstance(name, str | os.PathLike) for name in names):
        raise InputError("Give --model once, or twice to compare two checkpoints: each time an id or a folder.")
    ablate = parse_ablations(flags.ablate)
    if "context" in ablate:
        raise InputError("--ablate context runs each word alone, which leaves nothing to attend to. Leave it out.")
    models = [load_model(name, flags.revision) for name in names]
    networks = [model.network_for("Looking at heads") for model in models]
    shapes = [_describe_shape(network) for network in networks]
    if len(set(shapes)) > 1:
        raise InputError(f"One model has {shapes[0]}, and the other {shapes[1]}. Run each --model by itself.")
    max_length = flags.max_length or min(map(_default_max_length, networks))
    shared = ExtractorFlags.of(flags, model=None, ablate=ablate, long="truncate", max_length=max_length, device="cpu")
    return [Extractor.of(shared, model) for model in models]


def _describe_shape(network: Network) -> str:
    blocks = "causal blocks" if network.causal else "blocks"
    return f"{network.depth} {blocks} of {network.heads} heads"


def _default_max_length(network: Network) -> int:
    return network.max_length if network.embeddings.positions else min(network.max_length, _DEFAULT_MAX_LENGTH)


def _record_blocks(records: Iterator[Record], extractor: Extractor) -> Iterator[pa.RecordBatch]:
    """Group the records into the blocks that are tokenized at once, with their words spaced as `extract` does."""
    for group in groups_of(records):
        block = block_of(group, ControlTokenRule(extractor.tokenizer.typed.all))
        yield as_written(block, multiwords_of(group, block)) if extractor.options.spacing == "written" else block


def _tokenize(block: pa.RecordBatch, extractors: Sequence[Extractor]) -> tuple[Tokens, int]:
    """Return a block's tokens, which must be the same for both models, and how many records are truncated."""
    first = extractors[0]
    tokens, truncated = fit_tokens(block, first.tokenizer, first.options)
    for other in extractors[1:]:
        other_tokens = fit_tokens(block, other.tokenizer, other.options)[0]
        differing = np.flatnonzero(other_tokens.lengths != tokens.lengths)
        if not len(differing):
            differing = owners(tokens.lengths)[other_tokens.ids != tokens.ids]
        if len(differing):
            raise InputError(
                f"{place_of(block, differing[0])} has other tokens in {other.model.card.name} than in "
                f"{first.model.card.name}, so their maps cannot be compared. Run each --model by itself."
            )
    if "order" in first.options.ablate:
        tokens, _ = rearranged(block, tokens, Alignment.of(block, tokens), first.tokenizer, first.options)
    return tokens, truncated


def _check_corpus(
    blocks: Iterable[pa.RecordBatch], extractors: Sequence[Extractor], saved_records: frozenset[int]
) -> _CorpusCounts:
    """Tokenize and count the whole corpus, so that a fault in it is found before the model runs."""
    counts = _CorpusCounts()
    missing = set(saved_records)
    for block in blocks:
        tokens_for_planning(block, extractors[0].tokenizer, extractors[0].options)  # this makes the checks of `extract`
        tokens, truncated = _tokenize(block, extractors)
        missing.difference_update(np.asarray(block["record"])[tokens.lengths > 0].tolist())
        counts.records += int(np.count_nonzero(tokens.lengths))
        counts.tokens += len(tokens.ids)
        counts.truncated += truncated
        counts.paired = len(text_columns(block)) == 2
    if missing:
        raise InputError(f"The corpus has no record {min(missing)} with tokens. Check --records, which counts from 0.")
    if not counts.tokens:
        raise InputError("No record has a token. Check that it is the right input.")
    if counts.truncated:
        log.warning("%d records are truncated to %d tokens.", counts.truncated, extractors[0].options.max_length)
    return counts


def _profile_corpus(
    blocks: Iterable[pa.RecordBatch],
    extractors: Sequence[Extractor],
    profiler: BatchProfiler,
    token_count: int,
    flags: AttentionFlags,
) -> Totals:
    """Profile the corpus a block at a time, with one of the block's batches on each core."""
    totals = profiler.empty_totals()
    with workers(f"Measuring attention on {token_count:,} tokens", token_count, flags) as pool:
        tick = pool.ticker("attention")
        for block in blocks:
            tokens, _ = _tokenize(block, extractors)
            record_numbers = np.asarray(block["record"])
            jobs = [
                partial(profiler.profile, tokens, batch, record_numbers, tick) for batch in profiler.batches(tokens)
            ]
            totals = sum(pool.run(jobs), start=totals)
    return totals


def _describe_model(
    extractor: Extractor, model: int, layers: Sequence[int], totals: Totals, counts: _CorpusCounts
) -> ModelAttention:
    """Turn the totals of the first model (0) or the second (1) into means for each head."""
    measures = totals.measures[model] / counts.tokens
    patterns = totals.patterns[model] / counts.records
    heads = []
    for block, head in np.ndindex(patterns.shape[:2]):
        means = dict(zip(MEASURES, measures[block, head].tolist(), strict=True))
        shares = dict(zip(PATTERNS, patterns[block, head].tolist(), strict=True))
        neighbours = means["previous"] + means["following"]
        heads.append(Head(layers[block], head, **means, neighbours=neighbours, patterns=shares))
    overall_shares = dict(zip(PATTERNS, patterns.mean(axis=(0, 1)).tolist(), strict=True))
    return ModelAttention(extractor.model.card.name, extractor.options.ablate, tuple(heads), overall_shares)


def _head_similarities(layers: Sequence[int], totals: Totals, counts: _CorpusCounts) -> tuple[HeadSimilarity, ...]:
    means = totals.cosines / counts.records
    return tuple(HeadSimilarity(layers[block], head, float(cosine)) for (block, head), cosine in np.ndenumerate(means))
