"""A folder on a disk, or on a file system that is mounted like one."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import pyarrow as pa

from layertap_engine.system.errors import check_utf8
from layertap_engine.system.publish import checksum, drafting, publish
from .protocol import DRAFTS, Storage

_ABSENT = FileNotFoundError, NotADirectoryError


class LocalStorage(Storage):
    """Writers hold locks, so a look and a rename are as good as a conditional create.

    Paths are joined as strings, since pathlib would double the time that opening 10,000 parts takes.
    """

    is_local, requests = True, 1
    path: Path
    absolute: Path

    def __init__(self, path: Path) -> None:
        self.path, self.absolute = path, path.absolute()
        check_utf8("The store's path", self.absolute)
        self.drafts, self._root = self.absolute / DRAFTS, f"{self.absolute}{os.sep}"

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
        with suppress(*_ABSENT), os.scandir(self._root + folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # a draft may go meanwhile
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
        """Taking the lock has shown it."""

    def _status(self, name: str) -> os.stat_result | None:
        try:
            return os.stat(self._root + name)  # noqa: PTH116
        except _ABSENT:
            return None
