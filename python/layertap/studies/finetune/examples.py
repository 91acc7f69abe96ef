"""Read the examples of a task whose rows have fields of their own, such as a question or a list of endings.

The corpus's readers turn files into rows. Each task has an `ExampleFormat`, which turns a row into one of its examples.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic

from layertap_engine.config.choices import Inputs, column_names, find_name
from layertap_engine.config.flags import CorpusFlags
from layertap_engine.corpus.cells import parse_list
from layertap_engine.corpus.paths import expand, is_list_of_paths
from layertap_engine.corpus.readers.columns import Columns
from layertap_engine.corpus.readers.detect import detect_format
from layertap_engine.corpus.readers.formats import COUNTED_IN_ROWS, check_flags, read_rows
from layertap_engine.corpus.readers.objects import read_objects
from layertap_engine.corpus.readers.source import Source
from layertap_engine.corpus.record import Blank, Fault, Row, check_value
from layertap_engine.storage.locations import locate
from layertap_engine.system.errors import InputError, log
from .task import Example

_TRUE = ("true", "1", "yes")
_FALSE = ("false", "0", "no")


class BadExample(Exception):
    """A row is not a valid example. The message is the rest of a sentence that starts with the row's place."""


@dataclass(frozen=True)
class Fields:
    """The fields of one row.

    A field is looked up by all the names that it may have. Letter case does not matter, and a hyphen in a name also
    matches an underscore or a space.
    """

    values: dict[str, Any]
    description: str
    """What a row should look like. It ends the error messages."""

    def find(self, *names: str) -> Any:
        """Return the first of these fields that is not empty, or None."""
        for name in names:
            for separator in "-_ ":
                key = find_name(name.replace("-", separator), self.values)
                if key and self.values[key] is not None and self.values[key] != "":
                    return self.values[key]
        return None

    def require(self, *names: str) -> Any:
        """Return the first of these fields that is not empty. A list that was written into a cell is parsed."""
        value = self.find(*names)
        if value is None:
            raise BadExample(f'has no "{names[0]}". {self.description}')
        items = parse_list(value) if isinstance(value, str) else None
        return value if items is None else items

    def text(self, *names: str) -> str:
        """Return a required field as text, even if it looks like a list."""
        return self.as_text(self.find(*names) or self.require(*names), names[0])

    def as_text(self, value: object, name: str) -> str:
        if not isinstance(value, str | int | float) or not str(value).strip():
            raise BadExample(f"has {value!r:.40} in its {name}, where a text belongs. {self.description}")
        text = str(value)
        if check_value(text, 0) or "\0" in text:
            raise BadExample("holds something that is not text. Check --encoding, or use --on-error skip.")
        return text

    def as_integer(self, value: object, name: str) -> int:
        with suppress(ValueError, OverflowError):
            number = float(str(value))
            if number == int(number):
                return int(number)
        raise BadExample(f"has {value!r:.40} in its {name}, where a whole number belongs. {self.description}")

    def as_boolean(self, value: object, name: str) -> bool:
        word = str(value).strip().lower().removesuffix(".0")
        if word not in _TRUE + _FALSE:
            raise BadExample(f"has {value!r:.40} in its {name}, where true or false belongs. {self.description}")
        return word in _TRUE


@dataclass(frozen=True)
class ExampleFormat(Generic[Example]):
    """How one task's examples are written in a file."""

    noun: str
    """What messages call an example, such as "question"."""
    header_names: Sequence[str]
    """A table's header is the line that has one of these column names."""
    description: str
    """What a row should look like, for error messages."""
    parse: Callable[[Fields], Example]
    read_nested: Callable[[Source], list[Row] | None] = lambda source: None
    """Reads a JSON file whose examples are nested inside one object. It returns None for any other file."""


def read_examples(inputs: Inputs, flags: CorpusFlags, example_format: ExampleFormat[Example]) -> list[Example]:
    """Read the examples in some files, or in a corpus in memory. --on-error says whether a bad one stops the run."""
    corpus: Any = [locate(inputs)] if isinstance(inputs, str | os.PathLike) else inputs
    noun, description = example_format.noun, example_format.description
    examples, problems = [], []
    with ExitStack() as stack:
        files = expand(corpus if is_list_of_paths(corpus) else (), stack)
        sources = [Source(file.path, file.url or str(file.path), flags.encoding, flags.sheet) for file in files]
        rows = _rows_in_files(sources, flags, example_format) if sources else _rows_in_memory(corpus, noun)
        for place, row in rows:
            values = row if isinstance(row, dict) else {}
            try:
                if isinstance(row, Fault):
                    raise BadExample(row.reason)
                examples.append(example_format.parse(Fields(values, description)))
            except BadExample as error:
                identifier = f" (id {values['id']!s:.40})" if "id" in values else ""
                problems.append(f"{place}{identifier} {error}")
                if flags.on_error == "stop":
                    raise InputError(problems[0]) from None
    if not examples:
        raise InputError(f"No {noun} can be read. {problems[0] if problems else description}")
    if problems:
        log.warning("Skipped %d bad %ss. The first: %s", len(problems), noun, problems[0])
    return examples


def _rows_in_memory(corpus: Any, noun: str) -> Iterator[tuple[str, Any]]:
    """Yield each row's place, for messages, and its fields or its `Fault`."""
    for number, row in enumerate(read_objects(corpus), 1):
        yield f"The corpus, {noun} {number}", row[1] if isinstance(row, tuple) else row


def _rows_in_files(
    sources: Sequence[Source], flags: CorpusFlags, example_format: ExampleFormat[Example]
) -> Iterator[tuple[str, Any]]:
    """Yield each row's place, for messages, and its fields or its `Fault`."""
    for source in sources:
        try:
            unit, rows = _open_rows(source, flags, example_format)
            for number, row in enumerate((row for row in rows if not isinstance(row, Blank)), 1):
                line, value = row if isinstance(row, tuple) else (row.line, row)
                place = f"{source.name}, {example_format.noun} {number}"
                yield f"{place}, in {unit} {line}," if line else place, value
        except Fault as fault:
            raise InputError(f"{source.name}, line {fault.line} {fault.reason}") from None


def _open_rows(source: Source, flags: CorpusFlags, example_format: ExampleFormat[Example]) -> tuple[str, Iterator[Row]]:
    """Return the word for a place in the file, which is "line" or "row", and the file's rows."""
    if flags.input_format in ("auto", "json") and (nested := example_format.read_nested(source)) is not None:
        return "line", iter(nested)
    for name in example_format.header_names:
        columns = Columns(name, flag=None, names=column_names(flags.columns))
        file_format = detect_format(source, columns) if flags.input_format == "auto" else flags.input_format
        if file_format in ("text", "tagged", "conll", "conllu"):
            raise InputError(f"{source.name} is read as {file_format}. {example_format.description}")
        check_flags(source.name, file_format, {"--columns": flags.columns, "--sheet": flags.sheet})
        try:
            rows = read_rows(source, file_format, columns)
            first = next(rows, Blank())  # a reader looks for the header only when its first row is asked for
        except InputError as error:
            if "has no column named" not in str(error):
                raise
        else:
            return "row" if file_format in COUNTED_IN_ROWS else "line", chain([first], rows)
    raise InputError(
        f'{source.name} has no column named "{example_format.header_names[0]}". {example_format.description} '
        "Without a header, give --columns."
    )
