"""Divide a store's rows into periods by a column, one part at a time."""

import math
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap.features.examples import check_labels, find_labels
from layertap.views.view import View
from layertap_engine.corpus.readers.tables import MISSING
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Ints
from .groups import in_order

_NUMBER = re.compile(r"-?\d+(\.\d*)?(e[+-]?\d+)?")
_DATE = re.compile(r"(\d{4})[-/](0[1-9]|1[0-2])(?:[-/]([0-3]\d)(?:[T ].*)?)?")

_Time = tuple[float, int, int]
"""A year, a month and a day. A number stands for a year."""


@dataclass(frozen=True, eq=False)
class Periods:
    view: View
    column: str
    names: list[str]
    """The periods that the view's rows have, in order."""
    numbers: dict[str, int]
    """The index in `names` of each of the column's values, as text."""

    @classmethod
    def of(cls, view: View, column: str) -> Self:
        """Make a period of each value that the view's rows have in the column."""
        codes: dict[str, int] = {}
        in_view: set[int] = set()
        by_part = encode_column(view, column, "by", lambda value: codes.setdefault(value, len(codes)))
        for part, found in enumerate(by_part):
            in_view.update(np.unique(found[view.mask_of(part)]).tolist())
        values = [value for value, code in codes.items() if code in in_view]
        if not values:
            raise InputError(f"{view.name} has no {column} for any of these rows. Check --by and --where.")
        return cls._of_values(view, column, values)

    @classmethod
    def _of_values(cls, view: View, column: str, values: Sequence[str]) -> Self:
        names = in_order(pa.array(values, pa.large_string())).to_pylist()
        return cls(view, column, names, {name: number for number, name in enumerate(names)})

    def without_missing(self) -> Self:
        """Leave out a text such as NA if the other values are numbers or dates. Among names, it may be a name."""
        missing = [name for name in self.names if name.strip().lower() in MISSING]
        present = [name for name in self.names if name not in missing]
        if present and all(map(_parse_time, present)):
            return self._of_values(self.view, self.column, present)
        if missing:
            log.warning(
                '"%s" counts as a value of %s. If it marks a missing one, leave it out with --where.',
                missing[0],
                self.column,
            )
        return self

    def binned(self, years: int) -> Self:
        """Merge the periods into spans of so many `years`, each of which begins at a multiple of that number."""
        starts = [years * math.floor(year / years) for year, _, _ in self._times("--bin")]
        return self._merged(starts, lambda start: str(start) if years == 1 else f"{start}-{start + years - 1}")

    def cut(self, cuts: Sequence[str]) -> Self:
        """Merge the periods, so that a new one begins at each of the `cuts`."""
        times = [time for cut in cuts if (time := _parse_time(cut))]
        if not times or len(times) < len(cuts) or times != sorted(set(times)):
            raise InputError(f'--cuts is "{",".join(cuts)}". Give rising numbers or dates, as in 1900,1950-07-01.')
        names = [f"before {cuts[0]}", *(f"{start} until {stop}" for start, stop in pairwise(cuts)), f"from {cuts[-1]}"]
        return self._merged([bisect_right(times, time) for time in self._times("--cuts")], names.__getitem__)

    def by_part(self) -> Iterator[Ints]:
        """Yield each row's period, or -1 if it has none, for each part of the whole store."""
        return encode_column(self.view, self.column, "by", lambda value: self.numbers.get(value, -1))

    def _times(self, flag: str) -> Iterator[_Time]:
        for name in self.names:
            if not (time := _parse_time(name)):
                raise InputError(
                    f'{self.column} holds "{name:.40}", and {flag} needs numbers or dates such as 1950-07-01. '
                    "Leave those rows out with --where, or add a column of years with `layertap label`."
                )
            yield time

    def _merged(self, keys: Sequence[int], name_of: Callable[[int], str]) -> Self:
        """Merge the periods that have the same key, and put them in the order of their keys."""
        distinct, merged = np.unique(keys, return_inverse=True)
        numbers = {value: int(merged[number]) for value, number in self.numbers.items()}
        return type(self)(self.view, self.column, [name_of(key) for key in distinct.tolist()], numbers)


def encode_column(view: View, column: str, flag: str, code: Callable[[str], int]) -> Iterator[Ints]:
    """Yield the `code` of each row's value in a column, for each part of the whole store.

    Null, NaN and "" get -1. Errors blame the `flag` that named the column.
    """
    name, of_records = find_labels(view, column, flag)

    def encode(values: pa.Array) -> Ints:
        check_labels(values, column, flag)
        return encode_values(values, code)

    return view.map_column(name, encode, of_records=of_records)


def encode_values(values: pa.Array, code: Callable[[str], int]) -> Ints:
    """Return the `code` of each value as text, calling it once for each distinct one. Null, NaN and "" get -1."""
    encoded = pc.if_else(values.is_null(nan_is_null=True), "", values.cast(pa.large_string())).dictionary_encode()
    codes = np.array([code(text) if text else -1 for text in encoded.dictionary.to_pylist()], np.int64)
    return codes.take(np.asarray(encoded.indices))


def _parse_time(text: str) -> _Time | None:
    """Read a number, or a date that begins with its year. A month or a day that is left out is the first."""
    if date := _DATE.fullmatch(text.strip()):
        return int(date[1]), int(date[2]), int(date[3] or 1)
    if _NUMBER.fullmatch(text.strip()) and math.isfinite(number := float(text)):
        return number, 1, 1
    return None
