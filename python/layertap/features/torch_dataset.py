"""The dataset that `Features.dataset` returns. Importing this needs torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from layertap_kernels.arrays import Ints
from .gather import Gatherer


class FeatureDataset(torch.utils.data.Dataset):  # type: ignore[misc]
    """It holds no open file and no list of Python objects, so workers may be forked or spawned."""

    def __init__(self, gather: Gatherer, rows: Ints, targets: NDArray[Any] | None) -> None:
        self._gather, self._rows = gather, rows
        self._targets = targets if targets is None or targets.dtype.kind != "f" else targets.astype(np.float32)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """A `DataLoader` asks for a whole batch here."""
        chosen = np.asarray(indices, np.int64)
        values = torch.from_numpy(self._gather(self._rows[chosen]))
        if self._targets is None:
            return list(values)
        return list(zip(values, torch.from_numpy(self._targets[chosen]), strict=True))
