"""Search for the best MLP: draw settings at random, try them in waves, and save each trial so a search can resume."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import cast

import numpy as np
import xxhash

from layertap.analysis.workers import Workers
from layertap.features.gather import blocks
from layertap_engine.system.cpus import processor_name
from layertap_engine.system.files import publishing
from layertap_kernels.arrays import Doubles, Ints
from layertap_kernels.cache import cache_root
from .descent import GiveUp
from .inputs import Bags, ProbeInputs
from .scores import Predictions

_MIN_EXAMPLES_SEEN = 40_000
"""A trial is not given up before it has trained on this many examples."""
_MAX_WAVE = 32
_JOURNAL_FORMAT = 2
"""Raise this when a class that a `Trial` holds is moved or changed, so that older pickles are never read."""
_CHECKSUM_BYTES = 16


@dataclass(frozen=True)
class MlpSettings:
    """The hyperparameters of one MLP. Results record them under these names."""

    depth: int = 1
    """The number of hidden layers. Each is half as wide as the one before."""
    hidden: int = 256
    """The width of the first hidden layer."""
    input_dropout: float = 0.3
    dropout: float = 0.3
    rate: float = 0.002
    """The learning rate."""
    decay: float = 0.08
    """How much the weights shrink in an epoch. Measured per epoch, one range suits small and large treebanks."""
    embedding: int = 64
    """The width of a word's embedding, for the identity control."""


@dataclass(frozen=True, eq=False)
class Trial:
    """The record of one classifier that has been trained and tested."""

    predictions: Predictions
    curve: list[float]
    """The lowest dev loss so far, at each evaluation."""
    steps: int
    converged: bool
    mlp: MlpSettings | None
    """None for a linear probe."""
    weights: Doubles | None = None
    """For a linear probe on the vectors of two classes, each feature's weight in the second class's log odds."""

    @property
    def dev_loss(self) -> float:
        return self.curve[-1]

    @property
    def settings(self) -> dict[str, float]:
        """The settings as a result reports them."""
        settings = asdict(self.mlp) if self.mlp else {}
        settings.pop("embedding", None)
        return settings | {"steps": self.steps}


class Journal:
    """Keeps the finished trials of one search in the cache, so that the search can resume after an interruption.

    Its files are named by a hash of every feature, label and setting, so a different search never finds them.
    """

    def __init__(self, splits: Iterable[tuple[ProbeInputs, Ints]], settings: object) -> None:
        environment = _JOURNAL_FORMAT, version("layertap"), version("torch"), processor_name()
        digest = xxhash.xxh3_128(repr((settings, environment)).encode())
        for inputs, labels in splits:
            digest.update(labels.tobytes())
            for block in blocks(len(inputs), inputs.width):
                batch = inputs.read(block)
                arrays = [batch.words, batch.offsets] if isinstance(batch, Bags) else [batch]
                for array in arrays:
                    digest.update(np.ascontiguousarray(array).data)
        self._stem = cache_root() / "trials" / digest.hexdigest()
        self._files: list[Path] = []

    def load_or_run(self, number: int, run: Callable[[], Trial]) -> Trial:
        """Return the saved trial of this number. If there is none, or it is damaged, run the trial and save it."""
        file = self._stem.with_suffix(f".{number}")
        self._files.append(file)
        with suppress(OSError):
            saved = file.read_bytes()
            checksum, content = saved[:_CHECKSUM_BYTES], saved[_CHECKSUM_BYTES:]
            if checksum == xxhash.xxh3_128_digest(content):
                return cast(Trial, pickle.loads(content))
        trial = run()
        content = pickle.dumps(trial)
        with suppress(OSError):  # the search still runs where the cache cannot be written
            file.parent.mkdir(parents=True, exist_ok=True)
            with publishing(file) as draft:
                draft.write_bytes(xxhash.xxh3_128_digest(content) + content)
        return trial

    def discard(self) -> None:
        for file in self._files:
            with suppress(OSError):
                file.unlink()


def search_mlps(
    run_trial: Callable[[MlpSettings, GiveUp], Trial],
    *,
    trials: int,
    seed: int,
    batch_size: int,
    journal: Journal,
    pool: Workers,
    on_finished: Callable[[], None],
) -> Trial:
    """Try `trials` MLPs, and return the one with the lowest dev loss.

    Trials run in waves of 2, 2, 4, 8 and so on. A trial is given up if it trails two thirds of those in earlier waves,
    after the same number of steps. It is never compared with its own wave, so the result does not depend on which
    trial finishes first.
    """
    candidates = list(islice(_random_settings(seed), trials))
    earlier_curves: list[list[float]] = []
    best: Trial | None = None

    def give_up(steps: int, curve: list[float]) -> bool:
        return steps * batch_size >= _MIN_EXAMPLES_SEEN and _trails(curve, earlier_curves)

    def job(number: int) -> Trial:
        trial = journal.load_or_run(number, partial(run_trial, candidates[number], give_up))
        on_finished()
        return trial

    while len(earlier_curves) < trials:
        done = len(earlier_curves)
        wave_size = min(max(2, done), _MAX_WAVE, trials - done)
        for trial in pool.run([partial(job, number) for number in range(done, done + wave_size)]):
            earlier_curves.append(trial.curve)
            if best is None or trial.dev_loss < best.dev_loss:
                best = trial
    return cast(Trial, best)


def _trails(curve: list[float], others: Sequence[list[float]]) -> bool:
    """Return whether a trial's loss is above that of two thirds of the others, at the same evaluation or their last."""
    losses = [other[min(len(curve), len(other)) - 1] for other in others]
    return bool(losses and curve[-1] > np.quantile(losses, 1 / 3))


def _random_settings(seed: int) -> Iterator[MlpSettings]:
    """Yield the default settings, and then random ones without end. So a longer search includes any shorter one."""
    rng = np.random.default_rng(seed)

    def log_uniform(low: float, high: float) -> float:
        value = np.exp(rng.uniform(np.log(low), np.log(high)))
        return float(f"{value:.2g}")

    yield MlpSettings()
    while True:
        yield MlpSettings(
            depth=int(rng.integers(1, 3)),
            hidden=16 * round(log_uniform(64, 768) / 16),
            input_dropout=round(rng.uniform(0, 0.7), 2),
            dropout=round(rng.uniform(0, 0.5), 2),
            rate=log_uniform(7e-4, 4e-3),
            decay=log_uniform(0.02, 0.3),
            embedding=16 * round(log_uniform(32, 256) / 16),
        )
