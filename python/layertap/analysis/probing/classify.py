"""Train a classifier on some inputs, search for the best, and score it in bits."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from typing import Any, Protocol, cast

import numpy as np

from layertap.features.gather import WINDOW_BYTES, blocks
from layertap_kernels.arrays import Bools, Doubles, Floats, Ints
from .architecture import Architecture, architectures
from .batches import repeated, reshuffled
from .descent import Trained, descend
from .inputs import ProbeInputs, Vectors, Words
from .journal import Journal
from .linear import LinearProbe, Predictor, WordLinear
from .spectrum import Spectrum

_FAIR_TRIAL = 40_000
"""A trial is not given up before it has seen this many examples."""
_WIDEST_WAVE = 32
_LINEAR_BATCH = 2048


class Learner(Protocol):
    def step(self, batch: Any, labels: Ints, /) -> None: ...

    def snapshot(self) -> Predictor: ...


@dataclass(frozen=True, eq=False)
class Labelled:
    inputs: ProbeInputs
    labels: Ints

    def take(self, chosen: Ints | Bools) -> "Labelled":
        return Labelled(self.inputs.take(chosen), self.labels[chosen])


@dataclass(frozen=True, eq=False)
class Predictions:
    """For each example that was tested."""

    bits: Doubles
    predicted: Ints
    correct: Bools
    logs: Floats | None = None
    """If they were asked for: (examples, classes), the logarithm of each probability."""

    @classmethod
    def averaged(cls, members: Sequence["Predictions"], labels: Ints) -> "Predictions":
        """Of the classifier whose logits are the mean of theirs. The mean of linear probes is a linear probe."""
        from scipy.special import log_softmax

        logs = log_softmax(np.mean([cast(Floats, one.logs) for one in members], axis=0, dtype=np.float64), axis=1)
        predicted = logs.argmax(axis=1)
        return cls(-logs[np.arange(len(labels)), labels] / math.log(2), predicted, predicted == labels)

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        return cls(
            *(np.concatenate([getattr(one, name) for one in parts]) for name in ("bits", "predicted", "correct"))
        )


@dataclass(frozen=True, eq=False)
class Classifier:
    """A label that training lacks gets the probability 1 / (examples + classes), as under add-one smoothing."""

    predict: Predictor
    seen: Ints
    """The class of each logit."""
    classes: int
    examples: int

    def score(self, test: Labelled, *, with_logs: bool = False) -> Predictions:
        unseen = 1 / (self.examples + self.classes)
        seen_bits = -math.log2(1 - unseen * (self.classes - len(self.seen)))
        places = np.minimum(np.searchsorted(self.seen, test.labels), len(self.seen) - 1)
        nats, predicted = np.empty(len(places)), np.empty(len(places), np.int64)
        logs = np.full((len(places), self.classes), math.log(unseen), np.float32) if with_logs else None
        for block in blocks(len(places), max(test.inputs.width, len(self.seen))):
            logits = self.predict(test.inputs.read(block))
            best, each = logits.argmax(axis=1), np.arange(len(logits))
            logits -= logits[each, best][:, None]
            totals = np.log(np.exp(np.maximum(logits, -60)).sum(axis=1))
            nats[block], predicted[block] = totals - logits[each, places[block]], self.seen[best]
            if logs is not None:
                logs[block, self.seen] = logits - totals[:, None] - seen_bits * math.log(2)
        bits = np.where(self.seen[places] == test.labels, nats / math.log(2) + seen_bits, -math.log2(unseen))
        return Predictions(bits, predicted, predicted == test.labels, logs)


@dataclass(frozen=True, eq=False)
class Trial:
    """A classifier that has been trained and tested."""

    scores: Predictions
    curve: list[float]
    """The best dev loss up to each look."""
    steps: int
    converged: bool
    architecture: Architecture | None

    @property
    def settings(self) -> dict[str, float]:
        shape = asdict(self.architecture) if self.architecture else {}
        return {name: value for name, value in shape.items() if name != "embedding"} | {"steps": self.steps}


@dataclass(frozen=True)
class ProbeTrainer:
    classes: int
    trials: int | None
    """How many MLPs to try. None for a linear probe."""
    seed: int
    device: str
    tick: Callable[[float], None]
    """Called with the trials done, and with 0 between steps. It raises to stop the work."""
    run: Callable[[Sequence[Callable[[], Any]]], list[Any]]
    """Runs some trials at once."""
    with_logs: bool = False
    """Whether its predictions are to be averaged with others."""

    def search(self, train: Labelled, dev: Labelled, test: Labelled, journal: Journal | None = None) -> Trial:
        """The best by dev loss.

        Trials run in waves of 2, 2, 4, 8 and so on. One is given up if, after as many steps, it trails two thirds of
        those in earlier waves. So nothing depends on which trial finishes first.
        """
        shapes = [None] if self.trials is None else list(islice(architectures(self.seed), self.trials))
        size, curves, best = self._batch_size(train.inputs), list[list[float]](), list[Trial]()

        def hopeless(steps: int, curve: list[float]) -> bool:
            rivals = [other[: len(curve)][-1] for other in curves]
            return bool(steps * size >= _FAIR_TRIAL and rivals and curve[-1] > np.quantile(rivals, 1 / 3))

        def trial(shape: Architecture | None) -> Trial:
            trained = self._train(train, dev, shape, hopeless)
            scores = trained.model.score(test, with_logs=self.with_logs)
            return Trial(scores, trained.curve, trained.steps, trained.converged, shape)

        def recalled(number: int) -> Trial:
            found = journal.recall(number, partial(trial, shapes[number])) if journal else trial(shapes[number])
            self.tick(1)
            return found

        while wave := range(len(curves), len(shapes))[: min(max(2, len(curves)), _WIDEST_WAVE)]:
            for found in self.run([partial(recalled, number) for number in wave]):
                best = [min([*best, found], key=lambda one: one.curve[-1])]
                curves.append(found.curve)
        return best[0]

    def fit(self, train: Labelled, dev: Labelled, shape: Architecture | None) -> Classifier:
        return self._train(train, dev, shape, lambda steps, curve: False).model

    def _batch_size(self, inputs: ProbeInputs) -> int:
        if self.trials is None and isinstance(inputs, Vectors):
            most = min(_LINEAR_BATCH, WINDOW_BYTES // (4 * inputs.width))
            return math.ceil(len(inputs) / math.ceil(len(inputs) / most))
        return 128 if len(inputs) < 50_000 else 256 if self.trials is None else 512

    def _train(
        self, train: Labelled, dev: Labelled, shape: Architecture | None, hopeless: Callable[[int, list[float]], bool]
    ) -> Trained[Classifier]:
        seen, labels, counts = np.unique(train.labels, return_inverse=True, return_counts=True)
        size, chance = self._batch_size(train.inputs), np.random.default_rng(self.seed)
        learner = self._learner(train.inputs, counts, shape, size, chance)
        if isinstance(learner, LinearProbe):
            batches = repeated(cast(Vectors, train.inputs), size, self.seed)
        else:
            batches = reshuffled(train.inputs, size, chance)

        def steps() -> Iterator[None]:
            for batch, chosen in batches:
                learner.step(batch, labels[chosen])
                del batch  # or its window would outlive the reading of the next
                self.tick(0)
                yield

        def classifier(predict: Predictor) -> Classifier:
            return Classifier(predict, seen, self.classes, len(labels))

        run = partial(
            descend,
            steps(),
            learner.snapshot,
            lambda predict: float(classifier(predict).score(dev).bits.mean()),
            epoch=math.ceil(len(labels) / size),
            dev_batches=math.ceil(len(dev.labels) / size),
            hopeless=hopeless,
        )
        if isinstance(learner, LinearProbe):
            best = learner.in_stages(run)
        else:
            best = run(most_steps=10_000 if shape is None else 2000)  # a step on one-hot words costs little
        return Trained(classifier(best.model), best.dev_loss, best.steps, best.curve, best.converged)

    def _learner(
        self, inputs: ProbeInputs, counts: Ints, shape: Architecture | None, size: int, chance: np.random.Generator
    ) -> Learner:
        log_prior = np.log(counts / counts.sum()).astype(np.float32)
        if shape:
            from .networks import Mlp

            return Mlp(inputs, log_prior, shape, math.ceil(len(inputs) / size), self.seed, self.device)
        if isinstance(inputs, Words):
            return WordLinear(inputs, log_prior)
        if self.device == "cpu":
            return LinearProbe(Spectrum.of(inputs, chance), counts, size)
        from .networks import torch_gradient

        return LinearProbe(Spectrum.of(inputs, chance), counts, size, partial(torch_gradient, self.device))
