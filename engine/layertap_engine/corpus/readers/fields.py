"""Make records from rows of named fields, whether JSON, a table or Python objects supplied them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from layertap_engine.config.names import find_name
from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Content, Fault, Item, Record, size_of
from layertap_engine.system.errors import InputError, log

TEXT_NAMES = ("words", "text", "tokens", "sentence")
_LOOK_AHEAD_ROWS, _LOOK_AHEAD_CHARACTERS = 200, 1 << 22

Row = tuple[int, Any] | Fault | None
"""A line number, with a string, a list of words or a dictionary; or else as an `Item`."""


@dataclass(frozen=True)
class Columns:
    """The columns that the user has named."""

    text: str | None = None
    pair: str | None = None
    flag: str | None = "--text-column"
    """What chose `text`. None if the table must have a column of that name."""

    def __post_init__(self) -> None:
        if self.text is not None and self.text == self.pair:
            raise InputError("--text-column and --pair-column name the same column. Give the pair's second text.")


def no_such_column(source: str, wanted: str | None, names: Iterable[str], flag: str | None) -> InputError:
    listed = ", ".join(name[:40] for name in list(names)[:20])
    remedy = f"Choose one with {flag}." if flag else "Name the columns in a header line."
    return InputError(f'{source} has no column named "{wanted or "text"}". It has: {listed}. {remedy}')


def read_fields(rows: Iterator[Row], source: str, columns: Columns) -> Iterator[Item]:
    """The first rows settle which field is the text, and which lists have a value for each word."""
    head, size = [], 0
    for row in rows:
        head.append(row)
        if isinstance(row, Fault):
            size += _LOOK_AHEAD_CHARACTERS if row.reason == TOO_LARGE else 0  # reading past it could take long
        elif row:
            size += len(repr(row))
        if len(head) >= _LOOK_AHEAD_ROWS or size >= _LOOK_AHEAD_CHARACTERS:
            break
    layout = None
    if samples := [row[1] for row in head if isinstance(row, tuple) and isinstance(row[1], dict)]:
        layout = _Layout(samples, source, columns)
    for row in chain(head, rows):
        if not isinstance(row, tuple):
            yield row
            continue
        line, value = row
        try:
            if isinstance(value, dict):
                layout = layout or _Layout([value], source, columns)
                yield layout.record(value, line)
            elif columns.pair:
                raise Fault(line, "has no named fields, and --pair-column needs them. Give an object with both texts.")
            else:
                yield Record(_content(value, line, "holds"), line)
        except Fault as fault:
            yield fault


class _Layout:
    def __init__(self, samples: list[dict[str, Any]], source: str, columns: Columns) -> None:
        names = list(dict.fromkeys(chain.from_iterable(samples)))
        self._pair = columns.pair and find_name(columns.pair, names)
        if columns.pair and not self._pair:
            raise no_such_column(source, columns.pair, names, "--pair-column")
        others = [name for name in names if name != self._pair]
        textual = [name for name in others if any(_is_content(one.get(name)) and one[name] != [] for one in samples)]
        if columns.text:
            found = [find_name(columns.text, others)]
        else:
            rest = (sample[name] for sample in samples for name in others if name in sample and name not in textual)
            alone = len(textual) == 1 and all(isinstance(value, int | float) for value in rest)
            found = [find_name(name, textual or others) for name in TEXT_NAMES] + textual * alone
            if found[0] and not any(isinstance(sample.get(found[0]), list) for sample in samples):
                found.append(found.pop(0))  # `words` comes first only as a list: in a table it may be a count
        if not (text := next(filter(None, found), None)):
            raise no_such_column(source, columns.text, others, columns.flag)
        self._text = text
        votes: dict[str, int] = {}
        for sample in samples:
            for name, fits in self._lists(sample).items():
                votes[name] = votes.get(name, 0) + (1 if fits else -1)
        self._per_word = {name: vote >= 0 for name, vote in votes.items()}
        if not columns.text:
            self._warn_of_other_readings(samples[0], source)

    def _warn_of_other_readings(self, sample: dict[str, Any], source: str) -> None:
        content = sample.get(self._text)
        if isinstance(content, str) and isinstance(sample.get("tokens"), list):
            log.warning('%s: reading "%s". For its own words and labels, add --text-column tokens.', source, self._text)
        elif isinstance(content, list) and content and all(" " in str(word) for word in content):
            log.warning('%s: each item of "%s" is read as one word. Give one row for each text.', source, self._text)

    def record(self, row: dict[str, Any], line: int) -> Record:
        texts = {}
        for name in filter(None, (self._text, self._pair)):
            if (key := name if name in row else find_name(name, row)) is None:
                raise Fault(line, f'has no field "{name}". Add it, or choose another with --text-column.')
            texts[name] = _content(row[key], line, f'has, in "{name}",')
            if key != name:  # the same field, in another letter case
                row = {name if other == key else other: value for other, value in row.items()}
        labels = {}
        for name, fits in self._lists(row).items():
            if self._per_word.setdefault(name, fits):
                if not fits:
                    raise Fault(
                        line,
                        f'has {self._word_count(row)} words and {len(row[name])} values in "{name}". '
                        "Give one for each word, as other records do.",
                    )
                labels[name] = row[name]
        columns = {
            name: value
            for name, value in row.items()
            if name not in texts and name not in labels and not (value is None and self._per_word.get(name))
        }
        content, *pair = texts.values()
        return Record(content, line, columns, labels, pair[0] if pair else None)

    def _word_count(self, row: Mapping[str, Any]) -> int | None:
        """Of the words that are given, if they are."""
        texts = [row.get(name) for name in (self._text, self._pair) if name]
        return sum(len(text or ()) for text in texts) if all(isinstance(text, list) for text in texts) else None

    def _lists(self, row: Mapping[str, Any]) -> dict[str, bool]:
        """Each list of plain values beside some given words, and whether it is as long as they are."""
        if (count := self._word_count(row)) is None:
            return {}
        return {
            name: len(value) == count
            for name, value in row.items()
            if name not in (self._text, self._pair)
            and isinstance(value, list)
            and (count or value)
            and not any(isinstance(one, list | dict) for one in value)
        }


def _is_content(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(word, str) for word in value))


def _content(value: Any, line: int, verb: str) -> Content:
    if not _is_content(value):
        shown = "no text" if value is None else f"{value!r:.60}"
        raise Fault(line, f"{verb} {shown}. Give a string, or a list of strings (its words).")
    words: Sequence[str] = [value] if isinstance(value, str) else value
    if size_of(" ".join(words)) > MAX_RECORD_BYTES:
        raise Fault(line, TOO_LARGE)
    return value  # type: ignore[no-any-return]
