from itertools import pairwise, product

import numpy as np
import pytest

from layertap_kernels.attention import Heads, attend
from layertap_kernels.tiles import usable_tiles
from steps import run_step

pytestmark = pytest.mark.skipif(not usable_tiles(), reason="needs AVX2")

FAR = 400


def reference(query, key, value, heads, bias):
    gaps = np.arange(len(key)) - np.arange(len(key))[:, None]
    scores = query.astype(np.float64) @ key.T * heads.scale + bias[gaps + FAR]
    scores[(gaps < -heads.before) | (gaps > heads.after)] = -np.inf
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True) @ value


def run(query, key, value, offsets, heads, bias=None, **keywords):
    out = np.full(query.shape, np.nan, np.float32)
    run_step(attend, query, key, value, np.array(offsets), FAR, heads, bias, out, **keywords)
    return out


@pytest.mark.parametrize("reach", [(FAR, FAR), (FAR, 0), (0, 0), (3, 3), (20, 0), (40, 40), (130, 130)])
@pytest.mark.parametrize(
    ("size", "sharpness", "group", "biased"),
    [(1, 1, 1, False), (26, 1, 2, True), (64, 1, 4, False), (32, 30, 1, False)],
)
def test_attention_equals_numpy(size, sharpness, group, biased, reach):
    offsets, rng = np.cumsum([0, 331, 1, 5, 6, 7, 16, 17]), np.random.default_rng(0)
    query = rng.standard_normal((offsets[-1], 4 * size + 3), np.float32)
    key, value = rng.standard_normal((2, offsets[-1], 4 // group * size), np.float32)
    heads, bias = (
        Heads(4, group, size, sharpness * size**-0.5, *reach),
        rng.standard_normal((4, 2 * FAR + 1), np.float32),
    )
    found = run(query, key, value, offsets, heads, bias if biased else None)
    for cores in (2, 7):
        np.testing.assert_array_equal(
            run(query, key, value, offsets, heads, bias if biased else None, cores=cores), found
        )
    assert not found[:, 4 * size :].any()
    for (start, stop), head in product(pairwise(offsets), range(4)):
        own, shared = (np.s_[start:stop, first * size : (first + 1) * size] for first in (head, head // group))
        expected = reference(query[own], key[shared], value[shared], heads, bias[head] * biased)
        np.testing.assert_allclose(found[own], expected, atol=3e-6 * sharpness)


def test_a_neighbour_changes_no_bit_even_if_it_is_nan():
    query, key, value = np.random.default_rng(0).standard_normal((3, 49, 40), np.float32)
    query[:40] = key[:40] = value[:40] = np.nan
    together = run(query, key, value, [0, 40, 49], heads := Heads(2, 1, 20, 0.2, FAR, FAR))
    assert np.isnan(together[:40]).all()
    assert np.isfinite(together[40:]).all()
    np.testing.assert_array_equal(together[40:], run(query[40:], key[40:], value[40:], [0, 9], heads))


@pytest.mark.parametrize("reach", [(FAR, FAR), (20, 20)])
def test_wanted_tokens_get_the_bits_that_they_would_have_among_all(reach):
    query, key, value = np.random.default_rng(0).standard_normal((3, 400, 64), np.float32)
    heads, is_wanted = Heads(2, 1, 32, 0.2, *reach), np.isin(np.arange(400), [0, 250, 251, 399])
    some = run(query, key, value, [0, 390, 400], heads, is_wanted=is_wanted)
    np.testing.assert_array_equal(some[is_wanted], run(query, key, value, [0, 390, 400], heads)[is_wanted])
    assert np.isnan(some[100]).all()


def test_a_causal_result_has_the_same_bits_whatever_follows():
    query, key, value = np.random.default_rng(0).standard_normal((3, 300, 64), np.float32)
    whole = run(query, key, value, [0, 300], heads := Heads(1, 1, 64, 0.5, FAR, 0))
    for length in (1, 95, 96, 97, 193, 270):
        np.testing.assert_array_equal(
            run(query[:length], key[:length], value[:length], [0, length], heads), whole[:length]
        )
