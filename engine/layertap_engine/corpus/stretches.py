"""Cut a corpus into stretches that can be read apart. No cut depends on how many readers there are."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from layertap_kernels.utf8 import contains
from .inputs import FileInput, Input
from .readers.source import Source
from .readers.spool import Spool
from .record import MAX_RECORD_BYTES

Stretch = list[Input]
"""A piece of a file, a whole file, or several small ones."""

PIECE_BYTES = {"text": 1 << 20, "conllu": 4 << 20}
"""For the formats in which a record means the same wherever it lies."""
SMALL_BYTES = 256 << 10


def stretches_of(inputs: Iterable[Input], stack: ExitStack) -> Iterator[Stretch]:
    """They can be read for as long as the `stack` lasts."""
    for group in _grouped(inputs):
        if len(group) == 1 and isinstance(file := group[0], FileInput) and _can_be_cut(file):
            for piece in _pieces(file, stack):
                yield [piece]
        else:
            yield group


def size_of_stretch(stretch: Stretch) -> int | None:
    """In bytes, before they are decompressed. None unless another process could read it."""
    files = [one.source.file if isinstance(one, FileInput) else None for one in stretch]
    files += [source.file for one in stretch if isinstance(one, FileInput) for source in one.labels.values()]
    sizes = [
        len(file) if isinstance(file, bytes) else file.stat().st_size
        for file in files
        if isinstance(file, bytes | Path)
    ]
    return sum(sizes) if len(sizes) == len(files) else None


def known_size(inputs: Iterable[Input]) -> int:
    """Of those that have one."""
    return sum(size_of_stretch([one]) or 0 for one in inputs)


def in_memory(stretch: Stretch) -> Stretch:
    """For a reader on another machine."""

    def loaded(source: Source) -> Source:
        with source.raw() as file:
            return replace(source, file=file.read())

    files = (one for one in stretch if isinstance(one, FileInput))
    return [
        replace(one, source=loaded(one.source), labels={name: loaded(own) for name, own in one.labels.items()})
        for one in files
    ]


def _grouped(inputs: Iterable[Input]) -> Iterator[Stretch]:
    """Small files go together, or each would end a block."""
    group, total = Stretch(), 0
    for one in inputs:
        size = SMALL_BYTES if (known := size_of_stretch([one])) is None else known
        if group and (size >= SMALL_BYTES or total >= 4 * SMALL_BYTES):
            yield group
            group, total = [], 0
        group, total = [*group, one], total + (4 * SMALL_BYTES if size >= SMALL_BYTES else size + 256)
    if group:
        yield group


def _can_be_cut(file: FileInput) -> bool:
    return (
        file.format in PIECE_BYTES
        and file.records != "file"
        and not (file.labels or file.columns.names or file.source.split)
    )


def _pieces(file: FileInput, stack: ExitStack) -> Iterator[FileInput]:
    """Where a record is too long, or a treebank names its own columns, the rest stays in one."""
    source, size, held, line = file.source, PIECE_BYTES[file.format], b"", 1
    ends = (b"\n",) if (file.format, file.records) == ("text", "line") else (b"\n\n", b"\n\r\n")
    with ExitStack() as opened:
        stream = opened.enter_context(source.binary())
        while held := held + stream.read(size):
            cut, values = 0 if stream.peek(1) else len(held), np.frombuffer(held, np.uint8)
            for end in ends:
                cut = found + len(end) if (found := held.rfind(end, cut)) >= 0 else cut
            names_columns = file.format == "conllu" and contains(values, "global.columns")
            is_stuck = names_columns or (not cut and len(held) > MAX_RECORD_BYTES)
            if line == 1 and (is_stuck or not source.is_utf8(held)):
                yield file
                return
            if is_stuck:
                stack.enter_context(opened.pop_all())
                rest = Spool(stream, stack.enter_context(tempfile.TemporaryFile()), held)
                yield replace(file, source=replace(source, file=rest, first_line=line))
                return
            if cut:
                piece, held = held[:cut], held[cut:]
                yield replace(file, source=replace(source, file=piece, first_line=line), is_piece=True)
                line += int(np.count_nonzero(values[:cut] == ord("\n")))
                line += piece.count(b"\r") - piece.count(b"\r\n") if b"\r" in piece else 0
