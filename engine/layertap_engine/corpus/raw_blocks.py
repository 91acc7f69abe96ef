"""Cut a corpus into raw blocks: input that has not been parsed yet, and that can be parsed independently.

No cut depends on the number of threads or processes, so neither does the store.
"""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from layertap_kernels.utf8 import contains
from .inputs import FileInput, Input
from .readers.source import Source, Spool
from .record import MAX_RECORD_BYTES

RawBlock = list[Input]
"""Some whole records cut from a file, or one whole input, or several small files."""

RAW_BLOCK_BYTES = {"text": 1 << 20, "conllu": 4 << 20}
"""The formats that can be cut, because a record means the same wherever it lies, and the size that is aimed for."""
SMALL_BYTES = 256 << 10
"""Files below this size share a raw block."""
_FILE_OVERHEAD_BYTES = 256
"""What each small file counts for beside its content, which limits how many share a raw block."""


def raw_blocks_of(inputs: Iterable[Input], stack: ExitStack) -> Iterator[RawBlock]:
    """Yield the inputs' raw blocks in order. They can be read until the `stack` closes."""
    for group in _group_small_files(inputs):
        first = group[0]
        if len(group) == 1 and isinstance(first, FileInput) and _can_be_cut(first):
            for cut in _cut_file(first, stack):
                yield [cut]
        else:
            yield group


def size_of_raw_block(raw_block: RawBlock) -> int | None:
    """Return the size in bytes, before decompression, or None if only this process can read the raw block."""
    size = 0
    for one in raw_block:
        if not isinstance(one, FileInput):
            return None
        for source in (one.source, *one.labels.values()):
            if isinstance(source.file, Spool):
                return None
            size += source.file.stat().st_size if isinstance(source.file, Path) else len(source.file)
    return size


def known_size(inputs: Iterable[Input]) -> int:
    """Return the total size in bytes of the inputs that are not pipes or Python objects."""
    return sum(size_of_raw_block([one]) or 0 for one in inputs)


def in_memory(raw_block: RawBlock) -> RawBlock:
    """Return the raw block with its files read into memory, so that it can be sent to another machine."""

    def loaded(source: Source) -> Source:
        with source.raw() as file:
            return replace(source, file=file.read())

    files = (one for one in raw_block if isinstance(one, FileInput))
    return [
        replace(file, source=loaded(file.source), labels={name: loaded(source) for name, source in file.labels.items()})
        for file in files
    ]


def _group_small_files(inputs: Iterable[Input]) -> Iterator[RawBlock]:
    """Group runs of small files, since the end of a raw block also ends a block. Any other input stays alone."""
    full = 4 * SMALL_BYTES
    group: RawBlock = []
    total = 0
    for one in inputs:
        size = size_of_raw_block([one])
        is_small = size is not None and size < SMALL_BYTES
        if group and (total >= full or not is_small):
            yield group
            group, total = [], 0
        group.append(one)
        total += (size or 0) + _FILE_OVERHEAD_BYTES if is_small else full
    if group:
        yield group


def _can_be_cut(file: FileInput) -> bool:
    return (
        file.format in RAW_BLOCK_BYTES
        and file.records != "file"
        and not (file.labels or file.columns.names or file.source.split)
    )


def _cut_file(file: FileInput, stack: ExitStack) -> Iterator[FileInput]:
    """Cut a UTF-8 file between its records.

    From a record that is too long, or a treebank's `global.columns` comment, the rest of the file stays in one.
    """
    source = file.source
    by_line = file.format == "text" and file.records == "line"
    record_ends = (b"\n",) if by_line else (b"\n\n", b"\n\r\n")
    held, line = b"", 1
    with ExitStack() as opened:
        stream = opened.enter_context(source.binary())
        while held := held + stream.read(RAW_BLOCK_BYTES[file.format]):
            cut = _last_end(held, record_ends) if stream.peek(1) else len(held)
            declares_columns = file.format == "conllu" and contains(np.frombuffer(held, np.uint8), "global.columns")
            cannot_cut = declares_columns or (not cut and len(held) > MAX_RECORD_BYTES)
            if line == 1 and (cannot_cut or not source.is_utf8(held)):
                yield file
                return
            if cannot_cut:
                stack.enter_context(opened.pop_all())
                rest = Spool(stream, stack.enter_context(tempfile.TemporaryFile()), held)
                yield replace(file, source=replace(source, file=rest, first_line=line, is_cut=True))
                return
            if cut:
                records, held = held[:cut], held[cut:]
                yield replace(file, source=replace(source, file=records, first_line=line, is_cut=True))
                line += _count_lines(records)


def _last_end(data: bytes, record_ends: Iterable[bytes]) -> int:
    """Return the offset just after the last of the `record_ends` in `data`, or 0 if there is none."""
    cut = 0
    for end in record_ends:
        found = data.rfind(end, cut)
        if found >= 0:
            cut = found + len(end)
    return cut


def _count_lines(data: bytes) -> int:
    count = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
    if b"\r" in data:
        count += data.count(b"\r") - data.count(b"\r\n")
    return count
