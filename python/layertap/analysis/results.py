"""What the results of several studies have in common."""

import math
from dataclasses import dataclass
from typing import SupportsFloat

Interval = tuple[float, float]
"""95%, from resampling the tested records. It does not cover the luck of training."""


@dataclass(frozen=True)
class Sizes:
    train: int
    dev: int
    test: int


@dataclass(frozen=True)
class CodeLength:
    """The cost of sending the training labels to someone who has the vectors, and trains as the labels arrive."""

    bits: float
    compression: float
    """The cost of a uniform code, over `bits`."""


def finite(value: SupportsFloat) -> float | None:
    return float(value) if math.isfinite(value) else None
