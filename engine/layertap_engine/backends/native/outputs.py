"""What a recorded forward pass gives back: each tap's rows, statistics and partial vectors, or the scores."""

from typing import NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike

from layertap_engine.backends.protocol import Finished
from layertap_engine.models.network import Head
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.activations import log_sum_exp, pick_logits, sum_exponentials
from layertap_kernels.arrays import Doubles, Floats, Ints, Stored
from layertap_kernels.moments import Moments
from layertap_kernels.pooling import GROUP_ROWS, SUM_ROWS, finish_rows, moments_from, pool_rows
from layertap_kernels.program import Placeholder, Program, Rows
from layertap_kernels.ragged import covered, offsets_of
from layertap_kernels.team import Run


class _Spans:
    """Placeholders for some spans. Their starts and stops are given twice: before pruning, and after it."""

    def __init__(self) -> None:
        self.rows = Rows()
        self.bounds = [(self.rows.given(np.int64), self.rows.given(np.int64)) for _ in range(2)]

    def bind(self, run: Run, starts: Ints, stops: Ints, new_index: Ints) -> None:
        values = (starts, stops), (new_index[starts], new_index[stops])
        for placeholders, arrays in zip(self.bounds, values, strict=True):
            run.bind(placeholders[0], arrays[0])
            run.bind(placeholders[1], arrays[1])


class _Tap(NamedTuple):
    partials: Placeholder
    sums: Placeholder
    vectors: Placeholder | None


class _Scores(NamedTuple):
    sums: Placeholder
    target_logits: Placeholder
    firsts: Ints
    """The id of the first token in each slice of the head."""


class Results(NamedTuple):
    """The arrays that one run fills, by the name of the tap."""

    partials: dict[str, Floats]
    sums: dict[str, Doubles]
    vectors: dict[str, Stored]
    whole_count: int
    scores: dict[str, tuple[Doubles, Doubles, Ints]]
    """The sums of `sum_exponentials`, each span's logit, and the id of the first token in each slice."""
    score_rows: Ints
    """Each span's row in those sums."""

    def pooled(self, names: list[str]) -> list[Floats]:
        """Return the pooled vectors, or the scores, of the spans that were not whole rows."""
        return [self._score(name) if name in self.scores else self.partials[name] for name in names]

    def _score(self, name: str) -> Floats:
        sums, target_logits, firsts = self.scores[name]
        everything, *by_class = log_sum_exp(sums)[self.score_rows].T
        columns = [(everything - logit) / np.log(2) for logit in (target_logits, *by_class)]
        if sums.shape[2] > 4:
            best_slices = sums[self.score_rows, :, 0].argmax(axis=1)
            columns.append(firsts[best_slices] + sums[self.score_rows, best_slices, 4])
        return np.stack(columns, 1, dtype=np.float32)

    def moments(self, name: str) -> Moments | None:
        return moments_from(self.sums[name], self.whole_count)

    def finished(self, names: list[str], recomputed: int) -> Finished | None:
        moments = [one for name in names if (one := self.moments(name))]
        if len(moments) < len(names):
            return None
        return Finished(moments, [self.vectors[name] for name in names if self.vectors], self.pooled(names), recomputed)


class Outputs:
    """Records the steps that emit taps. Whole rows are measured, and stored as `dtype` unless that is None."""

    def __init__(self, *, maximum: bool = False, dtype: DTypeLike | None = None) -> None:
        self._maximum, self._has_vectors, self._dtype = maximum, dtype is not None, np.dtype(dtype)
        self._whole, self._partial, self._groups = _Spans(), _Spans(), Rows()
        self._kept, self._targets = Rows().given(np.int64), self._partial.rows.given(np.int64)
        self._is_pruned = False
        self._taps: dict[str, _Tap] = {}
        self._scores: dict[str, _Scores] = {}

    def prune(self) -> Placeholder:
        """Return the rows that some span pools. Later taps are given only those."""
        self._is_pruned = True
        return self._kept

    def tap(self, program: Program, name: str, x: Placeholder, width: int) -> None:
        vectors = None
        if self._has_vectors:
            vectors = self._whole.rows.given(np.uint16 if self._dtype == np.float16 else np.float32, width)
        tap = _Tap(
            self._partial.rows.given(np.float32, width), self._groups.given(np.float64, SUM_ROWS, width), vectors
        )
        pool_rows(program, x, *self._partial.bounds[self._is_pruned], self._maximum, tap.partials)
        finish_rows(program, x, *self._whole.bounds[self._is_pruned], self._maximum, tap.sums, vectors)
        self._taps[name] = tap

    def score(self, program: Program, name: str, logits: Placeholder, head: Head, place: int) -> None:
        """Take in the logits of the head's slice at `place`."""
        if name not in self._scores:
            sums = logits.shape[0].given(np.float64, len(head.slices), 1 + head.columns)
            firsts = offsets_of([w.outputs for w in head.slices])
            self._scores[name] = _Scores(sums, self._partial.rows.given(np.float64), firsts)
        scores = self._scores[name]
        first = int(scores.firsts[place])
        classes = cast(Floats, head.classes)[:, first : first + head.slices[place].outputs]
        rows = self._partial.bounds[self._is_pruned][0]
        pick_logits(program, logits, first, rows, self._targets, scores.target_logits)
        sum_exponentials(program, logits, classes, scores.sums, place)

    def bind(self, run: Run, batch: PackedBatch, whole: Ints) -> Results:
        """Give a run its spans and its output arrays. `whole` has the indices of the spans that are whole rows."""
        is_kept = covered(batch.starts, batch.stops, len(batch.ids))
        new_index = offsets_of(is_kept)
        is_partial = np.ones(len(batch.starts), bool)
        is_partial[whole] = False
        run.bind(self._kept, is_kept.nonzero()[0])
        self._whole.bind(run, batch.starts[whole], batch.stops[whole], new_index)
        self._partial.bind(run, batch.starts[is_partial], batch.stops[is_partial], new_index)
        run.values[self._groups] = -(-len(whole) // GROUP_ROWS)
        scores = {}
        if self._scores:
            run.bind(self._targets, cast(Ints, batch.targets))
        for name, (sums, target_logits, firsts) in self._scores.items():
            scores[name] = run.output(sums), run.output(target_logits), firsts
            scores[name][1].fill(0)
        return Results(
            {name: run.output(tap.partials) for name, tap in self._taps.items()},
            {name: run.output(tap.sums) for name, tap in self._taps.items()},
            {name: run.output(tap.vectors).view(self._dtype) for name, tap in self._taps.items() if tap.vectors},
            len(whole),
            scores,
            new_index[batch.starts],
        )
