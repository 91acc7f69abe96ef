"""`layertap.bench`."""

import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from layertap.encoder import Encoder
from layertap_engine.backends.gemm import Gemm
from layertap_engine.corpus.corpus import open_corpus
from layertap_engine.corpus.fields import Columns
from layertap_engine.corpus.paths import PathLike
from layertap_engine.corpus.sample import sample_texts
from layertap_engine.errors import InputError
from layertap_engine.hardware import processor_name
from layertap_engine.models.model import load_model
from layertap_engine.models.network import Network
from layertap_engine.options import DEFAULT_MODEL, BackendName, Device, Layers, Precision
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.pipeline.plan import plan_store
from layertap_engine.pipeline.run import run_parts
from layertap_engine.store.claim import claim
from layertap_engine.store.manifest import Request
from layertap_kernels.arrays import Ints

_WORKLOADS = {"sentences": (4, 24), "paragraphs": (80, 200)}  # words in a record
_ROUNDS = 3


@dataclass(frozen=True)
class Workload:
    name: str
    tokens: int
    """In one round."""
    tokens_per_second: float
    gflops: float
    """The model's arithmetic, at that speed."""
    of_gemm: float
    """`gflops` over the machine's float32 matrix product rate."""


@dataclass(frozen=True)
class Bench:
    model: str
    backend: str
    processor: str
    threads: int
    startup_seconds: float
    gemm_gflops: float
    workloads: tuple[Workload, ...]


def bench(
    *,
    model: PathLike = DEFAULT_MODEL,
    revision: str | None = None,
    layers: Layers = "all",
    precision: Precision = "fast",
    device: Device = "auto",
    backend: BackendName = "auto",
    threads: int | None = None,
    seconds: float = 30,
) -> Bench:
    """Time whole extractions of made-up text into a temporary folder, for about `seconds` in all.

    Rounds alternate with float32 matrix products on the same threads, and the medians are reported.
    """
    if not 0 < seconds < 1e6:
        raise InputError(f"--seconds cannot be {seconds}. Give a number above 0.")
    start = time.perf_counter()
    extractor = Encoder(
        model, revision=revision, layers=layers, precision=precision, device=device, backend=backend, threads=threads
    )._extractor
    startup = time.perf_counter() - start
    body = extractor.model.body  # the arithmetic is counted from a network's weights, which a torch module hides
    network = body if isinstance(body, Network) else load_model(model, revision).network
    gemm, each = Gemm(extractor.threads), seconds / (len(_WORKLOADS) * (_ROUNDS + 1))
    gemm_rates, rates = [gemm.rate(each / 8)], {}
    for name, lengths in _WORKLOADS.items():
        _time(extractor, list(_records(1, lengths)))  # compiles the kernels, if need be
        words = 400 * extractor.threads
        words = max(words, round(words * each / _time(extractor, list(_records(words, lengths)))))
        texts = list(_records(words, lengths))
        times = []
        for _ in range(_ROUNDS):
            times.append(_time(extractor, texts))
            gemm_rates.append(gemm.rate(each / 8))
        rates[name] = extractor.model.tokenizer(texts, special=True).lengths, statistics.median(times)

    peak, workloads = statistics.median(gemm_rates), []
    for name, (tokens, elapsed) in rates.items():
        flops = _flops(network, max(extractor.options.layers), tokens) / elapsed
        workloads.append(Workload(name, int(tokens.sum()), float(tokens.sum() / elapsed), flops / 1e9, flops / peak))
    card = extractor.model.card
    return Bench(
        card.name, extractor.backend.name, processor_name(), extractor.threads, startup, peak / 1e9, tuple(workloads)
    )


def _records(words: int, lengths: tuple[int, int]) -> Iterator[str]:
    vocabulary, chance = " ".join(sample_texts()).split(), random.Random(0)
    while words > 0:
        words -= (length := chance.randint(*lengths))
        yield " ".join(chance.choices(vocabulary, k=length))


def extract_with(extractor: Extractor, file: Path, path: Path) -> None:
    """What `extract` does to make a new store, once its model is loaded."""
    with open_corpus(file, "text", None, Columns()) as corpus, claim(path):
        request = Request(extractor.model.card, extractor.options, "arrow", corpus.inputs)
        store = plan_store(path, corpus, extractor, request, None)
        run_parts(extractor, store, store.missing_parts(), lambda rows, tokens: None)


def _time(extractor: Extractor, texts: list[str]) -> float:
    """The seconds from a text file to a finished store."""
    with tempfile.TemporaryDirectory(prefix="layertap-") as folder:
        (file := Path(folder, "corpus.txt")).write_text("\n".join(texts), encoding="utf-8")
        start = time.perf_counter()
        extract_with(extractor, file, Path(folder, "store"))
        return time.perf_counter() - start


def _flops(network: Network, depth: int, lengths: Ints) -> float:
    """Two for each multiply and add, in the linear layers and in attention's two products."""
    weights = sum(np.prod(w.weight.shape) for block in network.blocks[:depth] for w in block.linears)
    pairs = (lengths * np.minimum(lengths, network.max_length)).sum()
    return float(2.0 * weights * lengths.sum() + 4.0 * depth * network.width * pairs)
