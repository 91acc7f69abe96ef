"""Read a store on disk. Parts are opened one at a time, because there may be 100,000."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from layertap_engine.errors import InputError, first_line
from layertap_engine.options import layer_name
from layertap_engine.store.manifest import FORMAT_VERSION, Manifest
from layertap_engine.store.summary import Summary, moments_from_arrow
from layertap_engine.store.tables import read_batches, read_schema
from layertap_kernels.moments import Moments

MANIFEST = "manifest.json"
FOLDERS = ("done", "rows", "stats", "records")


def part_path(root: Path, folder: str, part: int, file_format: str) -> Path:
    suffix = {"done": "json", "stats": "arrow"}.get(folder, file_format)
    return root / folder / f"part-{part:08d}.{suffix}"


class StoreFolder:
    """A planned store, finished or not."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest

    @classmethod
    def open(cls, path: Path) -> Self:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give the folder that `layertap extract -o` wrote.")
        try:
            fields = json.loads((path / MANIFEST).read_bytes())
            version = fields["format"] if "rows_hash" in fields else None
            if version == FORMAT_VERSION:
                return cls(path, Manifest.from_json(fields))
        except PermissionError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
        except (OSError, ValueError, KeyError, TypeError):
            version = None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{path} is in store format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade layertap."
            )
        raise InputError(
            f"{path} is not a layertap store: it has no readable {MANIFEST} of ours. "
            "Give the folder that `layertap extract -o` wrote."
        )

    def file(self, folder: str, part: int) -> Path:
        return part_path(self.path, folder, part, self.manifest.request.file_format)

    def marker(self, part: int) -> dict[str, Any] | None:
        """A part's marker, if the part is committed and its files are all there."""
        try:
            marker: dict[str, Any] = json.loads(self.file("done", part).read_bytes())
            sizes = [
                self.file(folder, part).stat().st_size == file["bytes"] for folder, file in marker["files"].items()
            ]
        except (FileNotFoundError, ValueError, KeyError):
            return None
        return marker if all(sizes) else None

    def missing_parts(self) -> list[int]:
        return [part for part in self._parts if self.marker(part) is None]

    def columns(self) -> list[str]:
        with _reading(path := self.file("rows", 0)):
            return list(read_schema(path).names)

    def rows(self, columns: Sequence[str], *, mapped: bool = False) -> Iterator[pa.RecordBatch]:
        for part, planned in enumerate(self.manifest.parts):
            yield from self._read("rows", part, planned.rows, columns, mapped)

    def records(self) -> Iterator[pa.RecordBatch]:
        for part in self._parts:
            yield from self.blocks(part)

    def blocks(self, part: int) -> Iterator[pa.RecordBatch]:
        return self._read("records", part, self.manifest.parts[part].records)

    def moments(self) -> dict[str, Moments]:
        request = self.manifest.request
        total = Summary.empty(map(layer_name, request.options.layers), request.model.width)
        for part in self._parts:
            for batch in self._read("stats", part, len(total.moments)):
                total.add(Summary(moments_from_arrow(batch)))
        return total.moments

    def counts(self) -> Counter[str]:
        """Over the parts that are finished."""
        total: Counter[str] = Counter()
        for marker in filter(None, map(self.marker, self._parts)):
            total.update(marker["counts"])
        return total

    @property
    def _parts(self) -> range:
        return range(len(self.manifest.parts))

    def _read(
        self, folder: str, part: int, length: int, columns: Sequence[str] | None = None, mapped: bool = False
    ) -> Iterator[pa.RecordBatch]:
        with _reading(path := self.file(folder, part)):
            found = 0
            for batch in read_batches(path, columns, mapped=mapped):
                if (found := found + len(batch)) > length:
                    break
                yield batch
            if found != length:
                raise OSError(f"it should hold {length} rows")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Extract again with --overwrite.") from error
