"""Read `--words` and `--where`, and find the rows whose columns have given values."""

import os
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.config.choices import PathLike, Where, as_list, find_name, split_where
from layertap_engine.corpus.cells import FEATURE_COLUMNS, has_features, has_value, value_of
from layertap_engine.corpus.readers.source import Source
from layertap_engine.corpus.record import Fault
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Bools


def matches(column: pa.Array | pa.ChunkedArray, name: str, wanted: object) -> Bools:
    """Return which cells of a column match what is `wanted`.

    That is a value, a collection of values, None for a missing value, or `...` for any value.
    """
    if wanted is ...:
        return np.asarray(column.is_valid())
    try:
        choices = pa.array(as_list(wanted)).cast(column.type)
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(
            f"The column {name} holds {column.type}, and {wanted!r} is not one. Check the value."
        ) from error
    if pa.types.is_string(column.type) and find_name(name.partition(".")[0], FEATURE_COLUMNS):
        # A cell such as "Number=Plur|Person=3" also matches if it has the wanted features among others.
        has = has_value if "." in name else has_features
        values = choices.drop_null().to_pylist()
        cells = [cell for cell in column.unique().to_pylist() if any(has(cell, value) for value in values)]
        choices = pa.concat_arrays([choices, pa.array(cells, pa.string())])
    return np.asarray(pc.is_in(column, choices))


def feature_values(cells: pa.Array, feature: str) -> pa.Array:
    """Return one feature's value in each cell, or null where the cell lacks the feature."""
    coded = cells.dictionary_encode()
    return pa.array([value_of(cell, feature) for cell in coded.dictionary.to_pylist()], pa.string()).take(coded.indices)


def parse_where(where: Where) -> dict[str, object]:
    """Turn `COLUMN` and `COLUMN=VALUE` into keywords for `Store.select`. Values for one column are alternatives."""
    if isinstance(where, Mapping):
        return dict(where)
    return {name: alternatives or ... for name, alternatives in split_where(as_list(where or ())).items()}


def where_clauses(where: Where) -> tuple[str, ...]:
    """Turn any form of --where into the sorted `COLUMN` and `COLUMN=VALUE` clauses that extraction records."""
    clauses = set()
    for name, wanted in parse_where(where).items():
        if wanted is ...:
            clauses.add(name)
        elif None in (values := as_list(wanted)) or not values:
            raise InputError(f"Extraction cannot keep the rows that lack {name}. Use Store.select afterwards.")
        else:
            clauses.update(f"{name}={value}" for value in values)
    return tuple(sorted(clauses))


def words_in_order(words: PathLike | Iterable[str] | None, word: str | Iterable[str] = ()) -> tuple[str, ...]:
    """Return the distinct words of --words and then of --word, in the order given.

    --words is a list, a string such as `mouse,bank`, or a file with one word on each line, as `@FILE` or a path.
    """
    if single := as_list(word):
        return words_in_order([*words_in_order(words), *single])
    if words is None:
        return ()
    if isinstance(words, os.PathLike) or (isinstance(words, str) and words.startswith("@")):
        words = _read_words(os.fspath(words).removeprefix("@"))
    elif isinstance(words, str):
        words = words.split(",")
    stripped = (str(word).strip() for word in words)
    if not (found := tuple(dict.fromkeys(filter(None, stripped)))):
        raise InputError("--words names no word. Write mouse,bank or @FILE, or leave it out.")
    return found


def _read_words(path: str) -> list[str]:
    words = []
    for number, line in Source.named(path).filled_lines():
        if isinstance(line, Fault):
            raise InputError(f"{path}, line {number} is not UTF-8 text. Save the list of words as UTF-8.")
        words.append(line)
    return words
