"""LEACE (Belrose et al. 2023): the least change to the vectors after which no linear model can read a column."""

from collections import defaultdict

import numpy as np
import pyarrow as pa

from layertap_engine.store.tables import to_matrix
from layertap_engine.system.errors import InputError
from layertap_kernels.affine import Affine
from layertap_kernels.arrays import Doubles
from layertap_kernels.cosines import add_rows
from layertap_kernels.covariance import Covariance
from layertap_kernels.half import widen
from .view import View

_BLOCK_VALUES = 1 << 21
_NEGLIGIBLE = 0.01
"""Of a whitened covariance with the column, as in the authors' package. A label of very few rows stays under it."""


def fit_erasure(source: View, layer: int, column: str) -> Affine:
    """In one pass over the rows that have a value. Floating-point numbers are one quantity, and all else is classes."""
    source.require_vectors()
    values, classes = _values_of(source, column)
    own, sums = Covariance(), np.zeros((max(1, classes), source.width))
    counts, numbers = np.zeros(len(sums)), []
    for rows, batch in source.walk([name := source.column(layer)], max(1, _BLOCK_VALUES // source.width)):
        known = np.isfinite(values[rows])
        widen(to_matrix(batch[name])[known], block := np.empty((known.sum(), source.width), np.float32))
        own.add(block)
        if classes:
            add_rows(block, labels := values[rows[known]].astype(np.int64), sums)
            counts += np.bincount(labels, minlength=classes)
        else:
            sums += values[rows[known]] @ block
            numbers.append(values[rows[known]])
    quantity = np.concatenate([np.empty(0), *numbers])
    if (np.count_nonzero(counts) if classes else len(np.unique(quantity))) < 2:
        raise InputError(f"{column} has under two values in {source.name}, so there is nothing to erase. See --fit-on.")
    if np.count_nonzero(counts) > source.width:
        raise InputError(f"{column} has more values than the vectors have dimensions. Group them, or erase another.")
    mean = own.mean()
    cross = sums - np.outer(counts if classes else quantity.sum(), mean)
    cross /= (own.count - 1) * (1 if classes else quantity.std())
    return _eraser(_shrunk(own.matrix(), own.count), cross.T, mean)


def _values_of(source: View, column: str) -> tuple[Doubles, int]:
    """For each row of the whole store, with NaN for a missing one. And how many classes they number, or 0."""
    name, of_records = source.find_column(column)
    codes: dict[object, int] = defaultdict(lambda: len(codes))

    def numbered(values: pa.Array) -> Doubles:
        if pa.types.is_floating(values.type):
            return np.asarray(values.cast(pa.float64()).fill_null(np.nan))
        if pa.types.is_nested(values.type):
            raise InputError(f"{name} holds lists, and erase needs one value for each row. Choose another column.")
        coded = values.dictionary_encode()
        known = np.array([*map(codes.__getitem__, coded.dictionary.to_pylist()), np.nan])
        return np.asarray(known[np.asarray(coded.indices.fill_null(-1))])

    return np.concatenate(list(source.for_each_row(name, numbered, of_records=of_records))), len(codes)


def _shrunk(covariance: Doubles, count: int) -> Doubles:
    """Towards a sphere of the same trace, as far as is best for so many rows (Bodnar, Gupta and Parolya 2014)."""
    trace, width = np.trace(covariance), len(covariance)
    spread = np.square(covariance).sum() - trace**2 / width
    share = min(1, trace**2 / count / spread) if spread > 0 else 1
    return np.asarray((1 - share) * covariance + share * trace / width * np.eye(width))


def _eraser(covariance: Doubles, cross: Doubles, mean: Doubles) -> Affine:
    """Whiten, remove the directions that covary with the column, and undo the whitening."""
    variances, axes = np.linalg.eigh(covariance)
    deviations = np.sqrt(np.maximum(variances, np.finfo(np.float64).tiny))
    directions, strengths, _ = np.linalg.svd(axes.T @ cross / deviations[:, None], full_matrices=False)
    telling = directions[:, strengths > _NEGLIGIBLE]
    matrix = np.eye(len(mean)) - (axes / deviations @ telling) @ (axes * deviations @ telling).T
    return Affine(mean, np.ones(len(mean)), matrix=matrix.astype(np.float32), offset=mean.astype(np.float32))
