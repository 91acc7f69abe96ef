"""Time linear probes beside scikit-learn, and arc features beside NumPy, in interleaved rounds.

python benchmarks/probes.py TRAIN.store DEV.store
"""

import argparse
import functools
import logging
import math
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.dataset
import pyarrow.fs
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from threadpoolctl import ThreadpoolController

import layertap
from layertap_engine.system.cpus import usable_threads

PENALTIES, TOLERANCES, SLACK = (0.003, 0.01, 0.03), (3e-3, 1e-3, 3e-4, 1e-4), 0.005


def timed(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def logistic_regression(train, dev, layer, C, tol):
    """The seconds that `fit` alone takes, and the dev loss in bits. It gets float32 features, z-scored."""
    (X, y), (X_dev, y_dev) = (store.features(layer, "upos", transform="zscore", fit_on=train) for store in (train, dev))
    seconds, model = timed(lambda: LogisticRegression(C=C, tol=tol, max_iter=1000).fit(X, y))
    return seconds, log_loss(y_dev, model.predict_proba(X_dev), labels=model.classes_) / math.log(2)


@functools.cache
def thread_pools():
    """Find the libraries' thread pools once, since that takes longer than a short job does."""
    return ThreadpoolController()


def one_on_each_core(call, items):
    """Which is faster for scikit-learn than all cores on one fit."""
    one_thread = functools.partial(thread_pools().limit, limits=1)
    with one_thread(), ThreadPoolExecutor(usable_threads(), initializer=one_thread) as pool:
        return list(pool.map(call, items))


def tune(train, dev):
    """Untimed, on the middle layer: the best C, and then the loosest tolerance that loses under `SLACK` bits."""
    layer = train.layers[len(train.layers) // 2]
    losses = one_on_each_core(lambda C: logistic_regression(train, dev, layer, C, TOLERANCES[-1])[1], PENALTIES)
    C = PENALTIES[np.argmin(losses)]
    return C, next(tol for tol in TOLERANCES if logistic_regression(train, dev, layer, C, tol)[1] < min(losses) + SLACK)


def race_probes(train, dev, rounds, settings):
    """Our time covers reading, scaling, testing and the intervals too."""
    C, tol = settings or tune(train, dev)
    times = []
    for _ in range(rounds):
        ours, result = timed(lambda: layertap.probe(train=train, dev=dev, test=dev, target="upos", quiet=True))
        fits = one_on_each_core(lambda layer: logistic_regression(train, dev, layer, C, tol), train.layers)
        times.append((ours, sum(seconds for seconds, _ in fits) / usable_threads()))
    report(f"Linear probes, {len(train.layers)} layers", f"LogisticRegression(C={C}, tol={tol})", times)
    for layer, (_, theirs) in zip(result.layers, fits, strict=True):
        print(f"  layer {layer.layer:>2}: dev loss {layer.dev_loss:.4f} against {theirs:.4f}")


def numpy_arcs(store, layer):
    """Each row is widened and z-scored once, in place, and both halves are gathered in one call."""
    parts = pyarrow.dataset.dataset(
        store.path / "rows", format="arrow", filesystem=pyarrow.fs.LocalFileSystem(use_mmap=True)
    )
    table = parts.to_table(["index", "head", f"layer_{layer}"], use_threads=False)
    index, head = np.asarray(table["index"]), np.asarray(table["head"])
    dependents = np.flatnonzero(head)
    rows = np.column_stack([dependents, dependents - index[dependents] + head[dependents] - 1])
    vectors = np.concatenate([chunk.flatten().to_numpy() for chunk in table[2].chunks], dtype=np.float32)
    vectors = vectors.reshape(len(table), -1)
    vectors -= store.stats[layer].mean.astype(np.float32)
    vectors *= (1 / store.stats[layer].std).astype(np.float32)
    return vectors.take(rows, axis=0).reshape(len(rows), -1)


def race_arcs(store, rounds):
    layer = store.layers[-1]
    calls = lambda: store.features(layer, kind="arc", transform="zscore").X, lambda: numpy_arcs(store, layer)
    np.testing.assert_allclose(*(call()[::97] for call in calls), atol=1e-4)
    cores = os.sched_getaffinity(0)
    for name, allowed in {"one core": [min(cores)], "all cores": cores}.items():
        os.sched_setaffinity(0, allowed)
        report(f"Arc features, {name}", "NumPy", [[timed(call)[0] for call in calls] for _ in range(rounds)])


def report(name, peer, times):
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    ratios = [b / a for a, b in times]
    spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
    print(f"{name}: {ours:.2f} s, against {theirs:.2f} s for {peer}. Lead {statistics.median(ratios):.1f} ({spread})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=layertap.open)
    parser.add_argument("dev", type=layertap.open)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--settings", type=float, nargs=2, metavar=("C", "TOL"), help="the peer's, from an earlier search"
    )
    arguments = parser.parse_args()
    logging.disable()  # dev serves as the test split too
    race_arcs(arguments.train, 3 * arguments.rounds)
    race_probes(arguments.train, arguments.dev, arguments.rounds, arguments.settings)


if __name__ == "__main__":
    main()
