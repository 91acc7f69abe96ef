"""Time each streaming kernel beside NumPy, SciPy or scikit-learn, on one core, in interleaved rounds."""

import statistics
import timeit

import numpy as np
from scipy.sparse import csr_array
from sklearn.preprocessing import StandardScaler

from layertap_kernels.affine import Affine
from layertap_kernels.half import narrow, widen
from layertap_kernels.moments import Moments
from layertap_kernels.pooling import pool

ROWS, WIDTH, ROUNDS = 4096, 768, 31


def races():
    rng = np.random.default_rng(0)
    values = rng.standard_normal((ROWS, WIDTH), np.float32)
    halves, out, rows = values.astype(np.float16), np.empty_like(values), np.arange(ROWS)
    starts = np.flatnonzero(rng.random(ROWS) < 0.8)  # four words in five tokens
    stops = np.append(starts[1:], ROWS)
    sizes = stops - starts
    weights = np.repeat(1 / sizes, sizes).astype(np.float32), np.arange(starts[0], ROWS), np.cumsum([0, *sizes])
    averaging = csr_array(weights, shape=(len(starts), ROWS))  # far faster than np.add.reduceat
    mean, std = values.mean(axis=0), values.std(axis=0)
    scaler, wide_mean, wide_std = StandardScaler(), mean.astype(np.float64), std.astype(np.float64)
    total = Moments.of(values)
    return {
        ("Moments and anisotropy", "`StandardScaler.partial_fit`, moments alone"): (
            lambda: total + Moments.of(values),
            lambda: scaler.partial_fit(values),
        ),
        ("Mean pooling", "SciPy sparse product"): (
            lambda: pool(values, starts, stops),
            lambda: averaging @ values,
        ),
        ("float32 to float16", "`np.copyto`"): (
            lambda: narrow(values, halves, rows),
            lambda: np.copyto(halves, values),
        ),
        ("float16 to float32", "`np.copyto`"): (lambda: widen(halves, out), lambda: np.copyto(out, halves)),
        ("z-score from float16", "`np.subtract`, `np.divide`, in place"): (
            lambda: Affine(wide_mean, 1 / wide_std).apply(halves, out),
            lambda: np.divide(np.subtract(halves, mean, out=out), std, out=out),
        ),
    }


def main():
    print("| Kernel | GB/s | Peer | GB/s | Lead |\n|---|--:|---|--:|--:|")
    for (name, peer), calls in races().items():
        rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(ROUNDS + 1)][1:]
        ours, theirs = (4e-9 * ROWS * WIDTH / statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"| {name} | {ours:.1f} | {peer} | {theirs:.2f} | {statistics.median(b / a for a, b in rounds):.1f} |")


if __name__ == "__main__":
    main()
