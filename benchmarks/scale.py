"""Time and memory on made-up stores of many narrow rows, and the rate of shuffled batches of wide ones.

Each measurement runs in a new process, on a warm page cache. 100 million rows take about 7 GB of disk.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa

import layertap
from layertap_engine.config.options import Options
from layertap_engine.models.model import ModelCard
from layertap_engine.storage.storage import storage_at
from layertap_engine.store.contents import Summary
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.layout import MANIFEST, part_name
from layertap_engine.store.manifest import Manifest, Part, to_json
from layertap_engine.store.tables import to_column, write_batches
from layertap_engine.store.writing import commit_part
from layertap_kernels.moments import Moments

RECORD_ROWS = 20


def make_up(path, parts, part_rows, width, layers=1, chunks=1, file_format="arrow"):
    """Write a store of random vectors, whose parts differ only in their record numbers."""
    rng, count, storage = np.random.default_rng(0), part_rows // RECORD_ROWS, storage_at(path)
    storage.drafts.mkdir(parents=True)
    index = pa.array(np.arange(part_rows) % RECORD_ROWS, pa.int32())
    words = pa.StructArray.from_arrays([index, index], ["start", "end"])
    own = {"text": ["a " * RECORD_ROWS] * count, "genre": rng.choice(["news", "web"], count)}
    own["words"] = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * RECORD_ROWS, words)
    planned = []
    for part in range(parts):
        with storage.draft(name := part_name("records", part, file_format)) as draft:
            records = pa.record_batch({"record": part * count + np.arange(count), **own})
            planned.append(Part(count, part_rows, write_batches(draft, file_format, [records])))
            storage.put(name, draft)
    settings = "word", "mean", "drop", "punctuation", "window", 512, "fast", "float16", False
    manifest = Manifest(
        model=ModelCard(name="made-up", revision=None, hash="", family="bert", depth=12, width=width),
        options=Options(tuple(range(layers)), *settings),
        file_format=file_format,
        inputs=(),
        backend="native",
        error=None,
        parts=tuple(planned),
        blank_lines=0,
        rows_hash="",
        version="",
        part_rows=part_rows,
        skipped=0,
        unmatched_words=(),
    )
    storage.create_text(MANIFEST, to_json(manifest))
    store, vectors = StoreFolder.open(storage), rng.standard_normal((part_rows // chunks, width), np.float32)
    ones, summary = np.ones(part_rows, np.int32), Summary(dict.fromkeys(manifest.columns, Moments.of(vectors)))
    columns = {"index": index, "text": pa.array(["a"] * part_rows), "start": index, "end": index}
    columns |= {"segment": np.zeros(part_rows, np.int8), "position": index, "n_tokens": ones}
    columns["upos"] = pa.array(rng.choice(["NOUN", "VERB", "DET", "ADJ"], part_rows))
    columns |= dict.fromkeys(manifest.columns, to_column(np.tile(vectors.astype(np.float16), (chunks, 1))))
    for part in range(parts):
        rows = pa.record_batch({"record": part * count + np.arange(part_rows) // RECORD_ROWS, **columns})
        commit_part(
            store,
            part,
            [(rows.slice(n * len(vectors), len(vectors)), summary) for n in range(chunks)],
            len(vectors),
            {},
        )


def one_pass(store, **options):
    assert sum(len(batch.row_numbers) for batch in store.batches(0, **options)) == len(store)


TASKS = {
    "open": lambda path: layertap.open(path),
    "stats": lambda path: layertap.stats(path),
    "stats --where": lambda path: layertap.stats(path, where="upos=NOUN"),
    "stats --combine": lambda path: layertap.stats(path, combine="mean"),
    "select": lambda path: len(layertap.open(path).select(upos="NOUN", genre="news")),
    "shuffled pass": lambda path: one_pass(layertap.open(path), shuffle=True),
}


def measure(task, path, tiny):
    """Return the task's seconds, and the process's peak of resident MB. Imports and compiling are not timed."""
    TASKS[task](tiny)
    start = time.perf_counter()
    TASKS[task](path)
    seconds, status = time.perf_counter() - start, Path("/proc/self/status").read_text()
    return seconds, int(status.partition("VmHWM:")[2].split()[0]) / 1000


def narrow(folder, millions):
    make_up(folder / "tiny", 2, 10_000, 8, layers=2)
    for size in millions:
        with tempfile.TemporaryDirectory(dir=folder) as own:
            make_up(path := Path(own, "store"), 100 * size, 10_000, 8, layers=2)
            for task in TASKS:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    seconds, peak = process.submit(measure, task, path, folder / "tiny").result()
                print(f"{size} million rows  {task:16} {seconds:7.2f} s {peak:5.0f} MB", flush=True)


def wide(folder, rounds):
    """Time passes over wide rows, in parts and chunks as large as extraction makes them."""
    for file_format, scale in (("arrow", 4), ("parquet", 1)):  # Parquet is far slower to read
        for layers, parts, part_rows in ((1, scale, 168_000), (13, 4 * scale, 13_200)):
            with tempfile.TemporaryDirectory(dir=folder) as own:
                make_up(path := Path(own, "store"), parts, part_rows, 768, layers, 6, file_format)
                store, rates = layertap.open(path), {False: [], True: []}
                for seed in range(rounds + 1):
                    for shuffle, found in rates.items():
                        start = time.perf_counter()
                        one_pass(store, shuffle=shuffle, seed=seed)
                        found.append(len(store) / (time.perf_counter() - start))
            in_order, shuffled = (np.array(found[1:]) for found in rates.values())
            print(
                f"{file_format}, 1 of {layers} layers: {np.median(in_order):,.0f} rows/s in order, "
                f"{np.median(shuffled):,.0f} shuffled, ratio {statistics.median(shuffled / in_order):.2f}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="*", default=[10, 100], help="of narrow rows")
    parser.add_argument("--rounds", type=int, default=5, help="on wide rows")
    parser.add_argument("--scratch", type=Path, help="where the stores go")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        narrow(Path(folder), arguments.millions)
        if arguments.rounds:
            wide(Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
