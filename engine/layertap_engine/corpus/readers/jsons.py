"""Read JSON Lines and JSON arrays, one value at a time.

Arrays are streamed with the standard library's decoder, so that they give the same values as JSON Lines. ijson would
not: it refuses the NaN that Python writes, turns a lone surrogate into "?", and does not say on which line a value is.
"""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from layertap_engine.corpus.record import MAX_NESTING, MAX_RECORD_BYTES, TOO_DEEP, TOO_LARGE, Fault, Row, check_value
from .source import SPACES, Source, find_fault

_DECODER = json.JSONDecoder(strict=False)  # A raw tab in a string is not ambiguous, so it is allowed.
_SPACE = re.compile(f"[{SPACES}]*")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_UNCLOSED_STRING = re.compile(r'"(?:[^"\\]++|\\.?)*+', re.DOTALL)
_LONGEST_LITERAL = 16
"""No literal or escape, such as -Infinity, has more characters than this."""
_READ_CHARACTERS = 1 << 18


def read_json_lines(source: Source) -> Iterator[Row]:
    for number, line in source.lines():
        if not isinstance(line, str):
            yield line
            continue
        try:
            value = _DECODER.decode(line.strip())
        except (ValueError, RecursionError) as error:
            yield _fault_from(error, number, with_column=True)
        else:
            yield _check(value, line, number) or (number, value)


def read_json(source: Source) -> Iterator[Row]:
    """Yield the items of an array, or else the values that follow one another in the file."""
    with source.text() as text:
        stream = _JsonStream(text)
        while stream.peek():
            if not stream.accept("["):
                yield stream.next_value()
                continue
            while not stream.accept("]"):
                yield stream.next_value()
                if not (stream.accept(",") or stream.peek() == "]"):
                    raise Fault(
                        stream.line, "is not valid JSON: a comma or ] is missing. Check that the file is whole."
                    )


class _JsonStream:
    """A position in JSON text that is too large to hold in memory."""

    def __init__(self, text: io.TextIOWrapper) -> None:
        self._text = text
        self._buffer = ""
        self._at = 0
        self.line = 1

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end of the file."""
        while True:
            if space := _SPACE.match(self._buffer, self._at):
                self._take(space.end())
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def accept(self, character: str) -> bool:
        """Move past `character` if it comes next, and return whether it did."""
        if self.peek() != character:
            return False
        self._at += 1
        return True

    def next_value(self) -> Row:
        """Decode the value that starts here. Invalid JSON raises its fault, since the next value cannot be found."""
        line = self.line
        try:
            value, end = self._decode()
        except json.JSONDecodeError as error:
            error_line = line + self._buffer.count("\n", self._at, error.pos)
            bad_bytes = find_fault(self._buffer[self._at :], line, self._text.encoding)
            raise bad_bytes or _fault_from(error, error_line) from error
        except UnicodeError:  # This is a ValueError too, but the source reports it.
            raise
        except (ValueError, RecursionError) as error:
            raise _fault_from(error, line) from error
        raw = self._take(end)
        return find_fault(raw, line, self._text.encoding) or _check(value, raw, line) or (line, value)

    def _decode(self) -> tuple[Any, int]:
        """Return the next value and its end in the buffer, reading on for as long as it may be incomplete."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                is_near_the_end = error.pos > len(self._buffer) - _LONGEST_LITERAL
                may_go_on = is_near_the_end or _UNCLOSED_STRING.fullmatch(self._buffer, error.pos)
                if may_go_on and len(self._buffer) - self._at > MAX_RECORD_BYTES:
                    raise Fault(self.line, TOO_LARGE) from error
                if not (may_go_on and self._read_more()):
                    raise
            else:
                if end < len(self._buffer) or not self._read_more():  # A number may have more digits.
                    return value, end

    def _read_more(self) -> bool:
        """Double the unread part of the buffer, so that a long value is parsed in linear time overall."""
        more = self._text.read(max(_READ_CHARACTERS, len(self._buffer) - self._at))
        if more:
            self._buffer = self._buffer[self._at :] + more
            self._at = 0
        return bool(more)

    def _take(self, end: int) -> str:
        taken = self._buffer[self._at : end]
        self._at = end
        self.line += taken.count("\n")
        return taken


def _fault_from(error: Exception, line: int, *, with_column: bool = False) -> Fault:
    if isinstance(error, RecursionError):
        return Fault(line, TOO_DEEP)
    if not isinstance(error, json.JSONDecodeError):
        return Fault(line, "holds a number with thousands of digits. Write it as a string.")
    place = f" at column {error.colno}" if with_column else ""
    return Fault(line, f"is not valid JSON: {error.msg.removesuffix(' at')}{place}. Fix it, or check --input-format.")


def _check(value: Any, raw: str, line: int) -> Fault | None:
    """Run `check_value`, which is slow, only if the value's `raw` text could hold such a fault."""
    may_be_bad = raw.count("[") + raw.count("{") > MAX_NESTING or _ESCAPED_SURROGATE.search(raw)
    return check_value(value, line) if may_be_bad else None
