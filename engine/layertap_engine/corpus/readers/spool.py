"""Make a pipe readable more than once."""

import io
from typing import IO, Any

_CHUNK = 1 << 16


class Spool:
    """Copies a stream into a file only as far as it is read, so that an endless record can be refused."""

    def __init__(self, stream: IO[bytes], copy: IO[bytes], held: bytes = b"") -> None:
        """What is `held` has been read from the stream already."""
        self._stream, self._copy = stream, copy
        self._size, self._ended = copy.write(held), False

    def open(self) -> io.BufferedReader:
        """From the start. Several may be open at once."""
        return io.BufferedReader(_Reader(self), _CHUNK)

    def fill(self, size: float = float("inf")) -> int:
        """Returns how many bytes are held: at least `size`, unless the stream has ended."""
        self._copy.seek(self._size)
        while self._size < size and not self._ended:
            more = self._stream.read(_CHUNK)
            self._size, self._ended = self._size + self._copy.write(more), not more
        return self._size

    def read(self, start: int, count: int) -> bytes:
        self.fill(start + count)
        self._copy.seek(start)
        return self._copy.read(count)


class _Reader(io.RawIOBase):
    def __init__(self, spool: Spool) -> None:
        self._spool, self._at = spool, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        start = self._spool.fill() if whence == io.SEEK_END else self._at if whence == io.SEEK_CUR else 0
        if start + offset < 0:
            raise OSError("it is too short")
        self._at = start + offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._spool.read(self._at, len(buffer))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
