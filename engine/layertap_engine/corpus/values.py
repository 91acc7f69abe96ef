"""Put values into Arrow arrays, and pass Arrow's strings to kernels and back.

A column whose values disagree in type becomes text, so that no value is lost or changed.
"""

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from layertap_kernels.arrays import Bools, Bytes, Ints
from layertap_kernels.ragged import lengths_of

EXACT_IN_FLOAT = 2**53
"""float64 holds every whole number up to this."""
_LARGEST_OFFSET = 2**31 - 1


def to_array(values: Sequence[object]) -> pa.Array:
    """Return the values as an array. Plain values and flat lists keep their type, and others become JSON text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {str}:
        return pa.array(values, pa.string())
    plain = not any(issubclass(kind, dict | list) for kind in kinds)
    if plain or not any(isinstance(value, dict) or (isinstance(value, list) and _is_nested(value)) for value in values):
        try:
            if len(kinds) <= 1 or kinds == {int, float}:
                return pa.array(values)
        except (pa.ArrowException, OverflowError, TypeError):
            pass
    return _as_text(values)


def common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Return a type that holds values of both types, which is text if there is no other."""
    if one == other:
        return one
    try:
        schemas = [pa.schema({"": kind}) for kind in (one, other)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.string()


def may_round(narrow: pa.DataType, kind: pa.DataType) -> bool:
    """Return whether converting from `narrow` to `kind`, which `common_type` gave, could change some value."""
    return narrow != kind and kind != pa.string() and any(wide in str(narrow) for wide in ("int64", "decimal"))


def fits(array: pa.Array, kind: pa.DataType) -> bool:
    """Return whether converting the array to `kind` leaves every value as it is."""
    try:
        return not may_round(array.type, kind) or bool(array.cast(kind).cast(array.type).equals(array))
    except pa.ArrowException:
        return False


def convert(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Convert the array to a type that `common_type` gave, and that the array `fits`."""
    if array.type == kind:
        return array
    return _as_text(array.to_pylist()) if kind == pa.string() else array.cast(kind, safe=False)


def _is_nested(values: list[object]) -> bool:
    return any(isinstance(value, list | tuple | dict) for value in values)


def _as_text(values: Sequence[object]) -> pa.Array:
    texts = (
        one if one is None or isinstance(one, str) else json.dumps(one, ensure_ascii=False, default=str)
        for one in values
    )
    return pa.array(texts, pa.string())


def utf8_of(texts: pa.Array) -> tuple[Bytes, Ints]:
    """Return the texts' bytes, end to end and read-only, and their offsets, without making Python strings.

    No text may be null.
    """
    _, bounds, data = texts.buffers()
    offsets = np.frombuffer(bounds or bytes(4), np.int32)[texts.offset : texts.offset + len(texts) + 1].astype(np.int64)
    view = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    view.flags.writeable = False  # Otherwise each kernel would be compiled for writable arrays too.
    return view, offsets - offsets[0]


def code_point_counts(texts: pa.Array) -> Ints:
    """Return each text's length in code points. No text may be null."""
    data, offsets = utf8_of(texts)
    continuations = (data.view(np.int8) < -0x40).nonzero()[0]  # these bytes are 0x80 to 0xBF, and start no code point
    return lengths_of(offsets - continuations.searchsorted(offsets))


def strings_of(data: Bytes, offsets: Ints, valid: Bools | None = None) -> pa.Array:
    """Return an Arrow array over these bytes, without copying them. This is the inverse of `utf8_of`."""
    bitmap = None if valid is None or valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    bounds = pa.py_buffer(narrow_offsets(offsets))
    return pa.StringArray.from_buffers(len(offsets) - 1, bounds, pa.py_buffer(data), bitmap)


def narrow_offsets(offsets: Ints) -> NDArray[np.int32]:
    """Return ascending offsets in the 32 bits that Arrow's strings and lists have for them."""
    if offsets[-1] > _LARGEST_OFFSET:
        raise pa.ArrowInvalid(f"The offset {offsets[-1]} does not fit in 32 bits.")
    return offsets.astype(np.int32)


def integers_of(values: NDArray[np.integer], kind: pa.DataType) -> pa.Array:
    """Return an Arrow array of integers that are known to fit the type `kind`.

    `pa.array` would check them with a cast, which takes several times as long for a few values.
    """
    narrowed = values.astype(f"i{kind.byte_width}")
    return pa.Array.from_buffers(kind, len(narrowed), [None, pa.py_buffer(narrowed)], 0)
