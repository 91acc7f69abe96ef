"""Find the spans that `--spans COLUMN` names: BIO tags, objects with a start and an end, or offsets."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from layertap_engine.config.choices import find_name
from layertap_engine.system.errors import InputError
from .cells import parse_list, split_feature, value_of
from .record import Fault, Record, Span
from .words import Rule, locate_words

TAG = re.compile(r"([BIESLU])(?:[-_](.+))?")
_OFFSETS = re.compile(r"\s*\d{1,9}\s*:\s*\d{1,9}([\s,;]+\d{1,9}\s*:\s*\d{1,9})*+\s*")
_ACCEPTED_FORMS = 'Give BIO tags, offsets such as 19:23, or objects such as {"start": 0, "end": 2, "label": "PER"}.'

Word = tuple[int, int, int]
"""A word's segment, start and end."""


class SpanFinder:
    """Reads each record's spans from a column, and remembers enough to say afterwards why none were found."""

    def __init__(self, column: str, rule: Rule) -> None:
        self._column, self._rule = column, rule
        self._names: dict[str, None] = {}
        self._found = False

    def with_spans(self, record: Record) -> Record | Fault:
        """Return the record with its spans, or a fault. A record that lacks the column has no spans."""
        fields = {**record.columns, **record.labels}
        self._names.update(dict.fromkeys(fields))
        try:
            record.spans = list(self._read(self._value_in(fields), record))
        except ValueError as error:
            return Fault(record.line or 0, f'has, in "{self._column}", {error}')
        self._found |= bool(record.spans)
        return record

    def check(self) -> None:
        """Raise if the column does not exist, or no record had a span. Call this after the last record."""
        names = self._names
        if names and not (find_name(self._column, names) or split_feature(self._column, names)):
            for name in map(str.strip, self._column.split(",")):
                if not find_name(name, names):
                    known = ", ".join(list(names)[:20])
                    raise InputError(f'The input has no column named "{name}". It has: {known}. Check --spans.')
        if not self._found:
            raise InputError(f'No record has a span in "{self._column}" that can be read. {_ACCEPTED_FORMS}')

    def _value_in(self, fields: Mapping[str, Any]) -> Any:
        """Return what --spans names in a record: a column, a feature, or two columns of offsets.

        If the column holds numbered classes, the column of their names is read instead.
        """
        if name := find_name(f"{self._column}_name", fields) or find_name(self._column, fields):
            return fields[name]
        if (feature := split_feature(self._column, fields)) and isinstance(cells := fields[feature[0]], Sequence):
            return [value_of(cell, feature[1]) for cell in cells]
        offsets = [fields.get(find_name(name.strip(), fields) or "") for name in self._column.split(",")]
        if len(offsets) != 2 or offsets == [None, None]:
            return None
        if not all(re.fullmatch(r"\s*\d{1,9}(\.0)?\s*", str(one)) for one in offsets):
            raise ValueError(f"the offsets {offsets[0]!r:.30} and {offsets[1]!r:.30}. Give two whole numbers.")
        return [[int(float(str(one))) for one in offsets]]

    def _read(self, value: Any, record: Record) -> Iterator[Span]:
        """Yield the spans that a value describes. A bad value raises a `ValueError` with the rest of the message."""
        if isinstance(value, str) and _OFFSETS.fullmatch(value):
            value = [list(map(int, pair)) for pair in re.findall(r"(\d+)\s*:\s*(\d+)", value)]
        elif isinstance(value, str) and (listed := parse_list(value)) is not None:  # a table's cell
            value = listed
        elif isinstance(value, str):
            try:
                value = json.loads(value) if value.lstrip().startswith(("[", "{")) else value.split()
            except (ValueError, RecursionError):
                raise ValueError(f"{value!r:.60}, which is not JSON. {_ACCEPTED_FORMS}") from None
        if value is None:
            return
        items = list(value) if isinstance(value, list | tuple) else [value]
        if isinstance(record.content, str) and list(map(type, items)) == [int, int]:  # as in [19, 23]
            items = [items]
        contents = [record.content] if record.pair is None else [record.content, record.pair]
        texts, bounds = zip(*(locate_words(content, self._rule) for content in contents), strict=True)
        if not any(isinstance(item, dict | list) for item in items):
            words = [(segment, start, end) for segment, offsets in enumerate(bounds) for start, end in offsets]
            if items:
                yield from spans_from_tags(items, words)
            return
        given_words = [
            None if isinstance(content, str) else offsets for content, offsets in zip(contents, bounds, strict=True)
        ]
        for item in items:
            yield _from_object(item, texts, given_words)


def spans_from_tags(tags: Sequence[object], words: Sequence[Word]) -> Iterator[Span]:
    """Yield the spans of BIO, BIOES or BILOU tags. As in conlleval, an I tag that continues nothing begins a span."""
    if len(tags) != len(words):
        raise ValueError(
            f"{len(tags)} tags for {len(words)} words. Give one tag for each word, or offsets as in 19:23."
        )
    span = None
    for tag, (segment, start, end) in chain(zip(tags, words, strict=True), [("O", (0, 0, 0))]):
        match = TAG.fullmatch(tag) if isinstance(tag, str) else None
        if not match and tag not in ("O", None):
            raise ValueError(
                f"the tag {tag!r:.30}. Write tags as O, B-PER and I-PER, and not as numbers or bare labels."
            )
        prefix, label = match.groups() if match else ("O", None)
        if span and not (prefix in "IEL" and (span.segment, span.labels["label"]) == (segment, label)):
            yield span
            span = None
        if match:
            span = span or Span(segment, start, end, {"label": label})
            span.end = end
            if prefix in "ESLU":
                yield span
                span = None


def _from_object(item: Any, texts: Sequence[str], given_words: Sequence[Sequence[tuple[int, int]] | None]) -> Span:
    """Return the span of an object such as {"start": 0, "end": 2}, or of a list such as [0, 2, "PER"].

    Offsets count words if the input gives words, and otherwise code points. The end is not included.
    """
    if isinstance(item, list) and len(item) in (2, 3):
        item = dict(zip(("start", "end", "label"), item, strict=False))
    labels = dict(item) if isinstance(item, dict) else {}
    numbers = labels.pop("start", None), labels.pop("end", None), labels.pop("segment", None) or 0
    start, end, segment = (int(one) if isinstance(one, float) and one.is_integer() else one for one in numbers)
    if not (type(start) is type(end) is type(segment) is int and 0 <= segment < len(texts)):
        raise ValueError(f"{item!r:.60}. {_ACCEPTED_FORMS}")
    text, words = texts[segment], given_words[segment]
    length, unit = (len(text), "characters") if words is None else (len(words), "words")
    rule = f"Offsets count {unit} from 0, and the end is not included."
    if not 0 <= start < end <= length:
        raise ValueError(f"a span from {start} to {end}, in a text of {length} {unit}. {rule}")
    span = Span(segment, *((start, end) if words is None else (words[start][0], words[end - 1][1])), labels)
    covered, claimed = text[span.start : span.end], labels.get("text")
    if isinstance(claimed, str) and "".join(labels.pop("text").split()) != "".join(covered.split()):
        raise ValueError(f"the span {claimed!r:.40}, whose offsets cover {covered!r:.40}. {rule}")
    return span
