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
from layertap_engine.models.weights import Tensor
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Bools, Doubles
from layertap_kernels.cosines import unit_rows
from .results import Overlap, PositionEmbeddings, PositionTable

_LEAST_POSITIONS = 10
_FOLDS, _REPEATS = 5, 5
_MAP_SIDE = 128
_NEWTON_STEPS = 30


def compare_tables(flags: EmbeddingFlags) -> PositionEmbeddings:
    models, top, seed = [_load(name, flags.revision) for name in flags.model], flags.top or NEIGHBOURS, flags.seed
    shortest = min(models, key=lambda model: model.network.max_length)
    length = flags.max_length or min(POSITIONS, shortest.network.max_length)
    if not _LEAST_POSITIONS <= length <= shortest.network.max_length:
        raise InputError(
            f"--max-length cannot be {length}. For {shortest.card.name}, "
            f"choose from {_LEAST_POSITIONS} to {shortest.network.max_length}."
        )
    step = math.ceil(length / _MAP_SIDE)
    with threadpool_limits(1, "blas"):  # the matrices are too small to gain from more
        tables = [_measure(model, length, min(top, length - 1), step, seed) for model in models]
    overlaps = (Overlap(one.model, other.model, _overlap(one, other)) for one, other in combinations(tables, 2))
    guess = float(np.abs(np.arange(length) - (length - 1) / 2).mean())
    return PositionEmbeddings(length, step, seed, guess, tuple(tables), tuple(overlaps))


def _load(name: PathLike, revision: str | None) -> Model:
    model = load_model(name, revision) if isinstance(name, str | os.PathLike) else None
    if not (model and model.weights):
        raise InputError(
            f"layertap cannot read the position embeddings of {name!s:.80}. Give the id or the folder of {FAMILIES}."
        )
    return model


def _table(model: Model) -> Tensor:
    if not (table := model.network.embeddings.positions):
        raise InputError(
            f"{model.card.name} has no position embeddings: its attention is told of distances. "
            "To measure position in its layers, give `position` a store."
        )
    return table


def _measure(model: Model, length: int, top: int, step: int, seed: int) -> PositionTable:
    table = _table(model).load()[:length]
    units, places, alive = unit_rows(table), np.arange(length), bool(table.any())
    cosines = (units @ units.T).astype(np.float64)
    nearest = np.argsort(np.where(places[:, None] == places, np.inf, -cosines), axis=1, kind="stable")[:, :top]
    sizes = np.diff(starts := places[::step], append=length)
    squares = np.add.reduceat(np.add.reduceat(cosines, starts), starts, axis=1) / np.outer(sizes, sizes)
    return PositionTable(
        model=model.card.name,
        ablate=model.ablated,
        mae=_regression_error(table.astype(np.float64), seed),
        pair_order=_pair_order(table.astype(np.float64), seed),
        tightness=float(cosines[np.triu_indices(length, 1)].mean()) if alive else None,
        adjacent=float(np.diagonal(cosines, 1).mean()) if alive else None,
        neighbours=tuple(map(tuple, nearest.tolist())) if alive else (),
        neighbour_gap=float(np.abs(nearest - places[:, None]).mean()) if alive else None,
        similarity=tuple(map(tuple, squares.round(3).tolist())),
    )


def _folds(length: int, repeats: int, seed: int) -> Iterator[Bools]:
    """The positions that each fold holds out."""
    chance = np.random.default_rng(seed)
    for _ in range(repeats):
        yield from chance.permutation(length) % _FOLDS == np.arange(_FOLDS)[:, None]


def _regression_error(table: Doubles, seed: int) -> float:
    """Least squares with an intercept. Where there are more dimensions than positions, the shortest solution."""
    places, errors = np.arange(len(table)), []
    for held in _folds(len(table), _REPEATS, seed):
        centred, middle = table - table[~held].mean(axis=0), places[~held].mean()
        weights = np.linalg.lstsq(centred[~held], places[~held] - middle)[0]
        errors += np.abs(centred[held] @ weights + middle - places[held]).tolist()
    return float(np.mean(errors))


def _pair_order(table: Doubles, seed: int) -> float:
    """Logistic regression on the difference of two embeddings, with an L2 penalty of 1. A tie counts as half right.

    That gives each position a score, and the later of a pair should have the higher. Newton's method then needs no
    matrix of differences.
    """
    right = []
    for held in _folds(len(table), 1, seed):
        reduced = table @ np.linalg.qr(table[~held].T)[0]
        train, weights = reduced[~held], np.zeros(reduced.shape[1])
        later = np.tri(len(train), k=-1)
        for _ in range(_NEWTON_STEPS):
            scores = train @ weights
            wrong = later * (1 - np.tanh((scores[:, None] - scores) / 2)) / 2
            gradient = weights - train.T @ (wrong.sum(axis=1) - wrong.sum(axis=0))
            curvature = (spread := wrong * (1 - wrong)) + spread.T
            hessian = np.eye(len(weights)) + train.T @ (np.diag(curvature.sum(axis=1)) - curvature) @ train
            weights -= (change := np.linalg.solve(hessian, gradient))
            if np.linalg.norm(change) <= 1e-6 * np.linalg.norm(weights):
                break
        scores = reduced[held] @ weights
        right += ((np.sign(scores[:, None] - scores)[np.tril_indices(len(scores), -1)] + 1) / 2).tolist()
    return float(np.mean(right))


def _overlap(first: PositionTable, second: PositionTable) -> float | None:
    if not (first.neighbours and second.neighbours):
        return None
    pairs = zip(first.neighbours, second.neighbours, strict=True)
    return float(np.mean([len({*ours} & {*theirs}) / len(ours) for ours, theirs in pairs]))
