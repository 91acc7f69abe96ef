import numpy as np
import pytest

from layertap_kernels.arrays import pad_columns
from layertap_kernels.norm import normalise
from layertap_kernels.tiles import usable_tiles
from steps import run_step

pytestmark = pytest.mark.skipif(not usable_tiles(), reason="needs AVX2")


@pytest.mark.parametrize("width", [5, 64, 312])
@pytest.mark.parametrize(("centre", "epsilon"), [(0, 1e-12), (100, 0.1)])
def test_normalise_equals_numpy(width, centre, epsilon):
    weight, bias, *rows = np.random.default_rng(0).standard_normal((9, width), np.float32)
    x = np.stack(rows) + np.float32(centre)
    exact = x.astype(np.float64)
    expected = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + epsilon) * weight + bias
    out = np.full_like(pad_columns(x, 64), np.nan)
    run_step(
        normalise,
        pad_columns(x, 64),
        pad_columns(weight, 64),
        pad_columns(bias, 64),
        width,
        epsilon,
        out,
        True,
        cores=2,
    )
    np.testing.assert_allclose(out, pad_columns(expected, 64), atol=2e-6 * (1 + centre))
