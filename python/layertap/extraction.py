"""`layertap.extract`."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from layertap.filling import Filling, parse_shard
from layertap.selection import Where, parse_words, where_clauses
from layertap.store import Store
from layertap.view import View
from layertap_engine.ablations import Ablate
from layertap_engine.corpus.corpus import Inputs, open_corpus
from layertap_engine.corpus.fields import Columns
from layertap_engine.corpus.paths import PathLike
from layertap_engine.devices import device_kind, gpu_count
from layertap_engine.errors import InputError
from layertap_engine.models.model import load_model
from layertap_engine.options import (
    DEFAULT_MODEL,
    BackendName,
    Device,
    DType,
    Format,
    InputFormat,
    Layers,
    Long,
    Match,
    OnError,
    Pool,
    Precision,
    Reading,
    Special,
    Unit,
    WordRule,
    check_choice,
    check_positive,
)
from layertap_engine.pipeline.cluster import connect
from layertap_engine.pipeline.extractor import make_extractor
from layertap_engine.store.claim import existing_store
from layertap_engine.store.manifest import Request
from layertap_engine.taps import Sites


def extract(
    inputs: Inputs,
    output: PathLike,
    *,
    model: PathLike | Any = DEFAULT_MODEL,
    tokenizer: Any = None,
    revision: str | None = None,
    layers: Layers = "all",
    sites: Sites = "layer",
    ablate: Ablate = (),
    unit: Unit = "word",
    spans: str | None = None,
    pool: Pool = "mean",
    special: Special = "drop",
    word_rule: WordRule = "punctuation",
    words: PathLike | Iterable[str] | None = None,
    match: Match = "casefold",
    max_per_word: int | None = None,
    where: Where = (),
    seed: int = 0,
    long: Long = "window",
    max_length: int | None = None,
    precision: Precision = "fast",
    dtype: DType | None = None,
    format: Format = "arrow",
    no_vectors: bool = False,
    overwrite: bool = False,
    device: Device = "auto",
    backend: BackendName = "auto",
    threads: int | None = None,
    part_rows: int | None = None,
    plan: bool = False,
    shard: str | tuple[int, int] | None = None,
    ray: str | None = None,
    text_column: str | None = None,
    pair_column: str | None = None,
    input_format: InputFormat = "auto",
    encoding: str | None = None,
    on_error: OnError = "stop",
    quiet: bool = False,
) -> Store:
    """Run a model over a corpus, write the store `output`, and open it.

    `inputs` is a file, a folder or a glob, a list of those, a table, or any iterable of texts, word lists or
    dictionaries. `model` is a hub id, a folder, or a live torch module with its `tokenizer`. The other keywords are
    the flags of `layertap extract`.

    If `output` already holds a store of the same inputs, model and options, only its missing or damaged parts are
    computed. After `plan` or one `shard`, the store may be unfinished: `info` describes it, but it cannot be read.
    """
    check_choice("format", format, Format)
    check_positive("part-rows", part_rows)
    own_shard = parse_shard(shard)
    if shard and overwrite:
        raise InputError(
            "--shard cannot --overwrite: each would delete the others' work. Run --plan --overwrite first."
        )
    if plan and (shard or ray):
        raise InputError("--plan computes nothing. Run it first by itself, and then --shard or --ray.")
    if ray and not isinstance(model, str | os.PathLike):
        raise InputError("Ray's workers load the model themselves. Save the module, and give its folder.")
    reading = Reading(
        text_column, pair_column, on_error, parse_words(words), match, max_per_word, where_clauses(where), seed
    )
    path = Path(output).expanduser()
    previous = existing_store(path)
    if previous and not overwrite and previous.manifest.request.model.name == str(model):
        revision = revision or previous.manifest.request.model.revision  # the hub may have moved on
        if backend == "auto" and previous.manifest.backend == "transformers":
            backend = "transformers"
    with ExitStack() as stack:
        corpus = stack.enter_context(open_corpus(inputs, input_format, encoding, Columns(text_column, pair_column)))
        cluster = stack.enter_context(connect(ray)) if ray else None
        if cluster:
            planned = previous.manifest.device if previous and not overwrite else None
            device = cluster.settle(device, planned or ("cpu" if backend == "native" else None))
        extractor = make_extractor(
            load_model(model, revision, tokenizer, as_module=backend == "transformers"),
            layers=layers,
            sites=sites,
            ablate=ablate,
            seed=seed,
            unit=unit,
            spans=spans,
            pool=pool,
            special=special,
            word_rule=word_rule,
            long=long,
            max_length=max_length,
            precision=precision,
            dtype=dtype,
            no_vectors=no_vectors,
            device=device,
            backend=backend,
            threads=threads,
            elsewhere=bool(ray) or (plan and device_kind(device) == "cuda" and not gpu_count()),
        )
        request = Request(extractor.model.card, extractor.options, format, corpus.inputs, reading)
        filling = Filling(
            path, corpus, extractor, request, part_rows, overwrite, plan, own_shard, cluster, threads, quiet
        )
        return Store(View(filling.run()))
