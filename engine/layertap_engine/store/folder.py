"""Read a store on disk. Parts are opened one at a time, because there may be 100,000."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import msgspec
import pyarrow as pa

from layertap_engine.corpus.corpus import Skipped
from layertap_engine.system.errors import InputError, check_utf8, first_line
from layertap_engine.system.publish import checksum
from layertap_kernels.arrays import Stored
from layertap_kernels.moments import Moments
from .contents import Parts, Piece
from .locks import DRAFTS
from .manifest import CHECKSUM, FORMAT_VERSION, Manifest, Marker, checksum_of, from_text
from .summary import Summary, moments_from_arrow
from .tables import MatrixReader, read_batches, read_schema

MANIFEST = "manifest.json"
SKIPPED = "skipped.jsonl"
FOLDERS = ("done", "rows", "stats", "records")
PLANNING = f"{DRAFTS}/layertap.planning"
"""Vouches for a folder while it has no manifest."""
_REBUILD = "Restore it, or run `layertap extract` again with --overwrite."


class DamagedManifest(InputError):
    """The folder is a store, so it may be overwritten."""


def part_path(root: Path, folder: str, part: int, file_format: str) -> Path:
    suffix = {"done": "json", "stats": "arrow"}.get(folder, file_format)
    return root / folder / f"part-{part:08d}.{suffix}"


def part_files(root: Path) -> Iterator[Path]:
    """The files that are a store's own, markers first. Users may keep theirs beside them."""
    for folder in FOLDERS:
        yield from (root / folder).glob(f"part-{'[0-9]' * 8}.*")


def has_parts(root: Path) -> bool:
    """Whether a folder is a store, whatever has become of its manifest."""
    has_records = any(part_path(root, "records", 0, file_format).exists() for file_format in ("arrow", "parquet"))
    return has_records and ((root / "done").is_dir() or (root / MANIFEST).exists()) and not (root / PLANNING).exists()


class StoreFolder:
    """A planned store, finished or not."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path.absolute(), manifest
        self._stamp, self._matrices = _stamp(path), MatrixReader()

    @classmethod
    def open(cls, path: Path, remedy: str = "Give the folder that `layertap extract -o` wrote.") -> Self:
        if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises for a name that is too long)
            raise InputError(f"{path} does not exist. {remedy}")
        check_utf8("The store's path", path.absolute())
        try:
            fields = from_text((path / MANIFEST).read_bytes())
        except PermissionError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
        except (OSError, ValueError, RecursionError):
            fields = None
        if not (isinstance(fields, dict) and {"format", "rows_hash"} <= fields.keys()):
            if has_parts(path):
                raise DamagedManifest(f"{path} is damaged: its {MANIFEST} is cut short, garbled or gone. {_REBUILD}")
            raise InputError(f"{path} is not a layertap store: it has no {MANIFEST} of ours. {remedy}")
        if isinstance(fields["format"], int) and fields["format"] > FORMAT_VERSION:
            raise InputError(
                f"{path} is in store format {fields['format']}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade layertap."
            )
        recorded = fields.pop(CHECKSUM, None)
        try:
            manifest = msgspec.convert(fields, Manifest)
        except msgspec.ValidationError as error:
            raise DamagedManifest(
                f"{path / MANIFEST} is damaged, or uses a feature that this release lacks ({first_line(error)}). "
                "Restore it, upgrade layertap, or extract again with --overwrite."
            ) from error
        if (recorded or manifest.format > 1) and recorded != checksum_of(fields):
            raise DamagedManifest(f"{path / MANIFEST} is damaged or edited: it fails its checksum. {_REBUILD}")
        if any(part_path(path, name, len(manifest.parts), manifest.file_format).exists() for name in FOLDERS):
            raise DamagedManifest(
                f"{path / MANIFEST} is damaged: the store has parts that it does not list. {_REBUILD}"
            )
        return cls(path, manifest)

    def file(self, folder: str, part: int) -> Path:
        return part_path(self.path, folder, part, self.manifest.file_format)

    def marker(self, part: int) -> Marker | None:
        """A part's marker, if the part is committed as it was planned, and its files are all there."""
        try:
            marker = msgspec.convert(json.loads(self.file("done", part).read_bytes()), Marker)
            whole = all(self.file(folder, part).stat().st_size == file.bytes for folder, file in marker.files.items())
        except (FileNotFoundError, ValueError, RecursionError, msgspec.ValidationError):
            return None
        as_planned = marker.files["records"].xxh3_128 == self.manifest.parts[part].records_xxh3_128
        return marker if whole and as_planned else None

    def missing_parts(self, among: Iterable[int] | None = None) -> list[int]:
        return [part for part in (self._parts if among is None else among) if self.marker(part) is None]

    def damaged_parts(self, among: Iterable[int] | None = None) -> list[int]:
        """Those that have a marker, and whose files are gone, or do not match it or the plan. Reads every byte."""

        def intact(part: int) -> bool:
            marker = self.marker(part)
            files = marker.files.items() if marker else ()
            if not (files and all(checksum(self.file(folder, part)) == file.xxh3_128 for folder, file in files)):
                return False
            rows = read_batches(self.file("rows", part), ["segment"], mapped=True)
            return sum(map(len, rows)) == self.manifest.parts[part].rows

        parts = self._parts if among is None else among
        return [part for part in parts if self.file("done", part).exists() and not intact(part)]

    def damaged_records(self, parts: Iterable[int]) -> list[int]:
        """Those of `parts` whose records are not as they were planned."""

        def intact(part: int) -> bool:
            file, planned = self.file("records", part), self.manifest.parts[part].records_xxh3_128
            return file.is_file() and checksum(file) == planned

        return [part for part in parts if not intact(part)]

    def has_damaged_skips(self) -> bool:
        """Format 1 has only the count to go by."""
        file, manifest = self.path / SKIPPED, self.manifest
        if not (manifest.skipped and file.is_file()):
            return bool(manifest.skipped)
        if manifest.skipped_xxh3_128:
            return checksum(file) != manifest.skipped_xxh3_128
        with file.open("rb") as lines:
            return sum(line.endswith(b"\n") for line in lines) != manifest.skipped

    def require_intact(self) -> None:
        if damaged := self.damaged_parts():
            raise InputError(
                f"{self.path} is damaged: part {damaged[0]} fails its checksum, and {len(damaged)} in all do. "
                "Run the same `layertap extract` to repair it."
            )

    def require_complete(self) -> None:
        if missing := self.missing_parts():
            raise InputError(
                f"{self.path} is unfinished: {len(missing)} of its {len(self.manifest.parts)} parts are missing. "
                "Run the same `layertap extract` again to finish it, or wait for its other shards."
            )

    def skipped(self) -> list[Skipped]:
        if not self.manifest.skipped:
            return []
        with self._reading(self.path / SKIPPED), (self.path / SKIPPED).open("rb") as file:
            if self.has_damaged_skips():
                raise OSError("it is damaged")
            return [msgspec.convert(json.loads(line), Skipped) for line in file]

    def columns(self) -> list[str]:
        with self._reading(path := self.file("rows", 0)):
            return list(read_schema(path).names)

    def rows(self, columns: Sequence[str], *, mapped: bool = False, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        for part in parts or self._parts:
            yield from self._read("rows", part, self.manifest.parts[part].rows, columns, mapped)

    def pieces(self) -> list[Piece]:
        return [
            Piece(part, number, len(batch))
            for part, planned in enumerate(self.manifest.parts)
            for number, batch in enumerate(self._read("rows", part, planned.rows, ["segment"]))
        ]

    def matrices(self, piece: Piece, columns: Sequence[str]) -> list[Stored]:
        with self._reading(path := self.file("rows", piece.part)):
            return self._matrices.read(path, piece.number, columns)

    def records(self, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        for part in parts or self._parts:
            yield from self.blocks(part)

    def blocks(self, part: int) -> Iterator[pa.RecordBatch]:
        return self._read("records", part, self.manifest.parts[part].records)

    def moments(self) -> dict[str, Moments]:
        total = Summary.empty(self.manifest.columns)
        for part in self._parts:
            for batch in self._read("stats", part, len(total.moments)):
                total.add(Summary(moments_from_arrow(batch)))
        return total.moments

    def counts(self) -> Counter[str]:
        """Over the parts that are finished."""
        total: Counter[str] = Counter()
        for marker in filter(None, map(self.marker, self._parts)):
            total.update(marker.counts)
        return total

    @property
    def _parts(self) -> range:
        return range(len(self.manifest.parts))

    def _read(
        self, folder: str, part: int, length: int, columns: Sequence[str] | None = None, mapped: bool = False
    ) -> Iterator[pa.RecordBatch]:
        with self._reading(path := self.file(folder, part)):
            found = 0
            for batch in read_batches(path, columns, mapped=mapped):
                if (found := found + len(batch)) > length:
                    break
                yield batch
            if found != length:
                raise OSError(f"it should hold {length} rows")

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        """Rows that were read earlier must never be paired with the vectors of a store that has replaced theirs."""
        if (stamp := _stamp(self.path)) != self._stamp:
            if stamp is None or StoreFolder.open(self.path).manifest != self.manifest:
                raise InputError(f"{self.path} has been replaced or removed since it was opened. Open it again.")
            self._stamp = stamp
        try:
            yield
        except (OSError, pa.ArrowInvalid, json.JSONDecodeError, msgspec.ValidationError) as error:
            if path.parent.name in ("rows", "stats") and not (self.path / "done" / f"{path.stem}.json").exists():
                self.require_complete()
            raise InputError(
                f"Cannot read {path}: {first_line(error)}. Run the same `layertap extract` to repair it."
            ) from error


def _stamp(root: Path) -> tuple[int, int] | None:
    try:
        status = (root / MANIFEST).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
