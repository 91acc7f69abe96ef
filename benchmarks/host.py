"""Time the host's share of an extraction, with the model left out, and the writing of parts. Linux only.

    python benchmarks/host.py en_ewt-ud-train.conllu

A stand-in takes a GPU's place, and answers at once. Each measurement has a process of its own, pinned to its cores.
NumPy is imported only after that, so that no library sizes its threads for more.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from layertap_engine.backends.choose import Placement
from layertap_engine.config.flags import CorpusFlags
from layertap_engine.config.options import Reading

PART_ROWS, LAYERS, WIDTH = 13_000, 13, 768
extractors = {}  # in a measuring process


class NoModel:
    name = "torch"

    def __call__(self, batch, whole, pieces):
        import numpy as np

        from layertap_engine.backends.device import Results

        shapes = (LAYERS, 5, WIDTH), (LAYERS, len(whole)), (LAYERS, len(pieces), WIDTH)
        sums, norms, pooled = (np.ones(shape, np.float32) for shape in shapes)
        return [Results(sums, norms, pooled)]


def stand_in(model):
    from layertap_engine.backends.choose import Choice
    from layertap_engine.backends.device import PACKED_TOKENS, DeviceBackend
    from layertap_engine.config.options import Options
    from layertap_engine.models.loading.load import load_model
    from layertap_engine.pipeline.extractor import Extractor
    from layertap_engine.system.hardware import usable_threads

    options = Options(
        tuple(range(LAYERS)), "word", "mean", "drop", "punctuation", "window", 512, "fast", "float16", True
    )
    extractor = Extractor(load_model(model), options, Placement("torch", threads=usable_threads()))
    vars(extractor)["choice"] = Choice(DeviceBackend(NoModel(), PACKED_TOKENS), None, (0,))
    return extractor


def extract(model, corpus, scratch):
    """Tokens a second: for the whole of `extract --no-vectors`, and for what follows its plan."""
    from layertap_engine.corpus.corpus import open_corpus
    from layertap_engine.pipeline.plan import plan_store
    from layertap_engine.pipeline.run import run_parts
    from layertap_engine.storage.choose import storage_at
    from layertap_engine.store.claim import claim
    from layertap_engine.store.folder import StoreFolder

    extractor = extractors[model] = extractors.get(model) or stand_in(model)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        start = time.perf_counter()
        with open_corpus(corpus, CorpusFlags()) as opened, claim(storage := storage_at(folder)):
            plan_store(storage, opened, extractor, extractor.request(Reading()), None)
            store = StoreFolder.open(storage)
            planned = time.perf_counter()
            run_parts(extractor, store, store.missing_parts(), lambda rows, tokens: None)
        end, tokens = time.perf_counter(), store.counts()["tokens"]
    return tokens / (end - start), tokens / (end - planned)


def write(scratch):
    """GB a second, with a part for each core: as layertap commits rows, and as bare writes of the same bytes."""
    import numpy as np
    import pyarrow as pa

    from layertap_engine.store.tables import to_column, write_batches
    from layertap_engine.system.publish import publishing

    vectors = np.random.default_rng(0).integers(1 << 14, size=(PART_ROWS, WIDTH), dtype=np.uint16).view(np.float16)
    layers = [vectors.copy() for _ in range(LAYERS)]
    batch = pa.record_batch({f"layer_{layer}": to_column(own) for layer, own in enumerate(layers)})

    def bare(path):
        with path.open("wb", buffering=0) as file:
            file.writelines(own.data for own in layers)
            os.fsync(file.fileno())

    def ours(path):
        with publishing(path) as draft:
            write_batches(draft, "arrow", [batch])

    rates, cores = [], len(os.sched_getaffinity(0))
    for writer in (bare, ours, bare):
        with tempfile.TemporaryDirectory(dir=scratch) as folder, ThreadPoolExecutor(cores) as pool:
            start = time.perf_counter()
            list(pool.map(writer, [Path(folder, f"{core}.arrow") for core in range(cores)]))
            rates.append(cores * batch.nbytes / (time.perf_counter() - start) / 1e9)
    return rates[1:]  # the first pays a virtual machine's price for touching fresh memory


def main():
    import numpy as np

    from layertap_engine.config.choices import DEFAULT_MODEL
    from layertap_engine.corpus.corpus import open_corpus

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("treebank", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for its tokenizer")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--scratch", default="/dev/shm", help="where to write; by default, to memory")
    arguments = parser.parse_args()
    cores, spawn = sorted(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")
    pinned = (cores[:1], cores[1:2], cores[:2])
    one, other, two = (ProcessPoolExecutor(1, spawn, os.sched_setaffinity, (0, own)) for own in pinned)

    def race(names, form, call, *given):
        def rate(*processes):
            return np.sum([future.result() for future in [own.submit(call, *given) for own in processes]], axis=0)

        rounds = np.array([[rate(one), rate(two), rate(one, other)] for _ in range(arguments.rounds + 1)][1:])
        rates, ratios = np.median(rounds, axis=0), np.median(rounds / rounds[:, :1], axis=0)
        for name, own, (_, threads, processes) in zip(names, rates.T, ratios.T, strict=True):
            print(f"| {name} | {own[0]:{form}} | {own[1]:{form}} | {threads:.2f} | {own[2]:{form}} | {processes:.2f} |")

    print("| | One core | Two cores | Ratio | Two processes | Ratio |\n|---|--:|--:|--:|--:|--:|")
    with one, other, two, tempfile.TemporaryDirectory() as folder:
        with open_corpus(arguments.treebank, CorpusFlags()) as corpus:
            lines = [record.columns.get("text") or " ".join(record.content) for record in corpus.records()]
        (text := Path(folder, "raw.txt")).write_text("\n".join(lines))
        for kind, file in (("Raw text", text), ("CoNLL-U", arguments.treebank)):
            race(
                [f"{kind}, tokens/s", f"{kind}, after the plan"],
                ",.0f",
                extract,
                arguments.model,
                file,
                arguments.scratch,
            )
        race(["Arrow parts with checksums, GB/s", "Bare writes, GB/s"], ".2f", write, arguments.scratch)


if __name__ == "__main__":
    main()
