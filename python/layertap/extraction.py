"""`layertap.extract`."""

import logging
import os
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from layertap.progress import extraction_progress
from layertap.selection import Where, parse_words, where_clauses
from layertap.sizes import readable_size
from layertap.store import Store
from layertap.view import View
from layertap_engine.corpus.corpus import Corpus, Inputs, open_corpus
from layertap_engine.corpus.fields import Columns
from layertap_engine.corpus.paths import PathLike
from layertap_engine.errors import InputError, LayertapError, first_line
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
    format_layers,
)
from layertap_engine.pipeline.extractor import Extractor, make_extractor
from layertap_engine.pipeline.plan import plan_store, restore_records
from layertap_engine.pipeline.run import run_parts
from layertap_engine.store.claim import claim, existing_store
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.manifest import Request

_FIXED_ROW_BYTES = 33  # record, index, start, end, segment, position, n_tokens and the text's offset

log = logging.getLogger("layertap")


def extract(
    inputs: Inputs,
    output: PathLike,
    *,
    model: PathLike | Any = DEFAULT_MODEL,
    tokenizer: Any = None,
    revision: str | None = None,
    layers: Layers = "all",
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
    computed.
    """
    check_choice("format", format, Format)
    check_positive("part-rows", part_rows)
    reading = Reading(
        text_column, pair_column, on_error, parse_words(words), match, max_per_word, where_clauses(where), seed
    )
    path = Path(output).expanduser()
    previous = existing_store(path)
    if previous and not overwrite and previous.manifest.request.model.name == str(model):
        revision = revision or previous.manifest.request.model.revision  # the hub may have moved on
        if backend == "auto" and previous.manifest.backend == "transformers":
            backend = "transformers"
    with open_corpus(inputs, input_format, encoding, Columns(text_column, pair_column)) as corpus:
        extractor = make_extractor(
            load_model(model, revision, tokenizer, as_module=backend == "transformers"),
            layers=layers,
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
        )
        request = Request(extractor.model.card, extractor.options, format, corpus.inputs, reading)
        return Store(View(_write(path, corpus, extractor, request, part_rows, overwrite=overwrite, quiet=quiet)))


def _write(
    path: Path,
    corpus: Corpus,
    extractor: Extractor,
    request: Request,
    part_rows: int | None,
    *,
    overwrite: bool,
    quiet: bool,
) -> StoreFolder:
    def matching_store() -> StoreFolder | None:
        store = None if overwrite else existing_store(path)
        if store and (differences := store.manifest.differences(request, extractor.asked_backend)):
            found = "; ".join(differences)
            raise InputError(f"{path} holds a store made with {found}. Choose another -o, or add --overwrite.")
        return store

    store = matching_store()
    damaged = store.damaged_parts() if store else []
    if store and not damaged and not store.missing_parts():
        log.info("%s is already complete.", path)
        return store
    try:
        with claim(path):
            if store := matching_store():  # again, now that nobody else can write
                extractor = _as_planned(extractor, store)
                _repair(store, damaged, corpus, extractor)
            else:
                store = plan_store(path, corpus, extractor, request, part_rows)
            _finish(store, extractor, quiet)
    except OSError as error:
        kept = "Finished parts are kept: fix this, and run the command again without --overwrite."
        raise LayertapError(
            f"Cannot write {path}: {os.strerror(error.errno) if error.errno else first_line(error)}. "
            + (kept if store else "Fix this, and run the command again.")
        ) from error
    return store


def _as_planned(extractor: Extractor, store: StoreFolder) -> Extractor:
    """One store never mixes two back ends."""
    planned = store.manifest.backend
    check_choice("backend", planned, BackendName)
    extractor = replace(extractor, asked_backend=cast(BackendName, planned))
    if extractor.backend.name != planned:
        raise InputError(f"{store.path} was begun on the {planned} back end. Give --backend {planned}, or --overwrite.")
    return extractor


def _repair(store: StoreFolder, damaged: list[int], corpus: Corpus, extractor: Extractor) -> None:
    """Make damaged parts missing, and see that every missing part has its records."""
    if damaged:
        log.warning(
            "These parts of %s are damaged, and will be computed again: %s.", store.path, format_layers(damaged)
        )
    for part in damaged:
        store.file("done", part).unlink(missing_ok=True)
    if lost := store.damaged_records(store.missing_parts()):
        restore_records(store, set(lost), corpus, extractor)


def _finish(store: StoreFolder, extractor: Extractor, quiet: bool) -> None:
    parts, missing = store.manifest.parts, store.missing_parts()
    rows = sum(parts[part].rows for part in missing)
    records_bytes = sum(store.file("records", part).stat().st_size for part in missing)
    row_bytes = _FIXED_ROW_BYTES + (0 if extractor.options.no_vectors else extractor.vector_bytes)
    expected = rows * row_bytes + 2 * records_bytes  # the rows repeat the records' words and labels
    if expected > (free := shutil.disk_usage(store.path).free):
        log.warning(
            "%s needs about %s, and its disk has %s free. Make room, or choose fewer --layers.",
            store.path,
            readable_size(expected),
            readable_size(free),
        )
    resuming = f"Resuming with {len(missing)} of {len(parts)} parts left: " if len(missing) < len(parts) else ""
    heading = (
        f"{resuming}{rows:,} rows, about {readable_size(expected)} on disk "
        f"({extractor.backend.name} back end, CPU, {extractor.threads} thread{'s' * (extractor.threads > 1)})"
    )
    with extraction_progress(heading, rows, quiet=quiet) as advance:
        run_parts(extractor, store, missing, advance)
