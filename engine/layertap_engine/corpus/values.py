"""Give the input's own values Arrow types. A column whose values disagree in type becomes text, so none is lost."""

import json
from collections.abc import Sequence

import pyarrow as pa

EXACT_IN_FLOAT = 2**53
"""float64 holds every whole number up to this."""


def to_array(values: Sequence[object]) -> pa.Array:
    """Plain values and lists of them keep their type. Anything more deeply nested is written as JSON."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {str}:
        return pa.array(values, pa.string())
    plain = not any(issubclass(kind, dict | list) for kind in kinds)
    if plain or not any(isinstance(value, dict) or (isinstance(value, list) and _nests(value)) for value in values):
        try:
            if len(kinds) <= 1 or kinds == {int, float}:
                return pa.array(values)
        except (pa.ArrowException, OverflowError, TypeError):
            pass
    return _as_text(values)


def common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    if one == other:
        return one
    try:
        schemas = [pa.schema({"": kind}) for kind in (one, other)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.string()


def may_round(own: pa.DataType, kind: pa.DataType) -> bool:
    """Whether some values of the type `own` do not fit `kind`, which `common_type` gave."""
    return own != kind and kind != pa.string() and any(wide in str(own) for wide in ("int64", "decimal"))


def fits(array: pa.Array, kind: pa.DataType) -> bool:
    """Whether every value stays what it is."""
    try:
        return not may_round(array.type, kind) or bool(array.cast(kind).cast(array.type).equals(array))
    except pa.ArrowException:
        return False


def convert(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """To a type that `common_type` gave, and that the array `fits`."""
    if array.type == kind:
        return array
    return _as_text(array.to_pylist()) if kind == pa.string() else array.cast(kind, safe=False)


def _nests(values: list[object]) -> bool:
    return any(isinstance(value, list | tuple | dict) for value in values)


def _as_text(values: Sequence[object]) -> pa.Array:
    texts = (
        one if one is None or isinstance(one, str) else json.dumps(one, ensure_ascii=False, default=str)
        for one in values
    )
    return pa.array(texts, pa.string())
