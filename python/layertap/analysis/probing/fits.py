"""Train and test some probes, one on each core."""

import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from layertap.analysis.folds import Round
from layertap.analysis.results import CodeLength
from layertap.analysis.training import torch_device
from layertap.analysis.workers import workers
from layertap.flags.shared import WorkFlags
from layertap_engine.system.errors import log
from .classify import Labelled, Predictions, ProbeTrainer
from .code_length import code_length
from .inputs import ProbeInputs
from .journal import Journal
from .ridge import Regressed, regress
from .task import Labels, ProbeTask, Task


@dataclass(frozen=True, eq=False)
class Fit:
    """A probe that is to be trained in each round of a task's design."""

    title: str
    inputs: Callable[[Round], Sequence[ProbeInputs]]
    labels: Labels
    mdl: bool = False


@dataclass(frozen=True, eq=False)
class Outcome:
    """The settings and the code length are those of the first round."""

    scores: Predictions
    dev_loss: float
    settings: dict[str, float]
    mdl: CodeLength | None
    converged: bool


class Run(NamedTuple):
    """The probes for one task and one seed."""

    fits: Mapping[Hashable, Fit]
    task: Task
    seed: int


def probe_device(device: str, *, linear: bool) -> str:
    """A linear probe is too small to gain from a GPU, so it goes there only when sent."""
    return "cpu" if linear and device == "auto" else torch_device(device)


def train_fits(
    runs: Sequence[Run], flags: WorkFlags, device: str, trials: int | None = None
) -> list[dict[Hashable, Any]]:
    """Linear probes, or for each the best of some `trials` of MLPs. Each gives an `Outcome`, or is `Regressed`."""

    def in_round(fit: Fit, task: Task, seed: int, splits: Round, *, is_averaged: bool) -> Outcome | Regressed:
        tick, inputs, labels = pool.ticker(fit.title), fit.inputs(splits), [fit.labels[one.places] for one in splits]
        if not isinstance(task, ProbeTask):
            regressed = regress(inputs, labels, tick)
            tick(1)
            return regressed
        trainer = ProbeTrainer(len(task.classes), trials, seed, device, tick, pool.run, is_averaged)
        train, dev, test = map(Labelled, inputs, labels)
        settings = len(task.classes), seed, device, is_averaged
        journals.append(journal := Journal(zip(inputs, labels, strict=True), settings) if trials else None)
        best, mdl = trainer.search(train, dev, test, journal), None
        if fit.mdl and splits is task.design.first:
            mdl = code_length(trainer, train, dev, splits[0].examples.records, best.architecture)
        return Outcome(best.scores, best.curve[-1], best.settings, mdl, best.converged)

    def in_fold(fit: Fit, task: Task, seed: int, rounds: Sequence[Round]) -> Outcome | Regressed:
        members = [in_round(fit, task, seed, splits, is_averaged=len(rounds) > 1) for splits in rounds]
        return _combined(members, fit.labels[rounds[0][2].places]) if members[1:] else members[0]

    def job(fit: Fit, task: Task, seed: int) -> Outcome | Regressed:
        outcome = _combined(pool.run([partial(in_fold, fit, task, seed, rounds) for rounds in task.design.folds]))
        if isinstance(outcome, Outcome) and trials:  # a search takes long
            scores = outcome.scores
            log.info("%s: H(T|R) %.4f, accuracy %.4f", fit.title, scores.bits.mean(), scores.correct.mean())
        if isinstance(outcome, Outcome) and not outcome.converged:
            log.warning("The probe for %s was still gaining when it stopped. A better one exists.", fit.title)
        return outcome

    fits, journals = [(fit, run.task, run.seed) for run in runs for fit in run.fits.values()], list[Journal | None]()
    probes = f"{len(fits) * trials} MLPs" if trials else f"{len(fits)} linear probe{'s' * (len(fits) > 1)}"
    designs = [run.task.design for run in runs]
    heading = f"Training {probes} on {max(design.sizes.train for design in designs):,} examples"
    if (folds := max(len(design.folds) for design in designs)) > 1:
        heading += f" in each of {folds} folds"
    total = sum((trials or 1) * sum(map(len, task.design.folds)) + fit.mdl for fit, task, _ in fits)
    with workers(f"{heading} ({device})", total, flags, torch=bool(trials) or device != "cpu") as pool:
        outcomes = iter(pool.run([partial(job, *own) for own in fits]))
    for journal in filter(None, journals):
        journal.discard()
    return [{key: next(outcomes) for key in run.fits} for run in runs]


def _combined(parts: Sequence[Any], labels: Labels | None = None) -> Outcome | Regressed:
    """The outcomes of several folds, end to end. Or the mean of one fold's rounds, given the `labels` of its test."""
    dev_loss = statistics.fmean(one.dev_loss for one in parts)
    if isinstance(parts[0], Regressed):
        values = [one.predicted for one in parts]
        predicted = np.concatenate(values) if labels is None else np.mean(values, axis=0)
        return Regressed(predicted, dev_loss, statistics.median_low(one.alpha for one in parts))
    first: Outcome = parts[0]
    each = [one.scores for one in parts]
    scores = Predictions.joined(each) if labels is None else Predictions.averaged(each, labels)
    return replace(first, scores=scores, dev_loss=dev_loss, converged=all(one.converged for one in parts))
