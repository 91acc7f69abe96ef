"""Group rows by their value in a column, such as a sense label or a year."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap.features.examples import check_labels, column_of
from layertap.views.view import View
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Ints


@dataclass(frozen=True, eq=False)
class Groups:
    names: list[str]
    """The distinct values, sorted. Numbers that are stored as text are sorted as numbers."""
    numbers: Ints
    """Each row's index in `names`, or -1 if it has no value."""

    @classmethod
    def of(cls, view: View, rows: Ints, column: str, flag: str) -> Self:
        """Group the `rows` by a column. Errors blame the `flag` that named it. Null, NaN and "" count as no value."""
        values = column_of(view.whole, column, flag).take(rows)
        check_labels(values, column, flag)
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        distinct = pc.unique(values.filter(pc.invert(values.is_null(nan_is_null=True))))
        distinct = distinct.filter(pc.not_equal(distinct.cast(pa.large_string()), ""))
        if not len(distinct):
            raise InputError(f"{view.name} has no {column} for any of these rows. Check --{flag}.")
        distinct = in_order(distinct)
        numbers = np.asarray(pc.index_in(values, distinct).fill_null(-1), np.int64)
        return cls(distinct.cast(pa.large_string()).to_pylist(), numbers)

    def only(self, names: Sequence[str]) -> Self:
        """Keep these groups, in this order. The rows of any other group then have no value."""
        new_numbers = np.array([*(names.index(name) if name in names else -1 for name in self.names), -1])
        return type(self)(list(names), new_numbers[self.numbers])

    def tally(self, rows: Ints) -> dict[str, int]:
        """Count how often each value occurs in these rows, and put the commonest first."""
        counts = np.bincount(self.numbers[rows] + 1, minlength=len(self.names) + 1)[1:]
        commonest_first = np.argsort(-counts, kind="stable")
        return {self.names[group]: int(counts[group]) for group in commonest_first if counts[group]}


def in_order(values: pa.Array) -> pa.Array:
    """Sort some values. Numbers that are stored as text are sorted as numbers."""
    values = values.sort()
    with suppress(pa.ArrowException):  # the values may not be numbers
        values = values.take(pc.sort_indices(values.cast(pa.float64())))
    return values
