"""Compute a batch's tokens at risk a second time in float32.

The first pass runs up to the last watched block. The tokens at risk then run up to there again, together with their
neighbours, since much of a token's error comes in through its neighbours' keys and values. All the other tokens keep
the keys and values of the first pass. The new states replace the old, and the remaining blocks run on those.

Every choice depends only on an input's own values, so its bits still do not depend on the batch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from layertap_engine.backends.risk import NeuronReading, RepairRule
from layertap_engine.config.layers import Tap
from layertap_engine.models.forward import Forward
from layertap_engine.models.network import SelfAttention
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Ints
from layertap_kernels.product import Variant
from layertap_kernels.program import Rows
from layertap_kernels.ragged import covered, offsets_of
from layertap_kernels.rows import copy_rows
from layertap_kernels.team import Run
from .ops import Matrix, NativeOps, execute
from .outputs import Outputs
from .weights import NativeWeights

_REACH = 12
"""A token at the limit of risk takes this many neighbours on each side. The number grows in step with the risk."""
_FEW_CORES = 4
"""On so few cores the checkpoint would be a quarter of a run's memory, so a repair gives its pages back as it goes.
That costs about 2% of the time. More cores would wait for each other to map the pages again."""


def tokens_to_repair(
    repair: RepairRule, batch: PackedBatch, readings: Mapping[int, NeuronReading], *, causal: bool
) -> tuple[Ints, Ints]:
    """Return the tokens to compute again, and those among them whose new states are used."""
    excess = repair.excess(batch, readings, causal=causal)
    risky = np.flatnonzero(excess > 1)
    if not len(risky):
        return risky, risky
    firsts, ends = (bounds[risky] for bounds in batch.input_bounds())
    if causal:  # taking the whole prefix, and using only the token itself, keeps it independent of what follows
        return np.flatnonzero(covered(firsts, risky + 1, len(excess))), risky
    reach = np.minimum(_REACH * excess[risky], len(excess)).astype(np.int64)
    chosen = covered(np.maximum(firsts, risky - reach), np.minimum(ends, risky + reach + 1), len(excess))
    chosen |= repair.specials.among(batch) & covered(firsts, ends, len(excess))  # most heads attend to these
    return (np.flatnonzero(chosen),) * 2


HeldTaps = dict[str, tuple[Matrix, int]]
"""The matrix and the width of each tap, by its name."""


class HoldingOps(NativeOps):
    """`NativeOps` that hold each tap's whole matrix, and drop no token, for as long as `held` is not None."""

    held: HeldTaps | None = None

    def prune(self, *matrices: Matrix) -> tuple[Matrix, ...]:
        return super().prune(*matrices) if self.held is None else matrices

    def tap(self, name: str, x: Matrix, width: int) -> None:
        if self.held is None:
            super().tap(name, x, width)
        else:
            self.held[name] = x, width


class SecondPass(HoldingOps):
    """Computes some chosen tokens in float32, and writes their new states into the first pass's matrices.

    `attended` has the first pass's keys and values in each block. If it is empty, the chosen tokens must be
    the beginnings of causal inputs, which need nothing else.
    """

    section_weights = 7_000_000

    def __init__(
        self, weights: NativeWeights, variant: Variant, longest: int, attended: Sequence[tuple[Matrix, Matrix]]
    ) -> None:
        super().__init__(replace(weights, packed={}), variant, longest, Outputs())
        self._is_alone, self._attended = not attended, iter(attended)
        self._chosen, self._is_chosen = self.inputs.rows.given(np.int64), Rows().given(bool)
        used = Rows()
        self._new_rows, self._old_rows = used.given(np.int64), used.given(np.int64)
        self._first_taps: HeldTaps = {}

    def record(self, taps: Sequence[Tap], last: int, first_layers: Mapping[int, Matrix], first_taps: HeldTaps) -> None:
        """Record the blocks up to `last`. The first pass holds these taps, and the layers that it has yet to read."""
        self.held, self._first_taps = {}, first_taps
        forward = Forward(self, self._weights.network, taps)
        last_layer = forward.run_to(last)
        for layer, states in (forward.lensed | {last: last_layer}).items():
            self._replace(first_layers[layer], states)
        self._recorded = self.take_sections()

    def tap(self, name: str, x: Matrix, width: int) -> None:
        self._replace(self._first_taps[name][0], x)

    def _replace(self, old: Matrix, new: Matrix) -> None:
        copy_rows(self._program, new, old, sources=self._new_rows, targets=self._old_rows)

    def attention(self, query: Matrix, key: Matrix, value: Matrix, attention: SelfAttention) -> Matrix:
        if self._is_alone:
            return self._attend(query, key, value, attention)
        first_pass = self._is_chosen.shape[0].buffer(query.shape[1]), *next(self._attended)
        for old, new in zip(first_pass, (query, key, value), strict=True):
            copy_rows(self._program, new, old, targets=self._chosen)
        return self._take(self._attend(*first_pass, attention, self._is_chosen), self._chosen)

    def run(self, run: Run, batch: PackedBatch, chosen: Ints, new_rows: Ints, old_rows: Ints) -> None:
        """Compute the `chosen` tokens of the batch. The `new_rows` among them replace the first pass's `old_rows`."""
        counts = np.diff(np.searchsorted(chosen, batch.offsets))
        self.inputs.bind(run, batch, chosen, offsets_of(counts[counts > 0]) if self._is_alone else None)
        run.bind(self._chosen, chosen)
        run.bind(self._is_chosen, np.bincount(chosen, minlength=len(batch.ids)) > 0)
        run.bind(self._new_rows, new_rows)
        run.bind(self._old_rows, old_rows)
        execute(self._recorded, run, release=run.team.cores <= _FEW_CORES)
