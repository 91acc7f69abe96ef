"""Ridge regression, with its penalty chosen on the dev split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from layertap.features.gather import BLOCK_VALUES, blocks
from layertap_kernels.arrays import Doubles
from layertap_kernels.covariance import Covariance
from layertap_kernels.ragged import owners
from .inputs import Bags, ProbeInputs, Vectors, Words

_PENALTIES = 10.0 ** np.arange(-6, 3.1, 0.25)
"""For each example, on features of variance 1."""
_WORD_PENALTIES = 10.0 ** np.arange(-3, 3.1, 0.5)


@dataclass(frozen=True, eq=False)
class Regressed:
    predicted: Doubles
    """For the test split."""
    dev_loss: float
    """The mean squared error."""
    alpha: float
    """As scikit-learn's `Ridge` takes it."""


def regress(inputs: Sequence[ProbeInputs], values: Sequence[Doubles], tick: Callable[[float], None]) -> Regressed:
    """Given train, dev and test."""
    train, dev, test = inputs
    alphas, predict = _of_words(train, values[0]) if isinstance(train, Words) else _of_vectors(train, values[0], tick)
    losses = np.square(predict(dev, slice(None)) - values[1][:, None]).mean(axis=0)
    best = int(losses.argmin())
    return Regressed(predict(test, slice(best, best + 1))[:, 0], float(losses[best]), float(alphas[best]))


Predict = Callable[[ProbeInputs, slice], Doubles]
"""(examples, penalties), for some of the penalties."""


def _of_vectors(train: Vectors, values: Doubles, tick: Callable[[float], None]) -> tuple[Doubles, Predict]:
    """One pass gives the covariances, and one eigendecomposition then solves for every penalty."""
    own, cross, centred = Covariance(), np.zeros(train.width), values - values.mean()
    if len(train) < train.width and len(train) * train.width <= BLOCK_VALUES:  # the examples span a smaller space
        mean = (few := train.read(slice(None)).astype(np.float64)).mean(axis=0)
        variances, axes = np.linalg.eigh((few := few - mean) @ few.T / len(train))
        weights = few.T @ _solved(variances, axes, centred / len(train))
    else:
        for block in blocks(len(train), train.width):
            own.add(features := train.read(block))
            cross += centred[block] @ features / len(train)
            tick(0)
        mean, weights = own.mean(), _solved(*np.linalg.eigh(own.matrix()), cross)

    def predict(inputs: ProbeInputs, chosen: slice) -> Doubles:
        read = cast(Vectors, inputs).read
        by_block = [(read(block) - mean) @ weights[:, chosen] for block in blocks(len(inputs), inputs.width)]
        return np.asarray(np.concatenate(by_block) + values.mean())

    return _PENALTIES * len(train), predict


def _solved(variances: Doubles, axes: Doubles, right: Doubles) -> Doubles:
    """(matrix + penalty)⁻¹ right, with a column for each penalty, from the matrix's eigendecomposition."""
    return np.asarray(axes @ ((axes.T @ right)[:, None] / (np.maximum(variances, 0)[:, None] + _PENALTIES)))


def _of_words(train: Words, values: Doubles) -> tuple[Doubles, Predict]:
    """Each word type has a weight for each side, and a text is the mean of its words."""
    from scipy import sparse
    from sklearn.linear_model import Ridge

    def counts(inputs: ProbeInputs) -> sparse.csr_array:
        bags, size = cast(Bags, inputs.read(slice(None))), len(train.rare)
        lengths, bag = np.diff(bags.offsets), owners(np.diff(bags.offsets))
        places = bag // bags.sides, bag % bags.sides * size + bags.words
        return sparse.csr_array((1 / lengths[bag], places), (len(bags), bags.sides * size))

    known = counts(train)
    models = [Ridge(alpha, solver="sparse_cg", tol=1e-6).fit(known, values) for alpha in _WORD_PENALTIES]
    return _WORD_PENALTIES, lambda inputs, chosen: np.column_stack(
        [one.predict(counts(inputs)) for one in models[chosen]]
    )
