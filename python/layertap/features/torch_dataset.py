"""The datasets that `Features.dataset` and `Store.dataset` return. Importing this needs torch."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from layertap.views.view import Scaling, View
from layertap_engine.config.choices import check_whole
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Ints
from .gather import Gatherer
from .shuffle import Epoch, Share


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


class BatchDataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """It gives whole batches, so a `DataLoader` needs `batch_size=None`."""

    def __init__(
        self,
        view: View,
        layers: Sequence[int],
        scaling: Scaling,
        size: int,
        seed: int | None,
        rank: int | None,
        ranks: int | None,
    ) -> None:
        self._view, self._layers, self._scaling, self._size, self._seed = view, layers, scaling, size, seed
        if rank is None and ranks is None:
            group = torch.distributed
            rank, ranks = (
                (group.get_rank(), group.get_world_size())
                if group.is_available() and group.is_initialized()
                else (0, 1)
            )
        if rank is None or ranks is None or check_whole("rank", rank, 0) >= check_whole("world_size", ranks):
            raise InputError(f"The rank is {rank}, and the world_size {ranks}. Give both, with ranks counted from 0.")
        self._rank, self._ranks = rank, ranks
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # so that persistent workers see it change

    def set_epoch(self, epoch: int) -> None:
        """Call this before each pass, on every rank, for a new order."""
        self._epoch.fill_(check_whole("epoch", epoch, 0))

    def __len__(self) -> int:
        """In batches, for this rank."""
        return self._pass().batches_per_rank(self._ranks)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = torch.utils.data.get_worker_info()
        share = Share(self._rank, self._ranks, *((worker.id, worker.num_workers) if worker else ()))
        for numbers, vectors in self._pass().batches(share):
            arrays = {"row_numbers": numbers} | {self._view.column(layer): own for layer, own in vectors.items()}
            yield {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _pass(self) -> Epoch:
        seed = None if self._seed is None else (self._seed, int(self._epoch))
        return Epoch(self._view, self._layers, self._scaling, self._size, seed)
