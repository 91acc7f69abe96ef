"""Named arrays in one file that is written a piece at a time, and mapped so that processes share it.

Each array starts on a cache line. A JSON index follows the last, and the file ends with the index's length.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layertap_engine.system.publish import publishing
from layertap_kernels.buffers import CACHE_LINE


def write_arrays(path: Path, arrays: Iterable[tuple[str, NDArray[Any]]]) -> None:
    index = {}
    with publishing(path) as draft, draft.open("wb") as file:
        for name, array in arrays:
            file.write(bytes(-file.tell() % CACHE_LINE))
            index[name] = array.shape, array.dtype.str, file.tell()
            file.write(np.ascontiguousarray(array).data)
        length = file.write(json.dumps(index).encode())
        file.write(length.to_bytes(8))


def map_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Read-only views."""
    memory = np.memmap(path, np.uint8, "r")
    length = int.from_bytes(memory[-8:].tobytes())
    index = json.loads(memory[-8 - length : -8].tobytes())
    return {name: np.ndarray(shape, dtype, memory, offset) for name, (shape, dtype, offset) in index.items()}
