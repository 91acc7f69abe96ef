"""Open the inputs that a user gives: decide how each one is read, and hash it so that a store can recognise it."""

import functools
import hashlib
import json
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple

from layertap_engine.config.choices import Inputs, Records, column_names, label_files
from layertap_engine.config.declare import dashed
from layertap_engine.config.flags import CorpusFlags, InputFlags
from layertap_engine.config.options import Recorded
from layertap_engine.storage.locations import locate
from layertap_engine.system.errors import InputError
from .paths import STANDARD_INPUT, CorpusFile, expand, is_list_of_paths
from .readers.columnar import with_class_names
from .readers.columns import Columns, grouping
from .readers.detect import detect_format, format_by_name
from .readers.fields import read_fields
from .readers.formats import applies, check_flags, read_file
from .readers.objects import read_objects, schema_of
from .readers.source import Source, Spool, check_encoding
from .record import Item, Record, Row

_PYTHON_INPUT_NAME = "The corpus"


class InputFile(Recorded, frozen=True):
    """What a store records of an input file. Files of parallel labels follow their text, with the format "labels"."""

    path: str
    format: str
    encoding: str | None
    sha256: str
    split: str | None = None


@dataclass(frozen=True)
class FileInput:
    """A file, and how it is read."""

    source: Source
    format: str
    columns: Columns
    records: Records
    labels: dict[str, Source]
    """The files of parallel labels, by the name of their column."""

    @property
    def name(self) -> str:
        return self.source.name

    def read(self) -> Iterator[Item]:
        """Yield the file's items. Each call reads from the start."""
        items = read_file(self.source, self.format, self.columns, self.records, self.labels)
        return _in_split(items, self.source.split) if self.source.split else items

    @functools.cached_property
    def files(self) -> list[InputFile]:
        """The file and its label files, with their hashes. Hashing reads every byte."""
        files = [(self.source, self.format), *((file, "labels") for file in self.labels.values())]
        return [InputFile(file.name, kind, file.encoding, _sha256(file), file.split) for file, kind in files]

    def __getstate__(self) -> dict[str, Any]:
        """Return a copy of the attributes, since another thread may add `files` while they are being pickled."""
        return vars(self).copy()


@dataclass(frozen=True)
class ObjectInput:
    """Python objects that were given as a corpus."""

    read: Callable[[], Iterator[Item]]
    files: list[InputFile]
    name: str = _PYTHON_INPUT_NAME
    format: str = "python"


Input = FileInput | ObjectInput


def open_inputs(inputs: Inputs, flags: CorpusFlags, stack: ExitStack, optional: Collection[str] = ()) -> list[Input]:
    """Open each input. One that can be read only once, such as a pipe or a generator, is copied to a temporary file.

    The copies last until the `stack` closes.
    """
    check_encoding(flags.encoding)
    labels = label_files(flags.labels) if isinstance(flags, InputFlags) else {}
    if isinstance(inputs, str | os.PathLike):
        inputs = [locate(inputs)]
    if not is_list_of_paths(inputs):
        reading = _ReadingFlags.for_format(flags, optional, "python")
        check_flags(_PYTHON_INPUT_NAME, "python", reading.used | {"--labels": labels})
        return [_spool_objects(inputs, stack.enter_context(tempfile.TemporaryFile()), reading.columns)]
    texts = list(expand(inputs, stack))
    opened: list[Input] = []
    for text, parallel_files in zip(texts, _label_files_by_input(texts, labels, stack), strict=True):
        source, file_format = _source(text, flags, stack), str(flags.input_format)
        reading = _ReadingFlags.for_format(
            flags, optional, format_by_name(source.name) if file_format == "auto" else file_format
        )
        if labels and reading.records != "line":
            raise InputError("--labels go with the text line by line. Leave out --records.")
        if file_format == "auto":
            file_format = detect_format(source, reading.columns, prose=bool(labels) or reading.records != "line")
        reading = _ReadingFlags.for_format(flags, optional, file_format)
        check_flags(source.name, file_format, reading.used | {"--labels": labels})
        label_sources = {name: _source(file, flags, stack) for name, file in parallel_files.items()}
        opened.append(
            FileInput(
                replace(source, sheet=reading.sheet), file_format, reading.columns, reading.records, label_sources
            )
        )
    return opened


class _ReadingFlags(NamedTuple):
    """The flags that say how a file is read."""

    columns: Columns
    sheet: str | None
    records: Records

    @classmethod
    def for_format(cls, flags: CorpusFlags, optional: Collection[str], file_format: str | None) -> "_ReadingFlags":
        """Return the flags for a file of this format, without the `optional` ones that do not apply to it."""
        flags = flags.but(
            **{name: None for name in optional if file_format and not applies(f"--{dashed(name)}", file_format)}
        )
        columns = Columns(
            flags.text_column, flags.pair_column, names=column_names(flags.columns), group_by=grouping(flags.group_by)
        )
        return cls(columns, flags.sheet, flags.records if isinstance(flags, InputFlags) else "line")

    @property
    def used(self) -> dict[str, object]:
        """The values by flag, for `check_flags`."""
        named = {
            "--text-column": self.columns.text,
            "--pair-column": self.columns.pair,
            "--group-by": self.columns.group_by,
            "--columns": self.columns.names,
        }
        return {**named, "--sheet": self.sheet, "--records": self.records != "line"}


def input_in_memory(objects: Iterable[Any], columns: Columns) -> Input:
    """Return an input of Python objects that is read only once. It has no hash, so it cannot be resumed."""
    return _python_input(lambda: read_objects(objects), objects, columns, "")


def _label_files_by_input(
    texts: list[CorpusFile], labels: dict[str, list[str]], stack: ExitStack
) -> list[dict[str, CorpusFile]]:
    """Return the label files that go with each of the `texts`, by the name of their column."""
    files = {name: list(expand(paths, stack)) for name, paths in labels.items()}
    for name, found in files.items():
        if len(found) != len(texts):
            raise InputError(
                f'There are {len(texts)} inputs, and {len(found)} files of the labels "{name}". '
                f"Give --labels {name}=FILE once for each input, in their order."
            )
    return [{name: found[number] for name, found in files.items()} for number in range(len(texts))]


def _source(found: CorpusFile, flags: CorpusFlags, stack: ExitStack) -> Source:
    """Return the source for a file. Standard input and other pipes are spooled."""
    path = found.path
    name = "<stdin>" if path == STANDARD_INPUT else found.url or os.fsencode(path).decode(errors="replace")
    if path != STANDARD_INPUT and path.is_file():
        return Source(path, name, flags.encoding, flags.sheet, found.split)
    try:
        stream = sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(path.open("rb"))
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the path, and its permissions.") from error
    return Source(Spool(stream, stack.enter_context(tempfile.TemporaryFile())), name, flags.encoding, flags.sheet)


def _in_split(items: Iterator[Item], split: str) -> Iterator[Item]:
    """Give each record the column `split`. A column of the input that has this name becomes `input_split`."""
    for item in items:
        if isinstance(item, Record):
            renamed = {"input_split" if name == "split" else name: value for name, value in item.columns.items()}
            item.columns = {"split": split} | renamed
        yield item


def _sha256(source: Source) -> str:
    with source.raw() as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _spool_objects(objects: Any, spool: IO[bytes], columns: Columns) -> Input:
    """Pickle the objects' rows into `spool`, so that they can be read again, and hash them on the way."""
    digest, count = hashlib.sha256(), 0
    for row in read_objects(objects):
        digest.update(json.dumps(row, default=str).encode())
        pickle.dump(row, spool)
        count += 1

    def rows() -> Iterator[Row]:
        spool.seek(0)
        return (pickle.load(spool) for _ in range(count))

    return _python_input(rows, objects, columns, digest.hexdigest())


def _python_input(rows: Callable[[], Iterator[Row]], objects: Any, columns: Columns, sha256: str) -> Input:
    return ObjectInput(
        lambda: read_fields(with_class_names(rows(), schema_of(objects)), _PYTHON_INPUT_NAME, columns),
        [InputFile(_PYTHON_INPUT_NAME, "python", None, sha256)],
    )
