"""Read JSON Lines and JSON arrays, a value at a time."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from layertap_engine.corpus.fields import Row
from layertap_engine.corpus.record import MAX_NESTING, MAX_RECORD_BYTES, TOO_LARGE, Fault
from layertap_engine.corpus.source import Source, check_text

TOO_DEEP = f"nests lists or objects over {MAX_NESTING} deep. Flatten it."
SURROGATE = "holds a lone surrogate, which is half of a character. Fix the program that wrote it, or remove it."

_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string is not ambiguous
_SPACE = re.compile(r"[\s\ufeff]*")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def read_json_lines(source: Source) -> Iterator[Row]:
    for number, line in source.lines():
        if isinstance(line, Fault) or not (line := line.strip()):
            yield line or None
            continue
        try:
            value = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            yield _fault(error, number, column=True)
        else:
            yield _check(value, line, number) or (number, value)


def read_json(source: Source) -> Iterator[Row]:
    """The items of an array, or else values that follow one another."""
    with source.text() as text:
        stream = _Stream(text)
        while stream.peek():
            if stream.peek() != "[":
                yield stream.value()
                continue
            stream.skip(1)
            while stream.peek() != "]":
                yield stream.value()
                if stream.peek() == ",":
                    stream.skip(1)
                elif stream.peek() != "]":
                    raise Fault(
                        stream.line, "is not valid JSON: a comma or ] is missing. Check that the file is whole."
                    )
            stream.skip(1)


class _Stream:
    """A window on a JSON text that is too large to hold."""

    def __init__(self, text: io.TextIOWrapper) -> None:
        self._text, self._buffer, self._at = text, "", 0
        self.line = 1

    def skip(self, count: int) -> None:
        self.line += self._buffer.count("\n", self._at, self._at + count)
        self._at += count

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self.skip(len(_SPACE.match(self._buffer, self._at)[0]))  # type: ignore[index]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def value(self) -> Row:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
                if end < len(self._buffer) or not self._read_more():  # a number may go on
                    break
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                if cut_short and len(self._buffer) - self._at > MAX_RECORD_BYTES:
                    raise Fault(self.line, TOO_LARGE) from error
                if not (cut_short and self._read_more()):
                    bad_text = check_text(self._buffer[self._at :], self.line, self._text.encoding)
                    raise bad_text or _fault(error, line) from error
            except (ValueError, RecursionError) as error:
                raise _fault(error, self.line) from error
        raw, line = self._buffer[self._at : end], self.line
        self.skip(len(raw))
        return check_text(raw, line, self._text.encoding) or _check(value, raw, line) or (line, value)

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is parsed in linear time overall."""
        if more := self._text.read(max(1 << 16, len(self._buffer) - self._at)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


def _fault(error: Exception, line: int, *, column: bool = False) -> Fault:
    if isinstance(error, RecursionError):
        return Fault(line, TOO_DEEP)
    if not isinstance(error, json.JSONDecodeError):
        return Fault(line, "holds a number with thousands of digits. Write it as a string.")
    place = f" at column {error.colno}" if column else ""
    return Fault(line, f"is not valid JSON: {error.msg.removesuffix(' at')}{place}. Fix it, or check --input-format.")


def _check(value: Any, raw: str, line: int) -> Fault | None:
    """Looks inside `value` only if its text leaves room for doubt."""
    doubtful = raw.count("[") + raw.count("{") > MAX_NESTING or _ESCAPED_SURROGATE.search(raw)
    return check_value(value, line) if doubtful else None


def check_value(value: Any, line: int) -> Fault | None:
    """The fault, if `value` is nested too deep or holds a string that is not text."""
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
