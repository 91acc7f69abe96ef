"""Change of meaning between groups of occurrences, after Giulianelli et al. (2020)."""

from itertools import combinations, pairwise

import numpy as np
from scipy.spatial.distance import jensenshannon

from layertap.analysis.groups import Groups
from layertap.analysis.results import finite
from layertap_kernels.arrays import Ints
from layertap_kernels.cosines import UnitSums
from .results import Change, Group

MOST_GROUPS, _ALL_PAIRS = 1000, 10


def changes(by: Groups, assigned: Ints, senses: int, sums: UnitSums) -> tuple[tuple[Group, ...], tuple[Change, ...]]:
    """Every pair of groups is compared. If there are many, each is compared only with the next."""
    counts, known = np.zeros((len(by.names), senses)), by.numbers >= 0
    np.add.at(counts, (by.numbers[known], assigned[known]), 1)
    shares = counts / counts.sum(axis=1, keepdims=True)
    groups = tuple(
        Group(name, int(count), tuple(share.tolist()), finite(1 - cosine))
        for name, count, share, cosine in zip(by.names, sums.counts, shares, sums.within(), strict=True)
    )
    pairs = combinations(range(len(groups)), 2) if len(groups) <= _ALL_PAIRS else pairwise(range(len(groups)))
    # SciPy gives the divergence's root, which is NaN where rounding has left it just below zero.
    roots = {(a, b): np.nan_to_num(jensenshannon(shares[a], shares[b], 2)) for a, b in pairs}
    return groups, tuple(
        Change(by.names[a], by.names[b], float(root**2), 1 - sums.between(a, b)) for (a, b), root in roots.items()
    )
