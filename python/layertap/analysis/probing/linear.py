"""Linear probes on the CPU, without torch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.softmax import adam_step, bag_logits, bag_steps, residuals
from .descent import averaging
from .inputs import Bags, Words

Predictor = Callable[[Any], Floats]
"""From a batch of inputs to its logits."""

_WORD_RATE = 1.5
_FREEDOM = 8
"""scikit-learn's C, times the width."""
_COOLING = 500


class Schedule:
    """First an L2 penalty that suits most of BERT's tasks, and once that gains no more, none."""

    def __init__(self, width: int, examples: int) -> None:
        self._rate, self._penalty, self._steps = 0.06 / math.sqrt(width), width / (_FREEDOM * examples), 0

    def advance(self, batch: int) -> tuple[float, float, float, float]:
        """A step's penalty, its learning rate, and its weights in the second moment and in the average."""
        self._steps += 1
        # The rate cools to settle on the penalised optimum. Without a penalty the weights have far to grow.
        rate = self._rate * (_COOLING / (_COOLING + self._steps) if self._penalty else 2)
        return self._penalty * batch, rate, max(0.01, 1 / self._steps), averaging(self._steps)

    def relax(self) -> bool:
        """Whether there was a penalty to drop."""
        penalised, self._penalty = self._penalty > 0, 0.0
        return penalised


class LinearProbe:
    """Softmax regression, which starts from the labels' frequencies."""

    def __init__(self, width: int, log_prior: Floats, schedule: Schedule) -> None:
        self._weights = np.vstack([np.zeros((width, len(log_prior)), np.float32), log_prior])
        self._average, self._momentum = self._weights.copy(), np.zeros_like(self._weights[:-1])
        self._power, self._total, self._spare = np.zeros((3, len(log_prior)), np.float32)
        self._schedule = schedule

    def step(self, values: Floats, labels: Ints) -> None:
        errors = values @ self._weights[:-1]
        residuals(errors, self._weights[-1], labels, self._total)
        state = self._weights, self._average, self._momentum, self._power, self._spare
        adam_step(values.T @ errors, self._total, *state, *self._schedule.advance(len(values)))

    def snapshot(self) -> Predictor:
        weights = self._average.copy()
        return lambda values: values @ weights[:-1] + weights[-1]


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
