"""Train and test a list of probes on several cores.

Each probe is trained in every fold of its task, and in every round of that fold. The predictions of a fold's rounds are
averaged, and those of the folds are concatenated.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from layertap.analysis.results import CodeLength
from layertap.analysis.splits import Fold, TrainDevTest
from layertap.analysis.training import torch_device
from layertap.analysis.workers import Workers, workers
from layertap.flags.shared import WorkFlags
from layertap_engine.system.errors import log
from layertap_kernels.arrays import Doubles
from .classify import LabelledInputs, ProbeTrainer, batch_size
from .inputs import ProbeInputs, VectorInputs
from .ridge import RidgeOutcome, regress
from .scores import Predictions
from .search import Journal, search_mlps
from .task import ClassificationProbeTask, Labels, ProbeTask

MakeInputs = Callable[[TrainDevTest], Sequence[ProbeInputs]]
"""Returns a probe's inputs for train, dev and test."""


@dataclass(frozen=True, eq=False)
class ProbeSpec:
    """One probe to train, such as that of a layer or of a control."""

    title: str
    """What the progress bar and the log call it."""
    task: ProbeTask
    make_inputs: MakeInputs
    labels: Labels
    """The task's labels, or those of its control task."""
    seed: int
    mdl: bool = False
    """Whether to measure the online code length too."""


@dataclass(frozen=True, eq=False)
class ClassifierOutcome:
    """How a classifier did. Over several rounds or folds, `settings` and `mdl` are those of the first."""

    predictions: Predictions
    dev_loss: float
    settings: dict[str, float]
    mdl: CodeLength | None
    converged: bool
    weights: Doubles | None = None
    """As in a `Trial`, but on the vectors before they were standardised, and averaged over the rounds."""


Outcome = ClassifierOutcome | RidgeOutcome


def probe_device(device: str, *, linear: bool) -> str:
    """Return torch's name for `--device`. A linear probe is too small to gain from a GPU, so `auto` means the CPU."""
    return "cpu" if linear and device == "auto" else torch_device(device)


def train_probes(
    probes: Sequence[ProbeSpec], flags: WorkFlags, device: str, trials: int | None = None
) -> dict[ProbeSpec, Any]:
    """Train and test the probes. Classifiers are linear or, given `trials`, the best of that many MLPs.

    Each probe's outcome is a `ClassifierOutcome` or, if its task is a regression, a `RidgeOutcome`.
    """
    total = 0
    for probe in probes:
        rounds = sum(len(fold) for fold in probe.task.plan.folds)
        total += rounds * (trials or 1) + int(probe.mdl)
    needs_torch = trials is not None or device != "cpu"
    with workers(_heading(probes, trials, device), total, flags, torch=needs_torch) as pool:
        runner = _ProbeRunner(pool, device, trials)
        outcomes = pool.run([partial(runner.train_all_folds, probe) for probe in probes])
    for journal in runner.journals:  # every search has finished, so none will be resumed
        journal.discard()
    return dict(zip(probes, outcomes, strict=True))


def _heading(probes: Sequence[ProbeSpec], trials: int | None, device: str) -> str:
    if trials:
        models = f"{len(probes) * trials} MLPs"
    else:
        models = "1 linear probe" if len(probes) == 1 else f"{len(probes)} linear probes"
    examples = max(probe.task.plan.sizes.train for probe in probes)
    folds = max(len(probe.task.plan.folds) for probe in probes)
    in_folds = f" in each of {folds} folds" if folds > 1 else ""
    return f"Training {models} on {examples:,} examples{in_folds} ({device})"


class _ProbeRunner:
    def __init__(self, pool: Workers, device: str, trials: int | None) -> None:
        self._pool = pool
        self._device = device
        self._trials = trials
        self.journals: list[Journal] = []

    def train_all_folds(self, probe: ProbeSpec) -> Outcome:
        by_fold = self._pool.run([partial(self._train_fold, probe, fold) for fold in probe.task.plan.folds])
        outcome = _merge(by_fold, np.concatenate, Predictions.concatenated)
        if isinstance(outcome, ClassifierOutcome):
            if self._trials:  # a search takes long, so report each result as it comes
                tested = outcome.predictions
                log.info("%s: H(T|R) %.4f, accuracy %.4f", probe.title, tested.cross_entropy, tested.accuracy)
            if not outcome.converged:
                log.warning("The probe for %s was still gaining when it stopped. A better one exists.", probe.title)
        return outcome

    def _train_fold(self, probe: ProbeSpec, fold: Fold) -> Outcome:
        by_round = [self._train_round(probe, splits, will_be_averaged=len(fold) > 1) for splits in fold]
        if len(by_round) == 1:
            return by_round[0]
        test_labels = probe.labels[fold[0].test.indices]
        return _merge(by_round, partial(np.mean, axis=0), partial(Predictions.averaged, labels=test_labels))

    def _train_round(self, probe: ProbeSpec, splits: TrainDevTest, *, will_be_averaged: bool) -> Outcome:
        tick = self._pool.ticker(probe.title)
        inputs = probe.make_inputs(splits)
        labels = [probe.labels[split.indices] for split in splits]
        if not isinstance(probe.task, ClassificationProbeTask):
            outcome = regress(inputs, labels, tick)
            tick(1)
            return replace(outcome, weights=_before_standardising(outcome.weights, inputs[0]))

        class_count = len(probe.task.classes)
        trainer = ProbeTrainer(class_count, probe.seed, self._device, tick, keep_probabilities=will_be_averaged)
        train, dev, test = map(LabelledInputs, inputs, labels)
        if self._trials:
            settings = class_count, probe.seed, self._device, will_be_averaged
            journal = Journal(zip(inputs, labels, strict=True), settings)
            self.journals.append(journal)
            best = search_mlps(
                partial(trainer.run_trial, train, dev, test),
                trials=self._trials,
                seed=probe.seed,
                batch_size=batch_size(train.inputs, linear=False),
                journal=journal,
                pool=self._pool,
                on_finished=partial(tick, 1),
            )
        else:
            best = trainer.run_trial(train, dev, test)
            tick(1)

        mdl = None
        if probe.mdl and splits is probe.task.plan.first_round:
            mdl = trainer.code_length(train, dev, splits.train.examples.records, best.mlp)
            tick(1)
        weights = _before_standardising(best.weights, inputs[0])
        return ClassifierOutcome(best.predictions, best.dev_loss, best.settings, mdl, best.converged, weights)


def _before_standardising(weights: Doubles | None, inputs: ProbeInputs) -> Doubles | None:
    """Return the weights that do to the raw features what these do to the standardised ones."""
    if weights is None or not isinstance(inputs, VectorInputs):
        return None
    return np.asarray(weights * np.concatenate([reader.recipe.last[1] for reader in inputs.readers]))


def _merge(
    outcomes: Sequence[Any],
    merge_values: Callable[[list[Any]], Any],
    merge_predictions: Callable[[list[Predictions]], Predictions],
) -> Outcome:
    """Merge outcomes of one kind. The functions merge the predictions of regressions and of classifiers."""
    dev_loss = statistics.fmean(outcome.dev_loss for outcome in outcomes)
    all_weights = [outcome.weights for outcome in outcomes if outcome.weights is not None]
    weights = np.mean(all_weights, axis=0) if all_weights else None
    if isinstance(outcomes[0], RidgeOutcome):
        predicted = merge_values([outcome.predicted for outcome in outcomes])
        return RidgeOutcome(predicted, dev_loss, statistics.median_low(outcome.alpha for outcome in outcomes), weights)
    first: ClassifierOutcome = outcomes[0]
    predictions = merge_predictions([outcome.predictions for outcome in outcomes])
    converged = all(outcome.converged for outcome in outcomes)
    return replace(first, predictions=predictions, dev_loss=dev_loss, converged=converged, weights=weights)
