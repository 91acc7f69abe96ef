"""What the studies that train on torch share: the device, and batches with little padding."""

import numpy as np

from layertap_engine.system.errors import InputError, log
from layertap_engine.system.gpus import device_kind, parse_device, require_cuda_torch
from layertap_kernels.arrays import Ints

_SORTED_BATCHES = 20


def torch_device(device: str) -> str:
    """As torch names it."""
    gpus = parse_device(device)
    try:
        if gpus:
            require_cuda_torch("This is to train on a GPU")
    except InputError as error:
        if device_kind(device) != "auto":
            raise
        log.warning("There is a GPU, but this runs on the CPU. %s", error)
        return "cpu"
    return f"cuda:{gpus[0]}" if gpus else "cpu"


def length_batches(lengths: Ints, size: int, chance: np.random.Generator | None = None) -> list[Ints]:
    """Every example once, beside others of about its length. With a `chance`, each call mixes them anew."""
    order = np.arange(len(lengths)) if chance is None else chance.permutation(len(lengths))
    pools = np.split(order, range(size * _SORTED_BATCHES, len(order), size * _SORTED_BATCHES))
    order = np.concatenate([pool[np.argsort(lengths[pool], kind="stable")] for pool in pools])
    batches = np.split(order, range(size, len(order), size))
    return batches if chance is None else [batches[at] for at in chance.permutation(len(batches))]
