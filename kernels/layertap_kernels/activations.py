"""The exponential, and what the forward pass builds on it: the activation functions, and sums of exponentiated logits.

The functions of a `Vector` are for use inside other kernels. Their polynomials are minimax fits.
"""

import math

import numpy as np

from .arrays import Doubles, Floats
from .jit import kernel, subroutine
from .simd import (
    LANES,
    Vector,
    at_least,
    at_most,
    exponent_from_low_bits,
    fma,
    largest,
    load,
    magnitude,
    splat,
    store,
    total,
)

IDENTITY, RELU, GELU, GELU_TANH, SILU = range(5)
LOG2_E = math.log2(math.e)

_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves round(x) + 127, a biased exponent, in the lowest bits
_TANH_SLOPE = -2 * math.sqrt(2 / math.pi) * LOG2_E
_PADDING_LOGIT = -1e30


@subroutine
def exp2(x: Vector) -> Vector:
    """Compute 2**x within 3e-7, for x up to 127. It stops at 2**-60, so that no later product is a slow subnormal."""
    x = at_least(x, -60)
    shifted = x + _ROUNDER
    f = x - (shifted - _ROUNDER)
    p = fma(fma(fma(fma(fma(f, 0.0013264742, 0.009671518), f, 0.0555073376), f, 0.24022242), f, 0.6931469776), f, 1)
    return p * exponent_from_low_bits(shifted)


@subroutine
def gelu(x: Vector) -> Vector:
    """Compute x Φ(x) within 1e-6, as max(x, 0) - |x| Φ(-|x|). The polynomial is log2 Φ(-a) on [0, 6]."""
    a = at_most(magnitude(x), 6)
    p = fma(fma(fma(fma(a, -0.000491615, 0.0072239054), a, -0.0522095023), a, -0.4595317556), a, -1.1510227539)
    return at_least(x, 0) - a * exp2(fma(p, a, -1))


@subroutine
def gelu_tanh(x: Vector) -> Vector:
    """Compute x (1 + tanh u) / 2 = x / (1 + exp(-2u)), where u = sqrt(2 / π) (x + 0.044715 x³)."""
    x = at_least(x, -9)
    return x / (1 + exp2(x * fma(x * x, 0.044715 * _TANH_SLOPE, _TANH_SLOPE)))


@subroutine
def silu(x: Vector) -> Vector:
    """Compute x / (1 + exp(-x))."""
    x = at_least(x, -40)
    return x / (1 + exp2(x * -LOG2_E))


@subroutine
def activate(x: Vector, activation: int) -> Vector:
    if activation == GELU:
        return gelu(x)
    if activation == GELU_TANH:
        return gelu_tanh(x)
    if activation == SILU:
        return silu(x)
    return at_least(x, 0) if activation == RELU else x


def gate(gates: Floats, x: Floats, activation: int, out: Floats) -> None:
    """Set out = activation(gates) * x. Each row must be contiguous, and a multiple of 16 wide."""
    if out.shape[1] % LANES or any(one.shape != out.shape or one.strides[1] != 4 for one in (gates, x, out)):
        raise ValueError("the gates, the values and the output differ in shape")
    _gate(gates, x, activation, out)


@kernel
def _gate(gates: Floats, x: Floats, activation: int, out: Floats) -> None:
    for i in range(len(out)):
        for j in range(0, out.shape[1], LANES):
            store(out, (i, j), activate(load(gates, (i, j)), activation) * load(x, (i, j)))


def log_sum_exp(logits: Floats, classes: Floats) -> Doubles:
    """Return log Σ exp(logit) over each of three classes of columns, as (rows, 3).

    `classes` is (3, columns), of ones and zeros. `logits` may be padded with further columns up to a multiple of 16,
    and those are overwritten.
    """
    count = classes.shape[1]
    if len(classes) != 3 or count > logits.shape[1] or logits.shape[1] % LANES or logits.strides[1] != 4:
        raise ValueError("the logits and the classes differ in shape")
    logits[:, count:] = _PADDING_LOGIT
    sums = np.empty((len(logits), 4))
    _sum_exp(logits, np.pad(classes, [(0, 0), (0, logits.shape[1] - count)]), sums)
    with np.errstate(divide="ignore"):
        return np.asarray(sums[:, :1] + np.log(sums[:, 1:]))


@kernel
def _sum_exp(logits: Floats, classes: Floats, out: Doubles) -> None:
    """For each row, write its largest logit and then the three sums of exp(logit - largest)."""
    for i in range(len(logits)):
        peaks = load(logits, (i, 0))
        for j in range(LANES, logits.shape[1], LANES):
            peaks = at_least(peaks, load(logits, (i, j)))
        peak = largest(peaks)
        a = b = c = splat(0)
        for j in range(0, logits.shape[1], LANES):
            exponentials = exp2((load(logits, (i, j)) - peak) * LOG2_E)
            a = fma(exponentials, load(classes, (0, j)), a)
            b = fma(exponentials, load(classes, (1, j)), b)
            c = fma(exponentials, load(classes, (2, j)), c)
        out[i, 0], out[i, 1], out[i, 2], out[i, 3] = peak, total(a), total(b), total(c)
