"""Write a part. Its files are drafted in tmp/, synced and renamed; its marker in done/ comes last, and commits it."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from layertap_engine.errors import LayertapError
from layertap_engine.options import Format
from layertap_engine.publish import checksum, publish_text, publishing
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.locks import DRAFTS
from layertap_engine.store.summary import Summary, moments_to_arrow
from layertap_engine.store.tables import write_batches


def commit_part(
    store: StoreFolder, part: int, chunks: Iterable[tuple[pa.RecordBatch, Summary]], hardware: dict[str, object]
) -> None:
    request, planned = store.manifest.request, store.manifest.parts[part]
    summary = Summary.empty(request.columns)

    def rows() -> Iterator[pa.RecordBatch]:
        written = 0
        for batch, its_summary in chunks:
            summary.add(its_summary)
            written += len(batch)
            yield batch
        if written != planned.rows:
            raise LayertapError(
                f"Part {part} of {store.path} was planned with {planned.rows} rows and has {written}. "
                "The tokenizer library may have changed: extract again with --overwrite."
            )

    store.file("done", part).unlink(missing_ok=True)
    checksums = {
        "rows": publish_batches(store.file("rows", part), request.file_format, rows()),
        "stats": publish_batches(store.file("stats", part), "arrow", [moments_to_arrow(summary.moments)]),
        "records": checksum(store.file("records", part)),
    }
    files = {name: {"bytes": store.file(name, part).stat().st_size, "xxh3_128": own} for name, own in checksums.items()}
    marker = {"counts": summary.counts, "files": files, "hardware": hardware}
    publish_text(store.file("done", part), json.dumps(marker, indent=1) + "\n", store.path / DRAFTS)


def publish_batches(path: Path, file_format: Format, batches: Iterable[pa.RecordBatch]) -> str:
    """Returns the file's checksum."""
    with publishing(path, path.parents[1] / DRAFTS) as draft:
        return write_batches(draft, file_format, batches)
