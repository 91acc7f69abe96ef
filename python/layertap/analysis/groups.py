"""A column's values for some rows, as numbered groups."""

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
    """In the order of the values. Numbers that are stored as text are in the order of the numbers."""
    numbers: Ints
    """Each row's place in `names`, or -1 if it has no value."""

    @classmethod
    def of(cls, view: View, rows: Ints, column: str, flag: str) -> Self:
        values = column_of(view.whole, column, flag).take(rows)
        check_labels(values, column, flag)
        values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
        distinct = pc.unique(values.filter(pc.invert(values.is_null(nan_is_null=True))))
        distinct = distinct.filter(pc.not_equal(distinct.cast(pa.large_string()), ""))
        if not len(distinct):
            raise InputError(f"{view.name} has no {column} for any of these rows. Check --{flag}.")
        distinct = distinct.sort()
        with suppress(pa.ArrowException):
            distinct = distinct.take(pc.sort_indices(distinct.cast(pa.float64())))
        numbers = np.asarray(pc.index_in(values, distinct).fill_null(-1), np.int64)
        return cls(distinct.cast(pa.large_string()).to_pylist(), numbers)

    def tally(self, rows: Ints) -> dict[str, int]:
        """How often each value occurs in these rows, the commonest first."""
        counts = np.bincount(self.numbers[rows] + 1, minlength=len(self.names) + 1)[1:]
        return {self.names[at]: int(counts[at]) for at in np.argsort(-counts, kind="stable") if counts[at]}
