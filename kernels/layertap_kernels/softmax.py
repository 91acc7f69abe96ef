"""Steps of gradient descent on a softmax classifier's cross-entropy."""

import numpy as np

from .arrays import Floats, Ints
from .jit import kernel, reduction

MOMENTUM, EPSILON = 0.9, 1e-8


@kernel
def _softmax(row: Floats) -> None:
    largest, total = row[0], np.float32(0)
    for value in row:
        largest = max(largest, value)
    for k in range(len(row)):
        row[k] = np.exp(max(row[k] - largest, np.float32(-30)))  # smaller values would square to slow denormals
        total += row[k]
    for k in range(len(row)):
        row[k] /= total


@kernel
def residuals(logits: Floats, bias: Floats, labels: Ints, total: Floats) -> None:
    """logits[:] = softmax(logits + bias) - onehot(labels), and total[:] = their sum over the rows."""
    total[:] = 0
    for i in range(len(logits)):
        row = logits[i]
        for k in range(len(row)):
            row[k] += bias[k]
        _softmax(row)
        row[labels[i]] -= 1
        for k in range(len(row)):
            total[k] += row[k]


@reduction
def adam_step(
    gradient: Floats,
    bias_gradient: Floats,
    weights: Floats,
    average: Floats,
    momentum: Floats,
    power: Floats,
    spare: Floats,
    penalty: float,
    rate: float,
    forgetting: float,
    averaging: float,
) -> None:
    """Adam, with one second moment for each class, and a running average of the weights.

    The loss gains penalty / 2 times the squared weights.
    `gradient` and `momentum` are (width, classes). `weights` and `average` have the bias as one more row.
    """
    width, classes = gradient.shape
    spare[:] = 0
    for j in range(width):
        for k in range(classes):
            gradient[j, k] += np.float32(penalty) * weights[j, k]
            spare[k] += gradient[j, k] * gradient[j, k]
    for k in range(classes):
        power[k] += forgetting * (spare[k] / width - power[k])
        spare[k] = rate / (np.sqrt(power[k]) + EPSILON)
        weights[width, k] -= spare[k] * bias_gradient[k]
    share = np.float32(averaging)
    pushes, slopes, values, means = momentum.flat, gradient.flat, weights.flat, average.flat
    for at in range(momentum.size):
        pushes[at] += np.float32(1 - MOMENTUM) * (slopes[at] - pushes[at])
    for j in range(width):
        for k in range(classes):
            weights[j, k] -= spare[k] * momentum[j, k]
    for at in range(weights.size):
        means[at] += share * (values[at] - means[at])


@kernel
def _bag_logits(table: Floats, words: Ints, offsets: Ints, first: int, out: Floats) -> None:
    out[:] = 0
    for side in range(table.shape[0]):
        start, stop = offsets[first + side], offsets[first + side + 1]
        for at in range(start, stop):
            for k in range(len(out)):
                out[k] += table[side, words[at], k] / np.float32(stop - start)


@kernel
def bag_logits(table: Floats, words: Ints, offsets: Ints, out: Floats) -> None:
    """`table` is (sides, vocabulary, classes). An example has a bag of words for each side, and sums their means."""
    for i in range(len(out)):
        _bag_logits(table, words, offsets, i * table.shape[0], out[i])


@kernel
def bag_steps(
    table: Floats, bias: Floats, power: Floats, words: Ints, offsets: Ints, labels: Ints, rate: float, spare: Floats
) -> None:
    """One step of AdaGrad for each example. `power` is (sides, vocabulary): a word's classes share their rate."""
    sides = table.shape[0]
    for i in range(len(labels)):
        _bag_logits(table, words, offsets, i * sides, spare)
        for k in range(len(spare)):
            spare[k] += bias[k]
        _softmax(spare)
        spare[labels[i]] -= 1
        squares = np.float32(0)
        for value in spare:
            squares += value * value
        for side in range(sides):
            for at in range(offsets[i * sides + side], offsets[i * sides + side + 1]):
                power[side, words[at]] += squares
                step = rate / (np.sqrt(power[side, words[at]]) + EPSILON)
                for k in range(len(spare)):
                    table[side, words[at], k] -= step * spare[k]
