"""Take checksums while a file is written, and verify them when it is read.

Every file has a checksum of all its bytes. A file of rows also has one for each page of 16 kB, kept in checks/, so that
a reader can verify just the bytes that it uses.
"""

import functools
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import xxhash

from layertap_engine.storage.storage import Storage
from layertap_engine.system.files import WriteBack
from layertap_kernels.arrays import Bools
from layertap_kernels.block_sums import BLOCK, block_sums

_PAGE_BYTES = BLOCK
_SUM_BYTES = 8
_WRITE_BYTES = 2 << 20
"""Bytes are hashed and written this many at a time, so that they stay in the processor's cache between the two."""

ByteRanges = Sequence[Sequence[int]]
"""Ranges of a file's bytes, each as a start and a stop."""


class PageSums:
    """Computes the checksum of each page of a file, from its bytes as they are written."""

    def __init__(self) -> None:
        self._sums = bytearray()
        self._unfinished_page = b""

    def update(self, data: memoryview) -> None:
        missing = -len(self._unfinished_page) % _PAGE_BYTES
        self._unfinished_page += data[:missing]
        data = data[missing:]
        if len(self._unfinished_page) == _PAGE_BYTES:
            self._sums += _page_sums(memoryview(self._unfinished_page))
            self._unfinished_page = b""
        whole = len(data) - len(data) % _PAGE_BYTES
        self._sums += _page_sums(data[:whole])
        self._unfinished_page += data[whole:]

    def digest(self) -> bytes:
        """Return the contents of the part's file in checks/."""
        return bytes(self._sums + _page_sums(memoryview(self._unfinished_page)))


class ChecksumWriter:
    """Wraps a file that is being written, and computes its checksums on the way, so that it need not be read again."""

    closed = False

    def __init__(self, file: BinaryIO, page_sums: PageSums | None = None) -> None:
        self._file = file
        self._page_sums = page_sums
        self._digest = xxhash.xxh3_128()
        self._write_back = WriteBack(file)

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _WRITE_BYTES):
            portion = view[start : start + _WRITE_BYTES]
            self._digest.update(portion)
            if self._page_sums:
                self._page_sums.update(portion)
            self._file.write(portion)
        self._write_back.advance()

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        """Leave the file open. Whoever opened it closes it."""

    def checksum(self) -> str:
        """Return the XXH3-128 hash of all that has been written."""
        return self._digest.hexdigest()


class Checks:
    """Verifies a file of rows against its page checksums. A page that has passed is not verified again."""

    def __init__(self, storage: Storage, name: str) -> None:
        """`name` is the name of the file of checksums."""
        self.storage = storage
        self.name = name

    @property
    def exist(self) -> bool:
        """Whether the part has page checksums. The parts that early releases wrote have none."""
        sums, _ = _load(self)
        return bool(sums)

    def pending(self, ranges: ByteRanges) -> list[tuple[int, int]]:
        """Widen each range to whole pages, and trim from both ends the pages that have already passed."""
        _, passed = _load(self)
        pending = []
        for start, stop in ranges:
            first_page = start // _PAGE_BYTES
            pages = passed[first_page : _page_count(stop)]
            if not pages.all():
                first = first_page + int(pages.argmin())
                end = first_page + len(pages) - int(pages[::-1].argmin())
                pending.append((first * _PAGE_BYTES, end * _PAGE_BYTES))
        return pending

    def verify(self, file: pa.Buffer, pending: ByteRanges) -> None:
        """Verify the ranges that `pending` returned, and raise OSError if any is damaged."""
        sums, passed = _load(self)
        content = memoryview(file)
        if sums and len(passed) != _page_count(len(content)):
            raise OSError("it is damaged, or its checksums are")
        for start, stop in pending:
            first, end = start // _PAGE_BYTES, stop // _PAGE_BYTES
            if _page_sums(content[start:stop]) != sums[first * _SUM_BYTES : end * _SUM_BYTES]:
                raise OSError("it is damaged, and fails its checksum")
            passed[first:end] = True


@functools.lru_cache(maxsize=512)
def _load(checks: Checks) -> tuple[bytes, Bools]:
    """Return a file's page checksums, and a flag for each page that has passed.

    These are cached here and not in the `Checks`, because a store may have too many parts to keep them all in memory.
    """
    try:
        sums = checks.storage.read(checks.name)
    except FileNotFoundError:
        sums = b""
    return sums, np.zeros(len(sums) // _SUM_BYTES, bool)


def _page_count(size: int) -> int:
    return (size + _PAGE_BYTES - 1) // _PAGE_BYTES


def _page_sums(data: memoryview) -> bytes:
    return block_sums(data).astype("<u8").tobytes()
