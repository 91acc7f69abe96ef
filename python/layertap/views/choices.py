"""The types of the flags that read a store. `--help` imports this module, so it imports nothing heavy."""

from collections.abc import Iterable
from typing import Any, Literal, Self

from layertap_engine.system.errors import InputError

Transform = Any
"""One of none, zscore, center, abtt[:K], whiten[:K], drop-rogue[:K] and erase:COLUMN, or a matrix to multiply by."""
Combine = Literal["concat", "sum", "mean"]
Kind = Literal["word", "arc", "pair"]
Join = Literal["concat", "difference", "product"]
Exclude = str | int | Iterable[str | int]


class Matrix(str):
    """A matrix that was given as a transform. As a string it is a name, made from a hash of the `values`.

    Only the name is saved or pickled with a result.
    """

    values: Any

    @classmethod
    def of(cls, array: Any) -> Self:
        """Wrap a NumPy array or a torch tensor."""
        import numpy as np
        import xxhash

        values = np.array(array.detach().cpu() if hasattr(array, "detach") else array, np.float32, order="C")
        if values.ndim != 2 or not np.isfinite(values).all():
            raise InputError("The transform is an array, but no matrix of finite numbers. Give one of (width, width).")
        matrix = cls(f"matrix:{xxhash.xxh3_64_hexdigest(values.tobytes())}")
        matrix.values = values
        return matrix

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def transform_or_none(transform: Transform | None) -> str | None:
    """Return a transform as a string, or None if it asks for the raw vectors, as both None and "none" do."""
    if hasattr(transform, "shape"):
        return Matrix.of(transform)
    return None if isinstance(transform, str) and transform.strip().lower() == "none" else transform


def transform_name(transform: str | None) -> str:
    """Return the word that tables and charts use for vectors under this transform."""
    return "z-scored" if transform == "zscore" else transform_or_none(transform) or "raw"
