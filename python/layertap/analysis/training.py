"""Choose the device and make the batches, for the studies that train with torch."""

import numpy as np

from layertap_engine.system.errors import InputError, log
from layertap_engine.system.gpus import device_kind, parse_device, require_cuda_torch
from layertap_kernels.arrays import Ints

_BATCHES_SORTED_TOGETHER = 20


def torch_device(device: str) -> str:
    """Return torch's name for `--device`. If torch cannot use the GPU, `auto` falls back to the CPU."""
    gpus = parse_device(device)
    if not gpus:
        return "cpu"
    try:
        require_cuda_torch("This is to train on a GPU")
    except InputError as error:
        if device_kind(device) != "auto":
            raise
        log.warning("There is a GPU, but this runs on the CPU. %s", error)
        return "cpu"
    return f"cuda:{gpus[0]}"


def length_batches(lengths: Ints, size: int, rng: np.random.Generator | None = None) -> list[Ints]:
    """Divide the examples' indices into batches of similar length, which need little padding.

    With an `rng`, each call makes different batches and returns them in a random order.
    """
    order = np.arange(len(lengths)) if rng is None else rng.permutation(len(lengths))
    pool_size = size * _BATCHES_SORTED_TOGETHER
    pools = np.split(order, range(pool_size, len(order), pool_size))
    order = np.concatenate([pool[np.argsort(lengths[pool], kind="stable")] for pool in pools])
    batches = np.split(order, range(size, len(order), size))
    return batches if rng is None else [batches[index] for index in rng.permutation(len(batches))]
