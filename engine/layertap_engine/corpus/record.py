"""Define what the readers yield, and the limits that all of them keep."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MAX_RECORD_BYTES = 10_000_000
"""The largest record, in UTF-8. Tokenizing takes about 170 bytes of memory for each byte of text."""
MAX_NESTING = 100
MAX_COLUMNS = 1000
TOO_LARGE = f"is part of a record of over {MAX_RECORD_BYTES // 10**6} MB. Split it into smaller records."

Content = str | Sequence[str]
"""A record's raw text, or its words if the input has already split them."""


@dataclass(slots=True)
class Span:
    """A range of a record's text that gets a row.

    Offsets count code points, and `segment` is 1 for a pair's second text.
    """

    segment: int
    start: int
    end: int
    labels: Mapping[str, object]
    kept: bool = True


TURN_COLUMNS = ("role", "turn")
"""The columns that the rows of a conversation get from their message."""
_TURN_COLUMN = re.compile(f"(input_)*({'|'.join(TURN_COLUMNS)})")


@dataclass(slots=True)
class Turn:
    """One message of a conversation. Its content is a range of the record's text, in code points."""

    number: int
    role: str
    start: int
    end: int
    fields: dict[str, Any] = field(default_factory=dict)
    """What the message has beside its role and its content."""
    before: str = ""
    """What the chat template writes between the last message and this one."""
    after: str = ""
    """What the chat template ends with, if this is the last message."""
    kept: bool | None = None
    """Whether the message gets its rows, or None if messages are not being filtered."""

    @property
    def labels(self) -> dict[str, Any]:
        return {"role": self.role, "turn": self.number, **beside_turns(self.fields)}


def beside_turns(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return the input's columns under the names that they have in a conversation, where two more are reserved."""
    return {f"input_{name}" if _TURN_COLUMN.fullmatch(name) else name: value for name, value in columns.items()}


class Multiword(NamedTuple):
    """A token that a treebank splits into several words, as French "du" into "de" and "le"."""

    first: int
    """The index of its first word, from 0."""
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
    """The columns that have one value for each word. Only a record whose words are given has any."""
    pair: Content | None = None
    source: str | None = None
    number: int = 0
    kept: Sequence[bool] | None = None
    """Whether each word gets its rows, or None if words are not being filtered."""
    spans: Sequence[Span] | None = None
    multiwords: Sequence[Multiword] = ()
    turns: Sequence[Turn] = ()
    """The messages, if the record is a conversation."""


class Fault(Exception):
    """A record that cannot be read. A reader yields it and carries on, or raises it if it cannot find the next record.

    The `reason` completes a sentence that starts with the place, such as "a.txt, line 3", and then gives the remedy.
    """

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(line, reason)
        self.line, self.reason = line, reason


@dataclass(frozen=True, slots=True)
class Blank:
    """A run of blank lines or empty rows, which are not records."""

    lines: int = 1


Item = Record | Fault | Blank


def is_overpacked(size: int, packed: int) -> bool:
    """Return whether data unpacks to so much more than its `packed` size that it should be refused unread.

    This guards the formats that a library unpacks all at once. No real text compresses so well.
    """
    return size > max(10 * MAX_RECORD_BYTES, 200 * packed)


def size_of(text: str) -> int:
    """Return the text's size in bytes of UTF-8."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def is_too_large(text: str) -> bool:
    """Return whether the text is over the limit for a record. A short one is not measured."""
    return len(text) > MAX_RECORD_BYTES // 4 and size_of(text) > MAX_RECORD_BYTES


TOO_DEEP = f"nests lists or objects over {MAX_NESTING} deep. Flatten it."
SURROGATE = "holds a lone surrogate, which is half of a character. Fix the program that wrote it, or remove it."

Row = tuple[int, Any] | Fault | Blank
"""What a reader of named fields yields, before it is known which field is the text.

A good row is its line number and its value, which is a string, a list of words or a dictionary.
"""


def check_value(value: Any, line: int) -> Fault | None:
    """Return a fault if `value` is nested too deeply, or holds a string that is not valid Unicode."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        try:
            "".join(one for one in level if isinstance(one, str)).encode()
        except UnicodeEncodeError:
            return Fault(line, SURROGATE)
        if not (nested := [one for one in level if isinstance(one, list | dict)]):
            return None
        level = [inner for one in nested for inner in ([*one, *one.values()] if isinstance(one, dict) else one)]
    return Fault(line, TOO_DEEP)
