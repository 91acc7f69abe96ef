"""The values of the flags that read a store."""

from collections.abc import Iterable
from typing import Literal

Transform = str
"""none, zscore, center, abtt[:K], whiten[:K] or drop-rogue[:K]."""
Combine = Literal["concat", "sum", "mean"]
Kind = Literal["word", "arc", "pair"]
Join = Literal["concat", "difference", "product"]
Exclude = str | int | Iterable[str | int]


def unless_none(transform: Transform | None) -> Transform | None:
    """`none` asks for the raw vectors."""
    return None if isinstance(transform, str) and transform.strip().lower() == "none" else transform


def transform_name(transform: Transform | None) -> str:
    """What to call the vectors."""
    return "z-scored" if transform == "zscore" else unless_none(transform) or "raw"
