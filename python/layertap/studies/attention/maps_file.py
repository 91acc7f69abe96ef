"""Save the full attention maps of some records, as they come by."""

import threading
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layertap.output.files import writing
from layertap_engine.storage.locations import Location
from layertap_kernels.arrays import Floats


class MapsFile:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._lock = archive, threading.Lock()

    def add(self, record: int, tokens: Sequence[str], by_model: Sequence[Sequence[Floats]]) -> None:
        """Each model has, for each block, (heads, tokens, tokens)."""
        self.write(f"tokens_{record}", np.array(tokens))
        for prefix, maps in zip(("", "second_"), by_model, strict=False):
            self.write(f"{prefix}attention_{record}", np.stack(maps))

    def write(self, name: str, array: NDArray[Any]) -> None:
        with self._lock, self._archive.open(f"{name}.npy", "w", force_zip64=True) as file:
            np.save(file, array, allow_pickle=False)


@contextmanager
def maps_file(path: Location, layers: Sequence[int]) -> Iterator[MapsFile]:
    with writing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        (file := MapsFile(archive)).write("layers", np.array(layers))
        yield file
