"""Read a table that has one word on each row, as the corpora of reading times and eye movements do."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from layertap_engine.config.choices import find_name
from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Blank, Fault, Item, Record, Row, size_of
from layertap_engine.system.errors import InputError
from .columns import Columns, no_such_column

Fields = Mapping[str, Any]

_POSITION = re.compile(r"(?i)zone|position|(word|wd|token|tok|w|ia)[ _.-]?(id|num|number|nr|no|pos|position|index|idx)")
"""Matches the usual names of a column that holds a word's position in its text."""
_TEXT_KEY = re.compile(r"(?i)(item|story|text|doc|document|passage|paragraph|sent|sentence|trial)([ _.-]?(id|num|nr))?")
_SENTENCE_END = re.compile(r"(?!.*\w\.\w).*[.!?。]['\"”’)]*")  # noqa: RUF001
_MIN_WORDS_FOR_REPEATS = 20
_BESIDE_A_FAULT = "begins a text that may have lost a word to a bad row. Mend that row."


def refuse_running_text(rows: Sequence[Fields], word: str, source: str, other_flags: str = "") -> None:
    """Refuse a table whose first `rows` look like the words of a text. A list of unrelated words passes.

    The message suggests `other_flags` too.
    """
    words = [str(row.get(word) or "").strip() for row in rows]
    if len(words) < 3 or sum(len(one.split()) == 1 and len(one) < 30 for one in words) < 0.9 * len(words):
        return
    counters = {name: numbers for name in rows[0] if name != word and (numbers := _counter(rows, name))}
    ends = sum(bool(_SENTENCE_END.fullmatch(one)) for one in words)
    recurring = sum(count - 1 for count in Counter(words).values())
    if (
        0.02 * len(words) <= ends <= 0.5 * len(words)
        or any(_POSITION.fullmatch(name) or len(set(numbers)) < len(numbers) for name, numbers in counters.items())
        or (len(words) >= _MIN_WORDS_FOR_REPEATS and 0.1 * len(words) <= recurring <= 0.7 * len(words))
    ):
        example = ",".join(_likely_keys(rows, word, counters)) or "COLUMNS"
        raise InputError(
            f'{source} has one word on each row of "{word}", and they look like running text. Read alone, each would '
            "lose its context. Name the columns that the words of one text share, as in "
            f"{other_flags}--group-by {example:.60}. If each word does stand alone, give --group-by none."
        )


def _likely_keys(rows: Sequence[Fields], word: str, counters: Mapping[str, list[int]]) -> list[str]:
    """Suggest columns for --group-by: those that change only where a count restarts, or else those with usual names."""
    restarts = {at for counts in counters.values() for at, (a, b) in enumerate(pairwise(counts)) if b < a}
    changes = {name: _changes(rows, [name]) for name in rows[0] if name != word}
    steady = [name for name, places in changes.items() if 2 * len(places) < len(rows)]
    fitting = [name for name in steady if changes[name] and changes[name] <= restarts]
    return fitting or list(filter(_TEXT_KEY.fullmatch, steady))


def _changes(rows: Sequence[Fields], names: Sequence[str]) -> set[int]:
    """Return the indices of the rows after which any of these columns gets another value."""
    return {
        at for at, (a, b) in enumerate(pairwise(rows)) if any(b.get(name) not in (a.get(name), None) for name in names)
    }


def _counter(rows: Sequence[Fields], name: str) -> list[int] | None:
    """Return a column's numbers if it counts, so that each is one more than the last or else starts again."""
    numbers = [number for row in rows if (number := _whole_number(row.get(name))) is not None]
    steps = [later - earlier for earlier, later in pairwise(numbers)]
    restarts = sum(later <= 1 and later < earlier for earlier, later in pairwise(numbers))
    is_counter = len(numbers) == len(rows) and steps.count(1) + restarts == len(steps) and steps.count(1) > 2 * restarts
    return numbers if is_counter else None


def _whole_number(value: object) -> int | None:
    return int(match[1]) if (match := re.fullmatch(r"(\d{1,18})(\.0)?", str(value))) else None


def read_word_rows(rows: Iterator[Row], samples: Sequence[Fields], source: str, columns: Columns) -> Iterator[Item]:
    """Yield a record for each run of rows that agree in the columns of --group-by.

    Where those cells are empty, the row goes with the one above it, as in a sheet that names each text only once. A bad
    row spoils the texts on both sides of it, since it may belong to either.
    """
    builder = _TextBuilder(samples, source, columns)
    run: list[tuple[int, Fields]] = []
    key: dict[str, Any] = {}
    size = 0
    is_spoilt = follows_fault = False
    for row in rows:
        if isinstance(row, Blank):
            yield row
        elif isinstance(row, Fault) or not isinstance(row[1], dict):
            yield row if isinstance(row, Fault) else Fault(row[0], "has no named fields, and --group-by needs them.")
            is_spoilt = follows_fault = True
        else:
            line, fields = row
            row_key = {name: key.get(name) if fields.get(name) in (None, "") else fields[name] for name in builder.keys}
            if run and row_key != key:
                yield Fault(run[0][0], _BESIDE_A_FAULT) if is_spoilt else builder.record(run, key)
                run, size = [], 0
                is_spoilt = follows_fault
            follows_fault = False
            key = row_key
            size += size_of(str(fields.get(builder.word))) + 1
            if size > MAX_RECORD_BYTES:
                raise Fault(line, TOO_LARGE)
            run.append(row)
    if run:
        yield Fault(run[0][0], _BESIDE_A_FAULT) if is_spoilt else builder.record(run, key)


class _TextBuilder:
    """Makes a record from the rows of one text. It finds the columns in the `samples`, which are the first rows."""

    def __init__(self, samples: Sequence[Fields], source: str, columns: Columns) -> None:
        names = list(dict.fromkeys(name for sample in samples for name in sample))
        word = next(filter(None, (find_name(one, names) for one in columns.text_names)), None)
        if not word:
            raise no_such_column(source, columns.text or "word", names, columns.flag)
        if missing := [one for one in columns.group_by or () if not find_name(one, names)]:
            raise no_such_column(source, missing[0], names, "--group-by")
        self.word, self.keys = word, [find_name(one, names) or one for one in columns.group_by or ()]
        if word in self.keys:
            raise InputError(
                f'"{word}" holds the words of {source}. Give --group-by the columns that a text\'s words share.'
            )
        self._positions = [name for name in names if _POSITION.fullmatch(name) and name not in self.keys]
        self._last_places: dict[tuple[str, str], int] = {}
        """The last position in each text so far, by the text's key and the column of positions."""
        if len(samples) > 3 and len(_changes(samples, self.keys)) > 0.7 * len(samples):
            raise InputError(
                f"In {source}, nearly every row differs from the last in {', '.join(self.keys)}, so each word would "
                "stand alone. Sort the table by text, or give --group-by other columns, or none."
            )

    def record(self, run: Sequence[tuple[int, Fields]], key: dict[str, Any]) -> Record | Fault:
        words = []
        for line, row in run:
            value = row.get(self.word)
            if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
                shown = "no word" if value is None or isinstance(value, str) else f"{value!r:.60}"
                return Fault(line, f'has {shown} in "{self.word}". Give one word. pandas blanks "NA" and "null".')
            words.append(str(value).strip())
        for name in self._positions:
            if fault := self._check_order(run, words, name, repr(key)):
                return fault
        names = dict.fromkeys(name for _, row in run for name in row if name != self.word and name not in key)
        return Record(words, run[0][0], key, {name: [row.get(name) for _, row in run] for name in names})

    def _check_order(self, run: Sequence[tuple[int, Fields]], words: list[str], name: str, key: str) -> Fault | None:
        """Return a fault if the positions in the column `name` show missing, repeated or unsorted rows.

        A count may start again at each sentence.
        """
        places = [place for _, row in run if (place := _whole_number(row.get(name))) is not None]
        if len(places) < len(run):
            return None
        before = self._last_places.get((key, name))
        self._last_places[key, name] = places[-1]
        if before is not None and places[0] == before + 1 > 1:
            return Fault(run[0][0], f'goes on with an earlier text, at the "{name}" {places[0]}. Sort the table.')
        counts_words = 2 * sum(b == a + 1 for a, b in pairwise(places)) >= len(places) - 1
        for at, (earlier, later) in enumerate(pairwise(places), 1):
            if later == earlier or 1 < later < earlier:
                problem = f'is not in order. Sort the table, and keep one row for each word, or rename "{name}".'
            elif later < earlier and at > 1 and words[at : 2 * at] == words[:at]:
                problem = "comes twice. Keep one row for each word, or add the reader's column to --group-by."
            elif later > earlier + 1 and counts_words:
                problem = f'lacks a word. Put the row back, or if none is missing, rename "{name}".'
            else:
                continue
            more = "`layertap label` can add values to the words afterwards."
            return Fault(run[at][0], f'has the "{name}" {later} after {earlier}, so its text {problem} {more}')
        return None
