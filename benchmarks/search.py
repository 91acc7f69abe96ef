"""Race `search` for one query against FAISS's flat index, which is given the unit vectors in memory beforehand.

layertap starts from the store's path, on a warm page cache, and its time includes opening it and quoting the hits.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import layertap
from scale import make_up

PART_ROWS, WIDTH, TOP = 168_000, 768, 10


def ours(path, row):
    """Return the seconds, the scores, and the process's peak resident memory in MB."""
    start = time.perf_counter()
    hits = layertap.search(path, row=row, top=TOP).layers[0].hits
    seconds, status = time.perf_counter() - start, Path("/proc/self/status").read_text()
    return seconds, [hit.score for hit in hits], int(status.partition("VmHWM:")[2].split()[0]) / 1000


def main():
    import faiss

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", type=int, default=6, help=f"of {PART_ROWS:,} rows")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        make_up(path := Path(folder, "store"), arguments.parts, PART_ROWS, WIDTH, chunks=6)
        index, rounds = faiss.IndexFlatIP(WIDTH), []
        for batch in layertap.open(path).batches(0):
            faiss.normalize_L2(batch.vectors[0])
            index.add(batch.vectors[0])
        for row in range(arguments.rounds + 1):
            seconds, scores, peak = process.submit(ours, path, row).result()
            start = time.perf_counter()
            expected = index.search(index.reconstruct(row)[None], TOP + 1)[0][0, 1:]
            rounds.append((seconds, time.perf_counter() - start))
            np.testing.assert_allclose(scores, expected, atol=1e-4)
    mine, theirs = np.median(rounds[1:], axis=0)
    print(f"{index.ntotal:,} rows. layertap: {mine:.3f} s, in {peak:,.0f} MB.")
    print(f"FAISS: {theirs:.3f} s, with {index.ntotal * WIDTH * 4 / 1e6:,.0f} MB of index.")
    print(f"Lead: {statistics.median(b / a for a, b in rounds[1:]):.2f}")


if __name__ == "__main__":
    main()
