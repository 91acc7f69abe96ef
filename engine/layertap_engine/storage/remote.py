"""A folder in object storage, where nothing can be renamed or locked."""

import hashlib
import io
import os
import tempfile
import time
import uuid
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from layertap_engine.config.choices import as_list
from layertap_engine.system.ahead import ahead
from layertap_engine.system.errors import InputError
from layertap_engine.system.publish import drafting
from .client import asking, connect
from .locations import Url
from .protocol import DRAFTS, Storage

_STRETCH, _CONFLICTS = 16 << 20, 8
_VERSIONS = "ETag", "etag", "generation", "LastModified", "last_modified", "mtime", "created", "size"
_CONDITIONAL = {"s3", "gs", "abfs", "memory"}
"""The clients that leave "create if absent" to the server. Others look first, and then overwrite."""


class RemoteStorage(Storage):
    """Writers on one machine still share locks. Between machines, `create` decides who wins."""

    is_local, requests = False, 16
    path: Url

    def __init__(self, url: Url) -> None:
        self.path = self.absolute = url
        client, self._root = connect(url)
        self._clients = {os.getpid(): client}

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the URL travels. Each process finds its own credentials."""
        return type(self), (self.path,)

    @cached_property
    def drafts(self) -> Path:  # type: ignore[override]
        user = os.getuid() if hasattr(os, "getuid") else 0
        (own := Path(tempfile.gettempdir(), f"layertap-drafts-{user}")).mkdir(0o700, exist_ok=True)
        if own.lstat().st_uid != user:
            raise InputError(f"{own} belongs to another user. Set TMPDIR to a folder of your own.")
        return own / hashlib.sha256(self.path.encode()).hexdigest()[:16]

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        with asking(self.path / name, "read"):
            return bytes(self._client.cat_file(self._key(name), start=start, end=stop))

    def open(self, name: str) -> pa.NativeFile:
        return pa.PythonFile(_Ranges(self, name), "r")

    def checksum(self, name: str) -> str:
        digest, size = xxhash.xxh3_128(), self.require_size(name)
        for stretch in ahead(lambda start: self.read(name, start, start + _STRETCH), range(0, size, _STRETCH), 4):
            digest.update(stretch)
        return digest.hexdigest()

    def size(self, name: str) -> int | None:
        return int(found["size"]) if (found := self._describe(name)) else None

    def require_size(self, name: str) -> int:
        if (size := self.size(name)) is None:
            raise FileNotFoundError("No such file")
        return size

    def stamp(self, name: str) -> object:
        return [found.get(key) for key in _VERSIONS] if (found := self._describe(name)) else None

    def sizes(self, folder: str = "") -> dict[str, int]:
        """The client pages through a long listing."""
        prefix, entries = self._key(folder).strip("/") + "/", []
        with suppress(FileNotFoundError), asking(self.path, "list"):
            entries = self._client.ls(self._key(folder), detail=True)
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
        with asking(self.path / name, "write", expected=()):
            self._client.put_file(str(draft), self._key(name))

    def create(self, name: str, draft: Path) -> None:
        """412 says that the name is taken. 409 says that another write to it was under way, and may have failed.

        s3fs tries again after a timeout or a 5xx, but not after a 409. It reports a 412 as FileExistsError only in
        Amazon's wording.
        """
        with asking(self.path / name, "write", FileExistsError):
            for attempt in count(1):
                try:
                    self._client.put_file(str(draft), self._key(name), mode="create")
                except OSError as error:
                    if 412 in (statuses := _statuses_of(error)):
                        raise FileExistsError(name) from None
                    if 409 not in statuses or attempt == _CONFLICTS:
                        raise
                    time.sleep(0.05 * 2**attempt)
                else:
                    return

    def delete(self, names: Iterable[str]) -> None:
        def delete_one(name: str) -> None:
            with suppress(FileNotFoundError), asking(self.path / name, "delete"):
                self._client.rm_file(self._key(name))

        list(ahead(delete_one, names, self.requests))

    def check_writable(self) -> None:
        if not _CONDITIONAL.intersection(as_list(self._client.protocol)):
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
        """A client does not survive a fork."""
        if (process := os.getpid()) not in self._clients:
            self._clients[process] = connect(self.path)[0]
        return self._clients[process]

    def _key(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def _describe(self, name: str) -> dict[str, Any] | None:
        with suppress(FileNotFoundError), asking(self.path / name, "read"):
            found = self._client.info(self._key(name))
            return found if found["type"] == "file" else None
        return None


class _Ranges(io.RawIOBase):
    """Each read is one request. fsspec's own files read ahead, and ask for their size first."""

    def __init__(self, storage: RemoteStorage, name: str) -> None:
        self._storage, self._name, self._at = storage, name, 0

    @cached_property
    def _size(self) -> int:
        return self._storage.require_size(self._name)

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (self._size if whence == io.SEEK_END else self._at if whence == io.SEEK_CUR else 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        data = self._storage.read(self._name, self._at, None if size < 0 else self._at + size) if size else b""
        self._at += len(data)
        return data


def _statuses_of(error: BaseException | None) -> list[object]:
    """Also of the errors before it. After a failed upload in parts, s3fs aborts it, and that may fail in turn."""
    if error is None:
        return []
    responses = (getattr(one, "response", None) for one in (error, error.__cause__))
    own = [one.get("ResponseMetadata", {}).get("HTTPStatusCode") for one in responses if isinstance(one, dict)]
    return own + _statuses_of(error.__context__)
