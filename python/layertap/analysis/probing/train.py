"""Train and test a list of probes on several cores.

Each probe is trained in every fold of its task, and the folds' predictions are concatenated. A classifier is trained in
every round of a fold, and its predictions are averaged. Ridge needs no rounds, since it can use its dev split twice.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from layertap.analysis.results import CodeLength
from layertap.analysis.splits import Fold, TrainDevTest
from layertap.analysis.training import torch_device
from layertap.analysis.workers import Workers, workers
from layertap.flags.shared import WorkFlags
from layertap_engine.system.errors import log
from layertap_kernels.arrays import Doubles, Ints
from .classify import LabelledInputs, ProbeTrainer, batch_size
from .inputs import ProbeInputs, VectorInputs
from .ridge import RidgeData, regress
from .scores import Predictions, Residuals, tested_variances
from .search import Journal, search_mlps
from .task import ClassificationProbeTask, Labels, ProbeTask, RegressionProbeTask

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


@dataclass(frozen=True, eq=False)
class RidgeOutcome:
    """How a regression did. Over several folds, the penalties are medians, and the loss and the weights are means."""

    residuals: Residuals
    baseline: Residuals | None
    """Those of the covariates alone, if there are any."""
    dev_loss: float
    alphas: Doubles
    predicted: Doubles | None
    """The prediction for each test example, if there is one target. For many, it would take too much memory."""
    weights: Doubles | None
    """As in a `RidgeFit`, but on the vectors before they were standardised."""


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
        folds = probe.task.plan.folds
        rounds = len(folds) if isinstance(probe.task, RegressionProbeTask) else sum(map(len, folds))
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
    examples = max(probe.task.sizes.train for probe in probes)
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
        plan = probe.task.plan
        if isinstance(probe.task, RegressionProbeTask):
            variances = tested_variances(probe.labels[plan.test_indices].reshape(len(plan.test_indices), -1))
            return _merge_regressions(
                self._pool.run([partial(self._regress, probe, fold, variances) for fold in plan.folds])
            )
        by_fold = self._pool.run([partial(self._train_fold, probe, fold) for fold in plan.folds])
        outcome = _merge_classifiers(by_fold, Predictions.concatenated)
        if self._trials:  # a search takes long, so report each result as it comes
            tested = outcome.predictions
            log.info("%s: H(T|R) %.4f, accuracy %.4f", probe.title, tested.cross_entropy, tested.accuracy)
        if not outcome.converged:
            log.warning("The probe for %s was still gaining when it stopped. A better one exists.", probe.title)
        return outcome

    def _regress(self, probe: ProbeSpec, fold: Fold, variances: Doubles) -> RidgeOutcome:
        task, tick = cast(RegressionProbeTask, probe.task), self._pool.ticker(probe.title)
        untested, values = task.plan.untested(fold), probe.labels.reshape(len(probe.labels), -1)
        splits = fold[0]._replace(train=untested) if untested else fold[0]
        inputs = probe.make_inputs(splits)
        train, dev, test = (
            RidgeData(own, split.indices, task.covariates, values) for own, split in zip(inputs, splits, strict=True)
        )
        fit = regress(train, cast(Ints, task.plan.units)[train.indices] if untested else dev, test, tick)
        true = values[test.indices]
        tick(1)
        return RidgeOutcome(
            Residuals.of(true, fit.predicted, variances),
            None if fit.baseline is None else Residuals.of(true, fit.baseline, variances),
            fit.dev_loss,
            fit.alphas,
            fit.predicted[:, 0] if probe.labels.ndim == 1 else None,
            _before_standardising(fit.weights, inputs[0]),
        )

    def _train_fold(self, probe: ProbeSpec, fold: Fold) -> ClassifierOutcome:
        by_round = [self._train_round(probe, splits, will_be_averaged=len(fold) > 1) for splits in fold]
        if len(by_round) == 1:
            return by_round[0]
        return _merge_classifiers(by_round, partial(Predictions.averaged, labels=probe.labels[fold[0].test.indices]))

    def _train_round(self, probe: ProbeSpec, splits: TrainDevTest, *, will_be_averaged: bool) -> ClassifierOutcome:
        tick = self._pool.ticker(probe.title)
        inputs = probe.make_inputs(splits)
        labels = [probe.labels[split.indices] for split in splits]
        class_count = len(cast(ClassificationProbeTask, probe.task).classes)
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


def _merge_classifiers(
    outcomes: Sequence[ClassifierOutcome], merge_predictions: Callable[[list[Predictions]], Predictions]
) -> ClassifierOutcome:
    return replace(
        outcomes[0],
        predictions=merge_predictions([outcome.predictions for outcome in outcomes]),
        dev_loss=statistics.fmean(outcome.dev_loss for outcome in outcomes),
        converged=all(outcome.converged for outcome in outcomes),
        weights=_mean_weights(outcomes),
    )


def _merge_regressions(folds: Sequence[RidgeOutcome]) -> RidgeOutcome:
    baselines = [fold.baseline for fold in folds if fold.baseline]
    predicted = [fold.predicted for fold in folds if fold.predicted is not None]
    return RidgeOutcome(
        Residuals.concatenated([fold.residuals for fold in folds]),
        Residuals.concatenated(baselines) if baselines else None,
        statistics.fmean(fold.dev_loss for fold in folds),
        np.quantile([fold.alphas for fold in folds], 0.5, axis=0, method="lower"),
        np.concatenate(predicted) if predicted else None,
        _mean_weights(folds),
    )


def _mean_weights(outcomes: Sequence[Outcome]) -> Doubles | None:
    weights = [outcome.weights for outcome in outcomes if outcome.weights is not None]
    return np.mean(weights, axis=0) if weights else None
