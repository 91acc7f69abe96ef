import numpy as np
import pytest

from layertap_kernels.pooling import pool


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
