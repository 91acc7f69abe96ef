"""Read a file of word pairs and their ratings."""

import csv
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from layertap_engine.config.choices import PathLike
from layertap_engine.corpus.readers.source import Source
from layertap_engine.corpus.record import Fault
from layertap_engine.system.errors import InputError, log

_SHAPE = "Each line needs two words and a rating, with tabs, semicolons, commas or spaces between them."
_RATING = re.compile(r"score|rating|sim|related|mean|gold|human", re.IGNORECASE)
_MISSING = {"", "-", "?", "na", "n/a", "nan", "null", "none"}


@dataclass(frozen=True)
class Ratings:
    file: str
    pairs: list[tuple[str, str]]
    scores: list[float]

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """The words are the first two columns that hold no numbers. The rating is the column of numbers that a header
        names as such, or without a header the first after the words."""
        name = os.fspath(path)
        rows = _read_rows(name)
        first, *others = rows.values()
        columns = list(zip(*others or [first], strict=True))
        numeric = [
            at for at, cells in enumerate(columns) if 2 * sum(_number(one) is None for one in cells) <= len(cells)
        ]
        words = [at for at, cells in enumerate(columns) if at not in numeric and any(cells)][:2]
        if len(words) < 2 or not numeric:
            raise InputError(f"{name} does not have two columns of words and one of numbers. {_SHAPE}")
        header = any(_number(first[at]) is None and first[at].lower() not in _MISSING for at in numeric)
        unnamed = next((at for at in numeric if at > words[1]), numeric[-1])
        rating = _named_rating(name, first, numeric) if header else unnamed
        if len(first) > 3:
            columns_used = (at + 1 for at in (*words, rating))
            log.info("%s: the words are columns %d and %d, and the rating is column %d.", name, *columns_used)
        pairs, scores = [], []
        for number, fields in list(rows.items())[header:]:
            if (score := _number(fields[rating])) is None:
                raise InputError(
                    f"{name}, line {number} has the rating {fields[rating]!r:.40}. Give a number, or drop the line."
                )
            if not all(fields[at] for at in words):
                raise InputError(f"{name}, line {number} lacks one of its two words. Give both, or drop the line.")
            pairs.append((fields[words[0]], fields[words[1]]))
            scores.append(score)
        return cls(name, pairs, scores)


def _read_rows(name: str) -> dict[int, list[str]]:
    """By line number. All have as many fields."""
    lines = {}
    for number, line in Source.named(name).filled_lines():
        if isinstance(line, Fault):
            raise InputError(f"{name}, line {number} is not a line of UTF-8 text. {_SHAPE}")
        if line.strip(" \t;,") and not line.startswith(("#", "sep=")):
            lines[number] = line
    if not lines:
        raise InputError(f"{name} has no pair of words. {_SHAPE}")
    delimiter = next((one for one in "\t;," if 2 * sum(one in line for line in lines.values()) > len(lines)), " ")
    rows = {number: _split(line, delimiter) for number, line in lines.items()}
    ((width, _),) = Counter(map(len, rows.values())).most_common(1)
    for number, fields in rows.items():
        if len(fields) != width:
            raise InputError(
                f"{name}, line {number} has {len(fields)} fields, not {width}: {lines[number]!r:.60}. {_SHAPE}"
            )
    return rows


def _named_rating(name: str, header: Sequence[str], numeric: Sequence[int]) -> int:
    named = [at for at in numeric if header[at]]
    likely = named if len(named) == 1 else [at for at in named if _RATING.search(header[at])]
    if not likely:
        listed = ", ".join(header[at] for at in named)
        raise InputError(f"{name} has several columns of numbers: {listed:.80}. Call the one with the ratings score.")
    return likely[0]


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.split()
    try:
        return [field.strip() for field in next(csv.reader([line], delimiter=delimiter))]
    except csv.Error:
        return []


def _number(field: str) -> float | None:
    try:
        value = float(field.replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None
