"""Read Python objects: strings, lists of words, dictionaries, and the rows of tables."""

import math
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from typing import Any

import pyarrow as pa

from layertap_engine.corpus.record import TOO_DEEP, Fault, Row, check_value
from layertap_engine.system.errors import InputError

_ROWS_AT_ONCE = 1024


def read_objects(corpus: Iterable[Any]) -> Iterator[Row]:
    """Yield a row for each item, even a blank one, so that a record's number is its index in `corpus`."""
    for number, item in enumerate(_items(corpus)):
        try:
            value = _plain(item)
        except RecursionError:
            yield Fault(number, TOO_DEEP)
        else:
            yield check_value(value, number) or (number, value)


def schema_of(corpus: Any) -> pa.Schema | None:
    """Return the corpus's Arrow schema, if it is a table that has one."""
    if isinstance(corpus, pa.Table | pa.RecordBatch):
        return corpus.schema
    return getattr(getattr(corpus, "features", None), "arrow_schema", None)  # `datasets`


def _items(corpus: Any) -> Iterator[Any]:
    """Yield the corpus's items. Tables are recognised by their methods, so their libraries need not be imported."""
    if hasattr(corpus, "itertuples"):  # pandas
        yield from (dict(zip(corpus.columns, row, strict=True)) for row in corpus.itertuples(index=False, name=None))
    elif hasattr(corpus, "iter_rows"):  # Polars
        yield from corpus.iter_rows(named=True)
    elif isinstance(corpus, pa.Table | pa.RecordBatch | pa.Array | pa.ChunkedArray):
        for first in range(0, len(corpus), _ROWS_AT_ONCE):
            yield from corpus.slice(first, _ROWS_AT_ONCE).to_pylist()
    elif isinstance(corpus, Mapping):
        raise InputError(
            f"The corpus is a mapping with the keys {list(corpus)!s:.80}. Give one split, or a list of rows."
        )
    elif isinstance(corpus, PathLike):
        raise InputError(f"{corpus} is a path, and texts are expected here. To read a file, call layertap.extract.")
    elif isinstance(corpus, set | frozenset | bytes) or not isinstance(corpus, Iterable):
        raise InputError(f"The corpus is a {type(corpus).__name__}. Give a path, a table, or texts in a fixed order.")
    else:
        yield from corpus.with_format(None) if hasattr(corpus, "with_format") else corpus  # `datasets`


def _plain(value: Any) -> Any:
    """Convert a value to JSON's types, with None for every kind of missing value. Dates and the like are kept."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    missing = math.isnan(value) if isinstance(value, float) else type(value).__name__ in ("NAType", "NaTType")
    return None if missing else value
