"""The native back end: matrix products in int16 and everything else in float32, on layertap's own kernels.

No step combines one input's tokens with another's, and every sum is exact or has a fixed order. So an input's vectors
are the same, bit for bit, in any batch.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property

import numpy as np

from layertap_engine.backends.protocol import Abilities, batch_tokens_for
from layertap_engine.backends.risk import RepairRule
from layertap_engine.config.choices import BackendName
from layertap_engine.config.layers import SCORE, Tap
from layertap_engine.config.options import Options, PrecisionMix
from layertap_engine.corpus.sample import calibrating_texts
from layertap_engine.models.ablated import without_ablations
from layertap_engine.models.forward import Forward
from layertap_engine.models.model import Model
from layertap_engine.models.network import Network
from layertap_engine.system.progress import SlowStep
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Doubles, Floats
from layertap_kernels.product import Variant
from layertap_kernels.ragged import places
from layertap_kernels.tiles import usable_tiles
from .ops import NativeOps
from .repair import BatchRun
from .tuning import fastest_variant
from .weights import ChannelStatistics, NamedArrays, NativeWeights, Packed, cached_arrays, packed_products

NATIVE = Abilities(
    "network", gpu=False, exact=False, lacks=lambda: None if usable_tiles() else "an x86 processor with AVX2"
)
_PACKING_THREADS = 4
"""Each thread holds one matrix in float32."""


class NativeBackend:
    name: BackendName = "native"

    def __init__(self, weights: NativeWeights, variant: Variant, repair: RepairRule, options: Options) -> None:
        self.weights, self.variant, self.repair = weights, variant, repair
        self._taps, self._maximum = options.taps, options.pool == "max"
        self.least_tokens = batch_tokens_for(weights.network)
        self.batch_tokens = 3 * self.least_tokens  # each batch fetches all the weights from memory once

    def run(self, batch: PackedBatch) -> list[Floats]:
        return self.run_and_count(batch)[0]

    def run_and_count(self, batch: PackedBatch) -> tuple[list[Floats], int]:
        return BatchRun(self.weights, self.variant, batch, self._maximum).run_and_repair(self._taps, self.repair)


class NativeModel:
    """Supplies a model's weights with each block in any precision. What the cache lacks is packed when needed."""

    def __init__(self, model: Model, threads: int) -> None:
        self._model, self._threads = model, threads
        self.variant = fastest_variant(model.network)
        self.exact = NativeWeights(model.network)
        """The weights with every product in float32."""

    def weights(self, mix: PrecisionMix, depth: int) -> NativeWeights:
        """Return the weights up to block `depth`, in the precisions of `mix`, and otherwise in the fastest form."""
        network, statistics = self._model.network, self._statistics
        stages = [names for stage, names in product_stages(network).items() if min(stage, network.depth) <= depth]
        stages = [names for names in stages if mix.get(names[0]) != "float32"]
        form = "fine int16" if "fine" in mix.values() else "int16"
        step = SlowStep(f"Packing {form} weights for {self._model.card.name}", sum(map(len, stages)))

        def pack(names: list[str]) -> dict[str, Packed]:
            return packed_products(self._model, names, statistics, step, fine=names[0] in mix)

        with ThreadPoolExecutor(min(self._threads, _PACKING_THREADS)) as pool:
            products = {name: one for stage in pool.map(pack, stages) for name, one in stage.items()}
        return replace(self.exact, packed=products)

    @cached_property
    def _statistics(self) -> ChannelStatistics:
        return _calibrate(self._model, self.exact, self.variant, self._threads)


def product_stages(network: Network) -> dict[int, list[str]]:
    """Group the products by block. A projection of the embeddings is stage 0, and the head follows the last block."""
    stages: dict[int, list[str]] = {}
    for name in network.products:
        stages.setdefault(int(name.rpartition("_")[2]) + name.startswith(("head", "logits")), []).append(name)
    return stages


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
    step = SlowStep(f"Calibrating {model.card.name}", 2 * network.depth)

    def observe(texts: list[str]) -> tuple[int, dict[str, Doubles]]:
        tokens = model.tokenizer(texts, special=True).truncated(network.max_length)
        spans = np.arange(len(tokens.ids))
        positions = places(tokens.lengths)
        batch = PackedBatch(tokens.ids, positions, tokens.types, tokens.offsets, spans, spans + 1, tokens.ids)
        ops = _ObservingOps(intact, variant, batch)
        with np.errstate(all="ignore"):
            Forward(ops, intact.network, [tap], lambda *_: step.advance()).run()
        return len(tokens.ids), ops.sums

    def statistics() -> NamedArrays:
        step.advance(0)
        with ThreadPoolExecutor(threads) as pool:
            counts, halves = zip(*pool.map(observe, (calibrating_texts()[half::2] for half in (0, 1))), strict=True)
        for name in network.products:
            with np.errstate(all="ignore"):
                mean, squares = (halves[0][name] + halves[1][name]) / sum(counts)
                found = np.array([mean, np.maximum(squares - mean**2, 0)], np.float32)
            yield name, found if np.isfinite(found).all() else np.zeros_like(found)

    return cached_arrays(model, f"statistics-{tap.site}", statistics)
