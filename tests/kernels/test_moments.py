import numpy as np
import pytest

from layertap_kernels.moments import Moments


def sample(count, width=13, seed=0):
    rows = np.random.default_rng(seed).standard_normal((count, width), np.float32)
    rows[:, 3] += 6
    rows.flags.writeable = False
    return rows


@pytest.mark.parametrize("count", [2, 3, 4, 5, 203])
def test_moments_equal_numpy_and_anisotropy_equals_all_pairs(count):
    rows = sample(count)
    exact = rows.astype(np.float64)
    norms = np.linalg.norm(exact, axis=1)
    units = exact / norms[:, None]
    first, second = np.triu_indices(count, 1)
    moments = Moments.of(rows)
    assert moments.count == count
    assert moments.norm_sum == pytest.approx(norms.sum(), rel=1e-12)
    np.testing.assert_allclose(moments.mean, exact.mean(axis=0), atol=1e-13)
    np.testing.assert_allclose(moments.std, exact.std(axis=0), rtol=1e-12)
    np.testing.assert_allclose(moments.contributions, (units[first] * units[second]).mean(axis=0), atol=1e-13)


def test_streamed_equals_whole():
    rows = sample(500)
    streamed = sum((Moments.of(batch) for batch in np.split(rows, [0, 1, 8, 8, 301])), Moments.empty(13))
    whole = Moments.of(rows)
    for name in ("count", "norm_sum", "mean", "std", "contributions"):
        np.testing.assert_allclose(getattr(streamed, name), getattr(whole, name), rtol=1e-11, atol=1e-14)


def test_a_billion_rows_with_a_large_mean_and_a_small_deviation():
    rng = np.random.default_rng(1)
    blocks = (1e4 + 1e-2 * rng.standard_normal((10, 10_000, 2))).astype(np.float32)
    summaries = [Moments.of(block) for block in blocks]
    total = sum(summaries * 10_000, Moments.empty(2))
    exact = blocks.reshape(-1, 2).astype(np.float64)  # repeating rows changes neither mean nor deviation
    assert total.count == 10**9
    np.testing.assert_allclose(total.mean, exact.mean(axis=0), rtol=1e-12)
    np.testing.assert_allclose(total.std, exact.std(axis=0), rtol=1e-7)
    assert total.contributions.sum() == pytest.approx(1, abs=1e-9)


def test_zero_tiny_and_huge_rows():
    rows = np.array([[0, 0], [1e-30, 0], [1e30, 0], [0, 0], [3, 0]], np.float32)
    assert Moments.of(rows).contributions.tolist() == pytest.approx([3 / 10, 0])  # 3 of 10 pairs have cosine 1


def test_one_row_has_no_pairs():
    moments = Moments.of(sample(1))
    assert not moments.std.any()
    assert np.isnan(moments.contributions).all()
