"""`layertap.bench`."""

import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from layertap.flags.tools import BenchFlags
from layertap.output.notebook import Shown
from layertap_engine.backends.native.backend import NativeBackend
from layertap_engine.config.choices import DEFAULT_MODEL
from layertap_engine.config.declare import takes
from layertap_engine.config.flags import CorpusFlags, ExtractorFlags
from layertap_engine.config.options import Reading
from layertap_engine.corpus.corpus import open_corpus
from layertap_engine.corpus.sample import english_texts
from layertap_engine.models.loading.hub import locate
from layertap_engine.models.loading.load import load_model
from layertap_engine.models.network import Network
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.pipeline.plan import plan_store
from layertap_engine.pipeline.run import run_parts
from layertap_engine.pipeline.waits import Waits
from layertap_engine.storage.choose import storage_at
from layertap_engine.store.claim import claim
from layertap_engine.store.folder import StoreFolder
from layertap_engine.system.errors import InputError, log
from layertap_engine.system.gpus import gpu_name, parse_device, require_cuda_torch
from layertap_engine.system.hardware import processor_name
from layertap_kernels.arrays import Ints
from layertap_kernels.jit import target
from .cpu_rates import CpuRates, int16_rates
from .gpu_rates import GpuRates
from .random_bert import save_random_bert

_WORKLOADS = {"sentences": (4, 24), "paragraphs": (80, 200)}  # words in a record
_ROUNDS = 3
_MOST_BYTES = 4 << 30
RANDOM = "random"


@dataclass(frozen=True)
class Workload:
    name: str
    tokens: int
    """In one round."""
    tokens_per_second: float
    gflops: float
    """The model's arithmetic, at that speed."""
    of_gemm: float
    """`gflops` over the device's matrix product rate."""
    gb_per_second: float
    """Of vectors stored."""
    of_output: float | None
    """That, over the slower of the disk's rate and a GPU's copy rate. None with `no_vectors`."""
    limit: str | None = None
    """The stage that the others waited for longest: planning, tokenizing, the model or writing."""


@dataclass(frozen=True)
class Bench(Shown):
    model: str
    backend: str
    processor: str
    gpu: str | None
    threads: int
    startup_seconds: float
    gemm_gflops: float
    """In float32, or in float16 on a GPU that computes in it."""
    copy_gb_per_second: float | None
    """From a GPU to pinned memory."""
    disk_gb_per_second: float
    """Of plain writes to the temporary folder, synced."""
    workloads: tuple[Workload, ...]
    variant: str | None = None
    """On the native back end: the tile and the stripe that were fastest on this processor."""
    product_gops: float | None = None
    """Of its int16 product, on one core."""
    peak_gops: float | None = None
    """Of that core in int16, in registers. Strassen's method lets the product reach 8/7 of it."""
    of_peak: float | None = None


@takes(BenchFlags)
def bench(flags: BenchFlags) -> Bench:
    """Time whole extractions of made-up text into a temporary folder, for about `seconds` in all.

    Rounds alternate with bare matrix products, and the medians are reported. The model "random" is BERT-base with
    random weights, which also stands in for the default model if that cannot be downloaded. It uses one GPU at most.
    """
    model, revision = flags.model, flags.revision
    if not 0 < flags.seconds < 1e6:
        raise InputError(f"--seconds cannot be {flags.seconds}. Give a number above 0.")
    if parse_device(flags.device) and flags.backend != "native":
        require_cuda_torch("bench measures a GPU's own rates through torch (or give --device cpu)")
    with tempfile.TemporaryDirectory(prefix="layertap-") as folder:
        if made_up := model == RANDOM or (model == DEFAULT_MODEL and not _is_at_hand(revision)):
            model, revision = save_random_bert(Path(folder), english_texts()), None
        start = time.perf_counter()
        extractor = Extractor.of(ExtractorFlags.of(flags, model=model, revision=revision))
        extractor.load()
        startup = time.perf_counter() - start
        # The arithmetic is counted from a network's weights, which a torch module hides.
        network = extractor.model.weights or load_model(model, revision).network_for("bench")
        return _measure(extractor, network, RANDOM if made_up else extractor.model.card.name, startup, flags.seconds)


def _is_at_hand(revision: str | None) -> bool:
    try:
        locate(DEFAULT_MODEL, revision)
    except InputError:
        log.warning("%s cannot be downloaded. Measuring the same shape with random weights.", DEFAULT_MODEL)
        return False
    return True


def _measure(extractor: Extractor, network: Network, name: str, startup: float, seconds: float) -> Bench:
    gpus, each = extractor.choice.gpus, seconds / (len(_WORKLOADS) * (_ROUNDS + 1))
    gemm = GpuRates(gpus[0], half=extractor.choice.error is not None) if gpus else CpuRates(extractor.threads)
    row_bytes = 0 if extractor.options.no_vectors else extractor.vector_bytes
    gemm_rates, rounds = [gemm.rate(each / 8)], {}
    for workload, lengths in _WORKLOADS.items():
        _time(extractor, list(_records(1, lengths)))  # compiles the kernels, if need be
        words = (10_000 if gpus else 400) * extractor.threads
        words = max(words, round(words * each / _time(extractor, list(_records(words, lengths)))[0]))
        texts = list(_records(min(words, _MOST_BYTES // max(1, row_bytes)), lengths))
        laps = []
        for _ in range(_ROUNDS):
            laps.append(_time(extractor, texts))
            gemm_rates.append(gemm.rate(each / 8))
        rounds[workload] = extractor.tokenizer(texts, special=True).lengths, *statistics.median_low(laps)

    peak, workloads = statistics.median(gemm_rates), []
    disk, copy = disk_rate(extractor.lanes, each / 4), gemm.copy_rate(each / 8) if isinstance(gemm, GpuRates) else None
    for workload, (tokens, elapsed, rows, limit) in rounds.items():
        flops, output = _flops(network, max(extractor.options.layers), tokens) / elapsed, rows * row_bytes / elapsed
        of_output, count = output / min(disk, copy or disk) if row_bytes else None, int(tokens.sum())
        workloads.append(
            Workload(workload, count, count / elapsed, flops / 1e9, flops / peak, output / 1e9, of_output, limit)
        )
    int16: dict[str, Any] = {}
    if isinstance(backend := extractor.backend, NativeBackend):
        product, most = int16_rates(backend, each / 2)
        int16 = {"variant": backend.variant.name, "product_gops": product / 1e9, "peak_gops": most / 1e9}
        int16["of_peak"] = product / most
    return Bench(
        model=name,
        backend=extractor.backend.name,
        processor=f"{processor_name()} ({target()[1]})",
        gpu=gpu_name(gpus[0]) if gpus else None,
        threads=extractor.threads,
        startup_seconds=startup,
        gemm_gflops=peak / 1e9,
        copy_gb_per_second=copy and copy / 1e9,
        disk_gb_per_second=disk / 1e9,
        workloads=tuple(workloads),
        **int16,
    )


def disk_rate(threads: int, seconds: float) -> float:
    """Bytes a second, when each thread writes and syncs one file after another in the temporary folder."""
    data, start = np.random.default_rng(0).bytes(32 << 20), time.perf_counter()

    def write(_: int) -> int:
        written = 0
        while not written or time.perf_counter() - start < seconds:
            with tempfile.TemporaryFile(buffering=0) as file:
                written += sum(file.write(data) for _ in range(4))
                os.fsync(file.fileno())
        return written

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(write, range(threads))) / (time.perf_counter() - start)


def _records(words: int, lengths: tuple[int, int]) -> Iterator[str]:
    vocabulary, chance = " ".join(english_texts()).split(), random.Random(0)
    while words > 0:
        words -= (length := chance.randint(*lengths))
        yield " ".join(chance.choices(vocabulary, k=length))


def extract_with(extractor: Extractor, file: Path, path: Path, waits: Waits | None = None) -> int:
    """What `extract` does to make a new store, once its model is loaded. Returns how many rows it has."""
    waits = waits or Waits()
    with open_corpus(file, CorpusFlags(input_format="text")) as corpus, claim(storage := storage_at(path)):
        plan_store(storage, corpus, extractor, extractor.request(Reading()), None, waits=waits)
        store = StoreFolder.open(storage)
        waits.add(run_parts(extractor, store, store.missing_parts(), lambda rows, tokens: None).seconds)
    return store.manifest.rows


def _time(extractor: Extractor, texts: list[str]) -> tuple[float, int, str]:
    """The seconds from a text file to a finished store, its rows, and the stage that limited it."""
    with tempfile.TemporaryDirectory(prefix="layertap-") as folder:
        (file := Path(folder, "corpus.txt")).write_text("\n".join(texts), encoding="utf-8")
        start = time.perf_counter()
        rows = extract_with(extractor, file, Path(folder, "store"), waits := Waits())
        return time.perf_counter() - start, rows, waits.limit[0]


def _flops(network: Network, depth: int, lengths: Ints) -> float:
    """Two for each multiply and add, in the linear layers and in attention's two products."""
    weights = sum(np.prod(w.weight.shape) for block in network.blocks[:depth] for w in block.linears)
    attentions = (block.attention for block in network.blocks[:depth])
    seen = ((one.width, network.max_length if one.window is None else 2 * one.window + 1) for one in attentions)
    return float(
        2.0 * weights * lengths.sum() + sum(4.0 * width * lengths @ np.minimum(lengths, keys) for width, keys in seen)
    )
