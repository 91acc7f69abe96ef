"""Compare models' position embeddings, after Wang and Chen (2020)."""

import math
import os
from collections.abc import Iterator
from itertools import combinations

import numpy as np
from threadpoolctl import threadpool_limits

from layertap.flags.studies import NEIGHBOURS, POSITIONS, EmbeddingFlags
from layertap_engine.config.choices import PathLike
from layertap_engine.models.families.registry import FAMILIES
from layertap_engine.models.loading.load import load_model
from layertap_engine.models.model import Model
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Bools, Doubles
from layertap_kernels.cosines import unit_rows
from .results import Overlap, PositionEmbeddings, PositionTable

_MIN_POSITIONS = 10
_FOLDS = 5
_REGRESSION_REPEATS = 5
_MAX_HEAT_MAP_SIDE = 128
_MAX_NEWTON_STEPS = 30


def compare_tables(flags: EmbeddingFlags) -> PositionEmbeddings:
    """Measure each model's table of position embeddings, and how far every two models agree."""
    models = [_load(name, flags.revision) for name in flags.model]
    shortest = min(models, key=lambda model: model.network.max_length)
    length = flags.max_length or min(POSITIONS, shortest.network.max_length)
    if not _MIN_POSITIONS <= length <= shortest.network.max_length:
        raise InputError(
            f"--max-length cannot be {length}. For {shortest.card.name}, "
            f"choose from {_MIN_POSITIONS} to {shortest.network.max_length}."
        )
    neighbours = min(flags.top or NEIGHBOURS, length - 1)
    step = math.ceil(length / _MAX_HEAT_MAP_SIDE)
    with threadpool_limits(1, "blas"):  # the matrices are too small to gain from more threads
        tables = [_measure(model, length, neighbours, step, flags.seed) for model in models]
    overlaps = [
        Overlap(first.model, second.model, _neighbour_overlap(first, second))
        for first, second in combinations(tables, 2)
    ]
    error_of_guessing = float(np.abs(np.arange(length) - (length - 1) / 2).mean())
    return PositionEmbeddings(length, step, flags.seed, error_of_guessing, tuple(tables), tuple(overlaps))


def _load(name: PathLike, revision: str | None) -> Model:
    model = load_model(name, revision) if isinstance(name, str | os.PathLike) else None
    if not (model and model.weights):
        raise InputError(
            f"layertap cannot read the position embeddings of {name!s:.80}. Give the id or the folder of {FAMILIES}."
        )
    return model


def _measure(model: Model, length: int, neighbours: int, step: int, seed: int) -> PositionTable:
    """Measure the first `length` positions. A cell of the heat map averages `step` positions on each side."""
    embeddings = model.network.embeddings.positions
    if not embeddings:
        raise InputError(
            f"{model.card.name} has no position embeddings: its attention uses relative positions. "
            "To measure position in its layers, give `position` a store."
        )
    table = embeddings.load()[:length]
    is_nonzero = bool(table.any())
    units = unit_rows(table)
    cosines = (units @ units.T).astype(np.float64)

    positions = np.arange(length)
    distances = -cosines
    np.fill_diagonal(distances, np.inf)  # a position is not its own neighbour
    nearest = np.argsort(distances, axis=1, kind="stable")[:, :neighbours]

    cell_starts = positions[::step]
    cell_sizes = np.diff(cell_starts, append=length)
    cell_sums = np.add.reduceat(np.add.reduceat(cosines, cell_starts), cell_starts, axis=1)
    heat_map = cell_sums / np.outer(cell_sizes, cell_sizes)
    return PositionTable(
        model=model.card.name,
        ablate=model.ablated,
        mae=_regression_error(table.astype(np.float64), seed),
        pair_order=_pair_order_accuracy(table.astype(np.float64), seed),
        tightness=float(cosines[np.triu_indices(length, 1)].mean()) if is_nonzero else None,
        adjacent=float(np.diagonal(cosines, 1).mean()) if is_nonzero else None,
        neighbours=tuple(map(tuple, nearest.tolist())) if is_nonzero else (),
        neighbour_gap=float(np.abs(nearest - positions[:, None]).mean()) if is_nonzero else None,
        similarity=tuple(map(tuple, heat_map.round(3).tolist())),
    )


def _folds(length: int, repeats: int, seed: int) -> Iterator[Bools]:
    """Yield a mask of the held-out positions for each fold of a shuffled cross-validation, `repeats` times over."""
    rng = np.random.default_rng(seed)
    for _ in range(repeats):
        fold_of_position = rng.permutation(length) % _FOLDS
        for fold in range(_FOLDS):
            yield fold_of_position == fold


def _regression_error(table: Doubles, seed: int) -> float:
    """Return the mean absolute error of predicting held-out positions by least squares, with an intercept.

    Where there are more dimensions than positions, this takes the solution of least norm.
    """
    positions = np.arange(len(table))
    errors = []
    for held_out in _folds(len(table), _REGRESSION_REPEATS, seed):
        centred = table - table[~held_out].mean(axis=0)
        intercept = positions[~held_out].mean()
        weights = np.linalg.lstsq(centred[~held_out], positions[~held_out] - intercept)[0]
        errors += np.abs(centred[held_out] @ weights + intercept - positions[held_out]).tolist()
    return float(np.mean(errors))


def _pair_order_accuracy(table: Doubles, seed: int) -> float:
    """Return how often a linear classifier orders two held-out positions correctly. A tie counts as half correct."""
    credits = []
    for held_out in _folds(len(table), 1, seed):
        reduced = table @ np.linalg.qr(table[~held_out].T)[0]  # the weights lie in the span of the training rows
        scores = reduced[held_out] @ _fit_pair_order(reduced[~held_out])
        later_minus_earlier = (scores[:, None] - scores)[np.tril_indices(len(scores), -1)]
        credits += ((np.sign(later_minus_earlier) + 1) / 2).tolist()
    return float(np.mean(credits))


def _fit_pair_order(rows: Doubles) -> Doubles:
    """Fit logistic regression, with an L2 penalty of 1, to say from the difference of two rows which is the later.

    That amounts to giving each row a score, which should be higher for the later of a pair. So Newton's method needs
    only the matrix of score differences, and never the far larger one of row differences.
    """
    weights = np.zeros(rows.shape[1])
    is_later = np.tri(len(rows), k=-1)
    for _ in range(_MAX_NEWTON_STEPS):
        scores = rows @ weights
        error_probabilities = is_later * (1 - np.tanh((scores[:, None] - scores) / 2)) / 2
        gradient = weights - rows.T @ (error_probabilities.sum(axis=1) - error_probabilities.sum(axis=0))
        variances = error_probabilities * (1 - error_probabilities)
        curvature = variances + variances.T
        hessian = np.eye(len(weights)) + rows.T @ (np.diag(curvature.sum(axis=1)) - curvature) @ rows
        change = np.linalg.solve(hessian, gradient)
        weights -= change
        if np.linalg.norm(change) <= 1e-6 * np.linalg.norm(weights):
            break
    return weights


def _neighbour_overlap(first: PositionTable, second: PositionTable) -> float | None:
    """Return the share of a position's neighbours that it has in both tables, averaged over the positions."""
    if not (first.neighbours and second.neighbours):
        return None
    pairs = zip(first.neighbours, second.neighbours, strict=True)
    return float(np.mean([len(set(ours) & set(theirs)) / len(ours) for ours, theirs in pairs]))
