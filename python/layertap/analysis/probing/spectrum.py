"""The principal axes of a probe's features, by which its steps are preconditioned."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from layertap.features.gather import WINDOW_BYTES, shuffled_windows
from layertap_kernels.arrays import Floats
from .inputs import Vectors

_SAMPLE, _WIDEST = 8192, 2048
"""No matrix wider than this is decomposed."""


@dataclass(frozen=True, eq=False)
class Spectrum:
    axes: Floats
    """(count, width), the weakest first."""
    variances: Floats

    @classmethod
    def of(cls, inputs: Vectors, chance: np.random.Generator) -> Self:
        """From a sample of the centred `inputs`. It keeps one axis for every two rows: it could not measure more."""
        size = min(_SAMPLE if inputs.width <= _WIDEST else _WIDEST, WINDOW_BYTES // (4 * inputs.width))
        sample = inputs.read(next(shuffled_windows(len(inputs), inputs.width, 1, chance))[:size])
        is_tall = len(sample) >= inputs.width
        squares, axes = np.linalg.eigh(sample.T @ sample if is_tall else sample @ sample.T)
        count = max(1, len(sample) // 2)
        squares, axes = np.maximum(squares[-count:], 1e-6 * max(squares[-1], 1)), axes[:, -count:]
        return cls(np.ascontiguousarray(axes.T if is_tall else (axes / squares**0.5).T @ sample), squares / len(sample))

    def solve(self, slopes: Floats, scales: Floats, shifts: Floats) -> Floats:
        """For each class, (scale * covariance + shift)⁻¹ slope.

        Axes that the shifts dwarf are passed over. Off the others, the variance counts as that of their weakest.
        """
        first = min(np.searchsorted(self.variances, np.min(shifts / scales) / 8), len(self.variances) - 1)
        axes, inverses = self.axes[first:], 1 / (scales[:, None] * self.variances[first:] + shifts[:, None])
        return np.asarray(slopes * inverses[:, :1] + (slopes @ axes.T * (inverses - inverses[:, :1])) @ axes)
