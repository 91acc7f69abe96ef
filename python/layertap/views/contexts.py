"""Find the text around some rows, so that a study can quote them."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.corpus.block import TURNS
from layertap_kernels.arrays import Ints
from .view import View
from .vocabulary import SCAN_ROWS

_REACH = 200
"""How many characters are kept on each side of a row."""


class Context(NamedTuple):
    """A row's text, with the text before and after it in its record."""

    record: int
    place: int
    """The row's `index`."""
    before: str
    text: str
    after: str


def contexts_of(view: View, rows: Ints) -> dict[int, Context]:
    """Return the context of each of the `rows`, by row number. Only their parts are read, one at a time."""
    by_record: dict[int, list[tuple[int, dict[str, Any]]]] = {}
    view = view.only(rows)
    for numbers, batch in view.walk(["record", "index", "segment", "start", "end", "text"], SCAN_ROWS):
        for number, row in zip(numbers.tolist(), batch.to_pylist(), strict=True):
            by_record.setdefault(row["record"], []).append((number, row))
    contexts, wanted = {}, pa.array(np.array(list(by_record), np.int64))
    for block in view.contents.records(view.parts_to_read):
        names = [name for name in ("record", "text", "text_pair", TURNS) if name in block.schema.names]
        for record in block.select(names).filter(pc.is_in(block["record"], wanted)).to_pylist():
            for number, row in by_record[record["record"]]:
                text = record["text_pair" if row["segment"] else "text"]
                start, end = row["start"], row["end"]
                for turn in record.get(TURNS, ()):  # a quotation stays within its message
                    if turn["start"] <= start and end <= turn["end"]:
                        text, start, end = text[turn["start"] : turn["end"]], start - turn["start"], end - turn["start"]
                        break
                before, word, after = _around(text, start, end)
                contexts[number] = Context(row["record"], row["index"], before, word or row["text"], after)
    return contexts


def _around(text: str, start: int, end: int) -> tuple[str, str, str]:
    """Return the text before, in and after a span. An ellipsis marks each place where text was cut."""
    before = text[:start] if start <= _REACH else "…" + text[start - _REACH : start]
    after = text[end:] if len(text) <= end + _REACH else text[end : end + _REACH] + "…"
    word = text[start:end]
    if len(word) > 2 * _REACH:
        word = word[: 2 * _REACH] + "…"
    return before, word, after
