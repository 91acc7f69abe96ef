"""A corpus: its inputs, what identifies them, and their records in order."""

import hashlib
import json
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from layertap_engine.config.choices import Inputs
from layertap_engine.config.flags import CorpusFlags
from layertap_engine.config.options import Recorded
from layertap_engine.system.errors import InputError, log
from .paths import STANDARD_INPUT, expand, names_files
from .readers.fields import Columns, Row, read_fields
from .readers.formats import detect_format, read_file
from .readers.objects import read_objects
from .readers.source import Source, check_encoding
from .record import Fault, Item, Record
from .spans import SpanFinder

_PYTHON = "The corpus"


class InputFile(Recorded, frozen=True):
    """A file, and how it is read."""

    path: str
    format: str
    encoding: str | None
    sha256: str


class Skipped(Recorded, frozen=True):
    record: int
    source: str | None
    line: int | None
    reason: str


class Corpus:
    def __init__(self, inputs: Iterable[tuple[InputFile, Callable[[], Iterator[Item]]]]) -> None:
        self._readers = list(inputs)
        self.inputs = tuple(file for file, _ in self._readers)
        self.blank_lines = 0
        """How many blank lines and empty rows have been passed over."""

    def records(
        self, skip: Callable[[Skipped], None] | None = None, spans: SpanFinder | None = None
    ) -> Iterator[Record]:
        """Numbered from 0. A bad record is an error, unless there is a `skip` to tell; it then keeps its number."""
        number = self.blank_lines = 0
        empty = []
        for file, read in self._readers:
            source, first = None if file.format == "python" else file.path, number
            try:
                for item in read():
                    if item is None:
                        self.blank_lines += 1
                        continue
                    if spans and isinstance(item, Record):
                        item = spans.with_spans(item)
                    if isinstance(item, Record):
                        item.number, item.source, item.line = number, source, item.line if source else None
                        yield item
                    elif skip:
                        skip(Skipped(number, source, item.line if source else None, _message(file, item)))
                    else:
                        raise item
                    number += 1
            except Fault as fault:
                raise InputError(_message(file, fault)) from None
            if number == first:
                empty.append(file.path)
        if empty and not number:
            raise InputError(f"{empty[0]} holds no text. Check that it is the right input.")
        if spans:
            spans.check()
        for name in empty:
            log.warning("%s holds no text.", name)


@contextmanager
def open_corpus(inputs: Inputs, flags: CorpusFlags) -> Iterator[Corpus]:
    """What can be read only once, such as a pipe or a generator, is copied to a temporary file while this is open."""
    columns, encoding = Columns(flags.text_column, flags.pair_column), flags.encoding
    check_encoding(encoding)
    with ExitStack() as stack:
        if isinstance(inputs, str | os.PathLike):
            inputs = [Path(inputs)]
        if not names_files(inputs):
            yield Corpus([_spool_objects(inputs, stack.enter_context(tempfile.TemporaryFile()), columns)])
            return
        readers = []
        for path in expand(inputs):
            name = "<stdin>" if path == STANDARD_INPUT else os.fsencode(path).decode(errors="replace")
            if path == STANDARD_INPUT or not path.is_file():
                path = _copy_stream(path, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            source = Source(path, name, encoding)
            file_format = detect_format(source, columns) if flags.input_format == "auto" else flags.input_format
            file = InputFile(name, file_format, encoding, _sha256(source))
            readers.append((file, partial(read_file, source, file_format, columns)))
        yield Corpus(readers)


def corpus_in_memory(objects: Iterable[Any], columns: Columns) -> Corpus:
    """To be read once, and never resumed."""
    return Corpus(
        [(InputFile(_PYTHON, "python", None, ""), lambda: read_fields(read_objects(objects), _PYTHON, columns))]
    )


def _message(file: InputFile, fault: Fault) -> str:
    if file.format == "python":
        return f"Item {fault.line} {fault.reason}"
    return f"{file.path}, {'row' if file.format in ('parquet', 'arrow') else 'line'} {fault.line} {fault.reason}"


def _sha256(source: Source) -> str:
    try:
        with source.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {source.name}: {error.strerror}. Check its permissions.") from error


def _copy_stream(path: Path, folder: Path) -> Path:
    with ExitStack() as stack, (folder / "stream").open("wb") as copy:
        shutil.copyfileobj(sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(path.open("rb")), copy)
    return folder / "stream"


def _spool_objects(objects: Any, spool: IO[bytes], columns: Columns) -> tuple[InputFile, Callable[[], Iterator[Item]]]:
    digest, count = hashlib.sha256(), 0
    for row in read_objects(objects):
        digest.update(json.dumps(row, default=str).encode())
        pickle.dump(row, spool)
        count += 1

    def rows() -> Iterator[Row]:
        spool.seek(0)
        return (pickle.load(spool) for _ in range(count))

    return InputFile(_PYTHON, "python", None, digest.hexdigest()), lambda: read_fields(rows(), _PYTHON, columns)
