"""Find the fastest way to multiply on this processor, by timing each once. All give the same bits."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from itertools import starmap

import numpy as np

import layertap_kernels
from layertap_engine.backends.cache import cached_json, key_of
from layertap_engine.backends.protocol import batch_tokens_for
from layertap_engine.models.network import Network
from layertap_engine.system.hardware import processor_name
from layertap_kernels.assembler import usable_tiles
from layertap_kernels.buffers import aligned, aligned_copy, pad_columns
from layertap_kernels.cache import source_key
from layertap_kernels.jit import target
from layertap_kernels.operands import pack_weights
from layertap_kernels.product import Variant, multiply
from layertap_kernels.quantise import GROUP

_STRIPES = (72, 36, 144)
_SECONDS = 0.7
"""For each of the two races."""
_MOST_WEIGHTS = 1 << 22
"""Of one matrix. A larger one is timed on its first outputs."""


def fastest_variant(network: Network) -> Variant:
    """For its shapes: first the tile, and then the stripe."""
    variants = {one.name: one for one in starmap(Variant, itertools.product(usable_tiles(), _STRIPES))}

    def winner() -> str:
        run = sample_products(network)
        tile = _race(run, [one for one in variants.values() if one.stripe == _STRIPES[0]]).tile
        return _race(run, [one for one in variants.values() if one.tile == tile]).name

    key = key_of(processor_name(), target(), _shapes(network), list(variants))
    return variants[cached_json(f"tuning/{source_key(layertap_kernels)}/{key}", winner)]


def _shapes(network: Network) -> list[tuple[int, ...]]:
    return [product[-1].weight.shape for product in network.blocks[0].products.values()][1:]


def sample_products(network: Network) -> Callable[[Variant], int]:
    """A function that runs a batch of random numbers through one block's shapes, and counts the operations."""
    chance, tokens, products, operations = np.random.default_rng(0), 2 * batch_tokens_for(network), [], 0
    for outputs, inputs in _shapes(network):
        weight = chance.standard_normal((min(outputs, _MOST_WEIGHTS // inputs), inputs), np.float32)
        packed = [one._replace(values=aligned_copy(one.values)) for one in pack_weights(weight)]
        x = pad_columns(chance.standard_normal((tokens, inputs), np.float32), GROUP)
        bias = np.zeros(len(packed[0].scales), np.float32)
        products.append((x, packed, bias, aligned((tokens, len(bias)), np.float32)))
        operations += 2 * tokens * weight.size

    def run(variant: Variant) -> int:
        for product in products:
            multiply(variant, *product)
        return operations

    return run


def _race(run: Callable[[Variant], int], variants: Sequence[Variant]) -> Variant:
    """They take turns, so that a busy neighbour slows all alike. The first wins unless another is clearly faster."""
    seconds: dict[Variant, list[float]] = {variant: [] for variant in variants}
    deadline = math.inf
    for lap in range(40):
        for variant, laps in seconds.items():
            start = time.perf_counter()
            run(variant)
            laps.append(time.perf_counter() - start)
        deadline = deadline if lap else time.perf_counter() + _SECONDS  # the first lap compiles
        if lap >= 3 and time.perf_counter() > deadline:
            break
    ratios = {one: np.median(np.divide(laps, seconds[variants[0]])[1:]) for one, laps in seconds.items()}
    return best if ratios[best := min(ratios, key=ratios.__getitem__)] < 0.98 else variants[0]
