import os
import subprocess
import sys

import numpy as np
import pytest

from layertap_kernels.featurize import Stack
from layertap_kernels.half import narrow, widen

EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 64)


def test_widen_equals_numpy_on_every_float16():
    out = np.empty(EVERY_HALF.shape, np.float32)
    widen(EVERY_HALF, out)
    np.testing.assert_array_equal(out, EVERY_HALF.astype(np.float64))
    numbers = ~np.isnan(out)
    np.testing.assert_array_equal(np.signbit(out[numbers]), np.signbit(EVERY_HALF[numbers]))


def test_narrow_equals_numpy_on_every_tie_and_its_neighbours():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    values = np.stack([halves, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(np.inf))])
    values = np.concatenate([values, -values])
    out = np.empty(values.shape, np.float16)
    narrow(values, out, np.arange(len(values)))
    with np.errstate(over="ignore"):
        expected = values.astype(np.float64).astype(np.float16)
    np.testing.assert_array_equal(out.view(np.uint16), expected.view(np.uint16))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_narrow_scatters_rows(dtype):
    out = np.zeros((4, 3), dtype)
    assert narrow(np.array([[1, 2, 3], [4, 5, 6]], np.float32), out, np.array([3, 1]))
    assert out.tolist() == [[0, 0, 0], [4, 5, 6], [0, 0, 0], [1, 2, 3]]


@pytest.mark.parametrize(
    ("value", "dtype", "finite"),
    [
        (65519, np.float16, True),
        (-65520, np.float16, False),
        (np.nan, np.float16, False),
        (1e30, np.float32, True),
        (np.inf, np.float32, False),
    ],
)
def test_narrow_reports_values_that_do_not_fit(value, dtype, finite):
    values = np.ones((2, 50), np.float32)
    values[0, 17] = value
    assert narrow(values, np.empty((2, 50), dtype), np.arange(2)) == finite


def test_the_same_on_a_processor_that_cannot_convert():
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", __file__, "-k", "not cannot_convert"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_stack_equals_its_matrices_joined(dtype):
    matrices = [np.random.default_rng(rows).normal(size=(rows, 37)).astype(dtype) for rows in (5, 1, 9)]
    rows = np.array([14, 0, 5, 5, 6, 4])
    np.testing.assert_array_equal(Stack(matrices).take(rows), np.concatenate(matrices)[rows])
    with pytest.raises(ValueError, match="do not fit"):
        Stack([matrices[0], matrices[2][:, :5]])
