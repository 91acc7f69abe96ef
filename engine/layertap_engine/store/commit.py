"""Write a part. Its files are drafted in tmp/, synced and renamed; its marker in done/ comes last, and commits it."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from layertap_engine.config.choices import Format
from layertap_engine.system.errors import LayertapError
from layertap_engine.system.publish import checksum, publish_text, publishing
from .folder import StoreFolder
from .locks import DRAFTS
from .manifest import Marker, Written, to_text
from .summary import Summary, moments_to_arrow
from .tables import write_batches


def commit_part(
    store: StoreFolder, part: int, chunks: Iterable[tuple[pa.RecordBatch, Summary]], hardware: dict[str, object]
) -> None:
    manifest, planned = store.manifest, store.manifest.parts[part]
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

    store.file("done", part).unlink(missing_ok=True)
    checksums: dict[Any, str] = {
        "rows": publish_batches(store.file("rows", part), manifest.file_format, rows()),
        "stats": publish_batches(store.file("stats", part), "arrow", [moments_to_arrow(summary.moments)]),
        "records": checksum(store.file("records", part)),
    }
    files = {name: Written(store.file(name, part).stat().st_size, digest) for name, digest in checksums.items()}
    publish_text(store.file("done", part), to_text(Marker(dict(summary.counts), files, hardware)), store.path / DRAFTS)


def publish_batches(path: Path, file_format: Format, batches: Iterable[pa.RecordBatch]) -> str:
    """Returns the file's checksum."""
    with publishing(path, path.parents[1] / DRAFTS) as draft:
        return write_batches(draft, file_format, batches)
