"""`layertap.attention`."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import pyarrow as pa

from layertap.analysis.corpora import open_records
from layertap.analysis.saving import Saver
from layertap.analysis.workers import workers
from layertap.flags.studies import AttentionFlags
from layertap.output.files import check_output
from layertap_engine.config.ablations import parse_ablations
from layertap_engine.config.choices import (
    PathLike,
    as_list,
    listed,
)
from layertap_engine.config.declare import takes
from layertap_engine.config.flags import ExtractorFlags
from layertap_engine.corpus.block import block_of, groups_of, text_columns
from layertap_engine.corpus.record import Record
from layertap_engine.corpus.spacing import as_written, multiwords_of
from layertap_engine.corpus.words import KeepingWhole
from layertap_engine.models.loading.load import load_model
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.system.errors import InputError, log
from layertap_engine.tokenize.rows import tokens_for_planning
from .batches import BatchProfiler, Totals, tokens_of
from .maps_file import maps_file
from .profile import MEASURES
from .results import PATTERNS, Attention, Head, HeadSimilarity, ModelAttention
from .sheet import attention_sheet

_MOST_MAPS = 100_000
_USUAL_LENGTH = 1024
"""A map grows with the square of the length, which only a table of positions keeps small."""


@takes(AttentionFlags)
def attention(flags: AttentionFlags) -> Attention:
    """What every head attends to, over a corpus.

    With two models, each head is also compared with its twin. Only the maps of `records` are kept, in `maps`.
    """
    kept, saver = _parse_records(flags.records, flags.maps), Saver(flags)
    path = check_output(flags.maps, "--maps", [".npz"], overwrite=flags.overwrite) if flags.maps else None
    extractors = _extractors(flags)
    if not (chosen := [layer for layer in extractors[0].options.layers if layer]):
        raise InputError("Layer 0 is the embeddings, which have no heads. Choose --layers from 1 up.")
    with ExitStack() as stack:
        read = stack.enter_context(open_records(flags.inputs, flags))
        count, tokens, truncated, paired = _count_tokens(_blocks(read(), extractors[0]), extractors, kept)
        profiler = BatchProfiler(extractors, chosen)
        file = stack.enter_context(maps_file(path, chosen)) if path else None
        pool = stack.enter_context(workers(f"Measuring attention on {tokens:,} tokens", tokens, flags))
        totals, tick = profiler.empty(), pool.ticker("attention")
        for block in _blocks(read(), extractors[0]):
            fed, numbers = tokens_of(block, extractors)[0], np.asarray(block["record"])
            jobs = [partial(profiler.profile, fed, batch, numbers, kept, file, tick) for batch in profiler.batches(fed)]
            totals = sum(pool.run(jobs), totals)
    models = (_describe(one, chosen, totals, place, count, tokens) for place, one in enumerate(extractors))
    cosines = np.ndenumerate(totals.cosines / count) if len(extractors) == 2 else ()
    similarity = (HeadSimilarity(chosen[block], head, float(cosine)) for (block, head), cosine in cosines)
    return saver.save(Attention(count, tokens, truncated, paired, tuple(models), tuple(similarity)), attention_sheet)


def _parse_records(records: str | int | Iterable[int] | None, maps: PathLike | None) -> frozenset[int]:
    if (records is None) != (maps is None):
        raise InputError("--records chooses the records whose maps go into the file --maps. Give both, or neither.")
    numbers: set[int] = set()
    for item in () if records is None else listed(records):
        found = re.fullmatch(r"\s*(\d{1,18})(?:-(\d{1,18}))?\s*", item)
        if not (found and 0 <= (last := int(found[2] or found[1])) - int(found[1]) < _MOST_MAPS):
            raise InputError(
                f"Cannot read --records {item!r:.40}. Write numbers from 0 and short ranges, as in 0,5,9-12."
            )
        numbers.update(range(int(found[1]), last + 1))
    return frozenset(numbers)


def _extractors(flags: AttentionFlags) -> list[Extractor]:
    names = as_list(flags.model)
    if len(names) not in (1, 2) or not all(isinstance(name, str | os.PathLike) for name in names):
        raise InputError("Give --model once, or twice to compare two checkpoints: each time an id or a folder.")
    if "context" in (ablate := parse_ablations(flags.ablate)):
        raise InputError("--ablate context runs each word alone, which leaves nothing to attend to. Leave it out.")
    models = [load_model(name, flags.revision) for name in names]
    networks = [one.network_for("Looking at heads") for one in models]
    shapes = [f"{one.depth} {'causal ' * one.causal}blocks of {one.heads} heads" for one in networks]
    if len(set(shapes)) > 1:
        raise InputError(f"One model has {shapes[0]}, and the other {shapes[1]}. Run each --model by itself.")
    length = flags.max_length or min(
        one.max_length if one.embeddings.positions else min(one.max_length, _USUAL_LENGTH) for one in networks
    )
    own = {"ablate": ablate, "long": "truncate", "max_length": length, "device": "cpu"}
    running = ExtractorFlags.of(flags, model=None, **own)
    return [Extractor.of(running, one) for one in models]


def _blocks(records: Iterator[Record], extractor: Extractor) -> Iterator[pa.RecordBatch]:
    for group in groups_of(records):
        block = block_of(group, KeepingWhole(extractor.tokenizer.typed.all))
        yield as_written(block, multiwords_of(group, block)) if extractor.options.spacing == "written" else block


def _count_tokens(
    blocks: Iterator[pa.RecordBatch], extractors: Sequence[Extractor], kept: frozenset[int]
) -> tuple[int, int, int, bool]:
    """Read all the input before the model runs. Returns how many records and tokens there are, how many records are
    truncated, and whether they are pairs."""
    records, tokens, truncated, paired, missing = 0, 0, 0, False, set(kept)
    for block in blocks:
        tokens_for_planning(block, extractors[0].tokenizer, extractors[0].options)
        fed, long = tokens_of(block, extractors)
        missing.difference_update(np.asarray(block["record"])[fed.lengths > 0].tolist())
        records, tokens = records + int(np.count_nonzero(fed.lengths)), tokens + len(fed.ids)
        truncated, paired = truncated + long, len(text_columns(block)) == 2
    if missing or not tokens:
        raise InputError(
            f"The corpus has no record {min(missing)} with tokens. Check --records, which counts from 0."
            if missing
            else "No record has a token. Check that it is the right input."
        )
    if truncated:
        log.warning("%d records are truncated to %d tokens.", truncated, extractors[0].options.max_length)
    return records, tokens, truncated, paired


def _describe(
    extractor: Extractor, layers: Sequence[int], totals: Totals, place: int, records: int, tokens: int
) -> ModelAttention:
    heads, patterns = [], totals.patterns[place] / records
    for block, head in np.ndindex(patterns.shape[:2]):
        means = dict(zip(MEASURES, (totals.measures[place, block, head] / tokens).tolist(), strict=True))
        shares = dict(zip(PATTERNS, patterns[block, head].tolist(), strict=True))
        heads.append(
            Head(layers[block], head, **means, neighbours=means["previous"] + means["following"], patterns=shares)
        )
    overall = dict(zip(PATTERNS, patterns.mean(axis=(0, 1)).tolist(), strict=True))
    return ModelAttention(extractor.model.card.name, extractor.options.ablate, tuple(heads), overall)
