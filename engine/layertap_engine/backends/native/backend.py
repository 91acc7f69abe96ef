"""The native back end: matrix products in int16 and everything else in float32, on layertap's own kernels.

No step combines one input's tokens with another's, and every sum is exact or has a fixed order. So an input's vectors
are the same, bit for bit, in any batch.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from layertap_engine.backends.protocol import Abilities, batch_tokens_for
from layertap_engine.config.choices import BackendName
from layertap_engine.config.layers import SCORE, Tap
from layertap_engine.config.options import Options, PrecisionMix
from layertap_engine.corpus.sample import calibrating_texts
from layertap_engine.models.ablated import without_ablations
from layertap_engine.models.model import Model
from layertap_engine.system.errors import log
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Doubles, Floats
from layertap_kernels.product import Variant
from layertap_kernels.ragged import places
from layertap_kernels.tiles import usable_tiles
from .ops import NativeOps, SharedPrefixOps
from .tuning import fastest_variant
from .weights import ChannelStatistics, NamedArrays, NativeWeights, cached_arrays, float_weights, packed_products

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
            return SharedPrefixOps(self.weights, self.variant, batch).run(self._taps)
        return NativeOps(self.weights, self.variant, batch, self._maximum).run(self._taps)


class NativeModel:
    """Supplies a model's weights with each product in any precision. What the cache lacks is packed when needed."""

    def __init__(self, model: Model, threads: int) -> None:
        self._model = model
        self.variant = fastest_variant(model.network)
        self.exact = float_weights(model)
        """The weights with every product in float32."""
        self._statistics = functools.cache(lambda: _calibrate(model, self.exact, self.variant, threads))
        # The head is packed into a file of its own, so that runs with and without scores share the rest.
        body = list(replace(model.network, head=None).products)
        self._fastest = packed_products(model, body, None, self._statistics)
        if head := [name for name in model.network.products if name not in body]:
            self._fastest |= packed_products(model, head, None, self._statistics)

    def weights(self, mix: PrecisionMix) -> NativeWeights:
        """Return the weights, with each product in the precision that `mix` gives it, or else in the fastest form."""
        packed = dict(self._fastest)
        for name, precision in mix.items():
            packed |= packed_products(self._model, [name], precision, self._statistics)
        return replace(self.exact, packed=packed)


class _ObservingOps(NativeOps):
    """`NativeOps` that also record the sums and the sums of squares of each product's input channels."""

    def __init__(self, weights: NativeWeights, variant: Variant, batch: PackedBatch) -> None:
        super().__init__(weights, variant, batch)
        self.sums: dict[str, Doubles] = {}

    def _multiply(self, name: str, x: Floats, activation: int, residual: Floats | None) -> Floats:
        self.sums[name] = np.stack([x.sum(axis=0, dtype=np.float64), np.square(x, dtype=np.float64).sum(axis=0)])
        return super()._multiply(name, x, activation, residual)


def _calibrate(model: Model, exact: NativeWeights, variant: Variant, threads: int) -> ChannelStatistics:
    """Return the mean and the variance of each product's input channels, over the built-in calibration texts.

    They are fixed for a model, whatever the corpus. The model runs with no head, neuron or position ablated, so that
    ablated runs share the result. It runs on our own kernels, so that every processor gets the same numbers.
    """
    network = model.network
    intact = replace(exact, network=without_ablations(network))
    tap = Tap(SCORE if network.head else "layer", network.depth)

    def observe(texts: list[str]) -> tuple[int, dict[str, Doubles]]:
        tokens = model.tokenizer(texts, special=True).truncated(network.max_length)
        spans = np.arange(len(tokens.ids))
        positions = places(tokens.lengths)
        batch = PackedBatch(tokens.ids, positions, tokens.types, tokens.offsets, spans, spans + 1, tokens.ids)
        ops = _ObservingOps(intact, variant, batch)
        with np.errstate(all="ignore"):
            ops.run([tap])
        return len(tokens.ids), ops.sums

    def statistics() -> NamedArrays:
        log.info("Calibrating and packing the weights of %s. This happens once.", model.card.name)
        with ThreadPoolExecutor(threads) as pool:
            counts, halves = zip(*pool.map(observe, (calibrating_texts()[half::2] for half in (0, 1))), strict=True)
        for name in network.products:
            with np.errstate(all="ignore"):
                mean, squares = (halves[0][name] + halves[1][name]) / sum(counts)
                found = np.array([mean, np.maximum(squares - mean**2, 0)], np.float32)
            yield name, found if np.isfinite(found).all() else np.zeros_like(found)

    return cached_arrays(model, f"statistics-{tap.site}", statistics)
