"""Which rows a view has, at a bit for each."""

from collections.abc import Iterable
from typing import Self

import numpy as np

from layertap_kernels.arrays import Bools
from layertap_kernels.ragged import offsets_of


class RowMask:
    def __init__(self, by_part: Iterable[Bools]) -> None:
        self._parts = [(np.packbits(mask), len(mask), int(np.count_nonzero(mask))) for mask in by_part]
        self.counts = [count for _, _, count in self._parts]
        """Of the chosen rows in each part."""

    @classmethod
    def of(cls, mask: Bools, sizes: list[int]) -> Self:
        return cls(np.split(mask, offsets_of(sizes)[1:-1]))

    def __getitem__(self, part: int) -> Bools:
        bits, size, _ = self._parts[part]
        return np.unpackbits(bits, count=size).view(bool)
