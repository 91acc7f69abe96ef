import math
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from layertap_kernels import activations
from layertap_kernels.buffers import pad_columns
from layertap_kernels.operands import pack_tokens, pack_weights
from layertap_kernels.product import multiply
from layertap_kernels.quantise import BLOCK, PEAK, quantise
from layertap_kernels.tiles import VARIANTS, best_variant

pytestmark = pytest.mark.skipif(best_variant() is None, reason="needs AVX2")

ERF = np.vectorize(math.erf)
HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)], np.float32)


@pytest.fixture(params=VARIANTS.values(), ids=VARIANTS)
def variant(request):
    """Where the processor lacks a variant's instruction, plain operations stand in for it, and the rest is the same."""
    return request.param


def product(variant, x, weight, bias=None, activation=activations.IDENTITY, residual=None):
    bias = pad_columns(np.zeros(len(weight)) if bias is None else bias, 64)
    out = np.full((len(x) + 1, len(bias)), 7, np.float32)
    residual = None if residual is None else pad_columns(residual, 64)
    multiply(variant, pack_tokens(pad_columns(x, 64)), pack_weights(weight), bias, out[:-1], activation, residual)
    assert (out[-1] == 7).all()
    return out[:-1, : len(weight)]


def integers(x):
    out, scales = np.empty(x.shape, np.int16), np.empty(len(x), np.float32)
    quantise(x, 0, np.empty(x.shape[1], np.float32), out, scales)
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
def test_any_shape_is_close_to_numpy(variant, tokens, inputs, outputs):
    x, weight, bias, residual = (
        normal(tokens, inputs),
        normal(outputs, inputs, seed=1),
        normal(outputs),
        normal(tokens, outputs),
    )
    expected = x.astype(np.float64) @ weight.T + bias + residual
    assert np.abs(product(variant, x, weight, bias, residual=residual) - expected).max() < 1.5e-3 * math.sqrt(inputs)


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


def test_zero_tiny_huge_and_non_finite_rows_spoil_no_other(variant):
    weight, sizes = normal(64, 128) / 100, np.array([1, 0, 1e-30, 1, 1e37, 1e-42, 1, 1, 1, 1, 1])
    x = (normal(len(sizes), 128) * sizes[:, None]).astype(np.float32)
    x[7, 5], x[8, 99], x[10] = np.nan, np.inf, -np.inf
    found = product(variant, x, weight)
    assert np.isnan(found[[7, 8, 10]]).all()
    assert not found[1].any()
    assert np.abs(found[5]).max() < 1e-38
    for row in (0, 2, 3, 4, 6, 9):
        expected = x[row].astype(np.float64) @ weight.T
        assert np.linalg.norm(found[row] - expected) < 4e-4 * np.linalg.norm(expected)
        np.testing.assert_array_equal(found[row], product(variant, x[row : row + 1], weight)[0])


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
    (found,) = product(best_variant(), zeros[:1], zeros, values, activation)
    np.testing.assert_allclose(found, reference(values.astype(np.float64)), atol=1e-6, rtol=3e-7)


ASSEMBLY = """
import numba, numpy as np, sys
from layertap_kernels.tiles import best_variant
from layertap_kernels.product import block_product
def array(kind, dimensions): return numba.types.Array(numba.from_dtype(np.dtype(kind)), dimensions, "C")
side = lambda values, cross: numba.types.Tuple([array("i2", values), array("f4", 1), array("i4", cross)])
ending = numba.types.Tuple([array("f4", 1), numba.boolean, numba.intp, array("f4", 2)])
kernel = block_product(best_variant())
kernel.compile((side(3, 2), side(6, 3), ending, array("i4", 3), array("f4", 2)))
print(best_variant().name, kernel.inspect_asm(kernel.signatures[0]))
"""
AVX2 = "+64bit,+avx,+avx2,+fma,+f16c"


@pytest.mark.parametrize(
    ("processor", "features", "name", "instructions"),
    [
        ("znver3", AVX2, "avx2", {r"vpmaddwd.*ymm": 12, r"vpaddd.*ymm": 12, "vbroadcastss": 6}),
        ("znver2", AVX2, "avx2-winograd", {r"vpmaddwd.*ymm": 8, r"vpaddw.*\(.*ymm": 16}),
        ("skylake-avx512", AVX2 + ",+avx512f,+avx512bw", "avx512", {r"vpmaddwd.*zmm": 24, r"vpaddd.*zmm": 24}),
        ("icelake-server", AVX2 + ",+avx512f,+avx512bw,+avx512vnni", "avx512-vnni", {r"vpdpwssd.*zmm": 24}),
        ("znver4", AVX2 + ",+avx512f,+avx512bw,+avx512vnni", "avx512-vnni", {r"vpdpwssd.*zmm": 24}),
    ],
    ids=lambda value: value if isinstance(value, str) and "+" not in value else "",
)
def test_each_processor_gets_its_instructions_with_no_spills(tmp_path, processor, features, name, instructions):
    environment = os.environ | {
        "NUMBA_CPU_NAME": processor,
        "NUMBA_CPU_FEATURES": features,
        "LAYERTAP_CACHE": str(tmp_path),
    }
    chosen, assembly = subprocess.check_output([sys.executable, "-c", ASSEMBLY], env=environment, text=True).split(
        " ", 1
    )
    assert chosen == name
    loop = max(
        re.split(r"\n\.LBB|\n\s+j\w+\s", assembly), key=lambda block: len(re.findall("vpmaddwd|vpdpwssd", block))
    )
    (unrolled,) = {len(re.findall(pattern, loop)) / count for pattern, count in instructions.items()}
    assert unrolled in (1, 2, 4)
    assert not re.search(r"mm\d.*%rsp|%rsp.*mm\d", loop)
