"""Time ridge regression for many targets beside scikit-learn's `RidgeCV`, in interleaved rounds.

    python benchmarks/ridge.py STORE --layer 8 --targets 1000

The targets are made up: each is a random direction of the layer, plus its own amount of noise.
"""

import argparse
import statistics

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import StandardScaler

import layertap
from layertap.analysis.probing.ridge import PENALTIES_PER_EXAMPLE
from probes import one_on_each_core, timed

FOLDS = 5
GRIDS = {"layertap's 37 penalties": PENALTIES_PER_EXAMPLE, "10 penalties": PENALTIES_PER_EXAMPLE[::4]}


def made_up_targets(x, count):
    rng = np.random.default_rng(0)
    signal = StandardScaler().fit_transform(x) @ rng.standard_normal((x.shape[1], count), np.float32)
    noise = rng.standard_normal(signal.shape, np.float32) * np.geomspace(0.5, 10, count, dtype=np.float32)
    return signal / signal.std(axis=0) + noise


def ridge_cv(x, y, groups, penalties, *, side_by_side):
    """Return the mean R² over all folds. The features are float32 and in memory, and both are free of charge."""
    predicted = np.empty_like(y)

    def fit(split):
        train, test = split
        scaler = StandardScaler().fit(x[train])
        ridge = RidgeCV(penalties * len(train), alpha_per_target=True).fit(scaler.transform(x[train]), y[train])
        predicted[test] = ridge.predict(scaler.transform(x[test]))

    splits = list(GroupKFold(FOLDS).split(x, groups=groups))
    one_on_each_core(fit, splits) if side_by_side else list(map(fit, splits))
    return r2_score(y, predicted)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--layer", type=int, default=-1)
    parser.add_argument("--targets", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    store = layertap.open(arguments.store)
    x, groups = store.vectors(arguments.layer), store.rows["record"].to_numpy()
    y = made_up_targets(x, arguments.targets)
    store = store.with_labels(made_up=y)

    def ours():
        return layertap.probe(store, target="made_up", layers=arguments.layer, folds=FOLDS, quiet=True).layers[0].r2

    # The peer gets the faster of one fold on each core, and all cores on each fold.
    few = GRIDS["10 penalties"]
    side_by_side = min((False, True), key=lambda way: timed(lambda: ridge_cv(x, y, groups, few, side_by_side=way))[0])
    contenders = {"layertap": ours} | {
        f"RidgeCV, {name}": lambda grid=grid: ridge_cv(x, y, groups, grid, side_by_side=side_by_side)
        for name, grid in GRIDS.items()
    }
    ours()
    rounds = [{name: timed(call) for name, call in contenders.items()} for _ in range(arguments.rounds)]
    print(f"{len(x):,} rows of width {x.shape[1]}, {arguments.targets:,} targets, {FOLDS} folds\n")
    print("| Contender | Seconds | Lead | Mean R² |\n|---|--:|--:|--:|")
    for name in contenders:
        seconds = statistics.median(one[name][0] for one in rounds)
        lead = statistics.median(one[name][0] / one["layertap"][0] for one in rounds)
        print(f"| {name} | {seconds:.1f} | {lead:.1f} | {rounds[0][name][1]:.4f} |")


if __name__ == "__main__":
    main()
