"""Fit LEACE (Belrose et al. 2023): the least change to the vectors after which no linear model can read a column."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from layertap_engine.system.errors import InputError
from layertap_kernels.affine import Affine
from layertap_kernels.arrays import Doubles, Floats
from layertap_kernels.cosines import add_rows
from layertap_kernels.half import widen
from layertap_kernels.moments import Covariance
from .view import View

_BLOCK_VALUES = 1 << 21
_NEGLIGIBLE = 0.01
"""A direction is kept if its whitened covariance with the column is under this, as in the authors' package.

So a label that very few rows have is not erased.
"""


def fit_erasure(source: View, layer: int, column: str) -> Affine:
    """Fit the transform that erases a `column` from a `layer`, in one pass over the rows that have a value there.

    A column of floating-point numbers is one quantity. Any other column holds classes.
    """
    source.require_vectors()
    values, classes = _values_of(source, column)
    covariance = Covariance()
    sums = np.zeros((max(1, classes), source.width))  # of each class's vectors, or of all, weighted by the quantity
    counts = np.zeros(len(sums))
    quantities = [np.empty(0)]
    for vectors, targets in _labelled_blocks(source, layer, values):
        covariance.add(vectors)
        if classes:
            labels = targets.astype(np.int64)
            add_rows(vectors, labels, sums)
            counts += np.bincount(labels, minlength=classes)
        else:
            sums += targets @ vectors
            quantities.append(targets)
    quantity = np.concatenate(quantities)
    if (np.count_nonzero(counts) if classes else len(np.unique(quantity))) < 2:
        raise InputError(f"{column} has under two values in {source.name}, so there is nothing to erase. See --fit-on.")
    if np.count_nonzero(counts) > source.width:
        raise InputError(f"{column} has more values than the vectors have dimensions. Group them, or erase another.")
    mean = covariance.mean()
    cross = sums - np.outer(counts if classes else quantity.sum(), mean)
    cross /= (covariance.count - 1) * (1 if classes else quantity.std())
    return _eraser(_shrunk(covariance.matrix(), covariance.count), cross.T, mean)


def _labelled_blocks(source: View, layer: int, values: Doubles) -> Iterator[tuple[Floats, Doubles]]:
    """Yield the vectors and the `values` of the valid rows that have a value, a block at a time."""
    size = max(1, _BLOCK_VALUES // source.width)
    for chunk in source.scan_vectors([layer]):
        stored, n_tokens = chunk.arrays
        valid = np.flatnonzero(n_tokens > 0)
        for start in range(0, len(valid), size):
            block = valid[start : start + size]
            block = block[np.isfinite(values[chunk.rows[block]])]
            vectors = np.empty((len(block), source.width), np.float32)
            widen(stored[block], vectors)
            yield vectors, values[chunk.rows[block]]


def _values_of(source: View, column: str) -> tuple[Doubles, int]:
    """Return a number for each row of the whole store, and the number of classes, which is 0 for a quantity.

    The number is the row's class or its quantity, or NaN if its value is missing.
    """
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

    return np.concatenate(list(source.map_column(name, numbered, of_records=of_records))), len(codes)


def _shrunk(covariance: Doubles, count: int) -> Doubles:
    """Shrink a covariance towards the multiple of the identity that has the same trace.

    The amount is the best for an estimate from `count` rows (Bodnar, Gupta and Parolya 2014).
    """
    trace, width = np.trace(covariance), len(covariance)
    spread = np.square(covariance).sum() - trace**2 / width
    share = min(1, trace**2 / count / spread) if spread > 0 else 1
    return np.asarray((1 - share) * covariance + share * trace / width * np.eye(width))


def _eraser(covariance: Doubles, cross: Doubles, mean: Doubles) -> Affine:
    """Whiten, remove the directions that covary with the column, and undo the whitening."""
    variances, axes = np.linalg.eigh(covariance)
    deviations = np.sqrt(np.maximum(variances, np.finfo(np.float64).tiny))
    directions, strengths, _ = np.linalg.svd(axes.T @ cross / deviations[:, None], full_matrices=False)
    erased = directions[:, strengths > _NEGLIGIBLE]
    matrix = np.eye(len(mean)) - (axes / deviations @ erased) @ (axes * deviations @ erased).T
    return Affine(mean, np.ones(len(mean)), matrix=matrix.astype(np.float32), offset=mean.astype(np.float32))
