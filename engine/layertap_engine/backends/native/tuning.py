"""Find the fastest variant of the matrix product on this processor, by timing them. All give the same bits."""

import functools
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
from layertap_engine.system.cpus import processor_name
from layertap_kernels.arrays import aligned, aligned_copy, pad_columns
from layertap_kernels.cache import source_key
from layertap_kernels.jit import target
from layertap_kernels.product import Operands, Variant, multiply, pack_weights
from layertap_kernels.program import Program
from layertap_kernels.quantise import GROUP
from layertap_kernels.team import Run
from layertap_kernels.tiles import usable_tiles

_STRIPES = (72, 36, 144)
"""The stripe sizes to try. The first is the default."""
_SECONDS = 0.25
"""The time for comparing the tiles, and again for comparing the stripes."""
_MAX_WEIGHTS = 1 << 20
"""A matrix with more weights than this is timed on its first outputs only."""


def fastest_variant(network: Network) -> Variant:
    """Return the fastest variant for the network's shapes. The tile is chosen first, and then the stripe."""
    variants = {one.name: one for one in starmap(Variant, itertools.product(usable_tiles(), _STRIPES))}

    def winner() -> str:
        run = sample_products(network)
        tile = _fastest_of(run, [one for one in variants.values() if one.stripe == _STRIPES[0]]).tile
        return _fastest_of(run, [one for one in variants.values() if one.tile == tile]).name

    key = key_of(processor_name(), target(), _shapes(network), list(variants))
    return variants[cached_json(f"tuning/{source_key(layertap_kernels)}/{key}", winner)]


def _shapes(network: Network) -> list[tuple[int, ...]]:
    """Return the shapes of the matrices that are timed: those of one block, but for the queries, keys and values."""
    return [product[-1].weight.shape for product in network.blocks[0].products.values()][1:]


def sample_products(network: Network) -> Callable[[Variant], int]:
    """Return a function that multiplies random numbers in one block's shapes, and returns its count of operations."""
    rng = np.random.default_rng(0)
    tokens = 2 * batch_tokens_for(network)
    products, operations = [], 0
    for outputs, inputs in _shapes(network):
        weight = rng.standard_normal((min(outputs, _MAX_WEIGHTS // inputs), inputs), np.float32)
        packed = [Operands(*(aligned_copy(array) for array in one)) for one in pack_weights(weight)]
        x = pad_columns(rng.standard_normal((tokens, inputs), np.float32), GROUP)
        bias = np.zeros(len(packed[0].scales), np.float32)
        products.append((x, packed, bias, aligned((tokens, len(bias)), np.float32)))
        operations += 2 * tokens * weight.size

    reused = Run()

    @functools.cache
    def recorded(variant: Variant) -> Program:
        program = Program()
        for product in products:
            multiply(program, variant, *product)
        return program

    def run(variant: Variant) -> int:
        reused.execute(recorded(variant))
        return operations

    return run


def _fastest_of(run: Callable[[Variant], int], variants: Sequence[Variant]) -> Variant:
    """Return the first variant, unless another is clearly faster. They take turns, so other load slows all alike."""
    seconds: dict[Variant, list[float]] = {variant: [] for variant in variants}
    deadline = math.inf
    for attempt in range(40):
        for variant, times in seconds.items():
            start = time.perf_counter()
            run(variant)
            times.append(time.perf_counter() - start)
        if attempt == 0:  # the first attempt compiles, and does not count
            deadline = time.perf_counter() + _SECONDS
        if attempt >= 3 and time.perf_counter() > deadline:
            break
    ratios = {one: np.median(np.divide(times, seconds[variants[0]])[1:]) for one, times in seconds.items()}
    best = min(ratios, key=ratios.__getitem__)
    return best if ratios[best] < 0.98 else variants[0]
