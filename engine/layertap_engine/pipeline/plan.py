"""Plan a store: read the whole corpus, cut it into parts, and write the manifest and records/."""

import json
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO

import msgspec
import numpy as np
import pyarrow as pa

from layertap_engine.config.names import find_name
from layertap_engine.config.options import Options
from layertap_engine.corpus.block import text_lengths
from layertap_engine.corpus.corpus import Corpus, Skipped
from layertap_engine.storage.protocol import Storage
from layertap_engine.store.claim import abandon_append, clear
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.label_files import with_stored_labels
from layertap_engine.store.labelled import label_columns
from layertap_engine.store.layout import FOLDERS, part_name, plan_name, skipped_name
from layertap_engine.store.manifest import Part, Request, from_text, to_text
from layertap_engine.store.tables import write_batches
from layertap_engine.system.ahead import ahead
from layertap_engine.system.errors import InputError, first_line, log
from layertap_engine.system.publish import checksum
from layertap_kernels.arrays import Doubles, Ints
from .extractor import Extractor
from .parts import Blocks, cut_into_parts
from .scan import CorpusScan, OpenReaders, local_readers
from .waits import Waits

PART_BYTES = 256 << 20
PART_CHARACTERS = 1 << 20
"""Where rows are few or small, text limits a part instead, so that an interrupted run loses minutes at most."""
_TOKEN_CHARACTERS = 4


def plan_store(
    storage: Storage,
    corpus: Corpus,
    extractor: Extractor,
    request: Request,
    part_rows: int | None,
    *,
    after: StoreFolder | None = None,
    overwrite: bool = False,
    readers: OpenReaders | None = None,
    waits: Waits | None = None,
) -> bool:
    """Plan a store in a claimed folder, or an append `after` the store that is there.

    What it replaces goes only once the corpus and the model have proved usable. The plan is created before its records
    are published, so that of two machines only one goes on. Returns whether that is this one.
    """
    try:
        msgspec.convert(from_text(to_text(request)), Request)
    except (TypeError, msgspec.ValidationError) as error:
        raise InputError(f"A store cannot record these keywords ({first_line(error)}). Give plain values.") from error
    row_bytes = 0 if request.options.no_vectors else extractor.vector_bytes
    number, first_part = (len(after.plans), len(after.parts)) if after else (0, 0)

    def loads_of(block: pa.RecordBatch, rows: Ints) -> Doubles:
        if part_rows:
            return rows / part_rows
        characters = _characters_run(text_lengths(block).sum(axis=1), rows, request.options)
        return np.asarray(np.maximum(rows * (row_bytes / PART_BYTES), characters / PART_CHARACTERS))

    def draft_for(part: int) -> Path:
        name = part_name("records", part, request.file_format)
        return drafts.setdefault(name, stack.enter_context(storage.draft(name)))

    with ExitStack() as stack:
        drafts, started = dict[str, Path](), time.perf_counter()
        with (skips := stack.enter_context(storage.draft(skipped_name(0)))).open("wb") as skipped:
            readers = readers or _readers(storage, extractor)
            scan = CorpusScan(extractor, request, partial(_note, skipped), readers, *_earlier(after, first_part))
            with cut_into_parts(storage.drafts, corpus, scan, loads_of) as blocks_by_part:
                started -= time.perf_counter()  # loading the model is no part of planning
                extractor.load()
                started += time.perf_counter()
                files = zip(blocks_by_part, map(draft_for, count(first_part)), strict=False)
                parts = list(
                    ahead(lambda own: _write_records(own[1], request, own[0]), files, min(4, extractor.threads))
                )
        manifest = scan.manifest(parts, corpus, part_rows)
        if manifest.skipped:
            drafts = {skipped_name(number): skips} | drafts
            manifest = msgspec.structs.replace(manifest, skipped_xxh3_128=checksum(skips))
        if after:
            after.require_current()
            manifest = msgspec.structs.replace(manifest, follows=after.plans[-1].checksum)
            _check_label_names(after, scan.schema.names)
            if after.pending and not abandon_append(after):
                return False
        elif overwrite or storage.is_local:
            clear(storage)
        for folder in FOLDERS if storage.is_local else ():
            Path(storage.absolute, folder).mkdir(exist_ok=True)
        if won := storage.create_text(plan_name(number), to_text(manifest)):
            list(ahead(lambda name: storage.put(name, drafts[name]), drafts, storage.requests))
    if waits:
        waits.add({"planning": time.perf_counter() - started})
    return won


def _check_label_names(store: StoreFolder, names: Iterable[str]) -> None:
    """Labels are columns of the rows, and would hide the records' of the same name."""
    labels = label_columns(with_stored_labels(store))
    if clash := next((name for name in names if find_name(name, labels)), None):
        raise InputError(
            f'{store.path} has labels named "{clash}", and the input has that column too. '
            "Rename it, and label the grown store afterwards."
        )


def restore_skips(store: StoreFolder, number: int, corpus: Corpus, extractor: Extractor) -> None:
    """Write the list of the records that one of a claimed store's plans skipped again."""
    name, manifest = skipped_name(number), store.plans[number].manifest
    with store.storage.draft(name) as draft:
        with draft.open("wb") as skipped:
            scan = CorpusScan(extractor, manifest, partial(_note, skipped), _readers(store.storage, extractor))
            for _ in scan.read(_corpus_of(store, number, corpus)):
                pass
        store.storage.put(name, draft)
    if number in store.damaged_skips():
        log.warning("%s does not come out as it was. Give the input under the same path as before.", store.path / name)


def _readers(storage: Storage, extractor: Extractor) -> OpenReaders:
    return partial(local_readers, threads=extractor.threads, folder=storage.drafts)


def _note(file: IO[bytes], skipped: Skipped) -> None:
    file.write(json.dumps(msgspec.to_builtins(skipped)).encode() + b"\n")


def _earlier(
    store: StoreFolder | None, part: int
) -> tuple[pa.RecordBatch | None, Callable[[], Iterable[pa.RecordBatch]]]:
    """The last block before this part, and a way to read all those before it."""
    return (store.blocks(part - 1)[-1], partial(store.blocks_of, range(part))) if store and part else (None, list)


def _corpus_of(store: StoreFolder, number: int, corpus: Corpus) -> Corpus:
    """Those of the inputs that one plan was made from."""
    manifest = store.plans[number].manifest
    wanted = [file.sha256 for file in manifest.inputs]
    own = corpus.only(lambda file: file.sha256 in wanted, manifest.first_record)
    if [file.sha256 for file in own.inputs] != wanted:
        raise InputError(
            f"{store.path} has lost some of the records of {manifest.inputs[0].path}. "
            f"Run the `layertap extract{' --append' * bool(number)}` that read it again."
        )
    return own


def _characters_run(characters: Ints, rows: Ints, options: Options) -> Ints:
    """About how many the model reads for each record. Masking copies it, or a window of it, for each row or token."""
    scored = characters // _TOKEN_CHARACTERS if options.unit == "sentence" else rows
    copies = rows * options.mask + scored * (options.score in ("pll", "pll-l2r"))
    return np.asarray(characters + copies * np.minimum(characters, _TOKEN_CHARACTERS * options.max_length))


def restore_records(
    store: StoreFolder, number: int, lost: Collection[int], corpus: Corpus, extractor: Extractor
) -> None:
    """Write some parts of a claimed store's records/ again, from the corpus that their plan was made from."""
    storage, manifest, first_part = store.storage, store.plans[number].manifest, store.parts_by_plan[number].start
    scan = CorpusScan(
        extractor, manifest, lambda skipped: None, _readers(storage, extractor), *_earlier(store, first_part)
    )
    sizes = np.array([part.records for part in manifest.parts])
    ends, seen = np.cumsum(sizes[:-1]), 0

    def loads_of(block: pa.RecordBatch, rows: Ints) -> Doubles:
        """Such that the cuts fall where they did, whichever release chose them."""
        nonlocal seen
        numbers, seen = seen + np.arange(len(block)), seen + len(block)
        return np.asarray(1 / sizes[np.searchsorted(ends, numbers, "right")])

    with cut_into_parts(storage.drafts, _corpus_of(store, number, corpus), scan, loads_of) as blocks_by_part:
        for part, blocks in enumerate(blocks_by_part, first_part):
            if part in lost:
                with storage.draft(name := store.file("records", part)) as draft:
                    if _write_records(draft, manifest, blocks) == store.manifest.parts[part]:
                        storage.put(name, draft)
    if still_lost := store.damaged_records(sorted(lost)):
        raise InputError(
            f"{store.path / store.file('records', still_lost[0])} is damaged, and does not come out the same again. "
            "Give the input under the same path as before, or start again with --overwrite."
        )


def _write_records(file: Path, request: Request, blocks: Blocks) -> Part:
    digest = write_batches(file, request.file_format, (block for block, _ in blocks))
    return Part(sum(len(block) for block, _ in blocks), sum(rows for _, rows in blocks), digest)
