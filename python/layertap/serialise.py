"""A result as JSON, the same on standard output and in a file."""

import dataclasses
import json
from typing import Any


def to_json(result: Any) -> str:
    return json.dumps(result, default=dataclasses.asdict, allow_nan=False)
