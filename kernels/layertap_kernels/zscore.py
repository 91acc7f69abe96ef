"""Standardise stored vectors as they are read."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from layertap_kernels.arrays import Doubles, Floats, Stored
from layertap_kernels.half import as_float32, kernel_view
from layertap_kernels.jit import kernel


def zscore(values: Stored, mean: Doubles, std: Doubles, out: Floats) -> None:
    """out[:] = (values - mean) / std, computed in float64. A dimension that never varied becomes zero."""
    if values.shape != out.shape or not values.shape[1] == len(mean) == len(std):
        raise ValueError("the vectors, the statistics and the output differ in shape")
    _zscore(kernel_view(values), mean, 1 / np.where(std > 0, std, np.inf), out)


@kernel
def _zscore(values: NDArray[Any], mean: Doubles, scale: Doubles, out: Floats) -> None:
    for i in range(len(values)):
        source, row = values[i], out[i]
        for j in range(len(source)):
            row[j] = (as_float32(source[j]) - mean[j]) * scale[j]
