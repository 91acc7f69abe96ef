"""Linear probes on the CPU, without torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from layertap_kernels.arrays import Floats, Ints, Stored
from layertap_kernels.softmax import bag_logits, bag_steps, softmax_gradient
from .descent import Trained
from .inputs import Bags, Words
from .spectrum import Spectrum

Predictor = Callable[[Any], Floats]
"""From a batch of inputs to its logits."""
Gradient = Callable[[Floats, Stored, Ints], tuple[Floats, Floats]]
"""As `softmax_gradient`."""

_WORD_RATE = 1.5
_FREEDOM = 8
"""scikit-learn's C, times the width."""
_MOMENTUM = 0.8
_LONGEST_STRIDE = 500
_REACH, _COOLING = 0.6, 30
"""How far a step may move the logits at first, and after how many steps that has halved."""
_DAMPED_EPOCHS = 10
"""Under the penalty, the damping has halved after so many."""


class _Stage(NamedTuple):
    penalised: bool
    damping: float
    """The variance that is added to every axis. Along weak ones, a batch's slope is mostly noise."""


_STAGES = _Stage(True, 4), _Stage(False, 40), _Stage(False, 0)
"""The penalty suits most of BERT's tasks. But some can be learnt by heart, and some lie where features barely vary."""


@dataclass(frozen=True, eq=False)
class Logits:
    weights: Floats
    """(classes, width + 1), with the bias last."""

    def __call__(self, values: Floats) -> Floats:
        return np.asarray(values @ self.weights[:, :-1].T + self.weights[:, -1])


class LinearProbe:
    """Softmax regression by natural gradient descent, which starts from the labels' frequencies.

    A class's Hessian is taken to be the features' covariance, times the class's mean squared error.
    """

    def __init__(self, spectrum: Spectrum, counts: Ints, batch: int, gradient: Gradient = softmax_gradient) -> None:
        self._spectrum, self._batch, self._gradient = spectrum, batch, gradient
        self._examples, self._epochs, width = int(counts.sum()), 0.0, spectrum.axes.shape[1]
        shares = (counts / self._examples).astype(np.float32)
        self._penalty, self._errors = width / (_FREEDOM * self._examples), shares * (1 - shares)
        self._begin(_STAGES[0], Logits(np.column_stack([np.zeros((len(counts), width), np.float32), np.log(shares)])))

    def in_stages(self, descend: Callable[..., Trained[Any]]) -> Trained[Any]:
        """Each stage goes on from the best weights so far. `descend` takes steps until they gain no more.

        The first looks at whole epochs, in one order, over which the noise of the batches cancels.
        """
        epoch, descend = math.ceil(self._examples / self._batch), partial(descend, least_gain=_least_gain)
        trained = descend(stride=min(epoch, _LONGEST_STRIDE))
        for stage in _STAGES[1:]:
            self._begin(stage, trained.model)
            trained = trained.then(descend())
        return trained

    def _begin(self, stage: _Stage, start: Logits) -> None:
        self._stage, self._steps = stage, _COOLING if self._epochs else 0
        self._weights, self._average, self._momentum = start.weights.copy(), start.weights.copy(), 0 * start.weights
        self._averaged = 0

    def step(self, values: Stored, labels: Ints) -> None:
        self._steps += 1
        self._epochs += len(values) / self._examples
        slopes, errors = self._gradient(self._weights, values, labels)
        slopes /= self._batch
        slopes[:, :-1] += self._stage.penalised * self._penalty * self._weights[:, :-1]
        self._errors += max(0.02, 2 / (self._steps + 3)) * (errors / len(values) - self._errors)
        move = self._preconditioned(slopes)
        length = math.sqrt(max(1e-12, float(np.vdot(move, slopes))))
        rate = min(1, _REACH / (1 + self._steps / _COOLING) / length)
        self._momentum += (1 - _MOMENTUM) * (rate * move - self._momentum)
        self._weights -= self._momentum
        self._averaged += 1
        self._average += (self._weights - self._average) / self._averaged

    def _preconditioned(self, slopes: Floats) -> Floats:
        (penalised, damping), scales = self._stage, self._errors + 1 / self._examples
        damping /= 1 + penalised * (self._epochs / _DAMPED_EPOCHS) ** 2
        shifts = damping * scales + penalised * self._penalty
        bias = slopes[:, -1] / (scales + 20 / self._examples)
        return np.column_stack([self._spectrum.solve(slopes[:, :-1], scales, shifts), bias])

    def snapshot(self) -> Logits:
        """The mean of the weights since the last snapshot."""
        self._averaged = 0
        return Logits(self._average.copy())


def _least_gain(loss: float) -> float:
    return max(0.0007, 0.001 * loss)


class WordLinear:
    """The same on one-hot words: each word type has its own logits."""

    def __init__(self, words: Words, log_prior: Floats) -> None:
        self._table = np.zeros((words.texts.shape[1], len(words.rare), len(log_prior)), np.float32)
        self._bias, self._power = log_prior, np.zeros(self._table.shape[:2], np.float32)

    def step(self, bags: Bags, labels: Ints) -> None:
        spare = np.empty_like(self._bias)
        bag_steps(self._table, self._bias, self._power, bags.words, bags.offsets, labels, _WORD_RATE, spare)

    def snapshot(self) -> Predictor:
        table = self._table.copy()

        def predict(bags: Bags) -> Floats:
            logits = np.empty((len(bags), len(self._bias)), np.float32)
            bag_logits(table, bags.words, bags.offsets, logits)
            return logits + self._bias

        return predict
