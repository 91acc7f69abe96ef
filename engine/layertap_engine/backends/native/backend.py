"""The native back end: int16 matrix products and float32 for the rest, on our own kernels.

Nothing here mixes one input's tokens with another's, and every sum is exact or has a fixed order. So an input's vectors
are the same, bit for bit, in any batch.
"""

import functools
from dataclasses import replace

from layertap_engine.backends.protocol import Abilities, batch_tokens_for
from layertap_engine.config.choices import BackendName
from layertap_engine.config.options import Mix, Options
from layertap_engine.models.model import Model
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Floats
from layertap_kernels.assembler import usable_tiles
from layertap_kernels.product import Variant
from .calibrate import calibrate
from .ops import NativeOps
from .prefixes import SharingOps
from .tuning import fastest_variant
from .weights import NativeWeights, float_weights, packed_products

NATIVE = Abilities(
    "network", gpu=False, exact=False, lacks=lambda: None if usable_tiles() else "an x86 processor with AVX2"
)


class NativeBackend:
    name: BackendName = "native"

    def __init__(self, weights: NativeWeights, variant: Variant, options: Options) -> None:
        self.weights, self.variant = weights, variant
        self._taps, self._maximum = options.taps, options.pool == "max"
        self.least_tokens = batch_tokens_for(weights.network)
        self.batch_tokens = 3 * self.least_tokens  # each batch fetches all the weights from memory once

    def run(self, batch: PackedBatch) -> list[Floats]:
        if batch.targets is not None and self.weights.network.causal:
            return SharingOps(self.weights, self.variant, batch).run(self._taps)
        return NativeOps(self.weights, self.variant, batch, self._maximum).run(self._taps)


class NativeModel:
    """A model's weights in any mix. What is not yet in the cache is made on the way."""

    def __init__(self, model: Model, threads: int) -> None:
        self._model, self.variant = model, fastest_variant(model.network)
        self.exact = float_weights(model)
        self._statistics = functools.cache(lambda: calibrate(model, self.exact, self.variant, threads))
        body = list(replace(model.network, head=None).products)
        self._fastest = packed_products(model, body, None, self._statistics)
        if head := [name for name in model.network.products if name not in body]:
            self._fastest |= packed_products(model, head, None, self._statistics)

    def weights(self, mix: Mix) -> NativeWeights:
        packed = dict(self._fastest)
        for name, rung in mix.items():
            packed |= packed_products(self._model, [name], rung, self._statistics)
        return replace(self.exact, packed=packed)
