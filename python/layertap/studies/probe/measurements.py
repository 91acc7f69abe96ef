"""Read the numbers of an encoding model from a store: many targets at once, and the covariates of a baseline.

Each function returns a matrix with a row for each row of a whole store, and NaN where a value is missing.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from layertap.features.examples import check_labels, column_of
from layertap.features.features import class_numbers
from layertap.views.view import View
from layertap_engine.config.choices import find_name
from layertap_engine.corpus.cells import all_match, numbers_in, parse_list, trimmed_texts
from layertap_engine.corpus.readers.tables import MISSING
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Doubles
from layertap_kernels.ragged import offsets_of

_MAX_LEVELS = 200
"""A covariate of labels becomes one column for each label, up to this many."""


class ManyTargets(NamedTuple):
    names: tuple[str, ...]
    values: NDArray[np.floating[Any]]


def many_targets(view: View, target: str, task_flag: str) -> ManyTargets | None:
    """Return the targets of a list column, or of a pattern such as `voxel_*`. Returns None for a plain column."""
    columns = [*view.row_columns, *view.record_columns]
    if find_name(target, columns) or not set(target) & set("*?["):
        column = column_of(view, target, "target")
        if _spells_measurements(column, task_flag):
            column = _parsed_lists(view, target, column)
        return _from_lists(view, target, column) if pa.types.is_nested(column.type) else None
    names = [name for name in dict.fromkeys(columns) if fnmatchcase(name.casefold(), target.casefold())]
    if not names:
        raise InputError(f'No column of {view.name} matches "{target}". It has: {", ".join(columns):.400}.')
    own = [name for name in names if name in view.row_columns]
    of_rows = view.table(own) if own else {}  # reading them one by one would open each file as many times
    values = np.empty((len(names), len(view)))
    for row, name in zip(values, names, strict=True):
        column = of_rows[name].combine_chunks() if name in own else column_of(view, name, "target")
        check_labels(column, name, "target")
        row[:] = _numbers(view, name, column)
    return ManyTargets(tuple(names), values.T)


def _spells_measurements(column: pa.Array, task_flag: str) -> bool:
    """Return whether a column's texts are lists of measurements, as a CSV file has them.

    Lists of whole numbers may be sets of classes, so they count only under --task regress.
    """
    if column.type != pa.string() or task_flag == "classify":
        return False
    texts = trimmed_texts([column.unique().drop_null()])
    texts = texts.filter(~is_missing(texts))
    if not len(texts) or not all_match(texts, r"""\[[^'"]*\]"""):
        return False
    return task_flag == "regress" or bool(pc.any(pc.match_substring_regex(texts, r"\d\.")).as_py())


def _parsed_lists(view: View, target: str, column: pa.Array) -> pa.Array:
    def parsed(text: str) -> list[Any] | None:
        values = parse_list(text)
        if values is None or not all(value is None or isinstance(value, int | float) for value in values):
            raise InputError(
                f"In {view.name}, {target} holds {text!r:.40}, which is not a whole, flat list of numbers. "
                "Give each row one list, with all its numbers written out."
            )
        return values

    coded = trimmed_texts([column]).dictionary_encode()
    lists = [None if text.lower() in MISSING else parsed(text) for text in coded.dictionary.to_pylist()]
    return pa.array(lists, pa.list_(pa.float64())).take(coded.indices)


def _from_lists(view: View, target: str, column: pa.Array) -> ManyTargets:
    has_lists = hasattr(column.type, "value_type") and not pa.types.is_nested(column.type.value_type)
    if not has_lists:
        raise InputError(f'The column "{target}" holds {column.type}. Choose a --target of labels or lists of numbers.')
    lengths = np.asarray(pc.list_value_length(column).fill_null(0))
    sizes = np.unique(lengths[lengths > 0])
    if len(sizes) != 1:
        found = f"lists of {sizes[0]} and of {sizes[-1]} values" if len(sizes) else "no values"
        raise InputError(f'In {view.name}, "{target}" has {found}. Give each row one number for each target.')
    flat = column.flatten()
    numbers = np.asarray(flat) if flat.type == pa.float32() else _numbers(view, target, flat)
    values = np.full((len(column), sizes[0]), np.nan, numbers.dtype)
    values[lengths > 0] = numbers.reshape(-1, sizes[0])
    return ManyTargets(tuple(f"{target}[{number}]" for number in range(sizes[0])), values)


def _numbers(view: View, name: str, column: pa.Array) -> Doubles:
    """Return a column as numbers. A cell that is neither a number nor missing is refused."""
    if pa.types.is_boolean(column.type):
        column = column.cast(pa.int8())
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return numbers_in([column])
    texts = trimmed_texts([column]).fill_null("")
    numbers = numbers_in([texts])
    if (is_bad := np.isnan(numbers) & ~is_missing(texts)).any():
        value = texts[int(is_bad.argmax())].as_py()
        raise InputError(
            f"In {view.name}, {name} holds {value!r:.40}, which is not plainly a number. "
            "Write it without thousands separators, or leave the cell empty."
        )
    return numbers


def is_missing(texts: pa.Array) -> NDArray[np.bool_]:
    """Mark the texts that stand in for a number, such as NA."""
    return np.asarray(pc.is_in(pc.utf8_lower(texts), pa.array(MISSING, texts.type)))


def covariates(views: Sequence[View], names: Sequence[str], spillover: int) -> list[Doubles]:
    """Return each store's covariates, followed by those of the `spillover` rows that precede each row in its record."""
    together = np.column_stack([_covariate(views, name) for name in names])
    matrices = []
    for view, own in zip(views, np.split(together, offsets_of(list(map(len, views)))[1:-1]), strict=True):
        records, indices = view.places
        earlier = (view.find_rows(records, indices - back) for back in range(1, spillover + 1))
        matrices.append(np.hstack([own, *(np.where(rows[:, None] < 0, np.nan, own[rows]) for rows in earlier)]))
    return matrices


def _covariate(views: Sequence[View], name: str) -> Doubles:
    """Return one covariate for the rows of all the stores. Labels become a column of ones and zeros each."""
    first = views[0]
    is_column = find_name(name, [*first.row_columns, *first.record_columns])
    if not is_column and (counted := find_name(name, ["length", "frequency"])):
        texts = trimmed_texts([view.table(["text"])["text"].combine_chunks() for view in views])
        return np.asarray(pc.utf8_length(texts), np.float64) if counted == "length" else _log_frequencies(views, texts)

    columns = [column_of(view, name, "covariates", ["length", "frequency"]) for view in views]
    for column in columns:
        check_labels(column, name, "covariates")
    texts = trimmed_texts(columns).fill_null("")
    if np.isfinite(numbers_in([texts])).sum() >= np.count_nonzero(~is_missing(texts)) / 2:
        return np.concatenate([_numbers(view, name, column) for view, column in zip(views, columns, strict=True)])
    levels, codes = class_numbers(texts)
    if len(levels) > _MAX_LEVELS:
        raise InputError(
            f"The covariate {name} has {len(levels):,} different labels, and the limit is {_MAX_LEVELS}. Group them."
        )
    return np.where(np.asarray(pc.equal(texts, ""))[:, None], np.nan, codes[:, None] == np.arange(len(levels)))


def _log_frequencies(views: Sequence[View], texts: pa.Array) -> Doubles:
    """Return log₂ of how often each row's word occurs in the stores, whatever its case and its punctuation."""
    for view in views:
        reading = view.contents.manifest.reading
        if view.options.unit not in ("word", "token") or reading.words or reading.max_per_word or reading.where:
            raise InputError(
                f"{view.name} does not have a row for every word, so frequency cannot be counted in it. "
                "Add a column of frequencies with `layertap label`."
            )
    bare = pc.replace_substring_regex(texts, r"^[^\pL\pN]+|[^\pL\pM\pN]+$", "")
    _, words = class_numbers(pc.utf8_lower(pc.if_else(pc.equal(bare, ""), texts, bare)))
    return np.asarray(np.log2(np.bincount(words))[words])
