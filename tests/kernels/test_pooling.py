import numpy as np
import pytest

from layertap_kernels.moments import Moments
from layertap_kernels.pooling import GROUP_ROWS, SUM_ROWS, finish_rows, moments_from, pool
from layertap_kernels.tiles import usable_tiles
from steps import run_step


@pytest.mark.parametrize("width", [1, 7, 768])
@pytest.mark.parametrize(("maximum", "reference"), [(False, np.mean), (True, np.max)])
def test_pooling_equals_numpy(width, maximum, reference):
    states = np.random.default_rng(0).standard_normal((600, width), np.float32) - 3
    states.flags.writeable = False
    starts, stops = np.array([0, 1, 3, 3, 88]), np.array([1, 4, 5, 9, 600])
    expected = [reference(states[a:b].astype(np.float64), axis=0) for a, b in zip(starts, stops, strict=True)]
    np.testing.assert_allclose(pool(states, starts, stops, maximum=maximum), expected, rtol=3e-6)


@pytest.mark.parametrize("place", [0, 1, 2])
def test_maximum_keeps_a_nan(place):
    states = np.ones((3, 20), np.float32)
    states[place] = np.nan
    assert np.isnan(pool(states, np.array([0]), np.array([3]), maximum=True)).all()


@pytest.mark.parametrize(("start", "stop"), [(-1, 1), (2, 2), (2, 5)])
def test_spans_outside_the_batch_are_refused(start, stop):
    with pytest.raises(ValueError, match="span"):
        pool(np.ones((4, 2), np.float32), np.array([start]), np.array([stop]))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", range(3))
def test_a_maximum_hides_nothing_that_is_not_finite(value, place):
    (states := np.ones((3, 20), np.float32))[place, 5] = value
    assert np.flatnonzero(~np.isfinite(pool(states, np.array([0]), np.array([3]), maximum=True))).tolist() == [5]


def finish(states, starts, dtype, cores=1):
    out, sums = np.empty((len(starts), 20), dtype), np.empty((-(-len(starts) // GROUP_ROWS), SUM_ROWS, 20))
    stored = out.view(np.uint16) if dtype == np.float16 else out
    run_step(finish_rows, states, starts, starts + 3, False, sums, stored, cores=cores)
    return out, moments_from(sums, len(starts))


@pytest.mark.skipif(not usable_tiles(), reason="needs AVX2")
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("count", [1, 9, 300])
def test_finishing_equals_pooling_then_measuring_and_casting(dtype, count):
    states, starts = np.random.default_rng(0).standard_normal((303, 32), np.float32) + 1000, np.arange(count)
    pooled = pool(states, starts, starts + 3)[:, :20].copy()
    (out, moments), (shared_out, shared_moments) = finish(states, starts, dtype), finish(states, starts, dtype, cores=3)
    np.testing.assert_array_equal([out, shared_out], [pooled.astype(dtype)] * 2)
    for name, expected in vars(Moments.of(pooled)).items():
        np.testing.assert_allclose(getattr(moments, name), expected, rtol=1e-12)
        np.testing.assert_array_equal(getattr(shared_moments, name), getattr(moments, name))
    states[count - 1, 5] = 1e6
    assert (finish(states, starts, dtype)[1] is None) == (dtype == np.float16)
    states[count - 1, 5] = np.nan
    assert finish(states, starts, dtype)[1] is None
