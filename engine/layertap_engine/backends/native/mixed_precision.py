"""Choose a precision for each matrix product, so that the native back end passes the accuracy check at the least cost.

A product runs in the fastest form of int16, in `fine` int16, or in `float32`. A mix, short for mixed precision, maps
the name of each product that does not run in the fastest form to its precision. A store's manifest records it.

The search starts with every product in the fastest form. If the error is then too large, it adds noise to one product
at a time, to learn each one's share of the error. It then raises the precision of the products that remove the most
error for their cost. The costs are fixed numbers, and the kernels give the same bits everywhere, so the mix does not
depend on the processor.
"""

import itertools
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import get_args

import numpy as np

from layertap_engine.backends.accuracy import FAST_LIMIT, FLOAT16_ERROR, Sample, Vectors, layer_errors, tap_errors
from layertap_engine.backends.cache import cached_json, entry_for, key_of
from layertap_engine.config.options import Options, PrecisionMix, ProductPrecision
from layertap_engine.models.model import Model
from layertap_engine.system.errors import log
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Doubles, Floats
from layertap_kernels.product import Variant
from .backend import NativeBackend, NativeModel
from .ops import NativeOps
from .weights import NativeWeights

SAMPLE_LIMIT = FAST_LIMIT / 2
"""The limit on the built-in sample leaves room, since a corpus can be harder on a model than the sample is."""
SPECIAL_LIMIT = FAST_LIMIT / 3
"""The limit if special tokens get rows. In BERT's last blocks, an occasional [SEP] magnifies any error."""

# The time and the squared error of a product in each precision, relative to the fastest form, which is None.
_TIME: dict[ProductPrecision | None, float] = {None: 1, "fine": 1.2, "float32": 2.5}
_SQUARED_ERROR: dict[ProductPrecision | None, float] = {None: 1, "fine": 0.42, "float32": 0}
_NOISE = 4e-3
"""About 16 times a product's rounding error: enough to drown the other products' errors, but still linear in effect."""


class PrecisionSearch:
    """Finds the mix for one model and one set of options. Errors and mixes are cached."""

    def __init__(self, model: Model, options: Options, threads: int) -> None:
        self._model, self._options, self._threads = model, options, threads
        self._native = NativeModel(model, threads)
        self._sample = Sample(model, options)
        self._limit = SPECIAL_LIMIT if options.special == "keep" else SAMPLE_LIMIT
        self._folder = entry_for(model, "native")

    def open(self, planned: PrecisionMix | None) -> tuple[NativeBackend, PrecisionMix | None, tuple[float, ...] | None]:
        """Return the back end, its mix, and each stored layer's error.

        `planned` is the mix of the store that is being resumed. It is kept if it still passes the check.
        """
        mix = planned if planned and planned.keys() <= self._model.network.products.keys() else {}
        if max(self._layer_errors(mix)) > self._limit:
            key = key_of(self._sample.key, self._sample.stored, self._options.dtype)
            mix = cached_json(f"{self._folder}/mix-{key}", self._search)
        backend = NativeBackend(self._native.weights(mix), self._native.variant, self._options)
        errors = self._layer_errors(mix)
        if math.isfinite(max(errors)):
            return backend, mix or None, errors
        log.warning("%s gives NaN or infinity on the built-in sample, so it runs in float32.", self._model.card.name)
        return backend, mix, None

    def _layer_errors(self, mix: PrecisionMix) -> tuple[float, ...]:
        return layer_errors(self._tap_errors(mix), self._options)

    def _tap_errors(self, mix: PrecisionMix) -> Doubles:
        """Return the error that a mix gives in each tap that the run stores."""

        def measure() -> list[float]:
            errors = tap_errors(self._run(self._native.weights(mix)), self._reference, self._sample.batches)
            return list(errors.tolist())

        name = f"{self._folder}/error-{key_of(self._sample.key, sorted(mix.items()))}"
        return np.array(cached_json(name, measure))[self._sample.stored]

    @cached_property
    def _reference(self) -> Vectors:
        log.info("Checking int16 against float32 for %s. This happens once.", self._model.card.name)
        return self._run(self._native.exact)

    def _run(self, weights: NativeWeights) -> Vectors:
        def run(batch: PackedBatch) -> list[Floats]:
            return NativeOps(weights, self._native.variant, batch, self._sample.maximum).run(self._sample.taps)

        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(run, self._sample.batches))

    def _search(self) -> PrecisionMix:
        """Return a cheap mix that passes the check, or else float32 for every product that runs."""
        log.info("Some of its matrix products need more precision. Finding out which. This happens once.")
        depth = max(self._options.layers)
        sizes = {
            name: sum(math.prod(w.weight.shape) for w in linears)
            for name, linears in self._model.network.products.items()
            if int(name.rpartition("_")[2]) <= depth
        }
        allowed = self._limit**2 - FLOAT16_ERROR**2
        squares = self._tap_errors({}) ** 2
        if np.isfinite(squares).all():
            # Divide the measured error among the products, in proportion to the effect of noise in each.
            effects = self._noise_effects(list(sizes))
            total = np.maximum(sum(effects.values()), 1e-30)
            shares = {name: effect * squares / total for name, effect in effects.items()}
            for attempt in range(6):  # the shares only predict the error, so aim lower until the measurement passes
                mix = _cheapest(shares, sizes, allowed * 0.9 * 0.7**attempt)
                if max(self._layer_errors(mix)) <= self._limit:
                    return mix
        return dict.fromkeys(sizes, "float32")

    def _noise_effects(self, names: list[str]) -> dict[str, Doubles]:
        """Return, for each of these products, the squared error that noise in it causes in each stored tap.

        The error is measured against the int16 run without noise, so that no product is blamed for those before it.
        """
        sample, weights = self._sample, self._native.weights({})
        expected = [[vectors[tap] for tap in sample.stored] for vectors in self._run(weights)]

        def effect(name: str) -> Doubles:
            found = [
                _NoisyOps(weights, self._native.variant, batch, sample.maximum, name).run(self._options.taps)
                for batch in sample.batches
            ]
            return np.minimum(tap_errors(found, expected, sample.batches), 1e3) ** 2

        with ThreadPoolExecutor(self._threads) as pool:
            return dict(zip(names, pool.map(effect, names), strict=True))


class _NoisyOps(NativeOps):
    """`NativeOps` that add noise to the input of the product called `name`."""

    def __init__(self, weights: NativeWeights, variant: Variant, batch: PackedBatch, maximum: bool, name: str) -> None:
        super().__init__(weights, variant, batch, maximum)
        self._name = name

    def _multiply(self, name: str, x: Floats, activation: int, residual: Floats | None) -> Floats:
        if name == self._name:
            scale, shift = self._weights.product(name).affine
            size = np.sqrt(np.square(x * scale + shift).mean(axis=1, keepdims=True))
            noise = np.random.default_rng(0).choice(np.array([-_NOISE, _NOISE], np.float32), x.shape)
            x = x + noise * size / scale
        return super()._multiply(name, x, activation, residual)


def _cheapest(shares: Mapping[str, Doubles], sizes: Mapping[str, int], allowed: float) -> PrecisionMix:
    """Raise precisions greedily, until no tap's predicted squared error is over `allowed`.

    `shares` has each product's part of each tap's squared error, and `sizes` has its number of weights. Each step
    makes the change that removes the most error for the time that it adds.
    """
    mix: PrecisionMix = {}

    def excess(trial: PrecisionMix) -> float:
        squares = sum(share * _SQUARED_ERROR[trial.get(name)] for name, share in shares.items())
        return float(np.maximum(squares - allowed, 0).sum())

    def gain_for_cost(name: str, precision: ProductPrecision) -> float:
        cost = sizes[name] * (_TIME[precision] - _TIME[mix.get(name)])
        return (remaining - excess(mix | {name: precision})) / cost if cost > 0 else 0

    while remaining := excess(mix):
        name, precision = max(
            itertools.product(shares, get_args(ProductPrecision)), key=lambda step: gain_for_cost(*step)
        )
        mix[name] = precision
    return {name: mix[name] for name in shares if name in mix}
