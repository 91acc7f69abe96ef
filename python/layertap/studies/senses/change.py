"""Change of meaning between groups of occurrences, after Giulianelli et al. (2020)."""

from itertools import combinations, pairwise

import numpy as np

from layertap.analysis.groups import Groups
from layertap.analysis.results import finite
from layertap.studies.senses.results import Change, Group
from layertap_kernels.arrays import Doubles, Ints
from layertap_kernels.cosines import UnitSums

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
    return groups, tuple(
        Change(by.names[a], by.names[b], _divergence(shares[a], shares[b]), 1 - sums.between(a, b)) for a, b in pairs
    )


def _divergence(first: Doubles, second: Doubles) -> float:
    middle = (first + second) / 2
    return max(0.0, float(sum(p[p > 0] @ np.log2(p[p > 0] / middle[p > 0]) for p in (first, second)) / 2))
