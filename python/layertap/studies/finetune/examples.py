"""Read the examples of a task whose rows have fields of their own, such as questions or endings."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, TypeVar

from layertap_engine.config.choices import Inputs, column_names
from layertap_engine.config.flags import CorpusFlags
from layertap_engine.config.names import find_name
from layertap_engine.corpus.lists import parse_list
from layertap_engine.corpus.paths import expand, names_files
from layertap_engine.corpus.readers.columns import Columns
from layertap_engine.corpus.readers.detect import detect_format
from layertap_engine.corpus.readers.formats import COUNTED_IN_ROWS, check_flags, read_rows
from layertap_engine.corpus.readers.objects import read_objects
from layertap_engine.corpus.readers.rows import Row, check_value
from layertap_engine.corpus.readers.source import Source
from layertap_engine.corpus.record import Blank, Fault
from layertap_engine.storage.locations import locate
from layertap_engine.system.errors import InputError, log

Example = TypeVar("Example")


class BadExample(Exception):
    """Holds the rest of a sentence that starts with the example's place."""


@dataclass(frozen=True)
class Fields:
    """One row. Each method takes the names that a field may have, in any letter case. A hyphen may be _ or a space."""

    values: dict[str, Any]
    shape: str
    """What a row should look like."""

    def find(self, *names: str) -> Any:
        spellings = (name.replace("-", joint) for name in names for joint in "-_ ")
        found = (self.values[own] for name in spellings if (own := find_name(name, self.values)))
        return next((value for value in found if value is not None and value != ""), None)

    def get(self, *names: str) -> Any:
        """A list that was written into a cell is a list again."""
        if (value := self.find(*names)) is None:
            raise BadExample(f'has no "{names[0]}". {self.shape}')
        return value if not isinstance(value, str) or (items := parse_list(value)) is None else items

    def text(self, *names: str) -> str:
        return self.as_text(self.find(*names) or self.get(*names), names[0])

    def as_text(self, value: object, name: str) -> str:
        if not isinstance(value, str | int | float) or not (text := str(value)).strip():
            raise BadExample(f"has {value!r:.40} in its {name}, where a text belongs. {self.shape}")
        if check_value(text, 0) or "\0" in text:
            raise BadExample("holds something that is not text. Check --encoding, or use --on-error skip.")
        return text

    def as_number(self, value: object, name: str) -> int:
        with suppress(ValueError, OverflowError):
            if (number := float(str(value))) == int(number):
                return int(number)
        raise BadExample(f"has {value!r:.40} in its {name}, where a whole number belongs. {self.shape}")

    def as_truth(self, value: object, name: str) -> bool:
        if (word := str(value).strip().lower().removesuffix(".0")) not in ("true", "1", "yes", "false", "0", "no"):
            raise BadExample(f"has {value!r:.40} in its {name}, where true or false belongs. {self.shape}")
        return word in ("true", "1", "yes")


@dataclass(frozen=True)
class Layout(Generic[Example]):
    noun: str
    keys: Sequence[str]
    """A table's header is the line that has one of these."""
    shape: str
    parse: Callable[[Fields], Example]
    unnest: Callable[[Source], list[Row] | None] = lambda source: None
    """For a JSON file that is no list of rows."""


def read_examples(inputs: Inputs, flags: CorpusFlags, layout: Layout[Example]) -> list[Example]:
    given: Any = [locate(inputs)] if isinstance(inputs, str | os.PathLike) else inputs
    examples, faults = [], []
    with ExitStack() as stack:
        files = expand(given if names_files(given) else (), stack)
        sources = [Source(file.path, file.url or str(file.path), flags.encoding, flags.sheet) for file in files]
        for place, row in _in_files(sources, flags, layout) if sources else _in_memory(given, layout):
            try:
                if isinstance(row, Fault):
                    raise BadExample(row.reason)
                examples.append(layout.parse(Fields(row if isinstance(row, dict) else {}, layout.shape)))
            except BadExample as error:
                with_id = f" (id {row['id']!s:.40})" if isinstance(row, dict) and "id" in row else ""
                faults.append(f"{place}{with_id} {error}")
                if flags.on_error == "stop":
                    raise InputError(faults[0]) from None
    if not examples:
        raise InputError(f"No {layout.noun} can be read. {faults[0] if faults else layout.shape}")
    if faults:
        log.warning("Skipped %d bad %ss. The first: %s", len(faults), layout.noun, faults[0])
    return examples


def _in_memory(corpus: Any, layout: Layout[Example]) -> Iterator[tuple[str, Any]]:
    for number, row in enumerate(read_objects(corpus), 1):
        yield f"The corpus, {layout.noun} {number}", row[1] if isinstance(row, tuple) else row


def _in_files(sources: Sequence[Source], flags: CorpusFlags, layout: Layout[Example]) -> Iterator[tuple[str, Any]]:
    """Each row's place, and its fields or its fault."""
    for source in sources:
        try:
            nested = layout.unnest(source) if flags.input_format in ("auto", "json") else None
            word, rows = ("line", iter(nested)) if nested is not None else _rows(source, flags, layout)
            for number, row in enumerate((row for row in rows if not isinstance(row, Blank)), 1):
                line, value = row if isinstance(row, tuple) else (row.line, row)
                yield f"{source.name}, {layout.noun} {number}" + f", in {word} {line}," * bool(line), value
        except Fault as fault:
            raise InputError(f"{source.name}, line {fault.line} {fault.reason}") from None


def _rows(source: Source, flags: CorpusFlags, layout: Layout[Example]) -> tuple[str, Iterator[Row]]:
    """What the file is counted in, and its rows."""
    for key in layout.keys:
        columns = Columns(key, flag=None, names=column_names(flags.columns))
        kind = detect_format(source, columns) if flags.input_format == "auto" else flags.input_format
        if kind in ("text", "tagged", "conll", "conllu"):
            raise InputError(f"{source.name} is read as {kind}. {layout.shape}")
        check_flags(source.name, kind, {"--columns": flags.columns, "--sheet": flags.sheet})
        try:
            first = next(rows := read_rows(source, kind, columns), Blank())
            return "row" if kind in COUNTED_IN_ROWS else "line", chain([first], rows)
        except InputError as error:
            if "has no column named" not in str(error):
                raise
    raise InputError(
        f'{source.name} has no column named "{layout.keys[0]}". {layout.shape} Without a header, give --columns.'
    )
