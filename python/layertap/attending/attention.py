"""`layertap.attention`."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import pyarrow as pa

from layertap.attending.maps_file import maps_file
from layertap.attending.profile import MEASURES
from layertap.attending.results import PATTERNS, Attention, Head, HeadSimilarity, ModelAttention
from layertap.attending.watch import Totals, Watcher, tokens_of
from layertap.corpora import CorpusReader
from layertap.outputs import check_output
from layertap.saving import Saver
from layertap.workers import workers
from layertap_engine.ablations import Ablate, parse_ablations
from layertap_engine.corpus.block import blocks_of, text_columns
from layertap_engine.corpus.corpus import Inputs
from layertap_engine.corpus.paths import PathLike
from layertap_engine.errors import InputError
from layertap_engine.models.families import FAMILIES
from layertap_engine.models.model import load_model
from layertap_engine.models.network import Network
from layertap_engine.options import DEFAULT_MODEL, InputFormat, Layers, OnError, check_seed
from layertap_engine.pipeline.extractor import Extractor, make_extractor
from layertap_engine.taps import listed
from layertap_engine.tokenize.rows import tokens_for_planning

_MOST_MAPS = 100_000

log = logging.getLogger("layertap")


def attention(
    inputs: Inputs,
    *,
    model: PathLike | Iterable[PathLike] = (DEFAULT_MODEL,),
    revision: str | None = None,
    layers: Layers = "all",
    ablate: Ablate = (),
    max_length: int | None = None,
    records: str | int | Iterable[int] | None = None,
    maps: PathLike | None = None,
    text_column: str | None = None,
    pair_column: str | None = None,
    input_format: InputFormat = "auto",
    encoding: str | None = None,
    on_error: OnError = "stop",
    seed: int = 0,
    threads: int | None = None,
    output: PathLike | None = None,
    plot: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Attention:
    """What every head attends to, over a corpus. The keywords are the flags of `layertap attention`.

    With two models, each head is also compared with its twin. Only the maps of `records` are kept, in `maps`.
    """
    kept, saver = _parse_records(records, maps), Saver(output, plot, overwrite=overwrite)
    path = check_output(maps, "--maps", [".npz"], overwrite=overwrite) if maps else None
    extractors = _extractors(model, revision, layers, ablate, max_length, check_seed(seed), threads)
    if not (chosen := [layer for layer in extractors[0].options.layers if layer]):
        raise InputError("Layer 0 is the embeddings, which have no heads. Choose --layers from 1 up.")
    with ExitStack() as stack:
        read = stack.enter_context(
            CorpusReader(text_column, pair_column, input_format, encoding, on_error).open(inputs)
        )
        count, tokens, truncated, paired = _survey(blocks_of(read(), "punctuation"), extractors, kept)
        watcher, file = Watcher(extractors, chosen), stack.enter_context(maps_file(path, chosen)) if path else None
        pool = stack.enter_context(workers(f"Watching {tokens:,} tokens", tokens, threads, quiet=quiet))
        totals, tick = watcher.empty(), pool.ticker("attention")
        for block in blocks_of(read(), "punctuation"):
            own, numbers = tokens_of(block, extractors)[0], np.asarray(block["record"])
            jobs = [partial(watcher.watch, own, batch, numbers, kept, file, tick) for batch in watcher.batches(own)]
            totals = sum(pool.run(jobs), totals)
    models = (_describe(one, chosen, totals, place, count, tokens) for place, one in enumerate(extractors))
    cosines = np.ndenumerate(totals.cosines / count) if len(extractors) == 2 else ()
    similarity = (HeadSimilarity(chosen[block], head, float(cosine)) for (block, head), cosine in cosines)
    return saver.save(Attention(count, tokens, truncated, paired, tuple(models), tuple(similarity)))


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


def _extractors(
    model: PathLike | Iterable[PathLike],
    revision: str | None,
    layers: Layers,
    ablate: Ablate,
    max_length: int | None,
    seed: int,
    threads: int | None,
) -> list[Extractor]:
    names = list(model) if isinstance(model, Iterable) and not isinstance(model, str) else [model]
    if len(names) not in (1, 2) or not all(isinstance(name, str | os.PathLike) for name in names):
        raise InputError("Give --model once, or twice to compare two checkpoints: each time an id or a folder.")
    if "context" in (ablate := parse_ablations(ablate)):
        raise InputError("--ablate context runs each word alone, which leaves nothing to attend to. Leave it out.")
    models, shapes = [load_model(name, revision) for name in names], []
    for one in models:
        if not isinstance(one.body, Network):
            raise InputError(f"layertap cannot look at the heads of {one.card.name}. Use {FAMILIES}.")
        shapes.append(f"{one.body.depth} {'causal ' * one.body.causal}blocks of {one.body.heads} heads")
    if len(set(shapes)) > 1:
        raise InputError(f"One model has {shapes[0]}, and the other {shapes[1]}. Run each --model by itself.")
    length = min(one.body.max_length for one in models) if max_length is None else max_length
    return [
        make_extractor(
            one, layers=layers, ablate=ablate, seed=seed, long="truncate", max_length=length, threads=threads
        )
        for one in models
    ]


def _survey(
    blocks: Iterator[pa.RecordBatch], extractors: Sequence[Extractor], kept: frozenset[int]
) -> tuple[int, int, int, bool]:
    """Read all the input before the model runs. Returns how many records and tokens there are, how many records are
    truncated, and whether they are pairs."""
    records, tokens, truncated, paired, missing = 0, 0, 0, False, set(kept)
    for block in blocks:
        tokens_for_planning(block, extractors[0].model.tokenizer, extractors[0].options)
        own, long = tokens_of(block, extractors)
        missing.difference_update(np.asarray(block["record"])[own.lengths > 0].tolist())
        records, tokens = records + int(np.count_nonzero(own.lengths)), tokens + len(own.ids)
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
