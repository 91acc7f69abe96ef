import numpy as np
import pytest
from scipy.sparse import csgraph

from layertap_kernels.trees import spanning_tree, tree_distances


@pytest.mark.parametrize("size", [1, 2, 30])
def test_equal_scipy(size):
    rng = np.random.default_rng(size)
    heads = np.array([-1, *(rng.integers(word) for word in range(1, size))])
    arcs = np.zeros((size, size))
    arcs[np.arange(1, size), heads[1:]] = 1
    distances = tree_distances(heads)
    np.testing.assert_array_equal(distances, csgraph.shortest_path(arcs, directed=False))
    np.testing.assert_array_equal(spanning_tree(distances), heads)

    weights = rng.random((size, size), np.float32)
    weights += weights.T
    length = weights[np.arange(1, size), spanning_tree(weights)[1:]].sum()
    assert length == pytest.approx(csgraph.minimum_spanning_tree(weights).sum())


@pytest.mark.parametrize("heads", [[-1, -1], [1, 0], [-1, 2, 1], [-1, 1], [-1, 5]])
def test_what_is_not_a_tree(heads):
    assert tree_distances(np.array(heads)) is None
