"""Linear classifiers that need no torch: softmax regression on vectors, and on one-hot words."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from layertap.features.sampler import WINDOW_BYTES, shuffled_windows
from layertap_kernels.arrays import Floats, Ints, Stored
from layertap_kernels.softmax import bag_logits, bag_steps, softmax_gradient
from .descent import Trained
from .inputs import Bags, VectorInputs, WordInputs

Predictor = Callable[[Any], Floats]
"""A function from a batch of inputs to its logits."""
GradientFunction = Callable[[Floats, Stored, Ints], tuple[Floats, Floats]]
"""A function with the arguments and results of `softmax_gradient`."""

_SPECTRUM_SAMPLE = 8192
_LARGEST_DECOMPOSITION = 2048
"""No matrix wider than this is decomposed. For wider features, the sample has only this many examples."""

_C_TIMES_WIDTH = 8
"""The L2 penalty is that of scikit-learn's LogisticRegression with C = 8 / width."""
_MOMENTUM = 0.8
_MAX_STRIDE = 500
_MAX_LOGIT_CHANGE = 0.6
"""How far the first step may move the logits."""
_STEPS_TO_HALVE_CHANGE = 30
_EPOCHS_TO_HALVE_DAMPING = 10
"""The damping decays only in the stage that has the penalty."""
_WORD_LEARNING_RATE = 1.5


class _TrainingStage(NamedTuple):
    penalised: bool
    damping: float
    """A variance that is added to every axis, since along weak axes a batch's gradient is mostly noise."""


_STAGES = (
    _TrainingStage(penalised=True, damping=4),  # suits most tasks on BERT
    _TrainingStage(penalised=False, damping=40),  # for labels that can be learnt by heart
    _TrainingStage(penalised=False, damping=0),  # for labels that lie where the features barely vary
)


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The principal axes of a probe's features, by which its steps are preconditioned."""

    axes: Floats
    """(axes, width), the weakest first."""
    variances: Floats

    @classmethod
    def of(cls, inputs: VectorInputs, rng: np.random.Generator) -> Self:
        """Estimate the axes from a sample of the `inputs`, which must be centred.

        At most one axis is kept for every two examples, since the sample could not measure more.
        """
        size = _SPECTRUM_SAMPLE if inputs.width <= _LARGEST_DECOMPOSITION else _LARGEST_DECOMPOSITION
        size = min(size, WINDOW_BYTES // (4 * inputs.width))
        sample = inputs.read(next(shuffled_windows(len(inputs), inputs.width, 1, rng))[:size])

        # XᵀX and XXᵀ have the same nonzero eigenvalues, so decompose the smaller.
        is_tall = len(sample) >= inputs.width
        eigenvalues, eigenvectors = np.linalg.eigh(sample.T @ sample if is_tall else sample @ sample.T)
        kept = max(1, len(sample) // 2)
        eigenvalues = np.maximum(eigenvalues[-kept:], 1e-6 * max(eigenvalues[-1], 1))
        eigenvectors = eigenvectors[:, -kept:]
        axes = eigenvectors.T if is_tall else (eigenvectors / eigenvalues**0.5).T @ sample
        return cls(np.ascontiguousarray(axes), eigenvalues / len(sample))

    def solve(self, gradients: Floats, scales: Floats, shifts: Floats) -> Floats:
        """Return (scale * covariance + shift)⁻¹ gradient, for each class.

        Axes whose variance is small beside the shifts are skipped. In every direction outside the remaining axes, the
        variance is taken to be that of the weakest of them.
        """
        first = min(np.searchsorted(self.variances, np.min(shifts / scales) / 8), len(self.variances) - 1)
        axes = self.axes[first:]
        inverses = 1 / (scales[:, None] * self.variances[first:] + shifts[:, None])
        weakest = inverses[:, :1]
        return np.asarray(gradients * weakest + (gradients @ axes.T * (inverses - weakest)) @ axes)


@dataclass(frozen=True, eq=False)
class LinearPredictor:
    weights: Floats
    """(classes, width + 1), with the bias last."""

    def __call__(self, features: Floats) -> Floats:
        return np.asarray(features @ self.weights[:, :-1].T + self.weights[:, -1])


class LinearProbe:
    """Softmax regression by natural gradient descent. Before training, it predicts the labels' frequencies.

    Each class's Hessian is approximated by the features' covariance times the class's mean squared error.
    """

    def __init__(
        self, spectrum: Spectrum, class_counts: Ints, batch_size: int, gradient: GradientFunction = softmax_gradient
    ) -> None:
        self._spectrum = spectrum
        self._batch_size = batch_size
        self._gradient = gradient
        self._examples = int(class_counts.sum())
        self._epochs = 0.0
        width = spectrum.axes.shape[1]
        prior = (class_counts / self._examples).astype(np.float32)
        self._penalty = width / (_C_TIMES_WIDTH * self._examples)
        self._squared_errors = prior * (1 - prior)
        """A running mean, for each class."""
        weights = np.column_stack([np.zeros((len(prior), width), np.float32), np.log(prior)])
        self._start_stage(_STAGES[0], weights, steps=0)

    def train_in_stages(self, descend: Callable[..., Trained[Any]]) -> Trained[Any]:
        """Call `descend` once for each stage. Each starts from the best weights so far.

        The first stage is evaluated after whole epochs. They all have one order, so the noise of the batches cancels.
        """
        descend = partial(descend, min_gain=lambda loss: max(0.0007, 0.001 * loss))
        steps_per_epoch = math.ceil(self._examples / self._batch_size)
        trained = descend(stride=min(steps_per_epoch, _MAX_STRIDE))
        for stage in _STAGES[1:]:
            self._start_stage(stage, trained.model.weights, steps=_STEPS_TO_HALVE_CHANGE)  # so it starts more gently
            trained = trained.followed_by(descend())
        return trained

    def _start_stage(self, stage: _TrainingStage, weights: Floats, steps: int) -> None:
        self._stage = stage
        self._steps = steps
        self._weights = weights.copy()
        self._velocity = np.zeros_like(weights)
        self._average = weights.copy()
        self._steps_averaged = 0

    def step(self, features: Stored, labels: Ints) -> None:
        self._steps += 1
        self._epochs += len(features) / self._examples
        gradients, squared_errors = self._gradient(self._weights, features, labels)
        gradients /= self._batch_size
        if self._stage.penalised:
            gradients[:, :-1] += self._penalty * self._weights[:, :-1]
        batch_weight = max(0.02, 2 / (self._steps + 3))
        self._squared_errors += batch_weight * (squared_errors / len(features) - self._squared_errors)

        direction = self._preconditioned(gradients)
        logit_change = math.sqrt(max(1e-12, float(np.vdot(direction, gradients))))
        allowed_change = _MAX_LOGIT_CHANGE / (1 + self._steps / _STEPS_TO_HALVE_CHANGE)
        learning_rate = min(1, allowed_change / logit_change)
        self._velocity += (1 - _MOMENTUM) * (learning_rate * direction - self._velocity)
        self._weights -= self._velocity

        self._steps_averaged += 1
        self._average += (self._weights - self._average) / self._steps_averaged

    def _preconditioned(self, gradients: Floats) -> Floats:
        """Multiply each class's gradient by the inverse of its damped Hessian."""
        scales = self._squared_errors + 1 / self._examples
        if self._stage.penalised:
            damping = self._stage.damping / (1 + (self._epochs / _EPOCHS_TO_HALVE_DAMPING) ** 2)
            shifts = damping * scales + self._penalty
        else:
            shifts = self._stage.damping * scales
        bias = gradients[:, -1] / (scales + 20 / self._examples)
        return np.column_stack([self._spectrum.solve(gradients[:, :-1], scales, shifts), bias])

    def snapshot(self) -> LinearPredictor:
        """Return the mean of the weights since the last snapshot."""
        self._steps_averaged = 0
        return LinearPredictor(self._average.copy())


class WordLinearProbe:
    """Softmax regression on one-hot words, by AdaGrad. Each word type has its own logits on each side."""

    def __init__(self, words: WordInputs, log_prior: Floats) -> None:
        self._logits = np.zeros((words.sides, words.vocabulary_size, len(log_prior)), np.float32)
        self._bias = log_prior
        self._squared_gradients = np.zeros((words.sides, words.vocabulary_size), np.float32)

    def step(self, bags: Bags, labels: Ints) -> None:
        scratch = np.empty_like(self._bias)
        parameters = self._logits, self._bias, self._squared_gradients
        bag_steps(*parameters, bags.words, bags.offsets, labels, _WORD_LEARNING_RATE, scratch)

    def snapshot(self) -> Predictor:
        table = self._logits.copy()

        def predict(bags: Bags) -> Floats:
            logits = np.empty((len(bags), len(self._bias)), np.float32)
            bag_logits(table, bags.words, bags.offsets, logits)
            return logits + self._bias

        return predict
