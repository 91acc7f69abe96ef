"""Find the cheapest mix of the native back end's products that holds the limit on the sample.

Every product starts in its fastest form. If that is too coarse, noise is put into one product at a time, to learn
each one's share of the error. Those that give the most for their cost then move up a rung. Costs are fixed numbers,
and the kernels give the same bits everywhere, so the mix does not depend on the processor.
"""

import itertools
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import get_args

import numpy as np

from layertap_engine.config.options import Mix, Options, Rung
from layertap_engine.models.model import Model
from layertap_engine.system.errors import log
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Doubles, Floats
from layertap_kernels.product import Variant
from .cache import cached_json, entry_for, key_of
from .guard import FAST_LIMIT, FLOAT16_ERROR, Sample, Vectors, by_layer, errors_of
from .native.backend import NativeBackend, NativeModel
from .native.ops import NativeOps
from .native.weights import NativeWeights

SAMPLE_LIMIT = FAST_LIMIT / 2
"""A corpus can be harder on a model than the built-in sample is."""
SPECIAL_LIMIT = FAST_LIMIT / 3
"""For stores with rows for special tokens. In BERT's last blocks, an occasional [SEP] magnifies any error."""

_RUNGS: dict[Rung | None, tuple[float, float]] = {None: (1, 1), "fine": (1.2, 0.42), "float32": (2.5, 0)}
"""The time that each takes, and the square of its error."""
_NOISE = 4e-3
"""Some 16 times what rounding adds to a product: enough to drown the others', and still in proportion."""


class _Noisy(NativeOps):
    """Disturbs what one product reads."""

    def __init__(self, weights: NativeWeights, variant: Variant, batch: PackedBatch, maximum: bool, name: str) -> None:
        super().__init__(weights, variant, batch, maximum)
        self._name = name

    def _multiply(self, name: str, x: Floats, activation: int, residual: Floats | None) -> Floats:
        if name == self._name:
            scale, shift = self._weights.product(name).affine
            size = np.sqrt(np.square(x * scale + shift).mean(axis=1, keepdims=True))
            x = x + np.random.default_rng(0).choice(np.array([-_NOISE, _NOISE], np.float32), x.shape) * size / scale
        return super()._multiply(name, x, activation, residual)


class Ladder:
    def __init__(self, model: Model, options: Options, threads: int) -> None:
        self._model, self._options, self._threads = model, options, threads
        self._native, self._sample = NativeModel(model, threads), Sample(model, options)
        self._limit = SPECIAL_LIMIT if options.special == "keep" else SAMPLE_LIMIT
        self._folder = entry_for(model, "native")

    def open(self, planned: Mix | None) -> tuple[NativeBackend, Mix | None, tuple[float, ...] | None]:
        """The back end, its mix, and each layer's error. A store's `planned` mix is kept if it still holds."""
        mix = planned if planned and planned.keys() <= self._model.network.products.keys() else {}
        if max(self._by_layer(mix)) > self._limit:
            mix = cached_json(
                f"{self._folder}/mix-{key_of(self._sample.key, self._sample.chosen, self._options.dtype)}", self._climb
            )
        backend = NativeBackend(self._native.weights(mix), self._native.variant, self._options)
        if math.isfinite(max(errors := self._by_layer(mix))):
            return backend, mix or None, errors
        log.warning("%s gives NaN or infinity on the built-in sample, so it runs in float32.", self._model.card.name)
        return backend, mix, None

    def _by_layer(self, mix: Mix) -> tuple[float, ...]:
        return by_layer(self._errors(mix), self._options)

    def _errors(self, mix: Mix) -> Doubles:
        """For each tap that is stored."""

        def measure() -> list[float]:
            errors = errors_of(self._run(self._native.weights(mix)), self._reference, self._sample.batches)
            return list(errors.tolist())

        name = f"{self._folder}/error-{key_of(self._sample.key, sorted(mix.items()))}"
        return np.array(cached_json(name, measure))[self._sample.chosen]

    @cached_property
    def _reference(self) -> Vectors:
        log.info("Checking int16 against float32 for %s. This happens once.", self._model.card.name)
        return self._run(self._native.exact)

    def _run(self, weights: NativeWeights) -> Vectors:
        def run(batch: PackedBatch) -> list[Floats]:
            return NativeOps(weights, self._native.variant, batch, self._sample.maximum).run(self._sample.taps)

        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(run, self._sample.batches))

    def _climb(self) -> Mix:
        log.info("Some of its products need more bits. Finding out which, once.")
        depth, products = max(self._options.layers), self._model.network.products
        sizes = {name: sum(math.prod(w.weight.shape) for w in linears) for name, linears in products.items()}
        sizes = {name: size for name, size in sizes.items() if int(name.rpartition("_")[2]) <= depth}
        allowed = self._limit**2 - FLOAT16_ERROR**2
        if np.isfinite(squares := self._errors({}) ** 2).all():
            shares = self._shares(list(sizes))
            shares = {name: share * squares / np.maximum(sum(shares.values()), 1e-30) for name, share in shares.items()}
            for attempt in range(6):
                mix = _cheapest(shares, sizes, allowed * 0.9 * 0.7**attempt)
                if max(self._by_layer(mix)) <= self._limit:
                    return mix
        return dict.fromkeys(sizes, "float32")

    def _shares(self, names: list[str]) -> dict[str, Doubles]:
        """The square of the error that noise in each product causes, in each tap that is stored.

        It is measured from the int16 run without noise, so that no product is blamed for those before it.
        """
        sample, weights = self._sample, self._native.weights({})
        expected = [[vectors[tap] for tap in sample.chosen] for vectors in self._run(weights)]

        def share(name: str) -> Doubles:
            each = (_Noisy(weights, self._native.variant, batch, sample.maximum, name) for batch in sample.batches)
            found = [ops.run(self._options.taps) for ops in each]
            return np.minimum(errors_of(found, expected, sample.batches), 1e3) ** 2

        with ThreadPoolExecutor(self._threads) as pool:
            return dict(zip(names, pool.map(share, names), strict=True))


def _cheapest(shares: Mapping[str, Doubles], sizes: Mapping[str, int], allowed: float) -> Mix:
    """Move products up, the best buy first, until no tap's predicted square is over what is `allowed`."""
    mix: Mix = {}

    def excess(trial: Mix) -> float:
        squares = sum(share * _RUNGS[trial.get(name)][1] for name, share in shares.items())
        return float(np.maximum(squares - allowed, 0).sum())

    def worth(name: str, rung: Rung) -> float:
        cost = sizes[name] * (_RUNGS[rung][0] - _RUNGS[mix.get(name)][0])
        return (left - excess(mix | {name: rung})) / cost if cost > 0 else 0

    while left := excess(mix):
        name, rung = max(itertools.product(shares, get_args(Rung)), key=lambda step: worth(*step))
        mix[name] = rung
    return {name: mix[name] for name in shares if name in mix}
