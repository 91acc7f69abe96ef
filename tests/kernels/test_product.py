import itertools
import math

import numpy as np
import pytest

from layertap_kernels import activations
from layertap_kernels.arrays import pad_columns, to_float32
from layertap_kernels.float_product import multiply_floats
from layertap_kernels.product import Variant, identity_affine, multiply, pack_weights
from layertap_kernels.quantise import BLOCK, FINE_BLOCK, PEAK, quantise
from layertap_kernels.tiles import TILES, register_rate, usable_tiles
from steps import run_step

pytestmark = pytest.mark.skipif(not usable_tiles(), reason="needs AVX2")

ERF = np.vectorize(math.erf)
HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)], np.float32)


@pytest.fixture(params=TILES, ids=lambda tile: tile.name)
def variant(request):
    if request.param not in usable_tiles():
        pytest.skip("this processor lacks its instructions")
    return Variant(request.param, 36)


def product(
    variant, x, weight, bias=None, activation=activations.IDENTITY, residual=None, form="fastest", affine=None, cores=1
):
    bias = pad_columns(np.zeros(len(weight)) if bias is None else bias, 64)
    out = np.full((len(x) + 1, len(bias)), 7, np.float32)
    residual = None if residual is None else pad_columns(residual, 64)
    if form == "float32":
        run_step(
            multiply_floats,
            variant.tile,
            pad_columns(x, 64),
            weight,
            bias,
            out[:-1],
            0,
            activation,
            residual,
            cores=cores,
        )
    else:
        packed = pack_weights(weight, fine=form == "fine")
        run_step(
            multiply, variant, pad_columns(x, 64), packed, bias, out[:-1], activation, residual, affine, cores=cores
        )
    assert (out[-1] == 7).all()
    return out[:-1, : len(weight)]


def integers(x, fine=False):
    out, scales = np.empty(x.shape, np.int16), np.empty(len(x), np.float32)
    quantise(x, 0, identity_affine(x.shape[1]), np.empty(x.shape[1], np.float32), out, scales, fine)
    return out.astype(np.int64), scales


def exact_product(x, weight):
    """In int64, with the same final roundings."""
    (a, a_scales), (w, w_scales) = integers(x), integers(weight)
    return (a @ w.T).astype(np.float32) * w_scales * a_scales[:, None]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"),
    [(1, 1, 1), (2, 64, 64), (7, 100, 33), (29, 768, 130), (301, 312, 70), (50, 1700, 64)],
)
@pytest.mark.parametrize(("form", "limit"), [("fastest", 1.5e-3), ("fine", 3e-4), ("float32", 5e-6)])
def test_any_shape_is_close_to_numpy(variant, tokens, inputs, outputs, form, limit):
    x, weight, bias, residual = (
        normal(tokens, inputs),
        normal(outputs, inputs, seed=1),
        normal(outputs),
        normal(tokens, outputs),
    )
    expected = x.astype(np.float64) @ weight.T + bias + residual
    found = product(variant, x, weight, bias, residual=residual, form=form)
    assert np.abs(found - expected).max() < limit * math.sqrt(inputs)


@pytest.mark.parametrize("form", ["fastest", "fine", "float32"])
def test_every_tile_stripe_and_number_of_rows_gives_the_same_bits(form):
    x, weight = normal(301, 832), normal(130, 832)
    expected = product(Variant(usable_tiles()[0], 72), x, weight, form=form)
    for tile, stripe, count in itertools.product(usable_tiles(), (36, 144), [*range(1, 27), 73, 301]):
        np.testing.assert_array_equal(product(Variant(tile, stripe), x[:count], weight, form=form), expected[:count])


@pytest.mark.parametrize("form", ["fastest", "fine", "float32"])
def test_any_number_of_cores_gives_the_same_bits(variant, form):
    x, weight = normal(901, 832), normal(200, 832)
    expected = product(variant, x, weight, form=form)
    for cores, count in itertools.product((2, 3, 8, 64), (1, 20, 301, 901)):
        np.testing.assert_array_equal(product(variant, x[:count], weight, form=form, cores=cores), expected[:count])


def test_inputs_are_scaled_and_shifted_before_they_are_rounded(variant):
    centred, weight, sizes = normal(9, 832), normal(64, 832), np.geomspace(0.01, 100, 832, dtype=np.float32)
    affine = np.stack([1 / sizes, np.full(832, -50, np.float32)])
    found, expected = product(variant, (centred + 50) * sizes, weight, affine=affine), centred @ weight.T
    assert np.linalg.norm(found - expected) < 4e-4 * np.linalg.norm(expected)


def test_a_tile_also_runs_in_registers_alone(variant):
    assert 0 < register_rate(variant.tile, 0.001) < 1e13


def test_the_sums_are_exact(variant):
    x, weight = normal(171, BLOCK), normal(128, BLOCK)
    np.testing.assert_array_equal(product(variant, x, weight), exact_product(x, weight))


def test_the_worst_case_does_not_overflow(variant):
    # Rows that are parallel once rotated: flat ones, whose every value rounds up, and ones made of a few peaks.
    signs = np.sign(normal(BLOCK))
    rotated = np.stack(
        [signs * (np.arange(BLOCK) % (BLOCK // 4) < peaks) for peaks in (BLOCK, 8, 1, 9)] + [np.ones(BLOCK)]
    )
    rows = (rotated.reshape(-1, 64) @ HADAMARD).reshape(-1, BLOCK).astype(np.float32)
    x, weight = (
        np.concatenate([rows.repeat(2, axis=0), -rows, rows]),
        np.tile(np.concatenate([rows, -rows, rows[:1]]), (9, 1)),
    )
    a, _ = integers(x)
    assert np.abs(a).max() == PEAK
    assert 0.998 * 2**31 < np.abs(a @ a.T).max() < 2**31
    np.testing.assert_array_equal(product(variant, x, weight), exact_product(x, weight))


def test_the_worst_case_does_not_overflow_in_fine_int16(variant):
    rotated = np.stack([np.ones(FINE_BLOCK), np.arange(FINE_BLOCK) % 16 < 2, np.sign(normal(FINE_BLOCK))])
    x = (rotated.reshape(-1, 64) @ HADAMARD).reshape(-1, FINE_BLOCK).astype(np.float32)
    a, _ = integers(x, fine=True)
    assert 0.998 * 2**31 < np.square(a).reshape(-1, 16).sum(axis=1).max() < 2**31
    expected = x.astype(np.float64) @ np.vstack([x, -x]).T
    np.testing.assert_allclose(
        product(variant, x, np.vstack([x, -x]), form="fine"), expected, atol=2e-4 * expected.max()
    )


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "float64", "transposed"])
def test_float32_reads_weights_of_any_type(variant, kind):
    x, weight = normal(37, 208), normal(70, 208)
    stored = {"bfloat16": (weight.view(np.uint32) >> 16).astype(np.uint16), "transposed": np.asfortranarray(weight)}
    weight = stored[kind] if kind in stored else weight.astype(kind)
    expected = product(variant, x, to_float32(weight), form="float32")
    np.testing.assert_array_equal(product(variant, x, weight, form="float32"), expected)
    np.testing.assert_allclose(expected, x @ normal(70, 208).T, atol=0.3)


@pytest.mark.parametrize("form", ["fastest", "fine"])
def test_zero_tiny_huge_and_non_finite_rows_spoil_no_other(variant, form):
    weight, sizes = normal(64, 128) / 100, np.array([1, 0, 1e-30, 1, 1e37, 1e-42, 1, 1, 1, 1, 1])
    x = (normal(len(sizes), 128) * sizes[:, None]).astype(np.float32)
    x[7, 5], x[8, 99], x[10] = np.nan, np.inf, -np.inf
    found = product(variant, x, weight, form=form)
    assert np.isnan(found[[7, 8, 10]]).all()
    assert not found[1].any()
    assert np.abs(found[5]).max() < 1e-38
    for row in (0, 2, 3, 4, 6, 9):
        expected = x[row].astype(np.float64) @ weight.T
        assert np.linalg.norm(found[row] - expected) < 4e-4 * np.linalg.norm(expected)
        np.testing.assert_array_equal(found[row], product(variant, x[row : row + 1], weight, form=form)[0])


@pytest.mark.parametrize(
    ("activation", "reference"),
    [
        (activations.RELU, lambda x: np.maximum(x, 0)),
        (activations.GELU, lambda x: x * (1 + ERF(x / math.sqrt(2))) / 2),
        (activations.GELU_TANH, lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2),
    ],
    ids=["relu", "erf", "tanh"],
)
def test_activations_equal_numpy(activation, reference):
    values = np.concatenate([np.linspace(-12, 12, 4001), [-1e30, -1e4, 1e-20, 1e4, 1e30, np.nan]]).astype(np.float32)
    zeros = np.zeros((len(values), 800), np.float32)  # two blocks, and only the last may activate
    (found,) = product(Variant(usable_tiles()[0], 36), zeros[:1], zeros, values, activation)
    np.testing.assert_allclose(found, reference(values.astype(np.float64)), atol=1e-6, rtol=3e-7)
