"""Time `layertap geometry` on 100,000 rows and on a million, and compare peak memory. Linux only.

    python benchmarks/geometry_scale.py CORPUS FOLDER

The stores are made in FOLDER, and reused. The corpus is repeated to fill them, with a new suffix on its rarer words in
each round, so that the vocabulary grows as that of real text does.
"""

import argparse
import itertools
import json
import os
import statistics
import string
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import layertap

SIZES = (100_000, 1_000_000)


def records(corpus, rows):
    lines = [line.split()[:100] for line in Path(corpus).read_text().splitlines() if line.strip()]
    common = {word for word, _ in Counter(itertools.chain(*lines)).most_common(3000)}
    for suffix in itertools.cycle(["", *string.ascii_lowercase]):
        for words in lines:
            yield [word if word in common else word + suffix for word in words[:rows]]
            if (rows := rows - len(words)) <= 0:
                return


def measure(store):
    start = time.perf_counter()
    command = [sys.executable, "-m", "layertap", "geometry", store, "--json", "--quiet"]
    child = subprocess.Popen(command, stdout=subprocess.PIPE)
    result = json.loads(child.stdout.read())
    return time.perf_counter() - start, os.wait4(child.pid, 0)[2].ru_maxrss / 1024, result["words"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--layers", default="0-1")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    stores = [arguments.folder / f"{rows}.store" for rows in SIZES]
    if lacking := [(rows, store) for rows, store in zip(SIZES, stores, strict=True) if not store.exists()]:
        for rows, store in lacking:
            layertap.extract(records(arguments.corpus, rows), store, model=arguments.model, layers=arguments.layers)
        os.execv(sys.executable, sys.orig_argv)  # a child's peak memory starts from its parent's
    measure(stores[0])  # compiles the kernels
    rounds = [list(map(measure, stores)) for _ in range(arguments.rounds)]
    for rows, runs in zip(SIZES, zip(*rounds, strict=True), strict=True):
        seconds, memory, words = map(statistics.median, zip(*runs, strict=True))
        print(f"{rows:>9,} rows, {words:>6,} words: {seconds:6.1f} s, {memory:,.0f} MiB")
    print(f"Median ratio of the times: {statistics.median(large[0] / small[0] for small, large in rounds):.1f}")


if __name__ == "__main__":
    main()
