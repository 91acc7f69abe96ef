"""The affine transforms, such as z-scoring and whitening, that are applied to stored vectors as they are read."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Doubles, Floats, Stored
from .half import as_float32, kernel_view
from .jit import kernel


@dataclass(frozen=True, eq=False)
class Affine:
    """A transform of vectors, in up to three steps.

    1. y = (x - shift) * scale, computed in float64.
    2. The `removed` directions are projected out of y, or y is multiplied by `matrix`.
    3. `offset` is added.
    """

    shift: Doubles
    scale: Doubles
    removed: Floats | None = None
    """The directions to project out, as orthonormal rows."""
    matrix: Floats | None = None
    offset: Floats | None = None
    """It is given only together with `matrix`."""

    @property
    def mixes(self) -> bool:
        """Whether an output dimension depends on other input dimensions than its own."""
        return self.removed is not None or self.matrix is not None

    def apply(self, values: Stored, out: Floats) -> None:
        """Write the transformed `values` to `out`, which may be the same array."""
        if values.shape != out.shape or not values.shape[1] == len(self.shift) == len(self.scale):
            raise ValueError("the vectors, the statistics and the output differ in shape")
        _rescale(kernel_view(values), self.shift, self.scale, out)
        self._project(out)
        if self.offset is not None:
            out += self.offset

    def carry(self, covariance: Doubles) -> Doubles:
        """Return the covariance of the outputs, given the covariance of the inputs."""
        return self._project(self._project(covariance * np.outer(self.scale, self.scale)).T)

    def _project(self, rows: NDArray[Any]) -> NDArray[Any]:
        if self.removed is not None:
            rows -= rows @ self.removed.T @ self.removed
        if self.matrix is not None:
            rows[:] = rows @ self.matrix
        return rows


@kernel
def _rescale(values: NDArray[Any], shift: Doubles, scale: Doubles, out: Floats) -> None:
    for i in range(len(values)):
        source, row = values[i], out[i]
        for j in range(len(source)):
            row[j] = (as_float32(source[j]) - shift[j]) * scale[j]
