"""Find the rows whose columns have given values."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.errors import InputError
from layertap_kernels.arrays import Bools

Where = str | Iterable[str] | Mapping[str, object]


def matches(column: pa.ChunkedArray, name: str, wanted: object) -> Bools:
    """`wanted` is a value, a collection of values, None for a missing value, or `...` for any value."""
    if wanted is ...:
        return np.asarray(column.is_valid())
    values = list(wanted) if isinstance(wanted, Iterable) and not isinstance(wanted, str | bytes) else [wanted]
    try:
        choices = pa.array(values).cast(column.type)
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(
            f"The column {name} holds {column.type}, and {wanted!r} is not one. Check the value."
        ) from error
    return np.asarray(pc.is_in(column, choices))


def parse_where(where: Where) -> dict[str, object]:
    """Turn `COLUMN` and `COLUMN=VALUE` into keywords for `Store.select`. Values for one column are alternatives."""
    if isinstance(where, Mapping):
        return dict(where)
    values: dict[str, list[str]] = {}
    for clause in [where] if isinstance(where, str) else where:
        name, equals, value = clause.partition("=")
        values.setdefault(name, []).extend([value] if equals else [])
    return {name: alternatives or ... for name, alternatives in values.items()}
