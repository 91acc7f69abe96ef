"""Name the classes that `datasets` stores as numbers."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from .rows import Row


def with_class_names(rows: Iterator[Row], schema: pa.Schema | None, *, in_place: bool = False) -> Iterator[Row]:
    """In place of the numbers, or else beside them: `tags` then gets a `tags_name`."""
    classes = _classes(schema) if schema else {}
    for row in rows:
        if isinstance(row, tuple):
            for column, names in classes.items():
                if column in row[1] and (in_place or f"{column}_name" not in row[1]):
                    row[1][column if in_place else f"{column}_name"] = _named(row[1][column], names)
        yield row


def _classes(schema: pa.Schema) -> dict[str, list[str]]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        found = {column: _names(feature) for column, feature in features.items()}
    except (TypeError, LookupError, ValueError, AttributeError, RecursionError):  # another program wrote it
        return {}
    return {column: names for column, names in found.items() if names}


def _names(feature: Any) -> list[str]:
    """Of a `ClassLabel`, or of a list of them."""
    if isinstance(feature, list):
        return _names(feature[0])
    if feature.get("_type") == "ClassLabel":
        return list(map(str, feature["names"]))
    return _names(feature["feature"]) if "_type" in feature and "feature" in feature else []


def _named(value: Any, names: list[str]) -> Any:
    """-1 stands for no label."""
    if isinstance(value, list):
        return [_named(one, names) for one in value]
    if isinstance(value, int) and value < len(names):
        return names[value] if value >= 0 else None
    return value
