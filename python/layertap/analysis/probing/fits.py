"""Train and test some classifiers for one task, one on each core."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from layertap.analysis.flags import WorkFlags
from layertap.analysis.results import CodeLength
from layertap.analysis.training import torch_device
from layertap.analysis.workers import workers
from layertap_engine.system.errors import log
from layertap_kernels.arrays import Ints
from .classify import Labelled, Predictions, ProbeTrainer
from .code_length import code_length
from .inputs import ProbeInputs
from .task import ProbeTask


@dataclass(frozen=True, eq=False)
class Fit:
    """A search for one classifier."""

    title: str
    inputs: Callable[[], Sequence[ProbeInputs]]
    labels: Sequence[Ints]
    mdl: bool = False


@dataclass(frozen=True, eq=False)
class Outcome:
    scores: Predictions
    dev_loss: float
    settings: dict[str, float]
    mdl: CodeLength | None


def probe_device(device: str, *, linear: bool) -> str:
    """A linear probe is too small to gain from a GPU, so it goes there only when sent."""
    return "cpu" if linear and device == "auto" else torch_device(device)


def train_fits(
    fits: Mapping[Hashable, Fit], task: ProbeTask, flags: WorkFlags, device: str, trials: int | None = None
) -> dict[Hashable, Outcome]:
    """Linear probes, or for each the best of some `trials` of MLPs."""

    def job(fit: Fit) -> Outcome:
        trainer = ProbeTrainer(len(task.classes), trials, flags.seed, device, pool.ticker(fit.title), pool.run)
        train, dev, test = (Labelled(*split) for split in zip(fit.inputs(), fit.labels, strict=True))
        best = trainer.search(train, dev)
        scores, records = best.score(test), task.splits[0].examples.records
        if trials:  # a search takes long, and an interruption should not lose its figure
            log.info("%s: H(T|R) %.4f, accuracy %.4f", fit.title, scores.bits.mean(), scores.correct.mean())
        mdl = code_length(trainer, train, dev, records, best.architecture) if fit.mdl else None
        return Outcome(scores, best.dev_loss, best.settings, mdl)

    probes = f"{len(fits) * trials} MLPs" if trials else f"{len(fits)} linear probe{'s' * (len(fits) > 1)}"
    heading = f"Training {probes} on {task.sizes.train:,} examples ({device})"
    total = sum((trials or 1) + fit.mdl for fit in fits.values())
    with workers(heading, total, flags, torch=bool(trials) or device != "cpu") as pool:
        return dict(zip(fits, pool.run([partial(job, fit) for fit in fits.values()]), strict=True))
