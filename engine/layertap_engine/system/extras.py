"""Import what only an extra installs."""

from importlib import import_module
from typing import Any

from .errors import InputError

_PACKAGES = {
    "torch": '"torch>=2.11" "transformers>=5" rouge-score',
    "plot": "matplotlib plotly",
    "hdf5": "h5py",
    "ray": "ray",
    "pandas": "pandas",
}


def require(module: str, reason: str, extra: str = "torch") -> Any:
    """`reason` is a sentence's first half, such as "X is a T5 model"."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        remedy = f"Install layertap's {extra} extra, or run: pip install {_PACKAGES[extra]}"
        raise InputError(f"{reason}, which needs {error.name}. {remedy}") from error
