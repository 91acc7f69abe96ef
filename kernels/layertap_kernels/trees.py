"""Distances in a dependency tree, and the tree that best fits given distances."""

import numpy as np

from .arrays import Bools, Floats, Ints
from .jit import kernel


def tree_distances(heads: Ints) -> Floats | None:
    """Return the number of arcs between each two words, or None if the arcs do not form a tree.

    `heads` has the index of each word's head, counted from 0, and -1 for the root.
    """
    if np.count_nonzero(heads == -1) != 1 or heads.min() < -1 or heads.max() >= len(heads):
        return None
    ancestors = np.zeros((len(heads), len(heads)), np.float32)
    if not _mark_ancestors(heads, ancestors):
        return None
    depths = ancestors.sum(axis=1)
    return np.asarray(depths[:, None] + depths - 2 * ancestors @ ancestors.T)


def spanning_tree(distances: Floats) -> Ints:
    """Return the minimum spanning tree, by Prim's algorithm, as each node's parent. Node 0 is the root, and gets -1."""
    parents = np.zeros(len(distances), np.int64)
    parents[0] = -1
    _prim(distances, parents, distances[0].copy(), parents < 0)
    return parents


@kernel
def _mark_ancestors(heads: Ints, ancestors: Floats) -> bool:
    for word in range(len(heads)):
        above = word
        while above >= 0:
            if ancestors[word, above]:  # a cycle
                return False
            ancestors[word, above] = 1
            above = heads[above]
    return True


@kernel
def _prim(distances: Floats, parents: Ints, nearest: Floats, joined: Bools) -> None:
    for _ in range(len(parents) - 1):
        best = -1
        for node in range(len(parents)):
            if not joined[node] and (best < 0 or nearest[node] < nearest[best]):
                best = node
        joined[best] = True
        for node in range(len(parents)):
            if not joined[node] and distances[best, node] < nearest[node]:
                nearest[node], parents[node] = distances[best, node], best
