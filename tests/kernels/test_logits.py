import numpy as np
import pytest
from scipy.special import logsumexp

from layertap_kernels.activations import log_sum_exp, sum_exponentials
from layertap_kernels.tiles import usable_tiles
from steps import run_step

pytestmark = pytest.mark.skipif(not usable_tiles(), reason="needs AVX2")


@pytest.mark.parametrize("centre", [0, -300, 300])
def test_log_sums_equal_scipy(centre):
    rng = np.random.default_rng(0)
    logits, classes = np.zeros((4, 128), np.float32), (rng.random((3, 100)) < [[1], [0.3], [0]]).astype(np.float32)
    logits[:, :100] = centre + 5 * rng.standard_normal((4, 100))
    expected = logsumexp(logits[:, None, :100].astype(np.float64), axis=2, b=classes)
    sums = np.empty((4, 2, 4))
    run_step(sum_exponentials, logits[:, :64].copy(), classes[:, :64], sums, 0)
    run_step(sum_exponentials, logits[:, 64:].copy(), classes[:, 64:], sums, 1, cores=2)
    np.testing.assert_allclose(log_sum_exp(sums), expected, atol=1e-5)
