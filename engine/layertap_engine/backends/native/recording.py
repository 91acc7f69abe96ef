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
from .repair import HoldingOps, SecondPass, tokens_to_repair
from .weights import NativeWeights

NO_ROWS = np.empty(0, np.int64)
_LEAST_SHARED = 0.15
"""For vectors, prefixes are shared if that saves this share of the tokens. It costs some copying."""


class Outcome(NamedTuple):
    results: Results
    readings: dict[int, NeuronReading]
    recomputed: int


class Recording(HoldingOps):
    """The forward pass for some taps, on inputs of up to `longest` tokens. Any number of threads may `run` it at once.

    With `shares_prefixes`, a prefix that several causal inputs have is computed only once, and to the same bits.
    """

    def __init__(
        self,
        weights: NativeWeights,
        variant: Variant,
        longest: int,
        outputs: Outputs,
        taps: Sequence[Tap],
        watch: Watch,
        *,
        shares_prefixes: bool,
    ) -> None:
        super().__init__(weights, variant, longest, outputs)
        self._causal, self._shares_prefixes = weights.network.causal, shares_prefixes
        self._expands = shares_prefixes and taps[0].site != SCORE
        """Whether a tap needs a row for each token again. A span of several may begin in a prefix, and end after it."""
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
        self._taps, self._lensed = taps, dict(forward.lensed)
        for name, (values, width) in self._held_taps.items():
            self.tap(name, values, width)
        forward.run_from(self._last, self.prune(self._last_layer)[0] if self._last == depth else self._last_layer)
        self._after_repair = self.take_sections()

    def tap(self, name: str, x: Matrix, width: int) -> None:
        is_shared = self._expands and self.held is None and x.shape[0] is self.inputs.rows
        super().tap(name, self._take(x, self._rows) if is_shared else x, width)

    def prune(self, *matrices: Matrix) -> tuple[Matrix, ...]:
        if self._expands and self.held is None:
            matrices = tuple(self._take(x, self._rows) for x in matrices)
        return super().prune(*matrices)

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
        self, run: Run, batch: PackedBatch, firsts: Ints | None, repair: RepairRule, whole: Ints, report: Report | None
    ) -> Outcome:
        """Run a batch. `firsts` is from `shared_prefixes`, and `whole` indexes the spans that are whole rows."""
        own, rows = batch, np.arange(len(batch.ids))
        if firsts is None:
            self.inputs.bind(run, batch)
        else:
            tokens, rows = np.unique(firsts, return_inverse=True)
            self.inputs.bind(run, batch, tokens)
            run.bind(self._tokens, tokens)
            run.bind(self._rows, rows)
            if not self._expands:
                own = replace(batch, starts=rows[batch.starts], stops=rows[batch.starts] + 1)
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
                second.record(self._taps, self._last, self._lensed | {self._last: self._last_layer}, self._held_taps)
                self._second_pass = second
            return self._second_pass


def shared_prefixes(batch: PackedBatch) -> Ints | None:
    """Return `_first_with_same_prefix` for a causal model's batch, or None if sharing would save too little."""
    firsts = _first_with_same_prefix(batch)
    is_worthwhile = np.count_nonzero(firsts != np.arange(len(firsts))) >= _LEAST_SHARED * len(firsts)
    return firsts if is_worthwhile or batch.targets is not None else None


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
