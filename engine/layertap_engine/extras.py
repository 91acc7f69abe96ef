"""Import what only the `torch` extra installs."""

from importlib import import_module
from typing import Any

from layertap_engine.errors import InputError


def require(module: str, reason: str) -> Any:
    """`reason` is a sentence's first half, such as "X is a T5 model"."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        remedy = 'Install layertap\'s torch extra, or run: pip install torch "transformers>=5"'
        raise InputError(f"{reason}, which needs {error.name}. {remedy}") from error
