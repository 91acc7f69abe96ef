"""A result as JSON, the same on standard output and in a file."""

import dataclasses
import json
from typing import Any

from .notebook import Shown

RESULT_FORMAT = 1


class Saved(Shown):
    """A result that `report` reads back. Its JSON names its class and format. A new field needs a default."""


def to_json(result: Any) -> str:
    if isinstance(result, Saved):
        result = {"result": type(result).__name__, "format": RESULT_FORMAT} | _plain(result)
    return json.dumps(result, default=_plain, allow_nan=False)


def _plain(value: Any) -> Any:
    """An argument that is echoed in a result may be one of NumPy's numbers."""
    return value.item() if hasattr(value, "dtype") else dataclasses.asdict(value)
