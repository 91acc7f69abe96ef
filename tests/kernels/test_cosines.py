import numpy as np
import pytest

from layertap_kernels.cosines import UnitSums, add_rows, unit_rows


def test_sums_give_the_mean_cosine_over_all_pairs():
    rng = np.random.default_rng(0)
    rows, groups = rng.normal(1, 1, (60, 19)).astype(np.float32), rng.integers(-1, 2, 60)
    rows[0], groups[0], groups[1] = 0, 0, 2
    units = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    np.testing.assert_allclose(unit_rows(rows), units, atol=1e-7)
    sums = UnitSums(3, 19)
    for block in (slice(0, 25), slice(25, 60)):
        sums.add(unit_rows(rows[block]), groups[block])
    first, second = units[groups == 0], units[groups == 1]
    assert sums.within()[0] == pytest.approx((first @ first.T)[np.triu_indices(len(first), 1)].mean(), abs=1e-6)
    assert sums.between(0, 1) == pytest.approx((first @ second.T).mean(), abs=1e-6)
    assert np.isnan(sums.within()[2])


def test_a_group_beyond_the_sums_is_refused():
    with pytest.raises(ValueError, match="do not fit"):
        add_rows(np.ones((1, 2), np.float32), np.array([1]), np.zeros((1, 2)))
