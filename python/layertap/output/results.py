"""The base classes of all results, and their JSON, which is the same on standard output and in a file."""

import dataclasses
import json
from abc import ABC, abstractmethod
from typing import Any

from .notebook import to_mimebundle
from .sheet import Sheet

RESULT_FORMAT = 1


class Result(ABC):
    """A dataclass that a command returns and prints."""

    @abstractmethod
    def sheet(self) -> Sheet:
        """Describe how to show the result. This must also work for one that an earlier release saved or pickled."""

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        return to_mimebundle(self.sheet())


class SavedResult(Result):
    """A result that `report` can read back from its JSON, which names its class and its format.

    A field that is added later needs a default, so that older files still load.
    """


def to_json(result: Any) -> str:
    if isinstance(result, SavedResult):
        result = {"result": type(result).__name__, "format": RESULT_FORMAT} | _to_builtin(result)
    return json.dumps(result, default=_to_builtin, allow_nan=False)


def _to_builtin(value: Any) -> Any:
    """Convert a dataclass, or a NumPy number. A result can hold the latter where it repeats an argument."""
    return value.item() if hasattr(value, "dtype") else dataclasses.asdict(value)
