"""Measure each product's input channels on the built-in sample. They are fixed for a model, whatever the corpus."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from layertap_engine.config.taps import SCORE, Tap
from layertap_engine.corpus.sample import calibrating_texts
from layertap_engine.models.ablated import with_every_part
from layertap_engine.models.model import Model
from layertap_engine.system.errors import log
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Doubles, Floats
from layertap_kernels.product import Variant
from layertap_kernels.ragged import places
from .ops import NativeOps
from .weights import ChannelStatistics, Named, NativeWeights, cached_arrays


class _Observing(NativeOps):
    """Sums the values that each product reads, and their squares."""

    def __init__(self, weights: NativeWeights, variant: Variant, batch: PackedBatch) -> None:
        super().__init__(weights, variant, batch)
        self.sums: dict[str, Doubles] = {}

    def _multiply(self, name: str, x: Floats, activation: int, residual: Floats | None) -> Floats:
        self.sums[name] = np.stack([x.sum(axis=0, dtype=np.float64), np.square(x, dtype=np.float64).sum(axis=0)])
        return super()._multiply(name, x, activation, residual)


def calibrate(model: Model, exact: NativeWeights, variant: Variant, threads: int) -> ChannelStatistics:
    """With every head and position, so that ablations share the result. Our own kernels give it on any processor."""
    network = model.network
    intact = replace(exact, network=with_every_part(network))
    tap = Tap(SCORE if network.head else "layer", network.depth)

    def observe(texts: list[str]) -> tuple[int, dict[str, Doubles]]:
        tokens = model.tokenizer(texts, special=True).truncated(network.max_length)
        each = np.arange(len(tokens.ids))
        batch = PackedBatch(
            tokens.ids, places(tokens.lengths), tokens.types, tokens.offsets, each, each + 1, tokens.ids
        )
        with np.errstate(all="ignore"):
            (ops := _Observing(intact, variant, batch)).run([tap])
        return len(each), ops.sums

    def statistics() -> Named:
        log.info("Calibrating and packing the weights of %s. This happens once.", model.card.name)
        with ThreadPoolExecutor(threads) as pool:
            counts, halves = zip(*pool.map(observe, (calibrating_texts()[half::2] for half in (0, 1))), strict=True)
        for name in network.products:
            with np.errstate(all="ignore"):
                mean, squares = (halves[0][name] + halves[1][name]) / sum(counts)
                found = np.array([mean, np.maximum(squares - mean**2, 0)], np.float32)
            yield name, found if np.isfinite(found).all() else np.zeros_like(found)

    return cached_arrays(model, f"statistics-{tap.site}", statistics)
