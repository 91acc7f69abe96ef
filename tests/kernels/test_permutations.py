from itertools import combinations

import numpy as np
import pytest

from layertap_kernels.permutations import mean_differences


@pytest.mark.parametrize("sizes", [(2, 2), (3, 40), (5, 9, 2, 21)])
def test_mean_differences_equal_numpy(sizes):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(sum(sizes), 8)).astype("f")
    labellings = rng.permuted(np.tile(np.repeat(range(len(sizes)), sizes), (5, 1)), axis=1).astype(np.int32)

    def expected(labels):
        groups = [rows[labels == group] for group in range(len(sizes))]
        within = [(one @ one.T)[np.triu_indices(len(one), 1)].mean() for one in groups]
        return np.mean(within) - np.mean([(one @ other.T).mean() for one, other in combinations(groups, 2)])

    np.testing.assert_allclose(mean_differences(rows @ rows.T, labellings), list(map(expected, labellings)), atol=1e-5)


@pytest.mark.parametrize(
    "labellings", [[[0, 0, 0, 1]], [[0, 0, 0, 0]], [[0, 0, 1, 1, 1]], [[0, 0, 1, 1], [0, 0, 1, 2]]]
)
def test_labels_that_do_not_fit_are_refused(labellings):
    with pytest.raises(ValueError, match="needs two rows"):
        mean_differences(np.eye(4, dtype="f"), np.array(labellings, np.int32))
