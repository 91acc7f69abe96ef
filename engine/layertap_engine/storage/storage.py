"""Read and write the files of a store, on a disk or in object storage. All access to them goes through `Storage`."""

import hashlib
import io
import os
import tempfile
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from layertap_engine.config.choices import as_list
from layertap_engine.system.cpus import map_ahead
from layertap_engine.system.errors import InputError, check_utf8
from layertap_engine.system.files import checksum, drafting, publish
from .client import connect, explaining_errors
from .locations import Location, Url, locate_output

DRAFTS = "tmp"
"""The folder inside a store that holds drafts and locks."""

_NOT_FOUND = FileNotFoundError, NotADirectoryError
_CHECKSUM_READ_BYTES = 16 << 20
_CREATE_ATTEMPTS = 8
_VERSION_KEYS = "ETag", "etag", "generation", "LastModified", "last_modified", "mtime", "created", "size"
"""The keys under which the various clients report something that changes when an object is replaced."""
_CONDITIONAL_PROTOCOLS = {"s3", "gs", "abfs", "memory"}
"""The clients that leave "create if absent" to the server. Others check first and then write, which is not atomic."""


def storage_at(given: str | os.PathLike[str]) -> "Storage":
    """Return the storage for a path or a URL."""
    place = locate_output(given)
    return LocalStorage(place) if isinstance(place, Path) else RemoteStorage(place)


class Storage(ABC):
    """A folder of files. Names are relative to it, and use forward slashes. A file appears whole or not at all.

    Reading a file that is not there raises FileNotFoundError.
    """

    path: Location
    """The path or URL as the user gave it, for messages."""
    absolute: Location
    drafts: Path
    """A folder on this machine, for locks and for files that are still being written."""
    is_local: bool
    """If true, files can be memory-mapped, and the locks in `drafts` apply to every writer."""
    requests: int
    """The number of requests to make at once, to hide their latency."""

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def open(self, name: str) -> pa.NativeFile:
        """Open a file for reading. Only the bytes that are read from it are fetched."""

    @abstractmethod
    def checksum(self, name: str) -> str:
        """Read a whole file, and return its XXH3-128 hash."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """Return a file's size in bytes, or None if there is no such file."""

    @abstractmethod
    def stamp(self, name: str) -> object:
        """Return a value that changes whenever the file is replaced, or None if there is no such file."""

    @abstractmethod
    def sizes(self, folder: str = "") -> dict[str, int]:
        """Return the size of each entry directly in a folder, by name. A missing folder counts as empty."""

    @abstractmethod
    def draft(self, name: str) -> AbstractContextManager[Path]:
        """Provide a local path to write a file to before `put` or `create`. Whatever is left there is deleted."""

    @abstractmethod
    def put(self, name: str, draft: Path) -> None:
        """Publish a draft under this name, replacing any file that has it."""

    @abstractmethod
    def create(self, name: str, draft: Path) -> None:
        """Publish a draft under this name, or raise FileExistsError if the name is taken.

        If a server's reply was lost and the request was repeated, this very call may be what took the name.
        """

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Delete the files, ignoring any that are missing."""

    @abstractmethod
    def check_writable(self) -> None:
        """Raise an error if two writers could both succeed in calling `create` for the same name."""

    def exists(self, name: str) -> bool:
        return self.size(name) is not None

    def create_text(self, name: str, text: str) -> bool:
        """Create a text file unless the name is taken. Return whether the file now holds this text."""
        with self.draft(name) as draft:
            draft.write_bytes(text.encode())
            try:
                self.create(name, draft)
            except FileExistsError:
                return self.read(name) == text.encode()
        return True


class LocalStorage(Storage):
    """A folder on a disk, or on a file system that is mounted like one.

    Writers hold locks, so `create` can safely check for the file and then rename the draft.

    Paths are joined as strings, since pathlib would double the time that opening 10,000 parts takes.
    """

    is_local = True
    requests = 1
    path: Path
    absolute: Path

    def __init__(self, path: Path) -> None:
        self.path = path
        self.absolute = path.absolute()
        check_utf8("The store's path", self.absolute)
        self.drafts = self.absolute / DRAFTS
        self._root = f"{self.absolute}{os.sep}"

    def read(self, name: str) -> bytes:
        with open(self._root + name, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()

    def open(self, name: str) -> pa.NativeFile:
        return pa.memory_map(self._root + name)

    def checksum(self, name: str) -> str:
        return checksum(self.absolute / name)

    def size(self, name: str) -> int | None:
        status = self._status(name)
        return None if status is None else status.st_size

    def stamp(self, name: str) -> object:
        status = self._status(name)
        return None if status is None else (status.st_ino, status.st_mtime_ns)

    def sizes(self, folder: str = "") -> dict[str, int]:
        sizes = {}
        with suppress(*_NOT_FOUND), os.scandir(self._root + folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # a draft may be deleted during the listing
                    sizes[f"{folder}/{entry.name}".lstrip("/")] = entry.stat().st_size
        return sizes

    def draft(self, name: str) -> AbstractContextManager[Path]:
        return drafting(self.absolute / name, self.drafts)

    def put(self, name: str, draft: Path) -> None:
        publish(draft, self.absolute / name)

    def create(self, name: str, draft: Path) -> None:
        if self.exists(name):
            raise FileExistsError(name)
        self.put(name, draft)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self.absolute / name).unlink(missing_ok=True)

    def check_writable(self) -> None:
        """There is nothing to check, because the caller has already taken a lock in this folder."""

    def _status(self, name: str) -> os.stat_result | None:
        try:
            return os.stat(self._root + name)  # noqa: PTH116
        except _NOT_FOUND:
            return None


class RemoteStorage(Storage):
    """A folder in object storage, where nothing can be renamed or locked.

    Writers on the same machine still share the locks in `drafts`. Between machines, the first to `create` a file wins.
    """

    is_local = False
    requests = 16
    path: Url

    def __init__(self, url: Url) -> None:
        self.path = self.absolute = url
        client, self._root = connect(url)
        self._clients = {os.getpid(): client}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the URL, so that each process finds its own credentials."""
        return type(self), (self.path,)

    @cached_property
    def drafts(self) -> Path:  # type: ignore[override]
        user = os.getuid() if hasattr(os, "getuid") else 0
        folder = Path(tempfile.gettempdir(), f"layertap-drafts-{user}")
        folder.mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid != user:
            raise InputError(f"{folder} belongs to another user. Set TMPDIR to a folder of your own.")
        return folder / hashlib.sha256(self.path.encode()).hexdigest()[:16]

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        with explaining_errors(self.path / name, "read"):
            return bytes(self._client.cat_file(self._key(name), start=start, end=stop))

    def open(self, name: str) -> pa.NativeFile:
        return pa.PythonFile(_RemoteFile(self, name), "r")

    def checksum(self, name: str) -> str:
        digest = xxhash.xxh3_128()
        starts = range(0, self.require_size(name), _CHECKSUM_READ_BYTES)
        for data in map_ahead(lambda start: self.read(name, start, start + _CHECKSUM_READ_BYTES), starts, 4):
            digest.update(data)
        return digest.hexdigest()

    def size(self, name: str) -> int | None:
        details = self._describe(name)
        return int(details["size"]) if details else None

    def require_size(self, name: str) -> int:
        if (size := self.size(name)) is None:
            raise FileNotFoundError("No such file")
        return size

    def stamp(self, name: str) -> object:
        details = self._describe(name)
        return [details.get(key) for key in _VERSION_KEYS] if details else None

    def sizes(self, folder: str = "") -> dict[str, int]:
        prefix = self._key(folder).strip("/") + "/"
        entries = []
        with suppress(FileNotFoundError), explaining_errors(self.path, "list"):
            entries = self._client.ls(self._key(folder), detail=True)  # the client pages through a long listing
        named = {entry["name"].strip("/"): int(entry.get("size") or 0) for entry in entries}
        return {
            f"{folder}/{key.removeprefix(prefix)}".lstrip("/"): size
            for key, size in named.items()
            if key.startswith(prefix)
        }

    def draft(self, name: str) -> AbstractContextManager[Path]:
        self.drafts.mkdir(exist_ok=True)
        return drafting(self.drafts / name.rpartition("/")[2])

    def put(self, name: str, draft: Path) -> None:
        with explaining_errors(self.path / name, "write", expected=()):
            self._client.put_file(str(draft), self._key(name))

    def create(self, name: str, draft: Path) -> None:
        """Upload the draft on the condition that the name is free.

        Status 412 means that the name is taken, but s3fs turns it into FileExistsError only if the server words it as
        Amazon does. Status 409 means that another write to the name was under way, and may have failed. s3fs retries
        after a timeout or a 5xx, but not after a 409, so that is done here.
        """
        with explaining_errors(self.path / name, "write", FileExistsError):
            for attempt in count(1):
                try:
                    self._client.put_file(str(draft), self._key(name), mode="create")
                except OSError as error:
                    statuses = _http_statuses(error)
                    if 412 in statuses:
                        raise FileExistsError(name) from None
                    if 409 not in statuses or attempt == _CREATE_ATTEMPTS:
                        raise
                    time.sleep(0.05 * 2**attempt)
                else:
                    return

    def delete(self, names: Iterable[str]) -> None:
        def delete_one(name: str) -> None:
            with suppress(FileNotFoundError), explaining_errors(self.path / name, "delete"):
                self._client.rm_file(self._key(name))

        list(map_ahead(delete_one, names, self.requests))

    def check_writable(self) -> None:
        if not _CONDITIONAL_PROTOCOLS.intersection(as_list(self._client.protocol)):
            raise InputError(
                f"The client for {self.path} has no conditional writes, so two writers could mix their work. "
                "Write the store to a disk and copy it there, or use s3://, gs:// or az://."
            )
        name = f"{DRAFTS}/layertap.probe-{uuid.uuid4().hex[:12]}"
        self.create_text(name, "first")
        try:
            if self.create_text(name, "second"):
                raise InputError(
                    f"{self.path} is on a server that ignores conditional writes (If-None-Match), so two writers could "
                    "mix their work. Upgrade the server, or write the store to a disk and copy it there."
                )
        finally:
            self.delete([name])

    @property
    def _client(self) -> Any:
        """This process's client. Each process needs its own, because a client does not survive a fork."""
        process = os.getpid()
        if process not in self._clients:
            self._clients[process] = connect(self.path)[0]
        return self._clients[process]

    def _key(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def _describe(self, name: str) -> dict[str, Any] | None:
        with suppress(FileNotFoundError), explaining_errors(self.path / name, "read"):
            details = self._client.info(self._key(name))
            return details if details["type"] == "file" else None
        return None


class _RemoteFile(io.RawIOBase):
    """A read-only file in which each read is one request. fsspec's own files read ahead, and first ask for the size."""

    def __init__(self, storage: RemoteStorage, name: str) -> None:
        self._storage = storage
        self._name = name
        self._position = 0

    @cached_property
    def _size(self) -> int:
        return self._storage.require_size(self._name)

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self._size
        elif whence == io.SEEK_CUR:
            offset += self._position
        self._position = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        if not size:
            return b""
        data = self._storage.read(self._name, self._position, None if size < 0 else self._position + size)
        self._position += len(data)
        return data


def _http_statuses(error: BaseException | None) -> list[object]:
    """Return the HTTP status of an error, and of each error that was being handled when it was raised.

    When a multipart upload fails, s3fs aborts it. If that fails too, the second error hides the first.
    """
    if error is None:
        return []
    responses = (getattr(one, "response", None) for one in (error, error.__cause__))
    statuses = [one.get("ResponseMetadata", {}).get("HTTPStatusCode") for one in responses if isinstance(one, dict)]
    return statuses + _http_statuses(error.__context__)
