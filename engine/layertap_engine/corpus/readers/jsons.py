"""Read JSON Lines and JSON arrays, a value at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from layertap_engine.corpus.record import MAX_NESTING, MAX_RECORD_BYTES, TOO_LARGE, Fault
from .rows import TOO_DEEP, Row, check_value
from .source import Cursor, Source

_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string is not ambiguous
_SPACE = re.compile(r"[\s\ufeff]*")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def read_json_lines(source: Source) -> Iterator[Row]:
    for number, line in source.lines():
        if not isinstance(line, str):
            yield line
            continue
        try:
            value = _DECODER.decode(line.strip())
        except (ValueError, RecursionError) as error:
            yield _fault(error, number, column=True)
        else:
            yield _check(value, line, number) or (number, value)


def read_json(source: Source) -> Iterator[Row]:
    """The items of an array, or else values that follow one another."""
    with source.cursor() as text:
        while _peek(text):
            if _peek(text) != "[":
                yield _value(text)
                continue
            text.at += 1
            while _peek(text) != "]":
                yield _value(text)
                if _peek(text) == ",":
                    text.at += 1
                elif _peek(text) != "]":
                    raise Fault(text.line, "is not valid JSON: a comma or ] is missing. Check that the file is whole.")
            text.at += 1


def _peek(text: Cursor) -> str:
    """The next character that is not white space, or nothing at the end."""
    while True:
        text.take(text.end_of(_SPACE))
        if text.at < len(text.buffer) or not text.read_more():
            return text.buffer[text.at : text.at + 1]


def _value(text: Cursor) -> Row:
    while True:
        try:
            value, end = _DECODER.raw_decode(text.buffer, text.at)
            if end < len(text.buffer) or not text.read_more():  # a number may go on
                break
        except json.JSONDecodeError as error:
            cut_short = error.msg.startswith("Unterminated") or error.pos > len(text.buffer) - 16
            line = text.line + text.buffer.count("\n", text.at, error.pos)
            if cut_short and len(text.buffer) - text.at > MAX_RECORD_BYTES:
                raise Fault(text.line, TOO_LARGE) from error
            if not (cut_short and text.read_more()):
                raise rest if isinstance(rest := text.take(), Fault) else _fault(error, line) from error
        except (ValueError, RecursionError) as error:
            raise _fault(error, text.line) from error
    line, raw = text.line, text.take(end)
    return raw if isinstance(raw, Fault) else _check(value, raw, line) or (line, value)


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
