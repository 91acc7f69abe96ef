"""Plan a store: read the whole corpus, cut it into parts, and write records/ and then the manifest."""

import math
import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.corpus.block import blocks_of, conform
from layertap_engine.corpus.files import FileCorpus
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.pipeline.survey import Survey
from layertap_engine.publish import publish_text
from layertap_engine.store.claim import DRAFTS, clear
from layertap_engine.store.commit import publish_batches
from layertap_engine.store.folder import FOLDERS, MANIFEST, StoreFolder, part_path
from layertap_engine.store.manifest import Part, Request
from layertap_kernels.arrays import Doubles, Ints

PART_BYTES = 256 << 20
PART_CHARACTERS = 1 << 20
"""Where rows are few or small, text limits a part instead, so that an interrupted run loses minutes at most."""


def plan_store(
    path: Path, corpus: FileCorpus, extractor: Extractor, request: Request, part_rows: int | None
) -> StoreFolder:
    """Plan into a claimed folder. What it holds is replaced only after the corpus and the model have proved usable."""
    survey = Survey(extractor)
    with tempfile.TemporaryFile(dir=path / DRAFTS) as spool:
        total = 0.0
        for block in blocks_of(corpus, extractor.options.word_rule):
            rows = survey.add(block)
            if part_rows:
                loads = rows / part_rows  # the fraction of a part that each record fills
            else:
                characters = np.asarray(pc.utf8_length(block["text"]))
                loads = np.maximum(rows * (extractor.vector_bytes / PART_BYTES), characters / PART_CHARACTERS)
            total += loads.sum()
            _spool(spool, block, rows, loads)

        extractor.load()
        clear(path)
        for folder in FOLDERS:
            (path / folder).mkdir(exist_ok=True)
        parts: list[Part] = []
        for _, slices in groupby(_cut(spool, total), key=lambda cut: cut[0]):
            file = part_path(path, "records", len(parts), request.file_format)
            parts.append(_write_records(file, request, survey.schema, slices))
    manifest = survey.manifest(request, parts, corpus.blank_lines)
    publish_text(path / MANIFEST, manifest.to_json(), path / DRAFTS)
    return StoreFolder(path, manifest)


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


def _cut(spool: IO[bytes], total: float) -> Iterator[tuple[int, pa.RecordBatch, int]]:
    """The spooled blocks, sliced into parts of equal load: a key for the part, the slice, and its rows."""
    count = max(1, math.ceil(total - 1e-6))
    done = 0.0
    for block, rows, loads in _unspool(spool):
        middles = done + np.cumsum(loads) - loads / 2
        done += loads.sum()
        keys = np.maximum.accumulate(np.minimum(middles * (count / (total or 1)), count - 1).astype(np.int64))
        for key, first, length in zip(*np.unique(keys, return_index=True, return_counts=True), strict=True):
            yield int(key), block.slice(first, length), int(rows[first : first + length].sum())


def _write_records(
    file: Path, request: Request, schema: pa.Schema, slices: Iterator[tuple[int, pa.RecordBatch, int]]
) -> Part:
    records = rows = 0

    def blocks() -> Iterator[pa.RecordBatch]:
        nonlocal records, rows
        for _, block, its_rows in slices:
            records, rows = records + len(block), rows + its_rows
            yield conform(block, schema)

    publish_batches(file, request.file_format, blocks())
    return Part(records, rows)
