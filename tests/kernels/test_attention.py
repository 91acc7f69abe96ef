from itertools import pairwise

import numpy as np
import pytest

from layertap_kernels.attention import attend


def reference(query, key, value, causal):
    scores = query.astype(np.float64) @ key.T / np.sqrt(query.shape[1])
    if causal:
        scores[np.triu_indices(len(query), 1)] = -np.inf
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True) @ value


def run(query, key, value, offsets, size, causal=False):
    out = np.full(query.shape, np.nan, np.float32)
    attend(query, key, value, np.array(offsets), 2, size, causal, out)
    return out


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("size", "sharpness"), [(1, 1), (26, 1), (64, 1), (32, 30)])
def test_attention_equals_numpy(size, sharpness, causal):
    offsets = np.cumsum([0, 131, 1, 5, 6, 7, 16, 17])
    query, key, value = np.random.default_rng(0).standard_normal((3, offsets[-1], 2 * size + 3), np.float32)
    query *= sharpness
    found = run(query, key, value, offsets, size, causal)
    assert not found[:, 2 * size :].any()
    for start, stop in pairwise(offsets):
        for head in (np.s_[start:stop, :size], np.s_[start:stop, size : 2 * size]):
            expected = reference(query[head], key[head], value[head], causal)
            np.testing.assert_allclose(found[head], expected, atol=3e-6 * sharpness)


def test_a_neighbour_changes_no_bit_even_if_it_is_nan():
    query, key, value = np.random.default_rng(0).standard_normal((3, 49, 40), np.float32)
    query[:40] = key[:40] = value[:40] = np.nan
    together = run(query, key, value, [0, 40, 49], 20)
    assert np.isnan(together[:40]).all()
    assert np.isfinite(together[40:]).all()
    np.testing.assert_array_equal(together[40:], run(query[40:], key[40:], value[40:], [0, 9], 20))
