"""Transform stored vectors as they are read."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Doubles, Floats, Stored
from .half import as_float32, kernel_view
from .jit import kernel


@dataclass(frozen=True, eq=False)
class Affine:
    """y = (x - shift) * scale, in float64. Then y loses its `removed` directions, or is multiplied by `matrix`.

    Last, it gains its `offset`.
    """

    shift: Doubles
    scale: Doubles
    removed: Floats | None = None
    """Orthonormal rows."""
    matrix: Floats | None = None
    offset: Floats | None = None
    """Only beside a matrix."""

    @property
    def mixes(self) -> bool:
        """Whether an output depends on more than its own dimension."""
        return self.removed is not None or self.matrix is not None

    def apply(self, values: Stored, out: Floats) -> None:
        """`out` may be `values`."""
        if values.shape != out.shape or not values.shape[1] == len(self.shift) == len(self.scale):
            raise ValueError("the vectors, the statistics and the output differ in shape")
        _rescale(kernel_view(values), self.shift, self.scale, out)
        self._mix(out)
        if self.offset is not None:
            out += self.offset

    def carry(self, covariance: Doubles) -> Doubles:
        """The covariance of the outputs, given that of the inputs."""
        return self._mix(self._mix(covariance * np.outer(self.scale, self.scale)).T)

    def _mix(self, rows: NDArray[Any]) -> NDArray[Any]:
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
