"""The exponential, and what the forward pass builds on it: the activation functions, and sums of exponentiated logits.

The functions of a `Vector` are for use inside other kernels. Their polynomials are minimax fits.
"""

import math

import numpy as np

from .arrays import Doubles, Floats, Ints
from .jit import kernel, subroutine
from .program import Array, Program, Share, own_range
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
def soft_cap(x: Vector, limit: np.float32) -> Vector:
    """Compute limit * tanh(x / limit), by tanh u = 1 - 2 / (1 + exp(2u))."""
    return limit - (2 * limit) / (1 + exp2(at_most(x * (2 * LOG2_E / limit), 60)))


@subroutine
def activate(x: Vector, activation: int) -> Vector:
    if activation == GELU:
        return gelu(x)
    if activation == GELU_TANH:
        return gelu_tanh(x)
    if activation == SILU:
        return silu(x)
    return at_least(x, 0) if activation == RELU else x


def gate(program: Program, gates: Array, x: Array, activation: int, out: Array) -> None:
    """Set out = activation(gates) * x. Each row must be contiguous, and a multiple of 16 wide."""
    if out.shape[1] % LANES or any(one.shape != out.shape or one.strides[1] != 4 for one in (gates, x, out)):
        raise ValueError("the gates, the values and the output differ in shape")
    program.add(_gate, gates, x, activation, out)


@kernel
def _gate(share: Share, gates: Floats, x: Floats, activation: int, out: Floats) -> None:
    for i in range(*own_range(share, len(out), 1)):
        for j in range(0, out.shape[1], LANES):
            store(out, (i, j), activate(load(gates, (i, j)), activation) * load(x, (i, j)))


def cap(program: Program, x: Array, limit: float) -> None:
    """Apply `soft_cap` in place. Each row must be a multiple of 16 wide."""
    if x.shape[1] % LANES:
        raise ValueError("the rows are not padded")
    program.add(_cap, x, np.float32(limit))


@kernel
def _cap(share: Share, x: Floats, limit: np.float32) -> None:
    for i in range(*own_range(share, len(x), 1)):
        for j in range(0, x.shape[1], LANES):
            store(x, (i, j), soft_cap(load(x, (i, j)), limit))


def sum_exponentials(program: Program, logits: Array, classes: Floats, out: Array, place: int) -> None:
    """Set out[:, place] to each row's largest logit, and then its sum of exp(logit - largest) over three classes.

    If `out` has room for a fifth number, that is the column of the largest logit.

    `classes` is (3, columns), of ones and zeros. `logits` may be padded with further columns up to a multiple of 16,
    and those are overwritten.
    """
    count, (rows, padded) = classes.shape[1], logits.shape
    out_fits = out.shape[0] == rows and place < out.shape[1] and out.shape[2] in (4, 5)
    if len(classes) != 3 or count > padded or padded % LANES or logits.strides[1] != 4 or not out_fits:
        raise ValueError("the logits, the classes and the output differ in shape")
    program.add(_sum_exponentials, logits, np.pad(classes, [(0, 0), (0, padded - count)]), count, out, place)


def log_sum_exp(sums: Doubles) -> Doubles:
    """Given what `sum_exponentials` wrote in every place, return log Σ exp(logit) over each class, as (rows, 3)."""
    with np.errstate(divide="ignore"):
        return np.asarray(np.logaddexp.reduce(sums[..., :1] + np.log(sums[..., 1:4]), axis=1))


@kernel
def _sum_exponentials(share: Share, logits: Floats, classes: Floats, count: int, out: Doubles, place: int) -> None:
    for i in range(*own_range(share, len(logits), 1)):
        for j in range(count, logits.shape[1]):
            logits[i, j] = _PADDING_LOGIT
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
        sums = out[i, place]
        sums[0], sums[1], sums[2], sums[3] = peak, total(a), total(b), total(c)
        if len(sums) > 4:
            best = 0
            while best < count - 1 and logits[i, best] != peak:
                best += 1
            sums[4] = best


def pick_logits(program: Program, logits: Array, first: int, rows: Array, targets: Array, out: Array) -> None:
    """Set out[i] to the logit of token targets[i] in row rows[i], if it is among these. Column 0 is token `first`."""
    if not rows.shape == targets.shape == out.shape:
        raise ValueError("the rows, the targets and the output differ in shape")
    program.add(_pick_logits, logits, first, rows, targets, out)


@kernel
def _pick_logits(share: Share, logits: Floats, first: int, rows: Ints, targets: Ints, out: Doubles) -> None:
    for i in range(*own_range(share, len(out), LANES)):
        if not 0 <= rows[i] < len(logits):
            raise IndexError
        if 0 <= targets[i] - first < logits.shape[1]:
            out[i] = logits[rows[i], targets[i] - first]
