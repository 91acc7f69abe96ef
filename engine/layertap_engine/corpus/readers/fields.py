"""Make records from rows of named fields, whether JSON, a table or Python objects supplied them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from layertap_engine.config.choices import find_name
from layertap_engine.corpus.cells import parse_list
from layertap_engine.corpus.record import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    Content,
    Fault,
    Item,
    Record,
    Row,
    check_value,
    size_of,
)
from layertap_engine.system.errors import InputError, log
from .columns import TEXT_NAMES, Columns, no_such_column
from .messages import conversation, conversation_in, find_messages, is_conversation
from .word_rows import read_word_rows, refuse_running_text

_LOOK_AHEAD_ROWS, _LOOK_AHEAD_CHARACTERS = 200, 1 << 22
_NOT_A_TEXT = re.compile(r"(?i)(.*[ _-])?(labels?|tags?|class|category|target|gold|score|id|split|y)")
_OPENS_WORDS = re.compile(r"""\s*(\[\s*(np\.str_)?[(\[]?['"]|\('[^']*',( ['"]|\)))""")
_BROKEN_LIST = "which is not a whole list. Write it as JSON, or save the table as Parquet."

_ListSample = tuple[int, list[object]]
"""A record's number of words, and one of its lists."""

_BIO = re.compile(r"O|[BIESLU]-\S+")
_TAG_NAME = re.compile(r"(?i)(.*[ _-])?(tags?|labels?|[ux]?pos|ner|heads?|deprels?|lemmas?)")


def read_fields(rows: Iterator[Row], source: str, columns: Columns) -> Iterator[Item]:
    """Yield a record for each row. The first rows decide which field is the text, and which lists label the words."""
    head, size = [], 0
    for row in rows:
        head.append(row)
        if isinstance(row, Fault):
            if row.reason == TOO_LARGE:  # Reading past it could take long.
                break
        elif isinstance(row, tuple):
            size += len(repr(row))
        if len(head) >= _LOOK_AHEAD_ROWS or size >= _LOOK_AHEAD_CHARACTERS:
            break
    build = None
    samples = [row[1] for row in head if isinstance(row, tuple) and isinstance(row[1], dict)]
    if columns.group_by and any(isinstance(row, tuple) for row in head):
        yield from read_word_rows(chain(head, rows), samples, source, columns)
        return
    if samples:
        build = _builder(samples, source, columns)
    elif _are_sentences(next((row[1] for row in head if isinstance(row, tuple)), None)):
        raise InputError(
            f"{source} has lists of sentences, and each item of a list is one word. Give one string for each text."
        )
    for row in chain(head, rows):
        if not isinstance(row, tuple):
            yield row
            continue
        line, value = row
        try:
            if isinstance(value, dict):
                build = build or _builder([value], source, columns)
                yield build(value, line)
            elif columns.pair:
                raise Fault(line, "has no named fields, and --pair-column needs them. Give an object with both texts.")
            elif isinstance(value, list) and is_conversation(value):
                yield conversation(value, line)
            else:
                yield Record(_content(value, line, "holds"), line)
        except Fault as fault:
            yield fault


def _builder(samples: list[dict[str, Any]], source: str, columns: Columns) -> Callable[[dict[str, Any], int], Record]:
    """Return the function that makes a record from a row and its line: a conversation, or else a text."""
    if field := find_messages(samples, source, columns):
        return lambda row, line: conversation_in(row, field, line)
    return _RecordBuilder(samples, source, columns).record


class _RecordBuilder:
    """Makes records from dictionaries. It learns each field's role from the `samples`, which are the first rows."""

    def __init__(self, samples: list[dict[str, Any]], source: str, columns: Columns) -> None:
        names = list(dict.fromkeys(chain.from_iterable(samples)))
        self._source = source
        self._pair = columns.pair and find_name(columns.pair, names)
        if columns.pair and not self._pair:
            raise no_such_column(source, columns.pair, names, "--pair-column")
        self._text = self._find_text(samples, [name for name in names if name != self._pair], columns)
        self._written_lists = [
            name for name in (self._text, self._pair) if name and _holds_written_words(samples, name)
        ]
        """The text fields whose cells hold lists of words that were written out, as in "['a', 'b']"."""
        if self._written_lists:
            samples = [self._with_parsed_lists(sample) for sample in samples]
        if (
            columns.group_by is None
            and not self._pair
            and all(isinstance(one.get(self._text), str | None) for one in samples)
        ):
            refuse_running_text(samples, self._text, source)
        self._per_word: dict[str, bool] = {}
        """Whether each field of lists has a label for each word."""
        self._classify_lists(samples)
        if not columns.text:
            self._check_other_readings(samples[0], source)

    def _find_text(self, samples: list[dict[str, Any]], names: list[str], columns: Columns) -> str:
        """Return the text's field: the one that is asked for, one with a usual name, or the only one with text."""
        textual = [name for name in names if any(_is_content(one.get(name)) and one[name] != [] for one in samples)]
        if columns.text:
            found = [find_name(columns.text, names)]
        else:
            rest = (sample[name] for sample in samples for name in names if name in sample and name not in textual)
            is_only_text = len(textual) == 1 and all(isinstance(value, int | float) for value in rest)
            found = [find_name(name, textual or names) for name in columns.text_names]
            if self._pair and not any(found):
                is_the_text = any(find_name(name, [self._pair]) for name in TEXT_NAMES)
                if is_the_text or (is_only_text and _NOT_A_TEXT.fullmatch(textual[0])):
                    raise InputError(
                        f'{self._source}: --pair-column makes "{self._pair}" the second text of a pair. Name the '
                        f"first with --text-column, or leave out --pair-column. It also has: {', '.join(names):.200}."
                    )
            if is_only_text:
                found += textual
            listed = found[0] and any(isinstance(sample.get(found[0]), list) for sample in samples)
            if found[0] and not (listed or _holds_written_words(samples, found[0])):
                found.append(found.pop(0))  # `words` comes first only as a list: in a table it may be a count
        text = next(filter(None, found), None)
        nested = [name for name in names if _is_nested(next(filter(None, (one.get(name) for one in samples)), None))]
        if text in nested or (nested and not (text or textual or columns.text)):
            raise InputError(
                f'{self._source} is nested: "{text or nested[-1]}" holds objects or lists of lists, and no text. '
                "Flatten it into one object for each text, as pandas.json_normalize does. To read a file as prose, "
                "give --input-format text."
            )
        if not text:
            raise no_such_column(self._source, columns.text, names, columns.flag)
        return text

    def _classify_lists(self, rows: list[dict[str, Any]]) -> None:
        """Decide for each new field of lists whether it labels the words."""
        seen: dict[str, list[_ListSample]] = {}
        for row in rows:
            for name in self._list_names(row):
                seen.setdefault(name, []).append((self._word_count(row) or 0, row[name]))
        for name in (name for name in seen if name not in self._per_word):
            self._per_word[name] = _labels_each_word(name, seen[name])
            if not self._per_word[name]:
                log.warning(
                    '%s: "%s" does not have one value for each word, so it becomes a column of the records.',
                    self._source,
                    name,
                )

    def _check_other_readings(self, sample: dict[str, Any], source: str) -> None:
        """Warn if `tokens` may have been meant as the text, and refuse a text that is a list of sentences."""
        content = sample.get(self._text)
        listed = isinstance(sample.get("tokens"), list) or _holds_written_words([sample], "tokens")
        if isinstance(content, str) and listed and self._text != "tokens":
            log.warning('%s: reading "%s". For its own words and labels, add --text-column tokens.', source, self._text)
        elif _are_sentences(content):
            raise InputError(
                f'In {source}, "{self._text}" is a list of sentences, and each item of a list is one word. Give one '
                "row for each text. If they are words, name the field with --text-column."
            )

    def record(self, row: dict[str, Any], line: int) -> Record:
        """Return the row's record, or raise its `Fault`."""
        for name in filter(None, (self._text, self._pair)):
            if (key := name if name in row else find_name(name, row)) is None:
                raise Fault(line, f'has no field "{name}". Add it, or choose another with --text-column.')
            if key != name:  # the same field, in another letter case
                row = {name if other == key else other: value for other, value in row.items()}
        if self._written_lists:
            row = self._with_parsed_lists(row)
            if fault := check_value(row, line):
                raise fault
            for name, value in row.items():
                if isinstance(value, str) and (name in self._written_lists or self._per_word.get(name)):
                    raise Fault(line, f'has, in "{name}", {value!r:.60}, {_BROKEN_LIST}')
        texts = {name: _content(row[name], line, f'has, in "{name}",') for name in (self._text, self._pair) if name}
        if (lists := self._list_names(row)) and not all(name in self._per_word for name in lists):
            self._classify_lists([row])
        labels = {name: row[name] for name in lists if self._per_word[name]}
        for name, values in labels.items():
            if len(values) != (count := self._word_count(row)):
                raise Fault(
                    line,
                    f'has {count} words and {len(values)} values in "{name}". '
                    "Give one for each word, or remove the field.",
                )
        columns = {
            name: value
            for name, value in row.items()
            if name not in texts and name not in labels and not (value is None and self._per_word.get(name))
        }
        content, *pair = texts.values()
        return Record(content, line, columns, labels, pair[0] if pair else None)

    def _with_parsed_lists(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the row with each written-out list parsed."""
        texts = {self._text, self._pair}.difference(self._written_lists)
        cells = {name: cell for name, cell in row.items() if isinstance(cell, str) and name not in texts}
        lists = {name: parse_list(cell.strip() or "[]") for name, cell in cells.items()}
        return row | {name: items for name, items in lists.items() if items is not None}

    def _word_count(self, row: Mapping[str, Any]) -> int | None:
        """Return the row's number of words, or None if its text is not already split into words."""
        texts = [row.get(name) for name in (self._text, self._pair) if name]
        return sum(len(text or ()) for text in texts) if all(isinstance(text, list) for text in texts) else None

    def _list_names(self, row: Mapping[str, Any]) -> list[str]:
        """Return the row's fields that could label its words, which are the flat lists beside a text that is split."""
        if (count := self._word_count(row)) is None:
            return []
        return [
            name
            for name, value in row.items()
            if name not in (self._text, self._pair)
            and isinstance(value, list)
            and (count or value)
            and not any(isinstance(one, list | dict) for one in value)
        ]


def _holds_written_words(samples: list[dict[str, Any]], name: str) -> bool:
    """Return whether most of a field's cells are lists of words that were written out."""
    cells = [cell for sample in samples if isinstance(cell := sample.get(name), str) and cell.strip() not in ("", "[]")]
    opening = [cell for cell in cells if _OPENS_WORDS.match(cell)]
    return 2 * len(opening) >= len(cells) and any(parse_list(cell) or "..." in cell for cell in opening)


def _are_sentences(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(word, str) and " " in word for word in value)


def _is_nested(value: object) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(one, dict | list) for one in value))


def _is_content(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(word, str) for word in value))


def _content(value: Any, line: int, verb: str) -> Content:
    """Return the value as a record's content, or raise a fault whose reason begins with `verb`."""
    if not _is_content(value):
        shown = "no text" if value is None else f"{value!r:.60}"
        raise Fault(line, f"{verb} {shown}. Give a string, or a list of strings (its words).")
    words: Sequence[str] = [value] if isinstance(value, str) else value
    if size_of(" ".join(words)) > MAX_RECORD_BYTES:
        raise Fault(line, TOO_LARGE)
    return value  # type: ignore[no-any-return]


def _labels_each_word(name: str, samples: Sequence[_ListSample]) -> bool:
    """Return whether a field's lists hold a label for each word. If they do, a list of another length is an error.

    A length that matches a text of one word may well be chance, so it is not enough.
    """
    fitting = [count for count, values in samples if count == len(values)]
    if len(fitting) == len(samples) or (2 * len(fitting) >= len(samples) and max(fitting) > 1):
        return True
    values = [value for _, items in samples for value in items]
    if values and all(isinstance(value, str) and _BIO.fullmatch(value) for value in values):
        return True
    near = sum(len(items) > 1 and abs(count - len(items)) <= 2 for count, items in samples)
    return bool(_TAG_NAME.fullmatch(name)) and 2 * near > len(samples) and len({len(items) for _, items in samples}) > 1
