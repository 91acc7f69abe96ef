"""The one way to a store's files."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

import pyarrow as pa

from .locations import Location

DRAFTS = "tmp"


class Storage(ABC):
    """A folder. Names are relative to it, with forward slashes. A file appears whole, or not at all.

    Reading a file that is not there raises FileNotFoundError.
    """

    path: Location
    """As it was given, for messages."""
    absolute: Location
    drafts: Path
    """On this machine, for locks and for files that are being written."""
    is_local: bool
    """If so, files can be mapped, and the locks in `drafts` hold for every writer."""
    requests: int
    """How many to make at once, to hide their latency."""

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def open(self, name: str) -> pa.NativeFile:
        """It fetches no more than is read from it."""

    @abstractmethod
    def checksum(self, name: str) -> str: ...

    @abstractmethod
    def size(self, name: str) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def stamp(self, name: str) -> object:
        """Something that changes when the file is replaced. None if there is no such file."""

    @abstractmethod
    def sizes(self, folder: str = "") -> dict[str, int]:
        """Of what lies directly in a folder, by name. Empty if there is no such folder."""

    @abstractmethod
    def draft(self, name: str) -> AbstractContextManager[Path]:
        """A local path to write a file to, before `put` or `create`. What is left there is deleted."""

    @abstractmethod
    def put(self, name: str, draft: Path) -> None:
        """Replaces any file of that name."""

    @abstractmethod
    def create(self, name: str, draft: Path) -> None:
        """Raises FileExistsError if the name is taken, perhaps by this very call, if a reply was lost."""

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Those that are there."""

    @abstractmethod
    def check_writable(self) -> None:
        """Refuses a place where two writers could both `create` one file."""

    def exists(self, name: str) -> bool:
        return self.size(name) is not None

    def create_text(self, name: str, text: str) -> bool:
        """Returns whether the file now holds this text."""
        with self.draft(name) as draft:
            draft.write_bytes(text.encode())
            try:
                self.create(name, draft)
            except FileExistsError:
                return self.read(name) == text.encode()
        return True
