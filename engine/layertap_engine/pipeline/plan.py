"""Plan a store: read the whole corpus, cut it into parts, and write records/ and then the manifest."""

import json
import math
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO

import msgspec
import numpy as np
import pyarrow as pa

from layertap_engine.config.options import Options
from layertap_engine.corpus.block import text_lengths
from layertap_engine.corpus.corpus import Corpus, Skipped
from layertap_engine.store.claim import clear
from layertap_engine.store.commit import publish_batches
from layertap_engine.store.folder import FOLDERS, MANIFEST, SKIPPED, StoreFolder, part_path
from layertap_engine.store.locks import DRAFTS
from layertap_engine.store.manifest import Part, Request, from_text, to_text
from layertap_engine.system.errors import InputError, first_line, log
from layertap_engine.system.publish import checksum, publish_text, publishing
from layertap_kernels.arrays import Doubles, Ints
from .extractor import Extractor
from .scan import CorpusScan

PART_BYTES = 256 << 20
PART_CHARACTERS = 1 << 20
"""Where rows are few or small, text limits a part instead, so that an interrupted run loses minutes at most."""
_TOKEN_CHARACTERS = 4

Slice = tuple[int, pa.RecordBatch, int]
"""A key for the part that it goes to, some records, and how many rows they have."""


def plan_store(
    path: Path, corpus: Corpus, extractor: Extractor, request: Request, part_rows: int | None
) -> StoreFolder:
    """Plan into a claimed folder. What it holds is replaced only after the corpus and the model have proved usable."""
    try:
        msgspec.convert(from_text(to_text(request)), Request)
    except (TypeError, msgspec.ValidationError) as error:
        raise InputError(f"A store cannot record these keywords ({first_line(error)}). Give plain values.") from error
    row_bytes = 0 if request.options.no_vectors else extractor.vector_bytes

    def loads_of(block: pa.RecordBatch, rows: Ints) -> Doubles:
        if part_rows:
            return rows / part_rows
        characters = _characters_run(text_lengths(block).sum(axis=1), rows, request.options)
        return np.asarray(np.maximum(rows * (row_bytes / PART_BYTES), characters / PART_CHARACTERS))

    with tempfile.TemporaryFile(dir=path / DRAFTS) as skipped:
        scan = CorpusScan(extractor, request, partial(_note, skipped))
        with _cut_into_parts(path, corpus, scan, loads_of) as slices_by_part:
            extractor.load()
            clear(path)
            for folder in FOLDERS:
                (path / folder).mkdir(exist_ok=True)
            parts = [
                _write_records(part_path(path, "records", number, request.file_format), request, slices)
                for number, slices in enumerate(slices_by_part)
            ]
        skips = _publish_skips(skipped, path) if skipped.tell() else None
    manifest = msgspec.structs.replace(scan.manifest(parts, corpus, part_rows), skipped_xxh3_128=skips)
    publish_text(path / MANIFEST, to_text(manifest), path / DRAFTS)
    return StoreFolder(path, manifest)


def restore_skips(store: StoreFolder, corpus: Corpus, extractor: Extractor) -> None:
    """Write a claimed store's skipped.jsonl again."""
    with tempfile.TemporaryFile(dir=store.path / DRAFTS) as skipped:
        for _ in CorpusScan(extractor, store.manifest, partial(_note, skipped)).read(corpus):
            pass
        _publish_skips(skipped, store.path)
    if store.has_damaged_skips():
        log.warning(
            "%s does not come out as it was. Give the input under the same path as before.", store.path / SKIPPED
        )


def _note(file: IO[bytes], skipped: Skipped) -> None:
    file.write(json.dumps(msgspec.to_builtins(skipped)).encode() + b"\n")


def _publish_skips(skipped: IO[bytes], path: Path) -> str:
    """Returns their checksum."""
    skipped.seek(0)
    with publishing(path / SKIPPED, path / DRAFTS) as draft, draft.open("wb") as file:
        shutil.copyfileobj(skipped, file)
    return checksum(path / SKIPPED)


def _characters_run(characters: Ints, rows: Ints, options: Options) -> Ints:
    """About how many the model reads for each record. Masking copies it, or a window of it, for each row or token."""
    scored = characters // _TOKEN_CHARACTERS if options.unit == "sentence" else rows
    copies = rows * options.mask + scored * (options.score in ("pll", "pll-l2r"))
    return np.asarray(characters + copies * np.minimum(characters, _TOKEN_CHARACTERS * options.max_length))


def restore_records(store: StoreFolder, lost: Collection[int], corpus: Corpus, extractor: Extractor) -> None:
    """Write some parts of a claimed store's records/ again, from the corpus that it was planned on."""
    manifest = store.manifest
    scan = CorpusScan(extractor, manifest, lambda skipped: None)
    sizes = np.array([part.records for part in manifest.parts])
    ends, seen = np.cumsum(sizes[:-1]), 0

    def loads_of(block: pa.RecordBatch, rows: Ints) -> Doubles:
        """Such that the cuts fall where they did, whichever release chose them."""
        nonlocal seen
        numbers, seen = seen + np.arange(len(block)), seen + len(block)
        return np.asarray(1 / sizes[np.searchsorted(ends, numbers, "right")])

    with _cut_into_parts(store.path, corpus, scan, loads_of) as slices_by_part:
        for number, slices in enumerate(slices_by_part):
            if number in lost:
                _write_records(store.file("records", number), manifest, slices)
    if still_lost := store.damaged_records(lost):
        raise InputError(
            f"{store.file('records', still_lost[0])} is damaged, and does not come out the same again. "
            "Give the input under the same path as before, or start again with --overwrite."
        )


@contextmanager
def _cut_into_parts(
    path: Path, corpus: Corpus, scan: CorpusScan, loads_of: Callable[[pa.RecordBatch, Ints], Doubles]
) -> Iterator[Iterator[Iterator[Slice]]]:
    """Reads the whole corpus into a temporary file, as the schema and the cuts are not known before its end.

    Given a block and its records' rows, `loads_of` says what fraction of a part each record fills.
    """
    with tempfile.TemporaryFile(dir=path / DRAFTS) as spool:
        total = 0.0
        for block, rows in scan.read(corpus):
            loads = loads_of(block, rows)
            total += loads.sum()
            _spool(spool, block, rows, loads)
        blocks = ((scan.schema.conform(block), rows, loads) for block, rows, loads in _unspool(spool))
        yield (slices for _, slices in groupby(_cut(blocks, total), key=lambda cut: cut[0]))


def _spool(spool: IO[bytes], block: pa.RecordBatch, rows: Ints, loads: Doubles) -> None:
    """Blocks may differ in schema, so each is a stream of its own."""
    batch = block.append_column("", pa.array(rows)).append_column("", pa.array(loads))
    with pa.ipc.new_stream(spool, batch.schema) as stream:
        stream.write_batch(batch)


def _unspool(spool: IO[bytes]) -> Iterator[tuple[pa.RecordBatch, Ints, Doubles]]:
    end = spool.tell()
    spool.seek(0)
    while spool.tell() < end:
        (batch,) = pa.ipc.open_stream(spool)
        *_, rows, loads = batch.columns
        yield batch.select(range(batch.num_columns - 2)), np.asarray(rows), np.asarray(loads)


def _cut(blocks: Iterator[tuple[pa.RecordBatch, Ints, Doubles]], total: float) -> Iterator[Slice]:
    """Into parts of equal load."""
    count, done = max(1, math.ceil(total - 1e-6)), 0.0
    for block, rows, loads in blocks:
        middles = done + np.cumsum(loads) - loads / 2
        done += loads.sum()
        keys = np.maximum.accumulate(np.minimum(middles * (count / (total or 1)), count - 1).astype(np.int64))
        for key, first, length in zip(*np.unique(keys, return_index=True, return_counts=True), strict=True):
            yield int(key), block.slice(first, length), int(rows[first : first + length].sum())


def _write_records(file: Path, request: Request, slices: Iterator[Slice]) -> Part:
    records = rows = 0

    def blocks() -> Iterator[pa.RecordBatch]:
        nonlocal records, rows
        for _, block, count in slices:
            records, rows = records + len(block), rows + count
            yield block

    checksum = publish_batches(file, request.file_format, blocks())
    return Part(records, rows, checksum)
