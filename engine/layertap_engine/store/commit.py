"""Commit a part or an append. Files are drafted, and then published whole. A marker comes last, and commits them."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from layertap_engine.system.errors import LayertapError
from .checks import BlockSums
from .layout import CHECKS, GIVEN_UP, commit_name
from .manifest import Marker, Written, to_text
from .planned import PlannedStore
from .plans import read_commit
from .summary import Summary, moments_to_arrow
from .tables import write_batches

_ATTEMPTS = 4


def commit_part(
    store: PlannedStore, part: int, chunks: Iterable[tuple[pa.RecordBatch, Summary]], hardware: dict[str, object]
) -> None:
    storage, manifest, planned = store.storage, store.manifest, store.manifest.parts[part]
    summary = Summary.empty(manifest.columns)

    def rows() -> Iterator[pa.RecordBatch]:
        written = 0
        for batch, gathered in chunks:
            summary.add(gathered)
            written += len(batch)
            yield batch
        if written != planned.rows:
            raise LayertapError(
                f"Part {part} of {store.path} was planned with {planned.rows} rows and has {written}. "
                "The tokenizer library may have changed: extract again with --overwrite."
            )

    names = {folder: store.file(folder, part) for folder in ("rows", "stats", "records", CHECKS)}
    with (
        storage.draft(names["rows"]) as vectors,
        storage.draft(names["stats"]) as stats,
        storage.draft(names[CHECKS]) as checks,
    ):
        checksum = write_batches(vectors, manifest.file_format, rows(), sums := BlockSums())
        files: dict[Any, Written] = {"rows": Written(vectors.stat().st_size, checksum)}
        files[CHECKS] = Written(checks.write_bytes(digest := sums.digest()), xxhash.xxh3_128_hexdigest(digest))
        checksum = write_batches(stats, "arrow", [moments_to_arrow(summary.moments)])
        files["stats"] = Written(stats.stat().st_size, checksum)
        if store.damaged_records([part]):
            store.require_current()
            raise LayertapError(f"{store.path / names['records']} has changed. Run the command again, to repair it.")
        files["records"] = Written(storage.size(names["records"]) or 0, planned.records_xxh3_128)
        marker = to_text(Marker(dict(summary.counts), files, hardware))
        _publish(store, part, {names["rows"]: vectors, names["stats"]: stats, names[CHECKS]: checks}, marker)


def _publish(store: PlannedStore, part: int, drafts: dict[str, Path], marker: str) -> None:
    """Without locks, another machine may be on the same part, and its bytes may differ in their rounding.

    Whoever finds a marker that is not its own checks the files against it, since it may have replaced one of them.
    """
    storage, done = store.storage, store.file("done", part)
    if storage.exists(done) and not store.marker(part):
        store.require_current()
        storage.delete([done])
    for _ in range(_ATTEMPTS):
        if all(_place(store, part, name, draft) for name, draft in drafts.items()):
            store.require_current()
            if storage.create_text(done, marker):
                return
        if storage.exists(done) and not store.damaged_parts([part]):
            return
        store.require_current()
        storage.delete([done])
    raise LayertapError(f"Another process keeps writing part {part} of {store.path}. Run each shard only once.")


def _place(store: PlannedStore, part: int, name: str, draft: Path) -> bool:
    """False if the part has been committed meanwhile. A file that has no marker was left by a killed worker."""
    try:
        store.storage.create(name, draft)
    except FileExistsError:
        store.require_current()
        if store.marker(part):
            return False
        store.storage.put(name, draft)
    return True


def commit_append(store: PlannedStore) -> bool:
    """Show its pending append to readers, if every part is there. Returns whether they are."""
    if store.missing_parts(store.parts_by_plan[-1]):
        return False
    store.require_current()
    storage, number, checksum = store.storage, len(store.plans) - 1, store.plans[-1].checksum
    while not storage.create_text(commit_name(number), checksum):
        if read_commit(storage, number) == GIVEN_UP:
            raise LayertapError(
                f"Another run has given up this append to {store.path}. Add --overwrite, to begin anew."
            )
        store.require_current()
        storage.delete([commit_name(number)])  # it is damaged
    return True
