import numpy as np
import pytest

from layertap_kernels.affine import Affine
from layertap_kernels.moments import Moments


@pytest.mark.parametrize(("dtype", "centre", "spread"), [(np.float16, 2, 1), (np.float32, 1e4, 1e-2)])
def test_zscore_equals_numpy(dtype, centre, spread):
    values = np.random.default_rng(0).normal(centre, spread, (300, 37)).astype(dtype)
    values.flags.writeable = False
    exact = values.astype(np.float64)
    out = np.empty(values.shape, np.float32)
    Affine(exact.mean(axis=0), 1 / exact.std(axis=0)).apply(values, out)
    np.testing.assert_allclose(out, (exact - exact.mean(axis=0)) / exact.std(axis=0), rtol=1e-6)


def test_a_constant_dimension_becomes_zero():
    out = np.empty((2, 1), np.float32)
    moments = Moments.of(np.array([[5], [5]], np.float32))
    Affine(moments.mean, moments.inverse_std).apply(np.array([[5], [7]], np.float32), out)
    assert out.tolist() == [[0], [0]]


@pytest.mark.parametrize("step", ["removed", "matrix"])
def test_a_carried_covariance_is_that_of_the_outputs(step):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(200, 6)) @ rng.normal(size=(6, 6))).astype(np.float32)
    steps = {"removed": np.linalg.qr(rng.normal(size=(6, 2)))[0].T, "matrix": rng.normal(size=(6, 6))}
    affine = Affine(rng.normal(size=6), rng.random(6), **{step: steps[step].astype(np.float32)})
    affine.apply(values, out := np.empty_like(values))
    np.testing.assert_allclose(affine.carry(np.cov(values.T)), np.cov(out.T), atol=1e-4)
