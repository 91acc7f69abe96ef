"""The datasets that `Features.dataset` and `Store.dataset` return. Importing this needs torch."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from layertap_engine.config.choices import check_whole
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Ints
from .gather import Gatherer
from .sampler import Share
from .stream import BatchStream


class FeatureDataset(torch.utils.data.Dataset):  # type: ignore[misc]
    """A probe's examples, which can be read in any order.

    It holds no open file and no list of Python objects, so a loader's workers may be forked or spawned.
    """

    def __init__(self, gather: Gatherer, rows: Ints, targets: NDArray[Any] | None) -> None:
        self._gather, self._rows = gather, rows
        self._targets = targets if targets is None or targets.dtype.kind != "f" else targets.astype(np.float32)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Read a whole batch at once. A `DataLoader` calls this in place of `__getitem__`."""
        chosen = np.asarray(indices, np.int64)
        values = torch.from_numpy(self._gather(self._rows[chosen]))
        if self._targets is None:
            return list(values)
        return list(zip(values, torch.from_numpy(self._targets[chosen]), strict=True))


class BatchDataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """A store's rows as a stream of whole batches, so a `DataLoader` needs `batch_size=None`."""

    def __init__(self, stream: BatchStream, seed: int | None, rank: int | None, ranks: int | None) -> None:
        if rank is None and ranks is None:
            rank, ranks = _distributed_rank()
        if rank is None or ranks is None or check_whole("rank", rank, 0) >= check_whole("world_size", ranks):
            raise InputError(f"The rank is {rank}, and the world_size {ranks}. Give both, with ranks counted from 0.")
        self._stream, self._seed = stream, seed
        self._rank, self._ranks = rank, ranks
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # so that persistent workers see it change

    def set_epoch(self, epoch: int) -> None:
        """Choose a new order. Call this before each pass, on every rank."""
        self._epoch.fill_(check_whole("epoch", epoch, 0))

    def __len__(self) -> int:
        """Return the number of batches that this rank gets."""
        return self._stream.sampler.batches_per_rank(self._ranks)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if worker := torch.utils.data.get_worker_info():
            share = Share(self._rank, self._ranks, worker.id, worker.num_workers)
        else:
            share = Share(self._rank, self._ranks)
        for numbers, vectors in self._stream.batches(self._seed, int(self._epoch), share):
            batch = {"row_numbers": torch.from_numpy(numbers)}
            for layer, values in vectors.items():
                batch[self._stream.view.column(layer)] = torch.from_numpy(values)
            yield batch


def _distributed_rank() -> tuple[int, int]:
    """Return this process's rank and the world size, which are 0 and 1 outside `torch.distributed`."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1
