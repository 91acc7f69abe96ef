"""Record a forward pass once, and run it on any batch, with its tokens at risk computed again.

Without watched blocks, a batch is one program. With them it is two, and `repair.py` may run between those: the first
goes up to the last watched block, and holds its taps back until any repairs have been made.
"""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from layertap_engine.backends.risk import NeuronReading, RepairRule, Watch
from layertap_engine.config.layers import SCORE, Tap
from layertap_engine.models.forward import Forward
from layertap_engine.models.network import SelfAttention
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Ints, pad_columns
from layertap_kernels.float_product import multiply_floats
from layertap_kernels.product import Variant
from layertap_kernels.program import Placeholder, Rows
from layertap_kernels.rows import measure_lengths
from layertap_kernels.simd import LANES
from layertap_kernels.team import Run
from .ops import Matrix, Report, execute
from .outputs import Outputs, Results
from .repair import HoldingOps, SecondPass, tokens_of, tokens_to_repair
from .weights import NativeWeights

NO_ROWS = np.empty(0, np.int64)


class Outcome(NamedTuple):
    results: Results
    readings: dict[int, NeuronReading]
    recomputed: int


class Recording(HoldingOps):
    """The forward pass for some taps, on inputs of up to `longest` tokens. Any number of threads may `run` it at once.

    In scores from a causal model, a prefix that several inputs share is computed only once, and to the same bits.
    """

    def __init__(
        self,
        weights: NativeWeights,
        variant: Variant,
        longest: int,
        outputs: Outputs,
        taps: Sequence[Tap],
        watch: Watch,
    ) -> None:
        super().__init__(weights, variant, longest, outputs)
        self._taps, self._causal = taps, weights.network.causal
        self._shares_prefixes = self._causal and any(tap.site == SCORE for tap in taps)
        self._tokens, self._rows = self.inputs.rows.given(np.int64), Rows().given(np.int64)
        """If prefixes are shared, the token that each row of a matrix stands for, and the row of each token."""
        self._attended: list[tuple[Matrix, Matrix]] = []
        self._readings: dict[int, tuple[Placeholder, Placeholder]] = {}
        self._second_pass: SecondPass | None = None
        self._lock = threading.Lock()

        depth = max(tap.layer for tap in taps)
        self._watch = {layer: block for layer, block in watch.items() if layer <= depth}
        forward = Forward(self, weights.network, taps, self._observe)
        if not self._watch:
            forward.run()
            self._before_repair, self._after_repair = [], self.take_sections()
            return
        # A second pass writes into the held taps and the last layer. Keeping them here stops their buffers' reuse.
        self._last = max(self._watch)
        self._held_taps = self.held = {}
        self._last_layer = forward.run_to(self._last)
        self._before_repair, self.held = self.take_sections(), None
        for name, (values, width) in self._held_taps.items():
            self.tap(name, values, width)
        forward.run_from(self._last, self.prune(self._last_layer)[0] if self._last == depth else self._last_layer)
        self._after_repair = self.take_sections()

    def attention(self, query: Matrix, key: Matrix, value: Matrix, attention: SelfAttention) -> Matrix:
        if self._shares_prefixes:
            query, key, value = (self._take(x, self._rows) for x in (query, key, value))
            return self._take(self._attend(query, key, value, attention), self._tokens)
        if self.held is not None and not self._causal:
            self._attended.append((self._take(key), self._take(value)))  # slices would hold on to the queries too
        return self._attend(query, key, value, attention)

    def _observe(self, layer: int, source: Matrix, stream: Matrix) -> None:
        if block := self._watch.get(layer):
            bias, rows = pad_columns(block.bias, LANES), source.shape[0]
            inputs, lengths = self._readings[layer] = rows.given(np.float32, len(bias)), rows.given(np.float32)
            multiply_floats(self._program, self._variant.tile, source, block.weight, bias, inputs)
            measure_lengths(self._program, stream, lengths)

    def run(
        self, run: Run, batch: PackedBatch, repair: RepairRule, whole: Ints = NO_ROWS, report: Report | None = None
    ) -> Outcome:
        """Run a batch. `whole` has the indices of the spans that are whole rows."""
        own, rows = batch, np.arange(len(batch.ids))
        if self._shares_prefixes:
            tokens, rows = np.unique(_first_with_same_prefix(batch), return_inverse=True)
            own = replace(tokens_of(batch, tokens), starts=rows[batch.starts], stops=rows[batch.starts] + 1)
        self.inputs.bind(run, own)  # its offsets are still those of the whole inputs, which only attention sees
        if self._shares_prefixes:
            run.bind(self._tokens, tokens)
            run.bind(self._rows, rows)
        results = self.outputs.bind(run, own, whole)
        readings, chosen = {}, NO_ROWS
        if self._watch:
            measured = {layer: [run.output(one) for one in two] for layer, two in self._readings.items()}
            execute(self._before_repair, run, report)
            for layer, (inputs, lengths) in measured.items():
                readings[layer] = NeuronReading(inputs[rows, : len(self._watch[layer].bias)], lengths[rows])
            chosen, used = tokens_to_repair(repair, batch, readings, causal=self._causal)
            if len(chosen):
                self._recorded_second_pass().run(run, batch, chosen, np.searchsorted(chosen, used), rows[used])
        execute(self._after_repair, run, report)
        return Outcome(results, readings, len(chosen))

    def _recorded_second_pass(self) -> SecondPass:
        """Record the second pass when it is first needed, since some weights must be copied for it."""
        with self._lock:
            if not self._second_pass:
                second = SecondPass(self._weights, self._variant, self._longest, self._attended)
                second.record(self._taps, self._last, self._last_layer, self._held_taps)
                self._second_pass = second
            return self._second_pass


def _first_with_same_prefix(batch: PackedBatch) -> Ints:
    """For each token, return the first token in the batch whose input is identical up to and including it."""
    firsts = np.arange(len(batch.ids))
    # Step along all inputs at once. An input drops out when it ends, or when no other shares its prefix.
    tokens, ends = batch.offsets[:-1], batch.offsets[1:]
    prefixes = np.zeros(len(ends), np.int64)
    while len(tokens) > 1:
        keys = prefixes << 34 | batch.segments[tokens] << 32 | batch.ids[tokens]
        _, leaders, groups, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        firsts[tokens] = tokens[leaders[groups]]
        shared = (sizes[groups] > 1) & (tokens + 1 < ends)
        tokens, ends, prefixes = tokens[shared] + 1, ends[shared], groups[shared]
    return firsts
