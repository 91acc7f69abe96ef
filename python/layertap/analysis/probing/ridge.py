"""Ridge regression for any number of targets at once, each with a penalty of its own.

An example's design row is a 1, its covariates, and its features. Only the features' weights are penalised. One pass
over the examples gives the sums of products of those rows with themselves and with the targets. Every fit, and its
error on held-out examples, follows from those sums.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from layertap.analysis.workers import Tick
from layertap.features.gather import blocks
from layertap_kernels.arrays import Bools, Doubles, Floats, Ints
from layertap_kernels.ragged import owners
from .inputs import Bags, ProbeInputs, VectorInputs, WordInputs

PENALTIES_PER_EXAMPLE = 10.0 ** np.arange(-6, 3.1, 0.25)
"""The penalties for features of variance 1. Times the number of examples, they are scikit-learn's alphas."""
INNER_FOLDS = 3
"""Without a dev split, the penalties are chosen by cross-validation in this many folds of the training examples."""
_FIRST_STRIDE = 4
"""Every fourth penalty is tried. Then each target tries those that are two and one away from its best so far."""
_WORD_ALPHAS = 10.0 ** np.arange(-3, 3.1, 0.5)
_TARGETS_AT_ONCE = 1024
_COLLINEAR = 1e-5
"""A combination of covariates with less than this share of the largest variance is taken to be constant."""


@dataclass(frozen=True, eq=False)
class RidgeData:
    """The examples of one split. `indices` pick their rows of `covariates` and `values`, which hold every split's."""

    inputs: ProbeInputs
    indices: Ints
    covariates: Floats
    """(all examples, 1 + covariates), with ones in the first column."""
    values: NDArray[np.floating[Any]]
    """(all examples, targets)."""

    def take(self, chosen: Bools) -> Self:
        return replace(self, inputs=self.inputs.take(chosen), indices=self.indices[chosen])


class RidgeFit(NamedTuple):
    predicted: Doubles
    """(test examples, targets)."""
    baseline: Doubles | None
    """The predictions of the covariates alone, if there are any."""
    dev_loss: float
    """The mean squared error on the examples that chose the penalties."""
    alphas: Doubles
    """Each target's penalty, as scikit-learn's `Ridge` takes it."""
    weights: Doubles | None = None
    """The weight of each feature, if there is one target and the inputs are vectors."""


def regress(train: RidgeData, dev: RidgeData | Ints, test: RidgeData, tick: Tick) -> RidgeFit:
    """Choose the penalties, fit on all of `train`, and predict `test`.

    `dev` is the split that chooses them. Or it has the group of each training example, and whole groups take turns.
    """
    if isinstance(train.inputs, WordInputs):
        return _regress_words(train, dev, test)

    design = _Design(train, tick)
    if isinstance(dev, RidgeData):
        solver = _Solver(design.sums(train), design.fixed)
        held_out, fits = [design.sums(dev)], [solver]
    else:
        held_out = [design.sums(train.take(turn)) for turn in _turns(dev)]
        total = _Sums(*map(sum, zip(*held_out, strict=True)))
        fits = [_Solver(_Sums(*map(np.subtract, total, part)), design.fixed) for part in held_out]
        solver = _Solver(total, design.fixed)

    grid, count = PENALTIES_PER_EXAMPLE * len(train.indices), train.values.shape[1]
    validators = [_Validator(fit, part) for fit, part in zip(fits, held_out, strict=True)]
    alphas, errors = np.empty((2, count))
    for first in range(0, count, _TARGETS_AT_ONCE):
        targets = slice(first, first + _TARGETS_AT_ONCE)
        alphas[targets], errors[targets] = _best_penalties([one.errors(targets) for one in validators], grid)
        tick(0)

    weights = solver.weights(alphas)
    predicted = np.concatenate([rows @ weights for rows, _ in design.rows(test)]) + design.shift
    baseline = test.covariates[test.indices] @ solver.baseline() + design.shift if design.fixed > 1 else None
    dev_loss = errors.mean() / sum(part.count for part in held_out)
    return RidgeFit(predicted, baseline, dev_loss, alphas, design.of_features(weights[:, 0]) if count == 1 else None)


def _turns(groups: Ints) -> list[Bools]:
    """Mark the examples that each inner fold holds out."""
    folds = np.unique(groups, return_inverse=True)[1] % INNER_FOLDS
    return [folds == fold for fold in range(folds.max() + 1)]


class _Sums(NamedTuple):
    """Sums over some examples, where A has their design rows and Y their targets."""

    count: Any
    gram: Any
    """AᵀA."""
    cross: Any
    """AᵀY."""
    squares: Any
    """The diagonal of YᵀY."""


class _Design:
    """Reads the design rows and the targets of examples, in float32."""

    def __init__(self, train: RidgeData, tick: Tick) -> None:
        inputs, self._tick = cast(VectorInputs, train.inputs), tick
        self.fixed = train.covariates.shape[1]
        """The number of columns that are not penalised."""
        self.shift = train.values[train.indices[:256]].mean(axis=0, dtype=np.float64)
        """This is subtracted from the targets, so that a large mean does not use up float32's digits."""
        # The weights lie in the span of the training features. If that is the smaller space, they are sought there.
        self._span = np.linalg.qr(inputs.read(slice(None)).T)[0] if len(inputs) < inputs.width else None

    def rows(self, data: RidgeData) -> Iterator[tuple[Floats, Ints]]:
        """Yield the design rows a block at a time, with their examples' indices."""
        for block in blocks(len(data.indices), data.inputs.width):
            features, indices = cast(Floats, data.inputs.read(block)), data.indices[block]
            yield (
                np.hstack([data.covariates[indices], features if self._span is None else features @ self._span]),
                indices,
            )
            self._tick(0)

    def sums(self, data: RidgeData) -> _Sums:
        gram = cross = squares = cast(Any, 0)
        for rows, indices in self.rows(data):
            values = (data.values[indices] - self.shift).astype(np.float32)
            gram += (rows.T @ rows).astype(np.float64)
            cross += rows.T @ values
            squares += np.einsum("ij,ij->j", values, values, dtype=np.float64)
        return _Sums(len(data.indices), gram, cross, squares)

    def of_features(self, weights: Floats) -> Doubles:
        """Given the weights of a design row, return those of the features."""
        own = weights[self.fixed :].astype(np.float64)
        return own if self._span is None else np.asarray(self._span @ own)


class _Solver:
    """Solves ridge regression on some examples, for any penalty, from one eigendecomposition.

    What the covariates explain is first removed from the features (Frisch and Waugh). Each column of `basis` turns a
    design row into one principal component of what is left.
    """

    def __init__(self, sums: _Sums, fixed: int) -> None:
        self.fixed, self._cross = fixed, sums.cross
        self._inverse = _inverse_of_covariates(sums.gram[:fixed, :fixed])
        explained = self._inverse @ sums.gram[:fixed, fixed:]
        eigenvalues, vectors = np.linalg.eigh(sums.gram[fixed:, fixed:] - sums.gram[fixed:, :fixed] @ explained)
        self.eigenvalues = np.maximum(eigenvalues, 0).astype(np.float32)[:, None]
        self.basis = np.vstack([-explained @ vectors, vectors]).astype(np.float32)

    def baseline(self, targets: slice = slice(None)) -> Doubles:
        """Return the least squares weights of the covariates alone."""
        return np.asarray(self._inverse @ self._cross[: self.fixed, targets])

    def projections(self, targets: slice = slice(None)) -> Floats:
        """Return each component's product with each target. Over eigenvalue + alpha, that is the component's weight."""
        return np.asarray(self.basis.T @ self._cross[:, targets])

    def weights(self, alphas: Doubles) -> Floats:
        weights = self.basis @ (self.projections() / (self.eigenvalues + alphas.astype(np.float32)))
        weights[: self.fixed] += self.baseline()
        return np.asarray(weights)


def _inverse_of_covariates(gram: Doubles) -> Doubles:
    """Invert the products of the 1 and the covariates, giving no weight to a covariate that is constant here.

    The covariates are centred first. A plain pseudo-inverse would divide the intercept between the 1 and a constant
    covariate, and so would mispredict every test example in which that covariate has another value.
    """
    centring = np.eye(len(gram))
    centring[0, 1:] = -gram[0, 1:] / gram[0, 0]
    eigenvalues, vectors = np.linalg.eigh(centring.T @ gram @ centring)
    varies = eigenvalues > _COLLINEAR * np.linalg.norm(gram, 2)
    basis = centring @ vectors[:, varies]
    return np.asarray(basis / eigenvalues[varies] @ basis.T)


_Errors = Callable[[Doubles], Doubles]
"""Given one penalty, or one for each target, returns each target's sum of squared errors."""


class _Validator:
    """Gives a solver's errors on held-out examples, from their sums alone."""

    def __init__(self, solver: _Solver, held_out: _Sums) -> None:
        self._solver, self._held_out = solver, held_out
        self._gram = solver.basis.T @ held_out.gram.astype(np.float32) @ solver.basis

    def errors(self, targets: slice) -> _Errors:
        """With r the covariates' residuals and Z the components, expand |r - Zw|² into |r|² + w·(ZᵀZ w - 2 Zᵀr)."""
        solver, (_, gram, cross, squares) = self._solver, self._held_out
        baseline, projections, fixed = solver.baseline(targets), solver.projections(targets), solver.fixed
        residual_cross = cross[:, targets] - gram[:, :fixed] @ baseline
        of_baseline = squares[targets] - (baseline * (cross[:fixed, targets] + residual_cross[:fixed])).sum(axis=0)
        twice_cross = 2 * solver.basis.T @ residual_cross.astype(np.float32)

        def errors(alphas: Doubles) -> Doubles:
            weights = projections / (solver.eigenvalues + alphas.astype(np.float32))
            change = np.einsum("ij,ij->j", weights, self._gram @ weights - twice_cross, dtype=np.float64)
            return np.asarray(of_baseline + change)

        return errors


def _best_penalties(by_turn: Sequence[_Errors], grid: Doubles) -> tuple[Doubles, Doubles]:
    """Return each target's best penalty in the `grid`, and its squared errors, summed over the turns."""

    def total(places: Ints) -> Doubles:
        return np.asarray(sum(errors(grid[places]) for errors in by_turn))

    coarse = np.arange(len(grid))[::-_FIRST_STRIDE]  # on a tie, the larger penalty wins
    tried = np.array([total(place[None]) for place in coarse])
    best, lowest = coarse[tried.argmin(axis=0)], tried.min(axis=0)
    for step in (2, 1):
        for places in np.clip([best + step, best - step], 0, len(grid) - 1):
            errors = total(places)
            best, lowest = np.where(errors < lowest, places, best), np.minimum(errors, lowest)
    return grid[best], np.maximum(lowest, 0)


def _regress_words(train: RidgeData, dev: RidgeData | Ints, test: RidgeData) -> RidgeFit:
    """Fit a weight for each word type on each side, for one target."""
    from scipy import sparse
    from sklearn.linear_model import Ridge

    vocabulary = cast(WordInputs, train.inputs).vocabulary_size

    def design_matrix(data: RidgeData) -> sparse.csr_array:
        """A text of several words gets the mean of their weights."""
        bags = cast(Bags, data.inputs.read(slice(None)))
        lengths = np.diff(bags.offsets)
        bag_of_word = owners(lengths)
        example, side = np.divmod(bag_of_word, bags.sides)
        shape = len(bags), bags.sides * vocabulary
        return sparse.csr_array((1 / lengths[bag_of_word], (example, side * vocabulary + bags.words)), shape)

    def predictions(fitted: RidgeData, predicted: RidgeData, alphas: Doubles) -> Doubles:
        x, y, new = design_matrix(fitted), fitted.values[fitted.indices, 0], design_matrix(predicted)
        return np.column_stack([Ridge(alpha, solver="sparse_cg", tol=1e-6).fit(x, y).predict(new) for alpha in alphas])

    checks = (
        [(train, dev)] if isinstance(dev, RidgeData) else [(train.take(~one), train.take(one)) for one in _turns(dev)]
    )
    residuals = [predictions(fitted, held, _WORD_ALPHAS) - held.values[held.indices] for fitted, held in checks]
    losses = np.square(np.concatenate(residuals)).mean(axis=0)
    alphas = _WORD_ALPHAS[[losses.argmin()]]
    return RidgeFit(predictions(train, test, alphas), None, float(losses.min()), alphas)
