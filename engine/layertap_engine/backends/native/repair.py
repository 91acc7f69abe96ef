"""Run a batch, and compute its tokens at risk a second time in float32.

The first pass runs up to the last watched block. The tokens at risk then run up to there again, together with their
neighbours, since much of a token's error comes in through its neighbours' keys and values. All the other tokens keep
the keys and values of the first pass. The new states replace the old, and the remaining blocks run on those.

Every choice depends only on an input's own values, so its bits still do not depend on the batch.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from layertap_engine.backends.risk import NeuronReading, RepairRule
from layertap_engine.config.layers import Tap
from layertap_engine.models.forward import Forward
from layertap_engine.models.network import SelfAttention
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Floats, Ints, aligned, pad_columns
from layertap_kernels.float_product import multiply_floats
from layertap_kernels.product import Variant
from layertap_kernels.ragged import covered, offsets_of
from layertap_kernels.simd import LANES
from .ops import NativeOps, tokens_of, without_shared_prefixes
from .weights import NativeWeights

_REACH = 12
"""A token at the limit of risk takes this many neighbours on each side. The number grows in step with the risk."""


def tokens_to_repair(
    repair: RepairRule, batch: PackedBatch, readings: Mapping[int, NeuronReading], *, causal: bool
) -> tuple[Ints, Ints]:
    """Return the tokens to compute again, and those among them whose new states are used."""
    excess = repair.excess(batch, readings, causal=causal)
    risky = np.flatnonzero(excess > 1)
    firsts, ends = (bounds[risky] for bounds in batch.input_bounds())
    if causal:  # taking the whole prefix, and using only the token itself, keeps it independent of what follows
        return np.flatnonzero(covered(firsts, risky + 1, len(excess))), risky
    reach = np.minimum(_REACH * excess[risky], len(excess)).astype(np.int64)
    chosen = covered(np.maximum(firsts, risky - reach), np.minimum(ends, risky + reach + 1), len(excess))
    chosen |= repair.specials.among(batch) & covered(firsts, ends, len(excess))  # most heads attend to these
    return (np.flatnonzero(chosen),) * 2


class _HoldingOps(NativeOps):
    """`NativeOps` that hold each tap's whole matrix, and drop no token, for as long as `held` is not None."""

    held: dict[str, tuple[Floats, int]] | None = None

    def prune(self, *matrices: Floats) -> tuple[Floats, ...]:
        return super().prune(*matrices) if self.held is None else matrices

    def tap(self, name: str, x: Floats, width: int) -> None:
        if self.held is None:
            super().tap(name, x, width)
        else:
            self.held[name] = x, width


class BatchRun(_HoldingOps):
    """The first pass over a batch. Call `run_and_repair`.

    In scores from a causal model, a prefix that several inputs share is computed only once, and to the same bits.
    """

    def __init__(self, weights: NativeWeights, variant: Variant, batch: PackedBatch, maximum: bool = False) -> None:
        self._whole_batch, self._causal = batch, weights.network.causal
        self._is_sharing = self._causal and batch.targets is not None
        self._tokens = self._rows = np.arange(len(batch.ids))
        """The token that each row of a matrix stands for, and the row of each token."""
        if self._is_sharing:
            batch, self._tokens, self._rows = without_shared_prefixes(batch)
        super().__init__(weights, variant, batch, maximum)
        self._attended: list[tuple[Floats, Floats, Floats]] = []
        self.readings: dict[int, NeuronReading] = {}

    def attention(self, query: Floats, key: Floats, value: Floats, attention: SelfAttention) -> Floats:
        if self._is_sharing:
            return self._attend(query[self._rows], key[self._rows], value[self._rows], attention)[self._tokens]
        if self.held is not None and not self._causal:
            self._attended.append((query, key, value))
        return self._attend(query, key, value, attention)

    def run_and_repair(
        self, taps: Sequence[Tap], repair: RepairRule, after_block: Callable[[], None] = lambda: None
    ) -> tuple[list[Floats], int]:
        """Return the pooled vectors, and the number of tokens that were computed again."""
        depth = max(tap.layer for tap in taps)
        watch = {layer: block for layer, block in repair.watch.items() if layer <= depth}

        def observe(layer: int, source: Floats, stream: Floats) -> None:
            after_block()
            if block := watch.get(layer):
                bias = pad_columns(block.bias, LANES)
                inputs = aligned((len(source), len(bias)), np.float32)
                multiply_floats(self._variant.tile, source, block.weight, bias, inputs)
                lengths = np.sqrt(np.einsum("ij,ij->i", stream, stream))
                self.readings[layer] = NeuronReading(inputs[self._rows, : len(block.bias)], lengths[self._rows])

        forward = Forward(self, self._weights.network, taps, observe)
        if not watch:
            forward.run()
            return [self.pooled[tap.name] for tap in taps], 0
        last = max(watch)
        held = self.held = {}
        x = forward.run_to(last)
        chosen, used = tokens_to_repair(repair, self._whole_batch, self.readings, causal=self._causal)
        if len(chosen):
            second = _SecondPass(self._weights, self._variant, self._whole_batch, chosen, self._attended)
            rows, new_rows = self._rows[used], np.searchsorted(chosen, used)
            x[rows] = Forward(second, self._weights.network, taps).run_to(last)[new_rows]
            for name, (values, _) in (second.held or {}).items():
                held[name][0][rows] = values[new_rows]
        self.held, self._attended = None, []
        while held:
            name, (values, width) = held.popitem()
            self.tap(name, values, width)
        forward.run_from(last, self.prune(x)[0] if last == depth else x)
        return [self.pooled[tap.name] for tap in taps], len(chosen)


class _SecondPass(_HoldingOps):
    """Computes the `chosen` tokens in float32.

    `attended` has the first pass's queries, keys and values in each block. If it is empty, the chosen tokens must be
    the beginnings of causal inputs, which need nothing else.
    """

    def __init__(
        self,
        weights: NativeWeights,
        variant: Variant,
        batch: PackedBatch,
        chosen: Ints,
        attended: Sequence[tuple[Floats, Floats, Floats]],
    ) -> None:
        own = tokens_of(batch, chosen)
        if not attended:
            counts = np.diff(np.searchsorted(chosen, batch.offsets))
            own = replace(own, offsets=offsets_of(counts[counts > 0]))
        super().__init__(replace(weights, packed={}), variant, own)
        self._chosen, self._attended = chosen, iter(attended)
        self.held = {}

    def attention(self, query: Floats, key: Floats, value: Floats, attention: SelfAttention) -> Floats:
        if not (first_pass := next(self._attended, None)):
            return self._attend(query, key, value, attention)
        for old, new in zip(first_pass, (query, key, value), strict=True):
            old[self._chosen] = new
        return self._attend(*first_pass, attention, self._chosen)[self._chosen]
