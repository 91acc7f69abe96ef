"""The values of the flags that read a store."""

from collections.abc import Iterable
from typing import Any, Literal, Self

from layertap_engine.system.errors import InputError

Transform = Any
"""none, zscore, center, abtt[:K], whiten[:K], drop-rogue[:K], erase:COLUMN, or a square matrix to multiply by."""
Combine = Literal["concat", "sum", "mean"]
Kind = Literal["word", "arc", "pair"]
Join = Literal["concat", "difference", "product"]
Exclude = str | int | Iterable[str | int]


class Matrix(str):
    """A matrix goes by a name that is made from its values. That alone is saved with a result."""

    values: Any

    @classmethod
    def of(cls, array: Any) -> Self:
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


def unless_none(transform: Transform | None) -> str | None:
    """Its name. `none` asks for the raw vectors."""
    if hasattr(transform, "shape"):
        return Matrix.of(transform)
    return None if isinstance(transform, str) and transform.strip().lower() == "none" else transform


def transform_name(transform: str | None) -> str:
    """What to call the vectors."""
    return "z-scored" if transform == "zscore" else unless_none(transform) or "raw"
