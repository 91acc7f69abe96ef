"""Plan a store: scan the whole corpus, cut it into parts, and write the manifest and `records/`.

The same steps restore a plan's files if they are damaged later.
"""

import json
import math
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count, groupby, pairwise
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from layertap_engine.config.choices import find_name
from layertap_engine.config.options import Options
from layertap_engine.corpus.block import text_lengths
from layertap_engine.corpus.corpus import Corpus, Skipped
from layertap_engine.storage.storage import Storage
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.labels import label_columns, with_stored_labels
from layertap_engine.store.layout import REQUIRED_FOLDERS, part_name, plan_name, skipped_name
from layertap_engine.store.manifest import Part, Request, from_json, to_json
from layertap_engine.store.tables import write_batches
from layertap_engine.store.writing import abandon_append, delete_store
from layertap_engine.system.cpus import map_ahead
from layertap_engine.system.errors import InputError, first_line, log
from layertap_engine.system.files import checksum
from layertap_kernels.arrays import Doubles, Ints
from .extractor import Extractor
from .progress import Waits
from .scan import CorpusScan, Readers

PART_BYTES = 256 << 20
"""A part holds about this many bytes of vectors."""
PART_CHARACTERS = 1 << 20
"""If rows are few or small, this much text ends a part instead, so that an interrupted run loses minutes at most."""
_CHARACTERS_PER_TOKEN = 4
_MAX_WRITERS = 4

_Blocks = list[tuple[pa.RecordBatch, int]]
"""The blocks of one part, each with its number of rows."""
_Weigh = Callable[[pa.RecordBatch, Ints], Doubles]
"""Given some records and the number of rows of each, returns the fraction of a part that each fills."""


def plan_store(
    storage: Storage,
    corpus: Corpus,
    extractor: Extractor,
    request: Request,
    part_rows: int | None,
    *,
    append_to: StoreFolder | None = None,
    overwrite: bool = False,
    readers: Readers | None = None,
    waits: Waits | None = None,
) -> bool:
    """Plan a new store, or an append to the one that is there. The caller must hold the `claim` on the folder.

    Nothing old is deleted until the corpus and the model have proved usable. Returns False if another machine
    published its plan first. The plan is published before its records, so only the winner writes any.
    """
    _check_recordable(request)
    started = time.perf_counter()
    plan_number, first_part = (len(append_to.plans), len(append_to.parts)) if append_to else (0, 0)
    readers = readers or Readers.local(extractor.threads, storage.drafts)
    weigh = partial(_fraction_of_a_part, extractor=extractor, part_rows=part_rows)
    drafts: dict[str, Path] = {}

    def new_records_draft(part: int) -> Path:
        name = part_name("records", part, request.file_format)
        drafts[name] = stack.enter_context(storage.draft(name))
        return drafts[name]

    with ExitStack() as stack:
        skipped_draft = stack.enter_context(storage.draft(skipped_name(0)))
        with skipped_draft.open("wb") as skipped:
            earlier = _blocks_before(append_to, first_part)
            scan = CorpusScan(extractor, request, readers, partial(_write_skipped, skipped), *earlier)
            with _cut_into_parts(storage.drafts, corpus, scan, weigh) as blocks_by_part:
                before_loading = time.perf_counter()
                extractor.load()
                loading_seconds = time.perf_counter() - before_loading
                files = zip(blocks_by_part, map(new_records_draft, count(first_part)), strict=False)
                writers = min(_MAX_WRITERS, extractor.threads)
                parts = list(map_ahead(lambda file: _write_records(*file, request), files, writers))

        manifest = scan.manifest(parts, corpus, part_rows)
        if manifest.skipped:
            drafts = {skipped_name(plan_number): skipped_draft} | drafts
            manifest = msgspec.structs.replace(manifest, skipped_xxh3_128=checksum(skipped_draft))
        if append_to:
            append_to.require_current()
            manifest = msgspec.structs.replace(manifest, follows=append_to.plans[-1].checksum)
            _check_label_names(append_to, scan.schema.names)
            if append_to.pending and not abandon_append(append_to):
                return False
        elif overwrite or storage.is_local:
            delete_store(storage)

        if storage.is_local:
            for folder in REQUIRED_FOLDERS:
                Path(storage.absolute, folder).mkdir(exist_ok=True)
        won = storage.create_text(plan_name(plan_number), to_json(manifest))
        if won:
            list(map_ahead(lambda name: storage.put(name, drafts[name]), drafts, storage.requests))
    if waits:
        waits.add({"planning": time.perf_counter() - started - loading_seconds})
    return won


def _check_recordable(request: Request) -> None:
    """Refuse keywords that would give a manifest which cannot be read back."""
    try:
        msgspec.convert(from_json(to_json(request)), Request)
    except (TypeError, msgspec.ValidationError) as error:
        raise InputError(f"A store cannot record these keywords ({first_line(error)}). Give plain values.") from error


def _check_label_names(store: StoreFolder, names: Iterable[str]) -> None:
    """Refuse new record columns that have the name of one of the store's labels, which would hide them."""
    labels = label_columns(with_stored_labels(store))
    for name in names:
        if name and find_name(name, labels):
            raise InputError(
                f'{store.path} has labels named "{name}", and the input has that column too. '
                "Rename it, and label the grown store afterwards."
            )


def _blocks_before(
    store: StoreFolder | None, part: int
) -> tuple[pa.RecordBatch | None, Callable[[], Iterable[pa.RecordBatch]]]:
    """Return the last block before this part, and a function that reads all the blocks before it."""
    if not store or part == 0:
        return None, list
    return store.blocks(part - 1)[-1], partial(store.blocks_of, range(part))


def _write_skipped(file: IO[bytes], skipped: Skipped) -> None:
    file.write(json.dumps(msgspec.to_builtins(skipped)).encode() + b"\n")


def _write_records(blocks: _Blocks, file: Path, request: Request) -> Part:
    digest = write_batches(file, request.file_format, (block for block, _ in blocks))
    return Part(sum(len(block) for block, _ in blocks), sum(rows for _, rows in blocks), digest)


def _fraction_of_a_part(block: pa.RecordBatch, rows: Ints, *, extractor: Extractor, part_rows: int | None) -> Doubles:
    """Return how much of a part each record fills: by its vectors or by the text it makes the model read."""
    if part_rows:
        return rows / part_rows
    row_bytes = 0 if extractor.options.no_vectors else extractor.vector_bytes
    characters = _characters_fed(text_lengths(block).sum(axis=1), rows, extractor.options)
    return np.asarray(np.maximum(rows * (row_bytes / PART_BYTES), characters / PART_CHARACTERS))


def _characters_fed(characters: Ints, rows: Ints, options: Options) -> Ints:
    """Estimate how many characters the model reads for each record.

    `--mask` and the pseudo-likelihood scores feed a copy of the record, or of one window of it, for each row or token.
    """
    copies = np.zeros(len(rows), np.int64)
    if options.mask:
        copies += rows
    if options.score in ("pll", "pll-l2r"):
        copies += characters // _CHARACTERS_PER_TOKEN if options.unit == "sentence" else rows
    return np.asarray(characters + copies * np.minimum(characters, _CHARACTERS_PER_TOKEN * options.max_length))


class _Spooled(NamedTuple):
    """The byte range of some records in the temporary file, and the records at which their blocks begin."""

    start: int
    stop: int
    block_starts: list[int]


@contextmanager
def _cut_into_parts(folder: Path, corpus: Corpus, scan: CorpusScan, weigh: _Weigh) -> Iterator[Iterator[_Blocks]]:
    """Scan the corpus, and give the blocks of each part in turn. The parts are about equally full.

    Neither the schema nor the number of parts is known before the corpus ends, so its records wait in a temporary file
    in `folder`.
    """
    with tempfile.TemporaryFile(dir=folder) as spool:
        total_weight, index = 0.0, []
        for records, block_starts, rows, _ in scan.read(corpus):
            weights = weigh(records, rows)
            start = spool.tell()
            batch = records.append_column("", pa.array(rows)).append_column("", pa.array(weights))
            with pa.ipc.new_stream(spool, batch.schema) as stream:  # a stream for each, since their schemas may differ
                stream.write_batch(batch)
            index.append(_Spooled(start, spool.tell(), block_starts))
            total_weight += weights.sum()
        spool.flush()
        by_part = groupby(_assign_parts(spool, index, scan, total_weight), key=lambda assigned: assigned[0])
        yield ([(block, rows) for _, block, rows in assigned] for _, assigned in by_part)


def _assign_parts(
    spool: IO[bytes], index: list[_Spooled], scan: CorpusScan, total_weight: float
) -> Iterator[tuple[int, pa.RecordBatch, int]]:
    """Read the records back, and yield (key, block, number of rows). Blocks with the same key make one part.

    The total weight is divided into equal shares, and each record goes to the share in which its middle lies.
    """
    n_parts = max(1, math.ceil(total_weight - 1e-6))
    weight_so_far = 0.0
    for start, stop, block_starts in index:
        spool.seek(start)
        (batch,) = pa.ipc.open_stream(spool.read(stop - start))
        records = scan.schema.conform(batch.select(range(batch.num_columns - 2)))
        rows, weights = map(np.asarray, batch.columns[-2:])
        middles = weight_so_far + np.cumsum(weights) - weights / 2
        weight_so_far += weights.sum()
        shares = np.minimum(middles * (n_parts / (total_weight or 1)), n_parts - 1)
        keys = np.maximum.accumulate(shares.astype(np.int64))
        part_starts = (1 + np.flatnonzero(np.diff(keys))).tolist()
        for first, last in pairwise(sorted({*block_starts, *part_starts, len(keys)})):
            yield int(keys[first]), records[first:last], int(rows[first:last].sum())


def restore_skipped(store: StoreFolder, plan_number: int, corpus: Corpus, extractor: Extractor) -> None:
    """Write one plan's list of skipped records again. The caller must hold the store's `claim`."""
    storage, name, manifest = store.storage, skipped_name(plan_number), store.plans[plan_number].manifest
    readers = Readers.local(extractor.threads, storage.drafts)
    with storage.draft(name) as draft:
        with draft.open("wb") as skipped:
            scan = CorpusScan(extractor, manifest, readers, partial(_write_skipped, skipped))
            for _ in scan.read(_corpus_of_plan(store, plan_number, corpus)):
                pass
        storage.put(name, draft)
    if plan_number in store.damaged_skips():
        log.warning("%s does not come out as it was. Give the input under the same path as before.", store.path / name)


def restore_records(
    store: StoreFolder, plan_number: int, lost: Collection[int], corpus: Corpus, extractor: Extractor
) -> None:
    """Write the records of one plan's `lost` parts again, from the corpus. The caller must hold the store's `claim`."""
    storage, manifest = store.storage, store.plans[plan_number].manifest
    first_part = store.parts_by_plan[plan_number].start
    readers = Readers.local(extractor.threads, storage.drafts)
    last_block, earlier_blocks = _blocks_before(store, first_part)
    scan = CorpusScan(extractor, manifest, readers, last_block=last_block, earlier_blocks=earlier_blocks)
    part_sizes = np.array([part.records for part in manifest.parts])
    part_ends = np.cumsum(part_sizes[:-1])
    records_seen = 0

    def weigh(block: pa.RecordBatch, rows: Ints) -> Doubles:
        """Weigh each record by the size of its old part. The cuts then fall as before, whichever release chose them."""
        nonlocal records_seen
        numbers = records_seen + np.arange(len(block))
        records_seen += len(block)
        return np.asarray(1 / part_sizes[np.searchsorted(part_ends, numbers, "right")])

    with _cut_into_parts(storage.drafts, _corpus_of_plan(store, plan_number, corpus), scan, weigh) as blocks_by_part:
        for part, blocks in enumerate(blocks_by_part, first_part):
            if part in lost:
                name = store.file("records", part)
                with storage.draft(name) as draft:
                    if _write_records(blocks, draft, manifest) == store.manifest.parts[part]:
                        storage.put(name, draft)
    if still_lost := store.damaged_records(sorted(lost)):
        raise InputError(
            f"{store.path / store.file('records', still_lost[0])} is damaged, and does not come out the same again. "
            "Give the input under the same path as before, or start again with --overwrite."
        )


def _corpus_of_plan(store: StoreFolder, plan_number: int, corpus: Corpus) -> Corpus:
    """Narrow the corpus to the inputs that one plan was made from. It is an error if any of them is not given."""
    manifest = store.plans[plan_number].manifest
    wanted = [file.sha256 for file in manifest.inputs]
    narrowed = corpus.only(lambda file: file.sha256 in wanted, manifest.first_record)
    if [file.sha256 for file in narrowed.inputs] != wanted:
        command = "layertap extract --append" if plan_number else "layertap extract"
        raise InputError(
            f"{store.path} has lost some of the records of {manifest.inputs[0].path}. "
            f"Run the `{command}` that read it again."
        )
    return narrowed
