"""Names for the array types that kernels take and return."""

import numpy as np
from numpy.typing import NDArray

Bools = NDArray[np.bool_]
Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Stored = NDArray[np.float16 | np.float32]
"""Vectors in either storage type."""
Bytes = NDArray[np.uint8]
