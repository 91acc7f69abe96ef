"""Read a table that has one word on each row, as the corpora of reading times and eye movements do."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from layertap_engine.config.names import find_name
from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Blank, Fault, Item, Record, size_of
from layertap_engine.system.errors import InputError
from .columns import Columns, no_such_column
from .rows import Row

Fields = Mapping[str, Any]

_POSITION = re.compile(r"(?i)zone|position|(word|wd|token|tok|w|ia)[ _.-]?(id|num|number|nr|no|pos|position|index|idx)")
"""What such corpora call a word's place in its text."""
_SENTENCE_END = re.compile(r"(?!.*\w\.\w).*[.!?。]['\"”’)]*")  # noqa: RUF001
_LEAST_FOR_REPEATS = 20


def refuse_running_text(rows: Sequence[Fields], word: str, source: str, also: str = "") -> None:
    """Stop at a table whose first `rows` look like a text's words. A list of words, each for itself, passes."""
    words = [str(row.get(word) or "").strip() for row in rows]
    if len(words) < 3 or sum(len(one.split()) == 1 and len(one) < 30 for one in words) < 0.9 * len(words):
        return
    counters = {name: numbers for name in rows[0] if name != word and (numbers := _counter(rows, name))}
    ends = sum(bool(_SENTENCE_END.fullmatch(one)) for one in words)
    recurring = sum(count - 1 for count in Counter(words).values())
    if (
        0.02 * len(words) <= ends <= 0.5 * len(words)
        or any(_POSITION.fullmatch(name) or len(set(numbers)) < len(numbers) for name, numbers in counters.items())
        or (len(words) >= _LEAST_FOR_REPEATS and 0.1 * len(words) <= recurring <= 0.7 * len(words))
    ):
        runs = {name: sum(a.get(name) != b.get(name) for a, b in pairwise(rows)) for name in rows[0] if name != word}
        example = min(runs, key=runs.__getitem__, default="COLUMNS")
        raise InputError(
            f'{source} has one word on each row of "{word}", and they look like running text. Read alone, each would '
            "lose its context. Name the columns that the words of one text share, as in "
            f"{also}--group-by {example!s:.40}. If each word does stand alone, give --group-by none."
        )


def _counter(rows: Sequence[Fields], name: str) -> list[int] | None:
    """The column's numbers, if each is one more than the last, or else starts again."""
    numbers = [number for row in rows if (number := _whole(row.get(name))) is not None]
    steps = [later - earlier for earlier, later in pairwise(numbers)]
    restarts = sum(later <= 1 and later < earlier for earlier, later in pairwise(numbers))
    is_counter = len(numbers) == len(rows) and steps.count(1) + restarts == len(steps) and steps.count(1) > 2 * restarts
    return numbers if is_counter else None


def _whole(value: object) -> int | None:
    return int(match[1]) if (match := re.fullmatch(r"(\d{1,18})(\.0)?", str(value))) else None


def read_word_rows(rows: Iterator[Row], samples: Sequence[Fields], source: str, columns: Columns) -> Iterator[Item]:
    """Runs of rows that agree in the columns of `--group-by` are one record. A bad row spoils its whole record.

    Where those cells are empty, the row goes with the one above it, as in a sheet that names each text only once.
    """
    layout, run, key, size = _Layout(samples, source, columns), list[tuple[int, Fields]](), dict[str, Any](), 0
    fault: Fault | None = None
    for row in rows:
        if isinstance(row, Blank):
            yield row
        elif isinstance(row, Fault) or not isinstance(row[1], dict):
            yield row if isinstance(row, Fault) else Fault(row[0], "has no named fields, and --group-by needs them.")
            fault = Fault(run[0][0], "begins a text that lost a word to a bad row. Mend that row.") if run else None
        else:
            own = {name: key.get(name) if row[1].get(name) in (None, "") else row[1][name] for name in layout.keys}
            if run and own != key:
                yield fault or layout.record(run, key)
                run, size, fault = [], 0, None
            key, size = own, size + size_of(str(row[1].get(layout.word))) + 1
            if size > MAX_RECORD_BYTES:
                raise Fault(row[0], TOO_LARGE)
            run.append(row)
    if run:
        yield fault or layout.record(run, key)


class _Layout:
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

    def record(self, run: Sequence[tuple[int, Fields]], key: dict[str, Any]) -> Record | Fault:
        words = []
        for line, row in run:
            value = row.get(self.word)
            if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
                shown = "no word" if value is None or isinstance(value, str) else f"{value!r:.60}"
                return Fault(line, f'has {shown} in "{self.word}". Give one word. pandas blanks "NA" and "null".')
            words.append(str(value).strip())
        for name in self._positions:
            for (_, above), (line, row) in pairwise(run):
                earlier, later = _whole(above.get(name)), _whole(row.get(name))
                # A count that starts again is one of sentences within the text.
                if earlier is not None and later is not None and (later == earlier or 1 < later < earlier):
                    return Fault(
                        line,
                        f'has the "{name}" {later} after {earlier}, so its text is not in order. Sort the table, and '
                        "keep one row for each word. `layertap label` can add other rows' values afterwards.",
                    )
        names = dict.fromkeys(name for _, row in run for name in row if name != self.word and name not in key)
        return Record(words, run[0][0], key, {name: [row.get(name) for _, row in run] for name in names})
