"""Linear CKA by streaming: ‖cov(x, y)‖² / (‖cov(x, x)‖ ‖cov(y, y)‖), in Frobenius norms (Kornblith et al. 2019)."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from layertap.analysis.spaces import Space
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.covariance import Covariance


def size_of(covariance: Covariance) -> float:
    return float(np.linalg.norm(covariance.matrix()))


def cka(crossed: float, first: float, second: float) -> float:
    """From the sizes of the three covariances."""
    return crossed**2 / (first * second) if first and second else np.nan


def sizes_on(rows: Ints, space: Space, others: Sequence[Space], tick: Callable[[float], None]) -> list[float]:
    """The size of the covariance of `space` with itself, and then with each of the `others`."""
    blocks = np.array_split(rows, -(-len(rows) // space.block_rows))
    vectors = list(map(space.reader().vectors, blocks))

    def size(partners: Iterable[Floats | None]) -> float:
        covariance = Covariance()
        for values, partner in zip(vectors, partners, strict=True):
            covariance.add(values, partner)
            tick(len(values))
        return size_of(covariance)

    return [size([None] * len(vectors)), *(size(map(other.reader().vectors, blocks)) for other in others)]
