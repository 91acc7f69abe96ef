"""`layertap.extract`."""

import logging
import os
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import cast

from layertap.progress import progress_bar
from layertap.sizes import readable_size
from layertap.store import Store
from layertap.view import View
from layertap_engine.corpus.files import FileCorpus, PathLike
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
    Pool,
    Precision,
    Special,
    Unit,
    WordRule,
    check_choice,
    check_positive,
)
from layertap_engine.pipeline.extractor import Extractor, make_extractor
from layertap_engine.pipeline.plan import plan_store
from layertap_engine.pipeline.run import run_parts
from layertap_engine.store.claim import claim, existing_store
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.manifest import Request

_FIXED_ROW_BYTES = 33  # record, index, start, end, segment, position, n_tokens and the text's offset

log = logging.getLogger("layertap")


def extract(
    inputs: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    model: PathLike = DEFAULT_MODEL,
    revision: str | None = None,
    layers: Layers = "all",
    unit: Unit = "word",
    pool: Pool = "mean",
    special: Special = "drop",
    word_rule: WordRule = "punctuation",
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
    input_format: InputFormat = "auto",
    encoding: str | None = None,
    quiet: bool = False,
) -> Store:
    """Run a model over one or more files, write the store `output`, and open it.

    The keywords are the flags of `layertap extract`. If `output` already holds a store of the same inputs, model
    and options, only its missing parts are computed.
    """
    check_choice("format", format, Format)
    check_positive("part-rows", part_rows)
    path = Path(output).expanduser()
    previous = existing_store(path)
    corpus = FileCorpus([inputs] if isinstance(inputs, str | os.PathLike) else list(inputs), input_format, encoding)
    if previous and not overwrite and previous.manifest.request.model.name == os.fspath(model):
        revision = revision or previous.manifest.request.model.revision  # the hub may have moved on
    extractor = make_extractor(
        load_model(model, revision),
        layers=layers,
        unit=unit,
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
    request = Request(extractor.model.card, extractor.options, format, corpus.inputs)
    store = None if overwrite else _matching_store(path, request, backend)
    if store and not store.missing_parts():
        log.info("%s is already complete.", path)
        return Store(View(store))
    try:
        with claim(path):
            store = (
                None if overwrite else _matching_store(path, request, backend)
            )  # again, now that nobody else can write
            if store:
                extractor = _as_planned(extractor, store)
            else:
                store = plan_store(path, corpus, extractor, request, part_rows)
            _finish(store, extractor, quiet)
    except OSError as error:
        kept = "Finished parts are kept: fix this, and run the command again without --overwrite."
        raise LayertapError(
            f"Cannot write {path}: {os.strerror(error.errno) if error.errno else first_line(error)}. "
            + (kept if store else "Fix this, and run the command again.")
        ) from error
    return Store(View(store))


def _matching_store(path: Path, request: Request, backend: BackendName) -> StoreFolder | None:
    store = existing_store(path)
    if store and (differences := store.manifest.differences(request, backend)):
        raise InputError(
            f"{path} holds a store made with {'; '.join(differences)}. Choose another -o, or add --overwrite."
        )
    return store


def _as_planned(extractor: Extractor, store: StoreFolder) -> Extractor:
    """One store never mixes two back ends."""
    planned = store.manifest.backend
    check_choice("backend", planned, BackendName)
    extractor = replace(extractor, asked_backend=cast(BackendName, planned))
    if extractor.backend.name != planned:
        raise InputError(f"{store.path} was begun on the {planned} back end, which cannot go on. Add --overwrite.")
    return extractor


def _finish(store: StoreFolder, extractor: Extractor, quiet: bool) -> None:
    parts, missing = store.manifest.parts, store.missing_parts()
    store.check_records(missing)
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
    with progress_bar(heading, rows, quiet=quiet) as advance:
        run_parts(extractor, store, missing, advance)
