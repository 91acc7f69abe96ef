"""Decide which examples stay together when a store is split: those of one text, of one group, or of one stretch.

Each function numbers the rows of the examples, with the shape (examples, sides). Rows with the same number are never
divided between splits.
"""

import numpy as np
import pyarrow.compute as pc

from layertap.features.examples import Examples, check_labels, column_of
from layertap.views.compatibility import record_texts
from layertap.views.view import View
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Ints


def by_text(view: View, examples: Examples) -> Ints:
    """Group the records that have the same text. A group has the number of its first record."""
    whole = view.whole
    records = np.asarray(whole.records["record"])
    texts = record_texts(whole, records).combine_chunks()
    group_of_record = records[np.asarray(pc.index_in(texts, texts))]
    return np.asarray(group_of_record[np.searchsorted(records, whole.places[0][examples.rows])])


def by_column(view: View, examples: Examples, column: str) -> Ints:
    """Group the rows that agree in a column. Groups are numbered in the whole store, whichever rows are examples."""
    values = column_of(view.whole, column, "group-by")
    check_labels(values, column, "group-by")
    if lacking := np.count_nonzero(np.asarray(values.is_null(nan_is_null=True))[examples.rows].any(axis=1)):
        raise InputError(
            f"{lacking:,} examples of {view.name} have no {column}, so --group-by cannot place them. "
            f"Leave them out with --where {column}."
        )
    return np.asarray(pc.rank(values, tiebreaker="dense"), np.int64)[examples.rows]


def by_stretch(view: View, examples: Examples, count: int) -> Ints:
    """Cut the examples, in the store's order, into `count` stretches of about one size, which are numbered from 0.

    Cuts fall between records if those are short enough. A repeated text is cut wherever its first copy is.
    """
    texts, indices = by_text(view, examples), view.whole.places[1][examples.rows]
    are_records_short = np.unique(texts[:, 0], return_counts=True)[1].max() <= len(examples) / count
    places = texts if are_records_short else texts * (int(indices.max()) + 1) + indices
    examples_before = np.searchsorted(np.sort(places[:, 0]), places)
    return np.asarray(np.minimum(examples_before * count // len(examples), count - 1))
