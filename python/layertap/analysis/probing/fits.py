"""Train and test some probes, one on each core."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from layertap.analysis.flags import WorkFlags
from layertap.analysis.results import CodeLength
from layertap.analysis.training import torch_device
from layertap.analysis.workers import workers
from layertap_engine.system.errors import log
from .classify import Labelled, Predictions, ProbeTrainer
from .code_length import code_length
from .inputs import ProbeInputs
from .journal import Journal
from .ridge import Regressed, regress
from .task import Labels, ProbeTask, Task


@dataclass(frozen=True, eq=False)
class Fit:
    """A search for one classifier."""

    title: str
    inputs: Callable[[], Sequence[ProbeInputs]]
    labels: Sequence[Labels]
    mdl: bool = False


@dataclass(frozen=True, eq=False)
class Outcome:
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

    def job(fit: Fit, task: Task, seed: int) -> Outcome | Regressed:
        tick, splits = pool.ticker(fit.title), list(zip(fit.inputs(), fit.labels, strict=True))
        if not isinstance(task, ProbeTask):
            regressed = regress([inputs for inputs, _ in splits], fit.labels, tick)
            tick(1)
            return regressed
        trainer = ProbeTrainer(len(task.classes), trials, seed, device, tick, pool.run)
        train, dev, test = (Labelled(*split) for split in splits)
        journals.append(journal := Journal(splits, (len(task.classes), seed, device)) if trials else None)
        best, records = trainer.search(train, dev, test, journal), task.splits[0].examples.records
        if trials:  # a search takes long
            log.info("%s: H(T|R) %.4f, accuracy %.4f", fit.title, best.scores.bits.mean(), best.scores.correct.mean())
        if not best.converged:
            log.warning("The probe for %s was still gaining when it stopped. A better one exists.", fit.title)
        mdl = code_length(trainer, train, dev, records, best.architecture) if fit.mdl else None
        return Outcome(best.scores, best.curve[-1], best.settings, mdl, best.converged)

    fits, journals = [(fit, run.task, run.seed) for run in runs for fit in run.fits.values()], list[Journal | None]()
    probes = f"{len(fits) * trials} MLPs" if trials else f"{len(fits)} linear probe{'s' * (len(fits) > 1)}"
    heading = f"Training {probes} on {max(run.task.sizes.train for run in runs):,} examples ({device})"
    total = sum((trials or 1) + fit.mdl for fit, _, _ in fits)
    with workers(heading, total, flags, torch=bool(trials) or device != "cpu") as pool:
        outcomes = iter(pool.run([partial(job, *own) for own in fits]))
    for journal in filter(None, journals):
        journal.discard()
    return [{key: next(outcomes) for key in run.fits} for run in runs]
