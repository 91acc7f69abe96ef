"""Time the host's share of an extraction, with the model left out, and the writing of parts. Linux only.

    python benchmarks/host.py en_ewt-ud-train.conllu

A stand-in takes a GPU's place. Each measurement has a process of its own, pinned to its cores, and begins with no word
tokenized. The first release runs beside it, from the repository's history. The corpus is repeated, so that about as few
of its words are new as in a corpus that is worth a GPU.
"""

import argparse
import io
import multiprocessing
import os
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

PART_ROWS, LAYERS, WIDTH = 13_000, 13, 768
FIRST_RELEASE = "d54b843"
MODELS = {
    "WordPiece": "google-bert/bert-base-cased",
    "GPT-2": "openai-community/gpt2",
    "XLM-R": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",  # a small model with that tokenizer
}
extractors = {}  # in a measuring process


class NoModel:
    """A stand-in for a GPU. It runs one batch at a time: at `rate` tokens a second, or else instantly."""

    name, packed = "torch", True

    def __init__(self, width):
        self.width, self.rate, self.busy, self.free_at, self.lock = width, None, 0.0, 0.0, threading.Lock()

    def __call__(self, batch, whole, partial):
        import numpy as np

        from layertap_engine.backends.device import Outputs, Results

        if self.rate:
            with self.lock:  # as on a stream, a batch that is queued starts when the last one ends
                self.busy += (seconds := len(batch.ids) / self.rate)
                self.free_at = end = max(self.free_at, time.perf_counter()) + seconds
            time.sleep(max(0, end - time.perf_counter()))
        shapes = (LAYERS, 5, self.width), (LAYERS, len(whole)), (LAYERS, len(partial), self.width)
        return Outputs([Results(*(np.ones(shape, np.float32) for shape in shapes))], {})


def stand_in(model):
    from layertap_engine.backends.choose import Placement
    from layertap_engine.backends.device import PACKED_TOKENS, DeviceBackend
    from layertap_engine.backends.protocol import Choice
    from layertap_engine.config.options import Options
    from layertap_engine.models.loading.load import load_model
    from layertap_engine.pipeline.extractor import Extractor
    from layertap_engine.system.cpus import usable_threads

    settings = "word", "mean", "drop", "punctuation", "window", 512, "fast", "float16", True
    extractor = Extractor(
        load_model(model), Options(tuple(range(LAYERS)), *settings), Placement("torch", threads=usable_threads())
    )
    vars(extractor)["choice"] = Choice(
        DeviceBackend(device := NoModel(extractor.card.width), PACKED_TOKENS, extractor.model.network), None, (0,)
    )
    return extractor, device


def extract(model, corpus, scratch, device_rate=None):
    """Time `extract --no-vectors`.

    Returns the tokens a second with planning and without it, and how busy the device was after planning.
    """
    from layertap_engine.config.flags import CorpusFlags
    from layertap_engine.config.options import Reading
    from layertap_engine.corpus.corpus import open_corpus
    from layertap_engine.pipeline.compute import compute_parts
    from layertap_engine.pipeline.plan import plan_store
    from layertap_engine.storage.storage import storage_at
    from layertap_engine.store.folder import StoreFolder
    from layertap_engine.store.writing import claim

    extractor, device = extractors[model] = extractors.get(model) or stand_in(model)
    vars(extractor.tokenizer).pop("_by_word", None)
    vars(extractor).pop("batcher_processes", None)
    device.rate, device.busy = device_rate, 0.0
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        start = time.perf_counter()
        with open_corpus(corpus, CorpusFlags()) as opened, claim(storage := storage_at(folder)):
            plan_store(storage, opened, extractor, extractor.request(Reading()), None)
            store, planned = StoreFolder.open(storage), time.perf_counter()
            compute_parts(extractor, store, store.missing_parts(), lambda rows, tokens: None)
        end, tokens = time.perf_counter(), store.counts()["tokens"]
    return tokens / (end - start), tokens / (end - planned), device.busy / (end - planned)


def extract_as_released(tree, model, corpus, scratch):
    """Run the first release's own benchmark. This process must not have imported today's code."""
    sys.path[:0] = [str(tree / folder) for folder in ("benchmarks", "python", "engine", "kernels")]
    import host
    import layertap_engine

    assert Path(layertap_engine.__file__).is_relative_to(tree)
    return host.extract(model, corpus, scratch)


def write(scratch):
    """Write one part on each core. Returns the GB a second of layertap's writer, and of bare writes."""
    import numpy as np
    import pyarrow as pa

    from layertap_engine.store.tables import to_column, write_batches
    from layertap_engine.system.files import publishing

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


def corpora(treebank, folder, copies):
    from xopen import xopen

    with xopen(treebank, encoding="utf-8") as file:
        whole = file.read()
    lines = [line.removeprefix("# text = ") + "\n" for line in whole.split("\n") if line.startswith("# text = ")]
    (text := folder / "raw.txt").write_text("".join(lines) * copies, encoding="utf-8")
    (conllu := folder / "a.conllu").write_text(whole * copies, encoding="utf-8")
    return {"Raw text": text, "CoNLL-U": conllu}


def main():
    import numpy as np

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("treebank", type=Path)
    parser.add_argument("--copies", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scratch", default="/dev/shm", help="where to write; by default, to memory")
    arguments = parser.parse_args()
    cores, spawn, scratch = sorted(os.sched_getaffinity(0)), multiprocessing.get_context("spawn"), arguments.scratch
    pinned = cores[:1], cores[:1], cores[1:2], cores[:2]
    first, one, other, two = (ProcessPoolExecutor(1, spawn, os.sched_setaffinity, (0, own)) for own in pinned)

    def race(title, entries, figure=0, form=",.0f"):
        """Print each entry's median rate, and its ratio to the first entry's.

        An entry is some processes, whose rates are added, followed by the function that they call and its arguments.
        """

        def rate(processes, *call):
            return sum(future.result()[figure] for future in [process.submit(*call) for process in processes])

        rounds = np.array([[rate(*entry) for entry in entries.values()] for _ in range(arguments.rounds + 1)][1:])
        rates, ratios = np.median(rounds, axis=0), np.median(rounds / rounds[:, :1], axis=0)
        print(f"{title}: ", end="")
        print(
            "; ".join(
                f"{name} {own:{form}} ({ratio:.2f})" for name, own, ratio in zip(entries, rates, ratios, strict=True)
            ),
            flush=True,
        )
        return rates

    with first, one, other, two, tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(
            ["git", "archive", FIRST_RELEASE], cwd=Path(__file__).parents[1], capture_output=True, check=True
        )
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(tree := Path(folder, "released"), filter="data")
        for kind, file in (files := corpora(arguments.treebank, Path(folder), arguments.copies)).items():
            call = MODELS["WordPiece"], file, scratch
            entries = {"one core": ([one], extract, *call), "two cores": ([two], extract, *call)}
            entries |= {
                "two processes": ([one, other], extract, *call),
                FIRST_RELEASE: ([first], extract_as_released, tree, *call),
            }
            rate = race(f"{kind}, tokens/s", entries)[0]
            entries = {"one core": ([one], extract, *call, rate / 2), "two cores": ([two], extract, *call, rate)}
            race(f"{kind}, share of the time that a device at half the host's rate is busy", entries, 2, ".2f")
        race(
            "Raw text on one core, tokens/s",
            {name: ([one], extract, model, files["Raw text"], scratch) for name, model in MODELS.items()},
        )
        for figure, name in enumerate(["Arrow parts with checksums", "Bare writes"]):
            race(
                f"{name}, GB/s",
                {"one core": ([one], write, scratch), "two cores": ([two], write, scratch)},
                figure,
                ".2f",
            )


if __name__ == "__main__":
    main()
