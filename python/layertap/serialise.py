"""A result as JSON, the same on standard output and in a file."""

import dataclasses
import json
from typing import Any


def to_json(result: Any) -> str:
    return json.dumps(result, default=_plain, allow_nan=False)


def _plain(value: Any) -> Any:
    """An argument that is echoed in a result may be one of NumPy's numbers."""
    return value.item() if hasattr(value, "dtype") else dataclasses.asdict(value)
