"""Gradient descent for the linear probes, which are softmax classifiers on vectors or on bags of words."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .activations import LOG2_E, exp2
from .arrays import Floats, Ints, Stored
from .half import as_float32, kernel_view
from .jit import kernel, reduction
from .simd import LANES, at_least, load, splat, store

_EPSILON = 1e-8
_BATCH = 3 * LANES
"""This many examples are taken at once, so that they stay in the processor's cache from logits to gradient."""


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


def softmax_gradient(weights: Floats, values: Stored, labels: Ints, grain: float = 0.02) -> tuple[Floats, Floats]:
    """Return the gradient of the cross-entropy, and each class's squared errors, both summed over the examples.

    `weights` is (classes, width + 1), with the bias last. An example's errors are softmax(logits) - onehot(labels).
    Most errors are tiny, and skipping them saves most of the work. So the errors under `grain` are added up for each
    class, and are applied in steps of `grain` when their sum is large enough. That is right on average.
    """
    if values.shape != (len(labels), weights.shape[1] - 1) or not 0 <= labels.min() <= labels.max() < len(weights):
        raise ValueError("the weights, the values and the labels do not fit together")
    gradient, errors = np.zeros_like(weights), np.zeros((len(weights), _BATCH), np.float32)
    squares, carried = np.zeros((2, len(weights)), np.float32)
    scratch = np.empty((_BATCH, values.shape[1]), np.float32)
    _gradient(weights, kernel_view(values), labels, np.float32(grain), scratch, errors, carried, gradient, squares)
    return gradient, squares


@kernel
def _gradient(
    weights: Floats,
    values: NDArray[Any],
    labels: Ints,
    grain: np.float32,
    scratch: Floats,
    errors: Floats,
    carried: Floats,
    gradient: Floats,
    squares: Floats,
) -> None:
    for start in range(0, len(values), _BATCH):
        rows = scratch[: len(values) - start]
        for i in range(len(rows)):
            source, row = values[start + i], rows[i]
            for j in range(len(row)):
                row[j] = as_float32(source[j])
        _logits(weights, rows, errors)
        _softmax_columns(errors)
        for i in range(len(rows)):
            errors[labels[start + i], i] -= 1
        for k in range(len(weights)):
            class_gradient = gradient[k]
            for i in range(len(rows)):
                row, error = rows[i], errors[k, i]
                squares[k] += error * error
                class_gradient[-1] += error
                if abs(error) < grain:
                    carried[k] += error
                    error = np.copysign(grain, carried[k]) if 2 * abs(carried[k]) > grain else np.float32(0)
                    carried[k] -= error
                if error:
                    for j in range(len(row)):
                        class_gradient[j] += error * row[j]


@reduction
def _logits(weights: Floats, rows: Floats, out: Floats) -> None:
    """Set out[k, i] to the logit of class k for row i, three classes and three rows at a time.

    Where fewer than three are left, the last one is repeated.
    """
    for k in range(0, len(weights), 3):
        ks = k, min(k + 1, len(weights) - 1), min(k + 2, len(weights) - 1)
        u, v, w = weights[ks[0]], weights[ks[1]], weights[ks[2]]
        for i in range(0, len(rows), 3):
            at = i, min(i + 1, len(rows) - 1), min(i + 2, len(rows) - 1)
            x, y, z = rows[at[0]], rows[at[1]], rows[at[2]]
            ux = uy = uz = u[-1]
            vx = vy = vz = v[-1]
            wx = wy = wz = w[-1]
            for j in range(len(x)):
                ux, uy, uz = ux + u[j] * x[j], uy + u[j] * y[j], uz + u[j] * z[j]
                vx, vy, vz = vx + v[j] * x[j], vy + v[j] * y[j], vz + v[j] * z[j]
                wx, wy, wz = wx + w[j] * x[j], wy + w[j] * y[j], wz + w[j] * z[j]
            out[ks[0], at[0]], out[ks[0], at[1]], out[ks[0], at[2]] = ux, uy, uz
            out[ks[1], at[0]], out[ks[1], at[1]], out[ks[1], at[2]] = vx, vy, vz
            out[ks[2], at[0]], out[ks[2], at[1]], out[ks[2], at[2]] = wx, wy, wz


@kernel
def _softmax_columns(logits: Floats) -> None:
    for i in range(0, _BATCH, LANES):
        peaks, totals = load(logits, (0, i)), splat(0)
        for k in range(len(logits)):
            peaks = at_least(peaks, load(logits, (k, i)))
        for k in range(len(logits)):
            exponentials = exp2(at_least(load(logits, (k, i)) - peaks, -30) * LOG2_E)
            store(logits, (k, i), exponentials)
            totals = totals + exponentials
        for k in range(len(logits)):
            store(logits, (k, i), load(logits, (k, i)) / totals)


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
    """Compute each example's logits from a `table` of (sides, vocabulary, classes).

    An example has a bag of words for each side. Its logits are the sum, over the sides, of the mean of the bag's rows.
    """
    for i in range(len(out)):
        _bag_logits(table, words, offsets, i * table.shape[0], out[i])


@kernel
def bag_steps(
    table: Floats,
    bias: Floats,
    squared_gradients: Floats,
    words: Ints,
    offsets: Ints,
    labels: Ints,
    rate: float,
    scratch: Floats,
) -> None:
    """Take one step of AdaGrad for each example.

    `squared_gradients` is (sides, vocabulary), so all the classes of a word share one learning rate.
    """
    sides = table.shape[0]
    for i in range(len(labels)):
        _bag_logits(table, words, offsets, i * sides, scratch)
        for k in range(len(scratch)):
            scratch[k] += bias[k]
        _softmax(scratch)
        scratch[labels[i]] -= 1
        squares = np.float32(0)
        for value in scratch:
            squares += value * value
        for side in range(sides):
            for at in range(offsets[i * sides + side], offsets[i * sides + side + 1]):
                squared_gradients[side, words[at]] += squares
                step = rate / (np.sqrt(squared_gradients[side, words[at]]) + _EPSILON)
                for k in range(len(scratch)):
                    table[side, words[at], k] -= step * scratch[k]
