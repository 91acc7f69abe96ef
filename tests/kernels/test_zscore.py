import numpy as np
import pytest

from layertap_kernels.zscore import zscore


@pytest.mark.parametrize(("dtype", "centre", "spread"), [(np.float16, 2, 1), (np.float32, 1e4, 1e-2)])
def test_zscore_equals_numpy(dtype, centre, spread):
    values = np.random.default_rng(0).normal(centre, spread, (300, 37)).astype(dtype)
    values.flags.writeable = False
    exact = values.astype(np.float64)
    out = np.empty(values.shape, np.float32)
    zscore(values, exact.mean(axis=0), exact.std(axis=0), out)
    np.testing.assert_allclose(out, (exact - exact.mean(axis=0)) / exact.std(axis=0), rtol=1e-6)


def test_a_constant_dimension_becomes_zero():
    out = np.empty((2, 1), np.float32)
    zscore(np.array([[5], [7]], np.float32), np.array([5.0]), np.array([0.0]), out)
    assert out.tolist() == [[0], [0]]
