"""Train one classifier, linear or an MLP, and measure its cross-entropy and its code length in bits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Protocol, Self, cast

import numpy as np

from layertap.analysis.results import CodeLength
from layertap.analysis.workers import Tick
from layertap.features.gather import blocks
from layertap.features.sampler import WINDOW_BYTES
from layertap_kernels.arrays import Bools, Ints
from .descent import GiveUp, Trained, descend
from .inputs import ProbeInputs, VectorInputs, WordInputs, repeated_batches, reshuffled_batches
from .linear import LinearPredictor, LinearProbe, Predictor, Spectrum, WordLinearProbe
from .scores import Predictions
from .search import MlpSettings, Trial

_MAX_LINEAR_BATCH = 2048
_CODE_BLOCK_PERCENTAGES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.25, 12.5, 25, 50, 100)
"""Where the blocks of the online code end, as percentages of the training split."""


class Learner(Protocol):
    """A classifier in training: a `LinearProbe`, a `WordLinearProbe` or an `MlpProbe`."""

    def step(self, batch: Any, labels: Ints, /) -> None: ...

    def snapshot(self) -> Predictor: ...


@dataclass(frozen=True, eq=False)
class LabelledInputs:
    """The inputs of one split, and their class ids."""

    inputs: ProbeInputs
    labels: Ints

    def take(self, chosen: Ints | Bools) -> Self:
        return type(self)(self.inputs.take(chosen), self.labels[chosen])


@dataclass(frozen=True, eq=False)
class Classifier:
    """A trained probe.

    It has logits only for the classes that it saw in training. Any other class gets the probability
    1 / (training examples + classes), as under add-one smoothing.
    """

    predict: Predictor
    seen_classes: Ints
    """The class id of each logit, in ascending order."""
    class_count: int
    train_size: int

    def score(self, test: LabelledInputs, *, keep_probabilities: bool = False) -> Predictions:
        seen, count = self.seen_classes, len(test.labels)
        unseen_probability = 1 / (self.train_size + self.class_count)
        smoothing_bits = -math.log2(1 - unseen_probability * (self.class_count - len(seen)))
        true_logit = np.minimum(np.searchsorted(seen, test.labels), len(seen) - 1)
        is_seen = seen[true_logit] == test.labels

        nats = np.empty(count)
        predicted = np.empty(count, np.int64)
        log_probabilities = None
        if keep_probabilities:
            log_probabilities = np.full((count, self.class_count), math.log(unseen_probability), np.float32)
        for block in blocks(count, max(test.inputs.width, len(seen))):
            logits = self.predict(test.inputs.read(block))
            rows = np.arange(len(logits))
            best = logits.argmax(axis=1)
            logits -= logits[rows, best][:, None]
            log_totals = np.log(np.exp(np.maximum(logits, -60)).sum(axis=1))
            nats[block] = log_totals - logits[rows, true_logit[block]]
            predicted[block] = seen[best]
            if log_probabilities is not None:
                log_probabilities[block, seen] = logits - log_totals[:, None] - smoothing_bits * math.log(2)

        bits = np.where(is_seen, nats / math.log(2) + smoothing_bits, -math.log2(unseen_probability))
        return Predictions(bits, predicted, predicted == test.labels, log_probabilities)


@dataclass(frozen=True)
class ProbeTrainer:
    """Trains classifiers for one task. Where a method takes `mlp`, None asks for a linear probe."""

    class_count: int
    seed: int
    device: str
    tick: Tick
    """It is called with 0 after each step, which lets it stop the training."""
    keep_probabilities: bool = False
    """Whether the test predictions keep every class's probability, so that they can be averaged with others."""

    def run_trial(
        self,
        train: LabelledInputs,
        dev: LabelledInputs,
        test: LabelledInputs,
        mlp: MlpSettings | None = None,
        give_up: GiveUp | None = None,
    ) -> Trial:
        """Train a classifier, and test it."""
        trained = self._fit(train, dev, mlp, give_up)
        predictions = trained.model.score(test, keep_probabilities=self.keep_probabilities)
        predictor, weights = trained.model.predict, None
        if isinstance(predictor, LinearPredictor) and len(predictor.weights) == 2:
            weights = (predictor.weights[1, :-1] - predictor.weights[0, :-1]).astype(np.float64)
        return Trial(predictions, trained.curve, trained.steps, trained.converged, mlp, weights)

    def code_length(
        self, train: LabelledInputs, dev: LabelledInputs, records: Ints, mlp: MlpSettings | None
    ) -> CodeLength:
        """Measure the online code length of the training labels (Voita and Titov 2020).

        The `records` are sent in a random order. The first block of examples is sent in a uniform code, and each later
        block is coded by a probe that was trained on all the blocks before it.
        """
        record_indices = np.unique(records, return_inverse=True)[1]
        record_ranks = np.random.default_rng(self.seed).permutation(record_indices.max() + 1)
        order = np.argsort(record_ranks[record_indices], kind="stable")
        block_ends = sorted({max(1, int(len(order) * percentage / 100)) for percentage in _CODE_BLOCK_PERCENTAGES})
        uniform_bits = math.log2(self.class_count)
        bits = block_ends[0] * uniform_bits
        for start, end in pairwise(block_ends):
            already_sent, block = train.take(np.sort(order[:start])), train.take(np.sort(order[start:end]))
            bits += float(self._fit(already_sent, dev, mlp).model.score(block).bits.sum())
        return CodeLength(bits, len(order) * uniform_bits / bits)

    def _fit(
        self, train: LabelledInputs, dev: LabelledInputs, mlp: MlpSettings | None, give_up: GiveUp | None = None
    ) -> Trained[Classifier]:
        seen_classes, labels, class_counts = np.unique(train.labels, return_inverse=True, return_counts=True)
        size = batch_size(train.inputs, linear=mlp is None)
        rng = np.random.default_rng(self.seed)
        learner = self._make_learner(train.inputs, class_counts, mlp, size, rng)
        if isinstance(learner, LinearProbe):
            batches = repeated_batches(cast(VectorInputs, train.inputs), size, self.seed)
        else:
            batches = reshuffled_batches(train.inputs, size, rng)

        def steps() -> Iterator[None]:
            for batch, indices in batches:
                learner.step(batch, labels[indices])
                del batch  # or it would keep its window of features in memory while the next window is read
                self.tick(0)
                yield

        def classifier(predict: Predictor) -> Classifier:
            return Classifier(predict, seen_classes, self.class_count, len(labels))

        train_until_done = partial(
            descend,
            steps(),
            learner.snapshot,
            lambda predict: classifier(predict).score(dev).cross_entropy,
            steps_per_epoch=math.ceil(len(labels) / size),
            dev_batches=math.ceil(len(dev.labels) / size),
            give_up=give_up,
        )
        if isinstance(learner, LinearProbe):
            best = learner.train_in_stages(train_until_done)
        elif isinstance(learner, WordLinearProbe):
            best = train_until_done(max_steps=10_000)  # a step on one-hot words costs little
        else:
            best = train_until_done()
        return Trained(classifier(best.model), best.steps, best.curve, best.converged)

    def _make_learner(
        self, inputs: ProbeInputs, class_counts: Ints, mlp: MlpSettings | None, size: int, rng: np.random.Generator
    ) -> Learner:
        log_prior = np.log(class_counts / class_counts.sum()).astype(np.float32)
        if mlp:
            from .networks import MlpProbe

            return MlpProbe(inputs, log_prior, mlp, math.ceil(len(inputs) / size), self.seed, self.device)
        if isinstance(inputs, WordInputs):
            return WordLinearProbe(inputs, log_prior)
        spectrum = Spectrum.of(inputs, rng)
        if self.device == "cpu":
            return LinearProbe(spectrum, class_counts, size)
        from .networks import torch_gradient

        return LinearProbe(spectrum, class_counts, size, partial(torch_gradient, self.device))


def batch_size(train: ProbeInputs, *, linear: bool) -> int:
    """Choose the number of examples in a training batch. A linear probe on vectors takes large, even batches."""
    if linear and isinstance(train, VectorInputs):
        largest = min(_MAX_LINEAR_BATCH, WINDOW_BYTES // (4 * train.width))
        batches = math.ceil(len(train) / largest)
        return math.ceil(len(train) / batches)
    if len(train) < 50_000:
        return 128
    return 256 if linear else 512
