"""Choose a precision for each block, so that the native back end keeps its limits at the least cost.

A block runs in the fastest form of int16, in `fine` int16, or in `float32`. A mix, short for mixed precision, maps the
name of each product that does not run in the fastest form to its precision. A store's manifest records it.

The search starts from each way to deal with the model's tokens at risk, and always checks the cheapest plan next, on
the built-in sample. A plan's cost includes that of computing those tokens again. A plan that fails the check gives way
to one in which the blocks up to the failing one are more precise.

The costs are fixed numbers, and the kernels give the same bits everywhere, so the mix does not depend on the processor.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from layertap_engine.backends.accuracy import (
    FAST_LIMIT,
    ROW_LIMIT,
    Sample,
    Vectors,
    layer_errors,
    rare_row_errors,
    tap_errors,
)
from layertap_engine.backends.cache import cached_as, entry_for, key_of
from layertap_engine.backends.protocol import Choice
from layertap_engine.backends.risk import (
    INT16_RISK_LIMIT,
    NeuronReading,
    RepairRule,
    SavedWatch,
    Watch,
    candidates,
    from_saved,
    narrowed,
    to_saved,
)
from layertap_engine.config.layers import SCORE, Tap
from layertap_engine.config.options import Options, PrecisionMix, ProductPrecision
from layertap_engine.models.model import Model
from layertap_engine.system.errors import counted, log
from layertap_engine.system.progress import SlowStep
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Floats
from .backend import NativeBackend, NativeModel, product_stages, weights_in
from .repair import tokens_to_repair
from .weights import NativeWeights

Result = TypeVar("Result")

SAMPLE_LIMIT = FAST_LIMIT / 2
"""The limit for a layer on the built-in sample. It leaves room, since a corpus can be harder than the sample is."""

_TIME: dict[ProductPrecision | None, float] = {None: 1, "fine": 1.25, "float32": 2.3}
"""The time of a product in each precision, relative to the fastest form, which is None."""
_SPARE_ROOM = 1.5
"""The blocks that are made `fine` must account for this many times the squared error that is over the limit."""
_LONGER_INPUTS = 2
"""A token at risk has about this many times more neighbours in a corpus than in the sample's short texts."""


@dataclass(frozen=True)
class PrecisionPlan:
    """What was chosen for one model and one set of options. It is cached as JSON."""

    precisions: dict[int, ProductPrecision]
    """The precision of each stage of `product_stages` that does not run in the fastest form."""
    watched: SavedWatch

    def __str__(self) -> str:
        counts = Counter(self.precisions.values())
        return " and ".join(f"{counted(count, 'block')} in {name}" for name, count in counts.items()) or "all in int16"


@dataclass(frozen=True)
class Measured:
    """What a plan gives on the sample, for each of the sample's taps."""

    errors: list[float]
    rare_rows: list[float]
    recomputed: float
    """The share of the sample's tokens that were computed again."""


class _SampleRun(NamedTuple):
    vectors: Vectors
    readings: list[dict[int, NeuronReading]]
    """One for each batch."""
    watch: Watch
    recomputed: int


class PrecisionSearch:
    """Finds the plan for one model and one set of options."""

    def __init__(self, model: Model, options: Options, threads: int) -> None:
        self._model, self._options, self._threads = model, options, threads
        self._native = NativeModel(model, threads)
        self._sample = Sample(model, options)
        self._folder = entry_for(model, "native")
        self._taps, self._stored = self._sample.taps, self._sample.stored
        self._depth = max(options.layers)
        self._stages = product_stages(model.network)

    def open(self) -> Choice:
        key = self._stored, self._options.dtype, self._options.keeps_single_rows
        plan = self._cached(PrecisionPlan, "plan", key, self._search)
        measured, mix = self._measure(plan), self._mix(plan)
        weights = self._native.weights(mix, self._depth)
        backend = self._backend(weights, self._repair(plan), self._options.taps)
        errors = layer_errors([measured.errors[tap] for tap in self._stored], self._options)
        if math.isfinite(max(errors)):
            return Choice(backend, errors, mix=mix or None, recomputed=measured.recomputed)
        log.warning("%s gives NaN or infinity on the built-in sample, so it runs in float32.", self._model.card.name)
        return Choice(backend, mix=mix)

    def _backend(self, weights: NativeWeights, repair: RepairRule, taps: Sequence[Tap]) -> NativeBackend:
        variant, dtype = self._native.variant, None if self._options.no_vectors else self._options.dtype
        return NativeBackend(weights, variant, repair, taps, self._threads, maximum=self._sample.maximum, dtype=dtype)

    def _cached(self, kind: type[Result], name: str, key: object, make: Callable[[], Result]) -> Result:
        return cached_as(kind, f"{self._folder}/{name}-{key_of(self._sample.key, key)}", make)

    def _mix(self, plan: PrecisionPlan) -> PrecisionMix:
        return {name: precision for stage, precision in plan.precisions.items() for name in self._stages[stage]}

    def _repair(self, plan: PrecisionPlan) -> RepairRule:
        return RepairRule(from_saved(self._model.network, plan.watched), INT16_RISK_LIMIT, self._sample.specials)

    def _up_to(self, last: int, precision: ProductPrecision) -> dict[int, ProductPrecision]:
        return {stage: precision for stage in self._stages if stage <= last}

    def _search(self) -> PrecisionPlan:
        """Return the cheapest plan that passes the check. A plan that fails gives way to a more precise one."""
        plans = self._plans_for_risks()
        while True:
            plans.remove(plan := min(plans, key=self._cost))
            if not (failures := self._failures(plan)) or not (better := self._more_precise(plan, failures)):
                return plan
            plans.append(better)

    def _more_precise(self, plan: PrecisionPlan, failures: list[int]) -> PrecisionPlan | None:
        """Take the first of five steps that changes anything. Returns None if all is in float32 already."""
        steps: tuple[dict[int, ProductPrecision], ...] = (
            self._up_to(min(self._enough_for_layers(plan), failures[-1]), "fine") | plan.precisions,
            self._up_to(failures[-1], "fine") | plan.precisions,
            plan.precisions | {stage: "float32" for stage in self._stages if stage == failures[0]},
            plan.precisions | self._up_to(failures[0], "float32"),
            self._up_to(max(map(self._stage_of, self._stored)), "float32"),
        )
        precisions = next((dict(sorted(step.items())) for step in steps if step != plan.precisions), None)
        if precisions is None:
            return None
        is_exact = all(
            precisions.get(stage) == "float32" for stage in self._stages if stage <= max(plan.watched, default=0)
        )
        return PrecisionPlan(precisions, {} if is_exact else plan.watched)

    def _enough_for_layers(self, plan: PrecisionPlan) -> int:
        """Estimate up to which stage `fine` is needed, if the layers are only a little over their limit, or return -1.

        The blocks' errors add up as squares. So the first blocks in the fastest form are made `fine`, until they
        account for the excess with room to spare.
        """
        measured = self._measure(plan)
        if any(measured.rare_rows[tap] > self._row_limit(plan, tap) for tap in self._stored):
            return -1
        squares = {
            tap.layer: error**2 for tap, error in zip(self._taps, measured.errors, strict=True) if tap.site == "layer"
        }
        excess = max(measured.errors[tap] for tap in self._stored) ** 2 - self._allowed_error**2
        needed = squares.get(max(plan.precisions, default=0), 0) + _SPARE_ROOM * excess
        return next((layer for layer, square in squares.items() if square >= needed), -1)

    def _plans_for_risks(self) -> list[PrecisionPlan]:
        """Return the ways to deal with tokens at risk. Up to the last watched block, run in `fine` int16 and repair
        them, or run in float32. In the fastest form, too many tokens would be at risk.
        """
        watched = {layer: one for layer, one in self._watched.items() if layer <= self._depth}
        if not watched:
            return [PrecisionPlan({}, {})]
        last = max(watched)
        return [PrecisionPlan(self._up_to(last, "fine"), watched), PrecisionPlan(self._up_to(last, "float32"), {})]

    def _cost(self, plan: PrecisionPlan) -> float:
        """Return a plan's time for each token, in units of one block in the fastest form."""
        first_pass = sum(_TIME[plan.precisions.get(layer)] for layer in range(1, self._depth + 1))
        if not plan.watched:
            return first_pass
        repair, chosen = self._repair(plan), 0
        for batch, readings in zip(self._batches, self._reference.readings, strict=True):
            own = {layer: readings[layer] for layer in plan.watched}
            chosen += len(tokens_to_repair(repair, batch, own, causal=self._model.causal)[0])
        return first_pass + _LONGER_INPUTS * chosen / self._token_count * _TIME["float32"] * max(plan.watched)

    def _failures(self, plan: PrecisionPlan) -> list[int]:
        """Return the stages whose stored taps fail the check."""
        measured = self._measure(plan)
        errors, rare_rows, allowed = measured.errors, measured.rare_rows, self._allowed_error
        failed = (tap for tap in self._stored if errors[tap] > allowed or rare_rows[tap] > self._row_limit(plan, tap))
        return sorted(map(self._stage_of, failed))

    @property
    def _allowed_error(self) -> float:
        """The part of a layer's limit that the storage type leaves for the arithmetic."""
        return math.sqrt(SAMPLE_LIMIT**2 - layer_errors([0] * len(self._options.taps), self._options)[0] ** 2)

    def _row_limit(self, plan: PrecisionPlan, tap: int) -> float:
        """Return the largest estimate for a rare row that passes the check.

        A block that needs float32 after blocks that do not is one that magnifies errors, theirs too. The tail is then
        heavier than a sample shows, as in GPT-2's last layer, so the check leaves more room.
        """
        if not self._options.keeps_single_rows:
            return math.inf
        is_exact = [plan.precisions.get(stage) == "float32" for stage in self._stages if stage <= self._stage_of(tap)]
        return ROW_LIMIT / 2 if any(later and not earlier for earlier, later in pairwise(is_exact)) else ROW_LIMIT

    def _stage_of(self, tap: int) -> int:
        return self._depth + 1 if self._taps[tap].site == SCORE else self._taps[tap].layer

    def _measure(self, plan: PrecisionPlan) -> Measured:
        def measure() -> Measured:
            expected = self._reference.vectors
            weights = self._native.weights(self._mix(plan), self._model.network.depth)
            heading = f"Checking the accuracy of {self._model.card.name} with {plan}"
            found, _, _, recomputed = self._run(weights, self._repair(plan), heading)
            counts = [len(batch.starts) for batch in self._sample.batches]

            def rows(vectors: Vectors, *, tokens: bool) -> Vectors:
                cuts = (slice(count, None) if tokens else slice(count) for count in counts)
                return [[tap[cut] for tap in taps] for taps, cut in zip(vectors, cuts, strict=True)]

            errors = tap_errors(rows(found, tokens=False), rows(expected, tokens=False), self._sample.batches)
            tokens = not self._options.is_scoring
            rare_rows = rare_row_errors(rows(found, tokens=tokens), rows(expected, tokens=tokens), self._taps)
            return Measured(errors.tolist(), rare_rows.tolist(), recomputed / self._token_count)

        return self._cached(Measured, "errors", plan, measure)

    @cached_property
    def _batches(self) -> list[PackedBatch]:
        """The sample's batches. Unless they are for scores, each token is a span too, after the spans of the rows."""
        if self._options.is_scoring:
            return self._sample.batches
        return [
            replace(rows, starts=np.append(rows.starts, tokens.starts), stops=np.append(rows.stops, tokens.stops))
            for rows, tokens in zip(self._sample.batches, self._sample.token_batches, strict=True)
        ]

    @property
    def _token_count(self) -> int:
        return sum(len(batch.ids) for batch in self._batches)

    @property
    def _watched(self) -> SavedWatch:
        return self._cached(SavedWatch, "watched", None, lambda: to_saved(self._reference.watch))

    @cached_property
    def _reference(self) -> _SampleRun:
        """The sample in float32, with the blocks that need watching and their readings."""
        never = RepairRule(candidates(self._model, self._threads), math.inf, self._sample.specials)
        run = self._run(self._native.exact, never, f"Running a sample in float32 on {self._model.card.name}")
        watch, readings = narrowed(run.watch, run.readings)
        return run._replace(watch=watch, readings=readings)

    def _run(self, weights: NativeWeights, repair: RepairRule, heading: str) -> _SampleRun:
        step = SlowStep(heading, len(self._batches) * weights_in(self._model.network))
        step.advance(0)
        backend = self._backend(weights, repair, self._taps)

        def run(batch: PackedBatch) -> tuple[list[Floats], dict[int, NeuronReading], int]:
            results, readings, recomputed = backend.outcome(batch, report=step.advance)
            return results.pooled([tap.name for tap in self._taps]), readings, recomputed

        with ThreadPoolExecutor(self._threads) as pool:
            vectors, readings, counts = zip(*pool.map(run, self._batches), strict=True)
        return _SampleRun(list(vectors), list(readings), repair.watch, sum(counts))
