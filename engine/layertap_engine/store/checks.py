"""A checksum for each block of a file of rows, so that a reader can check just the bytes that it reads."""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from layertap_engine.storage.protocol import Storage
from layertap_kernels.arrays import Bools
from layertap_kernels.block_sums import BLOCK, block_sums

_SUM_BYTES = 8

Ranges = Sequence[Sequence[int]]
"""Stretches of a file, each as its start and its stop."""


class BlockSums:
    """Takes the checksums while the file is being written."""

    def __init__(self) -> None:
        self._sums, self._rest = bytearray(), b""

    def update(self, data: memoryview) -> None:
        missing = -len(self._rest) % BLOCK
        self._rest, data = self._rest + data[:missing], data[missing:]
        if len(self._rest) == BLOCK:
            self._sums, self._rest = self._sums + _sums_of(memoryview(self._rest)), b""
        whole = len(data) - len(data) % BLOCK
        self._sums += _sums_of(data[:whole])
        self._rest += data[whole:]

    def digest(self) -> bytes:
        return bytes(self._sums + _sums_of(memoryview(self._rest)))


class Checks:
    """Holds a file against its checksums. A block that has passed is not checked again."""

    def __init__(self, storage: Storage, name: str) -> None:
        self._storage, self._name = storage, name

    @property
    def exist(self) -> bool:
        """The parts that earlier releases wrote have none."""
        return bool(_loaded(self)[0])

    def pending(self, ranges: Ranges) -> list[tuple[int, int]]:
        """The stretches of whole blocks that cover these bytes, as far as they have not been checked."""
        passed, found = _loaded(self)[1], list[tuple[int, int]]()
        for start, stop in ranges:
            first = start // BLOCK
            if not (own := passed[first : -(-stop // BLOCK)]).all():
                found.append(
                    ((first + int(own.argmin())) * BLOCK, (first + len(own) - int(own[::-1].argmin())) * BLOCK)
                )
        return found

    def verify(self, file: pa.Buffer, pending: Ranges) -> None:
        (sums, passed), content = _loaded(self), memoryview(file)
        if sums and len(passed) != -(-len(content) // BLOCK):
            raise OSError("it is damaged, or its checksums are")
        for start, stop in pending:
            if _sums_of(content[start:stop]) != sums[start // BLOCK * _SUM_BYTES : stop // BLOCK * _SUM_BYTES]:
                raise OSError("it is damaged, and fails its checksum")
            passed[start // BLOCK : stop // BLOCK] = True

    def _read(self) -> bytes:
        try:
            return self._storage.read(self._name)
        except FileNotFoundError:
            return b""


@functools.lru_cache(maxsize=512)
def _loaded(checks: Checks) -> tuple[bytes, Bools]:
    """A file's checksums, and which blocks have passed. A store may have too many parts to keep them all."""
    sums = checks._read()
    return sums, np.zeros(len(sums) // _SUM_BYTES, bool)


def _sums_of(data: memoryview) -> bytes:
    return block_sums(data).astype("<u8").tobytes()
