"""What every reader yields, and the limits that all of them keep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_RECORD_BYTES = 10_000_000
"""Tokenizing takes about 170 bytes of memory for a byte of text."""
MAX_NESTING = 100
MAX_COLUMNS = 1000
TOO_LARGE = f"is part of a record of over {MAX_RECORD_BYTES // 10**6} MB. Split it into smaller records."

Content = str | Sequence[str]
"""Raw text, or the words that the input gives."""


@dataclass(slots=True)
class Span:
    """A stretch of a record's text that gets a row, in code points."""

    segment: int
    start: int
    end: int
    labels: Mapping[str, object]
    kept: bool = True


class Multiword(NamedTuple):
    """A token that a treebank splits into several words, as French "du" into "de" and "le"."""

    first: int
    """The place of its first word, from 0."""
    words: int
    form: str
    misc: str


@dataclass(slots=True)
class Record:
    """One input to the model, and where it came from."""

    content: Content
    line: int | None = None
    columns: Mapping[str, object] = field(default_factory=dict)
    """Values that describe the whole record."""
    labels: Mapping[str, Sequence[object]] = field(default_factory=dict)
    """For given words: columns with one value for each word."""
    pair: Content | None = None
    source: str | None = None
    number: int = 0
    kept: Sequence[bool] | None = None
    """If words are being filtered: whether each one gets its rows."""
    spans: Sequence[Span] | None = None
    multiwords: Sequence[Multiword] = ()


class Fault(Exception):
    """A record that cannot be read. Readers yield it and carry on; they raise it if they cannot."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(line, reason)
        self.line, self.reason = line, reason
        """The rest of a sentence that starts with the place, and then the remedy."""


@dataclass(frozen=True, slots=True)
class Blank:
    """A run of blank lines or empty rows, which are not records."""

    lines: int = 1


Item = Record | Fault | Blank


def is_overpacked(size: int, packed: int) -> bool:
    """Whether something that a library unpacks all at once is best left packed. No real text shrinks so far."""
    return size > max(10 * MAX_RECORD_BYTES, 200 * packed)


def size_of(text: str) -> int:
    """In UTF-8."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))
