"""Describe which columns to read: those that the user names, and the names that are looked for otherwise."""

from collections.abc import Iterable
from dataclasses import dataclass

from layertap_engine.config.choices import Names, column_names, find_name
from layertap_engine.corpus.record import MAX_COLUMNS
from layertap_engine.system.errors import InputError

TEXT_NAMES = ("words", "text", "tokens", "sentence")
WORD_NAMES = ("word", "form", "token", *TEXT_NAMES)
"""What the words' column may be called, in a file that has one word on each line."""
SKIP = "_"
"""The name in --columns for a column that is not read."""


@dataclass(frozen=True)
class Columns:
    """What the flags say about an input's columns."""

    text: str | None = None
    pair: str | None = None
    flag: str | None = "--text-column"
    """The flag that chooses `text`, for messages. It is None if the table must have a column of that very name."""
    names: tuple[str, ...] = ()
    """The names of all the columns, from --columns, for a file that has no header."""
    group_by: tuple[str, ...] | None = None
    """The columns that the words of one record share. Empty for --group-by none, and None if it is not given."""
    by_shape: bool = False
    """Whether the header is found by the numbers under it, and not by a name. It may then be missing."""
    max_columns: int = MAX_COLUMNS
    """The most columns that a header may name."""

    def __post_init__(self) -> None:
        if self.text is not None and self.text == self.pair:
            raise InputError("--text-column and --pair-column name the same column. Give the pair's second text.")
        if self.group_by and self.pair:
            raise InputError(
                "--group-by makes one text of a table's rows, so it has no pairs. Leave out --pair-column."
            )
        if len(self.names) > MAX_COLUMNS:
            raise InputError(f"--columns names over {MAX_COLUMNS:,} columns. Keep those that you need.")
        if "" in self.names or set(self.names) == {SKIP}:
            raise InputError("--columns leaves a column unnamed. Write them as in id,_,text, with _ for one to skip.")
        if twice := repeated([name for name in self.names if name != SKIP]):
            raise InputError(f'--columns has "{twice}" twice. Give each column its own name, or _ to skip it.')

    @property
    def text_names(self) -> tuple[str, ...]:
        """The names that the text's column may have."""
        return (self.text,) if self.text else TEXT_NAMES if self.group_by is None else WORD_NAMES

    def are_named_in(self, cells: Iterable[str]) -> bool:
        """Return whether these cells are a header that gives the same names as --columns."""
        cells = [cell.strip().casefold() for cell in cells]
        pairs = zip(self.names, cells, strict=False)
        return len(cells) == len(self.names) and all(name.casefold() in (cell, SKIP) for name, cell in pairs)


def grouping(group_by: Names | None) -> tuple[str, ...] | None:
    """Convert the value of --group-by to the form that `Columns.group_by` has."""
    names = column_names(group_by)
    return () if [name.lower() for name in names] == ["none"] else names or None


def repeated(names: list[str]) -> str | None:
    """Return the first name that occurs twice, ignoring letter case, or None."""
    return next((name for number, name in enumerate(names) if find_name(name, names[:number])), None)


def no_such_column(source: str, wanted: str | None, names: Iterable[str], flag: str | None) -> InputError:
    """Return the error for a missing column, which lists the columns that there are."""
    listed = ", ".join(name[:40] for name in list(names)[:20])
    remedy = f"Choose one with {flag}." if flag else "Name the columns in a header line."
    return InputError(f'{source} has no column named "{wanted or "text"}". It has: {listed}. {remedy}')
