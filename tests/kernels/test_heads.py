import numpy as np
import pytest

from layertap_kernels.attention import rotate
from layertap_kernels.norm import normalise_heads
from layertap_kernels.tiles import usable_tiles
from steps import run_step

pytestmark = pytest.mark.skipif(not usable_tiles(), reason="needs AVX2")

CHANCE = np.random.default_rng(0)


@pytest.mark.parametrize(("size", "half"), [(8, 2), (40, 20), (64, 32)])
def test_rotating_is_multiplying_complex_numbers(size, half):
    x, positions = CHANCE.standard_normal((5, 3 * size + 2), np.float32), np.array([0, 1, 2, 0, 6])
    turns, expected = CHANCE.standard_normal((2, 7, half), np.float32), x.copy()
    for first in range(0, 3 * size, size):
        real, imaginary = expected[:, first : first + half], expected[:, first + half : first + 2 * half]
        turned = (real + 1j * imaginary) * (turns[0] + 1j * turns[1])[positions]
        real[:], imaginary[:] = turned.real, turned.imag
    run_step(rotate, x, positions, turns, 3, size, cores=2)
    np.testing.assert_allclose(x, expected, atol=1e-6)
    with pytest.raises(ValueError, match="out of range"):
        run_step(rotate, x, positions + 1, turns, 3, size)


@pytest.mark.parametrize("size", [6, 24, 128])
def test_normalising_heads_equals_numpy(size):
    x, weight = CHANCE.standard_normal((5, 3, size), np.float32), CHANCE.standard_normal(size, np.float32)
    expected = x / np.sqrt(np.square(x).mean(axis=2, keepdims=True) + 0.1) * weight
    run_step(normalise_heads, x.reshape(5, -1), weight, 3, 0.1, cores=2)
    np.testing.assert_allclose(x, expected, atol=1e-6)
