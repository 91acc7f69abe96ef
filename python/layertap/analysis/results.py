"""What the results of several studies have in common."""

import math
from dataclasses import dataclass
from typing import SupportsFloat

Interval = tuple[float, float]
"""A 95% confidence interval, from resampling the tested records. It does not cover the randomness of training."""

NEAR_ISOTROPIC = 0.005
"""Below this anisotropy, a dimension's share of it means little, and tables leave the share out."""


@dataclass(frozen=True)
class Sizes:
    """The number of examples in each split."""

    train: int
    dev: int
    test: int


def describe_splits(sizes: Sizes, folds: int = 1) -> str:
    parts = [f"{sizes.train:,} train", f"{sizes.dev:,} dev"][: 2 if sizes.dev else 1]
    if folds > 1:
        return f"{sizes.test:,} tested in {folds} folds, each with about {' and '.join(parts)}"
    return f"{', '.join(parts)}, {sizes.test:,} test"


@dataclass(frozen=True)
class CodeLength:
    """The cost of sending the training labels to someone who has the vectors, and trains as the labels arrive."""

    bits: float
    compression: float
    """The cost of a uniform code, divided by `bits`."""


def finite(value: SupportsFloat) -> float | None:
    """Return the value as a float, or None if it is NaN or infinite, which JSON cannot hold."""
    return float(value) if math.isfinite(value) else None
