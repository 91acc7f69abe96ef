"""`layertap.bench`, which times whole extractions and compares them with what the hardware can do."""

import gc
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layertap.flags.tools import BenchFlags
from layertap.output.results import Result
from layertap.output.sheet import Sheet, Table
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
from layertap_engine.pipeline.compute import compute_parts
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.pipeline.plan import plan_store
from layertap_engine.pipeline.progress import Waits
from layertap_engine.storage.storage import storage_at
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.writing import claim
from layertap_engine.system.cpus import processor_name
from layertap_engine.system.errors import InputError, counted, log
from layertap_engine.system.gpus import gpu_name, parse_device, require_cuda_torch
from layertap_kernels.arrays import Ints
from layertap_kernels.jit import target
from .random_bert import save_random_bert
from .rates import CpuRates, GpuRates, disk_rate, int16_rates

_WORKLOADS = {"sentences": (4, 24), "paragraphs": (80, 200)}
"""The fewest and the most words in a record of each workload."""
_ROUNDS = 3
_MAX_STORE_BYTES = 4 << 30
RANDOM = "random"


@dataclass(frozen=True)
class Workload:
    name: str
    tokens: int
    """The number of tokens in one round."""
    tokens_per_second: float
    gflops: float
    """The rate of the model's arithmetic at that speed."""
    of_gemm: float
    """`gflops` as a share of the device's rate in bare matrix products (GEMM)."""
    gb_per_second: float
    """The rate at which vectors are stored."""
    of_output: float | None
    """That rate as a share of the disk's, or of a GPU's copy rate if that is lower. It is None with `no_vectors`."""
    limit: str | None = None
    """The slowest stage, which the others waited for longest: planning, tokenizing, the model or writing."""


@dataclass(frozen=True)
class Bench(Result):
    model: str
    backend: str
    processor: str
    gpu: str | None
    threads: int
    startup_seconds: float
    gemm_gflops: float
    """The rate of bare matrix products in float32, or in float16 on a GPU that computes in it."""
    copy_gb_per_second: float | None
    """The rate of copying from a GPU to pinned memory."""
    disk_gb_per_second: float
    """The rate of plain, synced writes to the temporary folder."""
    workloads: tuple[Workload, ...]
    variant: str | None = None
    """The variant of the native back end's kernel (its tile and stripe) that was fastest on this processor."""
    product_gops: float | None = None
    """The rate of that variant's int16 matrix product, on one core."""
    peak_gops: float | None = None
    """That core's peak int16 rate, in registers. Strassen's method lets the product reach 8/7 of it."""
    of_peak: float | None = None
    """`product_gops` as a share of `peak_gops`."""

    def sheet(self) -> Sheet:
        int16 = ""
        if self.variant:
            int16 = f"{self.product_gops:,.0f} GOP/s on one core, {self.of_peak:.0%} of its peak ({self.variant})"
        facts = {
            "model": f"{self.model}, {self.backend} back end, ready in {self.startup_seconds:.1f} s",
            "processor": f"{self.processor}, {counted(self.threads, 'thread')}",
            "GPU": self.gpu or "",
            "GEMM": f"{self.gemm_gflops:,.1f} GFLOP/s in bare matrix products",
            "int16": int16,
            "copy": f"{self.copy_gb_per_second:.1f} GB/s to the host" if self.copy_gb_per_second else "",
            "disk": f"{self.disk_gb_per_second:.2f} GB/s",
        }
        rows = [
            [
                one.name,
                f"{one.tokens_per_second:,.0f}",
                f"{one.gflops:,.1f}",
                f"{one.of_gemm:.0%}",
                f"{one.gb_per_second:.3f}",
                "" if one.of_output is None else f"{one.of_output:.0%}",
                one.limit or "",
            ]
            for one in self.workloads
        ]
        headers = ["workload", "tokens/s", "GFLOP/s", "of GEMM", "GB/s", "of copy or disk", "slowest stage"]
        return Sheet("Benchmark", facts, [Table(headers, rows, align="<>>>>><")])


class _Round(NamedTuple):
    """One timed extraction. Rounds sort by their time."""

    seconds: float
    rows: int
    slowest_stage: str


@takes(BenchFlags)
def bench(flags: BenchFlags) -> Bench:
    """Time whole extractions of made-up text into a temporary folder, for about `seconds` in all.

    Rounds alternate with bare matrix products, and the medians are reported. The model "random" is BERT-base with
    random weights, which also stands in for the default model if that cannot be downloaded. It uses one GPU at most.
    """
    if not 0 < flags.seconds < 1e6:
        raise InputError(f"--seconds cannot be {flags.seconds}. Give a number above 0.")
    if parse_device(flags.device) and flags.backend != "native":
        require_cuda_torch("bench measures a GPU's own rates through torch (or give --device cpu)")
    with tempfile.TemporaryDirectory(prefix="layertap-", ignore_cleanup_errors=True) as folder:
        result = _load_and_measure(flags, Path(folder))
        gc.collect()  # This unmaps the random weights. Windows cannot delete them before that.
    return result


def _load_and_measure(flags: BenchFlags, folder: Path) -> Bench:
    """Measure the model that the flags name. If it has random weights, they are saved in `folder`."""
    model, revision = flags.model, flags.revision
    is_random = model == RANDOM or (model == DEFAULT_MODEL and not _default_model_is_available(revision))
    if is_random:
        model, revision = save_random_bert(folder, english_texts()), None
    start = time.perf_counter()
    extractor = Extractor.of(ExtractorFlags.of(flags, model=model, revision=revision))
    extractor.load()
    startup = time.perf_counter() - start
    # The arithmetic is counted from a network's weights, which a torch module hides.
    network = extractor.model.weights or load_model(model, revision).network_for("bench")
    return _measure(extractor, network, RANDOM if is_random else extractor.model.card.name, startup, flags.seconds)


def _default_model_is_available(revision: str | None) -> bool:
    try:
        locate(DEFAULT_MODEL, revision)
    except InputError:
        log.warning("%s cannot be downloaded. Measuring the same shape with random weights.", DEFAULT_MODEL)
        return False
    return True


def _measure(extractor: Extractor, network: Network, name: str, startup: float, seconds: float) -> Bench:
    """Time each workload, and measure the hardware between the rounds."""
    gpus = extractor.choice.gpus
    each = seconds / (len(_WORKLOADS) * (_ROUNDS + 1))  # the time for one round
    gemm = GpuRates(gpus[0], half=extractor.choice.error is not None) if gpus else CpuRates(extractor.threads)
    row_bytes = 0 if extractor.options.no_vectors else extractor.vector_bytes
    gemm_rates = [gemm.rate(each / 8)]
    timed = {}
    for workload, lengths in _WORKLOADS.items():
        _time(extractor, list(_records(1, lengths)))  # This compiles the kernels, if need be.
        # A short trial shows how many words fill a round.
        words = (10_000 if gpus else 400) * extractor.threads
        trial = _time(extractor, list(_records(words, lengths)))
        words = max(words, round(words * each / trial.seconds))
        texts = list(_records(min(words, _MAX_STORE_BYTES // max(1, row_bytes)), lengths))
        rounds = []
        for _ in range(_ROUNDS):
            rounds.append(_time(extractor, texts))
            gemm_rates.append(gemm.rate(each / 8))
        timed[workload] = extractor.tokenizer(texts, special=True).lengths, statistics.median_low(rounds)

    gemm_rate = statistics.median(gemm_rates)
    disk = disk_rate(extractor.parts_at_once, each / 4)
    copy = gemm.copy_rate(each / 8) if isinstance(gemm, GpuRates) else None
    workloads = []
    for workload, (token_counts, median) in timed.items():
        tokens = int(token_counts.sum())
        flop_rate = _flops(network, max(extractor.options.layers), token_counts) / median.seconds
        output_rate = median.rows * row_bytes / median.seconds
        workloads.append(
            Workload(
                name=workload,
                tokens=tokens,
                tokens_per_second=tokens / median.seconds,
                gflops=flop_rate / 1e9,
                of_gemm=flop_rate / gemm_rate,
                gb_per_second=output_rate / 1e9,
                of_output=output_rate / min(disk, copy or disk) if row_bytes else None,
                limit=median.slowest_stage,
            )
        )
    int16: dict[str, Any] = {}
    if isinstance(backend := extractor.backend, NativeBackend):
        product, peak = int16_rates(backend, each / 2)
        int16 = {"variant": backend.variant.name, "product_gops": product / 1e9, "peak_gops": peak / 1e9}
        int16["of_peak"] = product / peak
    return Bench(
        model=name,
        backend=extractor.backend.name,
        processor=f"{processor_name()} ({target()[1]})",
        gpu=gpu_name(gpus[0]) if gpus else None,
        threads=extractor.threads,
        startup_seconds=startup,
        gemm_gflops=gemm_rate / 1e9,
        copy_gb_per_second=copy and copy / 1e9,
        disk_gb_per_second=disk / 1e9,
        workloads=tuple(workloads),
        **int16,
    )


def _records(words: int, lengths: tuple[int, int]) -> Iterator[str]:
    """Yield records of random English words, until they hold at least `words` in all."""
    vocabulary = " ".join(english_texts()).split()
    rng = random.Random(0)
    while words > 0:
        length = rng.randint(*lengths)
        words -= length
        yield " ".join(rng.choices(vocabulary, k=length))


def extract_with(extractor: Extractor, file: Path, path: Path, waits: Waits | None = None) -> int:
    """Make a new store as `extract` does, with a model that is already loaded. Returns the number of rows."""
    waits = waits or Waits()
    with open_corpus(file, CorpusFlags(input_format="text")) as corpus, claim(storage := storage_at(path)):
        plan_store(storage, corpus, extractor, extractor.request(Reading()), None, waits=waits)
        store = StoreFolder.open(storage)
        waits.add(compute_parts(extractor, store, store.missing_parts(), lambda rows, tokens: None).seconds)
    return store.manifest.rows


def _time(extractor: Extractor, texts: list[str]) -> _Round:
    """Time one extraction, from a text file to a finished store."""
    with tempfile.TemporaryDirectory(prefix="layertap-") as folder:
        file = Path(folder, "corpus.txt")
        file.write_text("\n".join(texts), encoding="utf-8")
        waits = Waits()
        start = time.perf_counter()
        rows = extract_with(extractor, file, Path(folder, "store"), waits)
        return _Round(time.perf_counter() - start, rows, waits.slowest_stage[0])


def _flops(network: Network, depth: int, lengths: Ints) -> float:
    """Count the model's floating-point operations on inputs of these lengths.

    Each multiply-add counts as two, in the linear layers and in attention's two products.
    """
    total = 0.0
    for block in network.blocks[:depth]:
        weights = sum(np.prod(linear.weight.shape) for linear in block.linears)
        window = block.attention.window
        keys = np.minimum(lengths, network.max_length if window is None else 2 * window + 1)
        total += 2.0 * weights * lengths.sum() + 4.0 * block.attention.width * lengths @ keys
    return float(total)
