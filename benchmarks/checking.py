"""Time how much checking for damage slows a store's readers. Give it a treebank's store with all layers."""

import argparse
import math
import os
import statistics
import time
from pathlib import Path
from unittest import mock

import layertap
from layertap.views import reader
from layertap_engine.store.checks import Checks

READERS = {
    "probe, one layer": lambda path: layertap.probe(path, target="upos", layers=6, quiet=True),
    "stats, z-scored": lambda path: layertap.stats(path, transform="zscore"),
    "search": lambda path: layertap.search(path, row=5),
    "batches": lambda path: sum(1 for _ in layertap.open(path).batches("all")),
    "vectors, one layer": lambda path: layertap.open(path).vectors(6),
}


def nothing(checks, ranges):
    """Stand in for `Checks.pending`, so that nothing is checked. `main` also turns off the thread that checks ahead."""
    return []


def seconds(read, path, cold):
    for file in Path(path).glob("*/part-*") if cold else ():
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    read(path)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    for name, read in READERS.items():
        read(arguments.store)
        for cold in (True, False):
            pairs = []
            for _ in range(arguments.rounds):
                checked = seconds(read, arguments.store, cold)
                with (
                    mock.patch.multiple(Checks, pending=nothing),
                    mock.patch.multiple(reader, _SMALL_STORE_ROWS=math.inf),
                ):
                    pairs.append((checked, seconds(read, arguments.store, cold)))
            took, ratio = statistics.median(one for one, _ in pairs), statistics.median(a / b for a, b in pairs)
            print(f"{name}, from {'disk' if cold else 'memory'}: {took:.2f} s, {ratio:.2f} times that without checks")


if __name__ == "__main__":
    main()
