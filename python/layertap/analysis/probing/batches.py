"""A probe's training batches, without end. Each comes with the numbers of its examples."""

from collections.abc import Iterator
from itertools import chain, count, cycle
from typing import Any

import numpy as np

from layertap.features.gather import blocks, shuffled_windows
from layertap_kernels.arrays import Ints
from layertap_kernels.half import narrow
from .inputs import ProbeInputs, Vectors

_HELD_BYTES = 384 << 20

Batches = Iterator[tuple[Any, Ints]]


def reshuffled(inputs: ProbeInputs, size: int, chance: np.random.Generator) -> Batches:
    while True:
        yield from _epoch(inputs, size, chance)


def repeated(inputs: Vectors, size: int, seed: int) -> Batches:
    """Every epoch has one order. Reading takes longer than a linear step, so features that fit are held, as float16."""
    if 2 * len(inputs) * inputs.width > _HELD_BYTES:
        return chain.from_iterable(_epoch(inputs, size, np.random.default_rng(seed)) for _ in count())
    places, held = np.random.default_rng(seed).permutation(len(inputs)), np.empty((len(inputs), inputs.width), "f2")
    for block in blocks(len(inputs), inputs.width):
        narrow(inputs.read(block), held, places[block])
    cuts = range(size, len(inputs), size)
    return cycle(zip(np.split(held, cuts), np.split(np.argsort(places), cuts), strict=True))


def _epoch(inputs: ProbeInputs, size: int, chance: np.random.Generator) -> Batches:
    for window in shuffled_windows(len(inputs), inputs.width, size, chance):
        values = inputs.read(window, chance)
        for start in range(0, len(window), size):
            yield values[start : start + size], window[start : start + size]
        del values
