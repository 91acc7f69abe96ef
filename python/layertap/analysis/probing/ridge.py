"""Ridge regression, with its penalty chosen on the dev split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from layertap.analysis.workers import Tick
from layertap.features.gather import BLOCK_VALUES, blocks
from layertap_kernels.arrays import Doubles
from layertap_kernels.moments import Covariance
from layertap_kernels.ragged import owners
from .inputs import Bags, ProbeInputs, VectorInputs, WordInputs

_PENALTIES_PER_EXAMPLE = 10.0 ** np.arange(-6, 3.1, 0.25)
"""The penalties to try on features of variance 1. Times the number of examples, they are scikit-learn's alphas."""
_WORD_ALPHAS = 10.0 ** np.arange(-3, 3.1, 0.5)

_Predict = Callable[[ProbeInputs, slice], Doubles]
"""Predicts some inputs under a slice of the penalties, and returns (examples, penalties)."""


@dataclass(frozen=True, eq=False)
class RidgeOutcome:
    predicted: Doubles
    """The prediction for each test example."""
    dev_loss: float
    """The mean squared error on the dev split."""
    alpha: float
    """The chosen penalty, as scikit-learn's `Ridge` takes it."""
    weights: Doubles | None = None
    """The weight of each feature, if the inputs are vectors."""


def regress(inputs: Sequence[ProbeInputs], values: Sequence[Doubles], tick: Tick) -> RidgeOutcome:
    """Fit every penalty, and test the best. `inputs` and `values` are those of train, dev and test."""
    train, dev, test = inputs
    train_values, dev_values, _ = values
    if isinstance(train, WordInputs):
        alphas, predict, weights = _WORD_ALPHAS, _fit_words(train, train_values), None
    else:
        alphas, (predict, weights) = _PENALTIES_PER_EXAMPLE * len(train), _fit_vectors(train, train_values, tick)
    losses = np.square(predict(dev, slice(None)) - dev_values[:, None]).mean(axis=0)
    best = int(losses.argmin())
    predicted, chosen = predict(test, slice(best, best + 1))[:, 0], None if weights is None else weights[:, best].copy()
    return RidgeOutcome(predicted, float(losses[best]), float(alphas[best]), chosen)


def _fit_vectors(train: VectorInputs, values: Doubles, tick: Tick) -> tuple[_Predict, Doubles]:
    """Fit all the penalties with one pass over the features and one eigendecomposition. Also returns their weights."""
    count, width = len(train), train.width
    centred_values = values - values.mean()
    if count < width and count * width <= BLOCK_VALUES:  # the dual problem is the smaller
        whole = train.read(slice(None)).astype(np.float64)
        mean = whole.mean(axis=0)
        centred = whole - mean
        weights = centred.T @ _solve_for_each_penalty(centred @ centred.T / count, centred_values / count)
    else:
        covariance = Covariance()
        cross_covariance = np.zeros(width)
        for block in blocks(count, width):
            features = train.read(block)
            covariance.add(features)
            cross_covariance += centred_values[block] @ features / count
            tick(0)
        mean = covariance.mean()
        weights = _solve_for_each_penalty(covariance.matrix(), cross_covariance)

    def predict(inputs: ProbeInputs, penalties: slice) -> Doubles:
        read = cast(VectorInputs, inputs).read
        by_block = [(read(block) - mean) @ weights[:, penalties] for block in blocks(len(inputs), width)]
        return np.asarray(np.concatenate(by_block) + values.mean())

    return predict, weights


def _solve_for_each_penalty(matrix: Doubles, vector: Doubles) -> Doubles:
    """Return (matrix + penalty * I)⁻¹ vector, with a column for each penalty. The matrix must be symmetric."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    penalised = np.maximum(eigenvalues, 0)[:, None] + _PENALTIES_PER_EXAMPLE
    return np.asarray(eigenvectors @ ((eigenvectors.T @ vector)[:, None] / penalised))


def _fit_words(train: WordInputs, values: Doubles) -> _Predict:
    """Fit a weight for each word type on each side. A text of several words gets the mean of their weights."""
    from scipy import sparse
    from sklearn.linear_model import Ridge

    def design_matrix(inputs: ProbeInputs) -> sparse.csr_array:
        bags = cast(Bags, inputs.read(slice(None)))
        lengths = np.diff(bags.offsets)
        bag_of_word = owners(lengths)
        example, side = np.divmod(bag_of_word, bags.sides)
        column = side * train.vocabulary_size + bags.words
        shape = len(bags), bags.sides * train.vocabulary_size
        return sparse.csr_array((1 / lengths[bag_of_word], (example, column)), shape)

    train_matrix = design_matrix(train)
    models = [Ridge(alpha, solver="sparse_cg", tol=1e-6).fit(train_matrix, values) for alpha in _WORD_ALPHAS]

    def predict(inputs: ProbeInputs, penalties: slice) -> Doubles:
        matrix = design_matrix(inputs)
        return np.column_stack([model.predict(matrix) for model in models[penalties]])

    return predict
