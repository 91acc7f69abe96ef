"""The text around some rows."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_kernels.arrays import Ints
from .view import View
from .vocabulary import LABEL_ROWS

_REACH = 200


class Context(NamedTuple):
    record: int
    place: int
    """The row's `index`."""
    before: str
    text: str
    after: str


def contexts_of(view: View, rows: Ints) -> dict[int, Context]:
    """By row number. This streams the records of their parts, and keeps only what it returns."""
    by_record: dict[int, list[tuple[int, dict[str, Any]]]] = {}
    view = view.only(rows)
    for numbers, batch in view.walk(["record", "index", "segment", "start", "end", "text"], LABEL_ROWS):
        for number, row in zip(numbers.tolist(), batch.to_pylist(), strict=True):
            by_record.setdefault(row["record"], []).append((number, row))
    contexts, wanted = {}, pa.array(np.array(list(by_record), np.int64))
    for block in view.contents.records([part for part, count in enumerate(view.counts) if count] or [0]):
        names = [name for name in ("record", "text", "text_pair") if name in block.schema.names]
        for record in block.select(names).filter(pc.is_in(block["record"], wanted)).to_pylist():
            for number, row in by_record[record["record"]]:
                text = record["text_pair" if row["segment"] else "text"]
                before, word, after = _around(text, row["start"], row["end"])
                contexts[number] = Context(row["record"], row["index"], before, word or row["text"], after)
    return contexts


def _around(text: str, start: int, end: int) -> tuple[str, str, str]:
    before, word, after = text[max(0, start - _REACH) : start], text[start:end], text[end : end + _REACH]
    word = word if len(word) <= 2 * _REACH else word[: 2 * _REACH] + "…"
    return "…" * (start > _REACH) + before, word, after + "…" * (len(text) > end + _REACH)
