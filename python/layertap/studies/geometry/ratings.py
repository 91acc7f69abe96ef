"""Read a table of word pairs and their ratings."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from layertap_engine.config.choices import PathLike
from layertap_engine.corpus.numerals import numbers_in
from layertap_engine.corpus.side_table import SideTable
from layertap_engine.system.errors import InputError, log

_RATING = re.compile(r"score|rating|sim|related|mean|gold|human", re.IGNORECASE)
_UNNAMED = re.compile(r"column_\d+")


@dataclass(frozen=True)
class Ratings:
    file: str
    pairs: list[tuple[str, str]]
    scores: list[float]

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """The words are the first two columns that hold no numbers. The rating is the column of numbers that a header
        names as such, or without a header the first after the words."""
        table = SideTable.read(path, file := os.fspath(path), key=None)
        names = table.columns.column_names
        cells = {name: table.columns[name].combine_chunks().cast(pa.string()).fill_null("") for name in names}
        numbers = {name: numbers_in([cells[name]]) for name in names}
        numeric = [name for name in names if np.isfinite(numbers[name]).mean() >= 0.5]
        words = [name for name in names if name not in numeric and any(cells[name].to_pylist())][:2]
        if len(words) < 2 or not numeric:
            raise InputError(f"{file} does not have two columns of words and one of numbers. Give each row all three.")
        rating = _rating(file, numeric, names[names.index(words[1]) :])
        if len(names) > 3:
            log.info("%s: the words are in %s and %s, and the rating is in %s.", file, *words, rating)
        pairs = [
            (first.strip(), second.strip())
            for first, second in zip(*(cells[one].to_pylist() for one in words), strict=True)
        ]
        for row, (pair, score) in enumerate(zip(pairs, numbers[rating], strict=True)):
            if not np.isfinite(score):
                given = cells[rating][row].as_py()
                raise InputError(f"{table.place(row)} has the rating {given!r:.40}. Give a number, or drop the row.")
            if not all(pair):
                raise InputError(f"{table.place(row)} lacks one of its two words. Give both, or drop the row.")
        return cls(file, pairs, numbers[rating].tolist())


def _rating(file: str, numeric: Sequence[str], after_words: Sequence[str]) -> str:
    if not (named := [name for name in numeric if not _UNNAMED.fullmatch(name)]):
        return next((name for name in numeric if name in after_words), numeric[-1])
    if not (likely := named if len(named) == 1 else list(filter(_RATING.search, named))):
        listed = ", ".join(named)
        raise InputError(f"{file} has several columns of numbers: {listed:.80}. Call the one with the ratings score.")
    return likely[0]
