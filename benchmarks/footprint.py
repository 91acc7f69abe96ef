"""Measure the command line's peak memory and start-up time. Linux only."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SMALL_MODEL = "google/bert_uncased_L-2_H-128_A-2"


def measure(*arguments):
    """Run the command once, and return its seconds and its peak of resident megabytes."""
    start = time.perf_counter()
    child = subprocess.Popen([Path(sys.executable).with_name("layertap"), *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"layertap {arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("treebank", type=Path, help="for BERT-base")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        one, many, tenfold = (Path(scratch, f"{name}.txt") for name in ("one", "many", "tenfold"))
        one.write_text("The mouse ran.\n")
        for path, count in ((many, 10**5), (tenfold, 10**6)):
            with path.open("w") as file:
                file.writelines(f"{number % 997} mice {number // 997}\n" for number in range(count))

        def extract(corpus, *flags):
            return measure("extract", corpus, "-o", Path(scratch, "store"), "--overwrite", "--quiet", *flags)

        def median(run):
            return map(statistics.median, zip(*[run() for _ in range(6)][1:], strict=True))

        print("| Run | Seconds | Peak MB |\n|---|--:|--:|")
        runs = {
            "`--help`": lambda: median(lambda: measure("--help")),
            "BERT-base, one sentence": lambda: median(lambda: extract(one)),
            f"BERT-base, {arguments.treebank.name}": lambda: extract(arguments.treebank),
            "Small model, 100,000 short lines": lambda: extract(many, "--model", SMALL_MODEL),
            "Small model, 1,000,000 short lines": lambda: extract(tenfold, "--model", SMALL_MODEL),
        }
        for name, run in runs.items():
            print("| {} | {:.2f} | {:,.0f} |".format(name, *run()), flush=True)


if __name__ == "__main__":
    main()
