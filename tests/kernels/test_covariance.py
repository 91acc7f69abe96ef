import numpy as np
import pytest

from layertap_kernels.moments import Covariance


@pytest.mark.parametrize("crossed", [False, True])
def test_streamed_equals_whole_under_a_large_mean(crossed):
    rng = np.random.default_rng(0)
    x = (1e4 + rng.normal(size=(500, 7))).astype(np.float32)
    y = (x[:, :3] * 2 + rng.normal(size=(500, 3))).astype(np.float32) if crossed else x
    covariance = Covariance()
    for block in (slice(0, 0), slice(0, 1), slice(1, 300), slice(300, 500)):
        covariance.add(x[block], y[block] if crossed else None)
    expected = np.cov(x.T.astype(float), y.T.astype(float), bias=True)[:7, 7:]
    np.testing.assert_allclose(covariance.matrix(), expected, atol=1e-5)
