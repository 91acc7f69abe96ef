"""The native back end: matrix products in int16 and everything else in float32, on layertap's own kernels.

No step combines one input's tokens with another's, and every sum is exact or has a fixed order. So an input's vectors
are the same, bit for bit, in any batch.
"""

import math
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from layertap_engine.backends.protocol import Abilities, Finished, Finisher, batch_tokens_for
from layertap_engine.backends.risk import RepairRule, Specials
from layertap_engine.config.choices import BackendName
from layertap_engine.config.layers import SCORE, Tap
from layertap_engine.config.options import PrecisionMix
from layertap_engine.corpus.sample import calibrating_texts
from layertap_engine.models.ablated import without_ablations
from layertap_engine.models.forward import Forward
from layertap_engine.models.model import Model
from layertap_engine.models.network import Activation, Head, Linear, Network
from layertap_engine.system.progress import SlowStep
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.moments import Moments
from layertap_kernels.product import Variant
from layertap_kernels.team import Run, Workspace, team_of
from layertap_kernels.tiles import usable_tiles
from .ops import Matrix, NativeOps, Report, execute, length_bound
from .outputs import Outputs
from .recording import NO_ROWS, Outcome, Recording, shared_prefixes
from .tuning import fastest_variant
from .weights import ChannelStatistics, NamedArrays, NativeWeights, Packed, cached_arrays, packed_products, padded_width

NATIVE = Abilities(
    "network", gpu=False, exact=False, lacks=lambda: None if usable_tiles() else "an x86 processor with AVX2"
)
_PACKING_THREADS = 4
"""Each thread holds one matrix in float32."""
_WORK_FOR_A_CORE = 1 << 19
"""A core helps with a batch only if it gets this many multiplications of the smallest product."""
_FETCH_TOKENS = 16
"""Fetching a weight from memory takes about as long as multiplying so many tokens by it."""


class NativeBackend(Finisher):
    """Runs recordings of the forward pass. If fewer batches are running than it has `threads`, they share those."""

    name: BackendName = "native"

    def __init__(
        self,
        weights: NativeWeights,
        variant: Variant,
        repair: RepairRule,
        taps: Sequence[Tap],
        threads: int,
        *,
        maximum: bool,
        dtype: DTypeLike | None = None,
    ) -> None:
        """`dtype` is the type in which `finish` gives the rows. If it is None, only their statistics are given."""
        self.weights, self.variant, self.repair = weights, variant, repair
        self._taps, self._threads, self._maximum, self._dtype = taps, threads, maximum, dtype
        self._names = [tap.name for tap in taps]
        self.least_tokens = batch_tokens_for(weights.network)
        self.batch_tokens = 3 * self.least_tokens  # each batch fetches all the weights from memory once
        self._recordings: dict[tuple[int, bool], Recording] = {}
        self._lock = threading.Lock()
        self._free_workspaces: list[Workspace] = []

    def run_and_count(self, batch: PackedBatch) -> tuple[list[Floats], int]:
        results, _, recomputed = self.outcome(batch)
        return results.pooled(self._names), recomputed

    def finish(self, batch: PackedBatch, whole: Ints) -> Finished | None:
        results, _, recomputed = self.outcome(batch, whole)
        return results.finished(self._names, recomputed)

    def outcome(self, batch: PackedBatch, whole: Ints = NO_ROWS, report: Report | None = None) -> Outcome:
        """Run a batch, and return all that it gives."""
        firsts = shared_prefixes(batch) if self.weights.network.causal else None
        key = longest, shares = length_bound(batch), firsts is not None
        with self._lock:
            if key not in self._recordings:
                outputs = Outputs(maximum=self._maximum, dtype=self._dtype)
                self._recordings[key] = Recording(
                    self.weights, self.variant, longest, outputs, self._taps, self.repair.watch, shares_prefixes=shares
                )
            workspace = self._free_workspaces.pop() if self._free_workspaces else Workspace()
        most_cores = (len(batch.ids) + _FETCH_TOKENS) * self.weights.network.width**2 // _WORK_FOR_A_CORE
        with team_of(self._threads).owning(workspace, most_cores) as run:
            outcome = self._recordings[key].run(run, batch, firsts, self.repair, whole, report)
        # If the run raised, its workspace is dropped, since helpers may still write to it.
        if len(batch.ids) <= self.batch_tokens:  # a long input's buffers are too large to keep
            self._free_workspaces.append(workspace)
        return outcome


def in_float32(network: Network, taps: Sequence[Tap]) -> NativeBackend:
    """Return a back end on one core that needs no preparation, for a few tokens."""
    variant, nothing = Variant(usable_tiles()[0], 1), RepairRule({}, math.inf, Specials(0, 0, have_rows=False))
    return NativeBackend(NativeWeights(network), variant, nothing, taps, 1, maximum=False)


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


def weights_in(network: Network) -> int:
    """Return the number of weights that a whole forward pass multiplies, which is what it reports its progress in."""
    return sum(w.weight.size for product in network.products.values() for w in product)


class _ObservingOps(NativeOps):
    """`NativeOps` that also tap each product's input, under the product's name."""

    def linear(
        self, x: Matrix, w: Linear, activation: Activation | None = None, residual: Matrix | None = None
    ) -> Matrix:
        self.tap(self._weights.names[w], x, x.shape[1])
        return super().linear(x, w, activation, residual)

    def score(self, name: str, logits: Iterable[Matrix], head: Head) -> None:
        for _ in logits:  # asking for each slice records its product
            pass


def _calibrate(model: Model, exact: NativeWeights, variant: Variant, threads: int) -> ChannelStatistics:
    """Return the mean and the variance of each product's input channels, over the built-in calibration texts.

    They are fixed for a model, whatever the corpus. The model runs with no head, neuron or position ablated, so that
    ablated runs share the result. It runs on our own kernels, so that every processor gets the same numbers.
    """
    network = model.network
    intact = replace(exact, network=without_ablations(network))
    tap = Tap(SCORE if network.head else "layer", network.depth)
    step = SlowStep(f"Calibrating {model.card.name}", 2 * weights_in(network))

    def observe(texts: list[str]) -> dict[str, Moments | None]:
        batch = PackedBatch.of(model.tokenizer(texts, special=True).truncated(network.max_length))
        ops, run = _ObservingOps(intact, variant, length_bound(batch), Outputs()), Run()
        Forward(ops, intact.network, [tap]).run()
        ops.inputs.bind(run, batch)
        results = ops.outputs.bind(run, batch, batch.starts)
        execute(ops.take_sections(), run, step.advance)
        return {name: results.moments(name) for name in network.products}

    def statistics() -> NamedArrays:
        step.advance(0)
        with ThreadPoolExecutor(threads) as pool:
            halves = list(pool.map(observe, (calibrating_texts(model.card.family)[half::2] for half in (0, 1))))
        for name, (w, *_) in network.products.items():
            found = np.zeros((2, padded_width(w.weight.shape[1])), np.float32)
            if (first := halves[0][name]) and (second := halves[1][name]):
                both = first + second
                with np.errstate(over="ignore"):
                    found[:] = both.mean, both.deviations / both.count
            yield name, found if np.isfinite(found).all() else np.zeros_like(found)

    return cached_arrays(model, f"statistics-{tap.site}", statistics)
