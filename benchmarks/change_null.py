"""Check that the p-values of `change` are uniform on real words, by dealing a store's texts into random periods.

python benchmarks/change_null.py planted.store

The store's records need a column named article. docs/results.md says how to make such a store.
"""

import argparse
import logging

import numpy as np

import layertap

DEALS = {
    "Sentences, in two equal periods": ("record", [1, 1], {}),
    "Sentences, in periods of 1 to 4": ("record", [1, 4], {}),
    "Sentences, in four periods": ("record", [1, 1, 1, 1], {}),
    "Sentences, with `--remove-shift`": ("record", [1, 1], {"remove_shift": True}),
    "Whole articles": ("article", [1, 1], {}),
    "Whole articles, with `--group-by article`": ("article", [1, 1], {"group_by": "article"}),
}
"""What is dealt, the relative sizes of the periods, and the flags of `change`."""
LEVELS = (0.01, 0.05, 0.25, 0.5, 0.75)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store")
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    logging.disable()
    store = layertap.open(arguments.store)
    records = np.searchsorted(store.records["record"], store.rows["record"])

    print("| Dealt | Tests |", " | ".join(f"p ≤ {level}" for level in LEVELS), "| Mean score |")
    print("|---|" + "--:|" * (len(LEVELS) + 2))
    for name, (column, sizes, flags) in DEALS.items():
        dealt = np.unique(store.records[column], return_inverse=True)[1][records]
        words = []
        for seed in range(arguments.rounds):
            periods = np.random.default_rng(seed).choice(len(sizes), dealt.max() + 1, p=np.divide(sizes, sum(sizes)))
            dated = store.with_labels(period=periods[dealt])
            words += layertap.change(dated, by="period", min_count=10, permutations=999, quiet=True, **flags).words
        shares = " | ".join(f"{np.mean([word.p <= level for word in words]):.3f}" for level in LEVELS)
        print(f"| {name} | {len(words):,} | {shares} | {np.mean([word.score for word in words]):z.4f} |", flush=True)


if __name__ == "__main__":
    main()
