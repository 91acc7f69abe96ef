"""The statistic of a permutation test for a difference between the means of groups of rows."""

import numpy as np
from numpy.typing import NDArray

from .arrays import Doubles, Floats
from .jit import reduction


def mean_differences(products: Floats, labellings: NDArray[np.int32]) -> Doubles:
    """Return, for each way to label the rows with groups, the mean product within groups less that between groups.

    `products` is XXᵀ, and `labellings` is (ways, rows). Each way is a permutation of the first, in which each of the
    groups 0, 1, ... has two rows or more. No row is paired with itself, and every group, or pair of groups, counts the
    same. The work does not grow with the number of groups.
    """
    sizes = np.bincount(labellings[0])
    groups = len(sizes)
    if products.shape != (labellings.shape[1],) * 2 or groups < 2 or sizes.min() < 2 or labellings.max() >= groups:
        raise ValueError("each row needs a label, and each of two or more groups needs two rows")
    within = (2 / (groups * sizes * (sizes - 1.0))).astype(np.float32)
    between = (np.sqrt(2 / (groups * (groups - 1))) / sizes).astype(np.float32)
    out = np.empty(len(labellings))
    products, labellings = np.ascontiguousarray(products, np.float32), np.ascontiguousarray(labellings)
    _mean_differences(products, labellings, within, between, np.empty(len(products), np.float32), out)
    return out


@reduction
def _mean_differences(
    products: Floats, labellings: NDArray[np.int32], within: Floats, between: Floats, factors: Floats, out: Doubles
) -> None:
    """Σ over i > j of products[i, j] times within[a] if both rows are in group a, or else -between[a] between[b].

    `factors` is scratch space, which holds `between` for each row so that the inner loop looks nothing up.
    """
    for way in range(len(labellings)):
        labels, total = labellings[way], np.float64(0)
        for i in range(len(labels)):
            row, label, row_total = products[i], labels[i], np.float32(0)
            own, other = within[label], -between[label]
            factors[i] = between[label]
            for j in range(i):
                across = other * factors[j]
                row_total += row[j] * (own if labels[j] == label else across)
            total += row_total
        out[way] = total
