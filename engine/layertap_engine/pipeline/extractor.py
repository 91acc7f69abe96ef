"""A model with its options settled, and the back end that runs it."""

import functools
import logging
import operator
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import cast

import numpy as np

from layertap_engine.ablations import SEEDED, Ablate, parse_ablations
from layertap_engine.backends.backend import Backend
from layertap_engine.backends.choose import Choice, check_backend, choose_backend
from layertap_engine.backends.gpu import likely_backend
from layertap_engine.devices import device_kind, gpu_count, gpu_name, parse_device
from layertap_engine.errors import InputError
from layertap_engine.hardware import processor_name, usable_threads
from layertap_engine.models.ablated import ablated
from layertap_engine.models.model import Model
from layertap_engine.models.torch_module import TorchModule
from layertap_engine.options import (
    BackendName,
    Device,
    DType,
    Layers,
    Long,
    Options,
    Pool,
    Precision,
    Special,
    Unit,
    WordRule,
    check_choice,
    check_positive,
    parse_layers,
)
from layertap_engine.store.folder import StoreFolder
from layertap_engine.taps import Sites, parse_sites

MOST_LANES = 8

log = logging.getLogger("layertap")


@dataclass(frozen=True)
class Extractor:
    model: Model
    options: Options
    asked_backend: BackendName
    threads: int
    device: Device = "cpu"
    elsewhere: bool = False
    """Whether other machines will run the model, so that this one need have no GPU."""

    def __post_init__(self) -> None:
        _ = self.running
        check_backend(self.asked_backend, self.device, self.model, self.options)
        if device_kind(self.device) == "cuda" and not self.elsewhere:
            parse_device(self.device)

    @functools.cached_property
    def running(self) -> Model:
        """The model as it runs, with its ablations."""
        return ablated(self.model, self.options.ablate, self.options.seed)

    @functools.cached_property
    def choice(self) -> Choice:
        """Made on first use, so that bad input fails before the wait."""
        return choose_backend(self.running, self.options, self.asked_backend, self.device, self.threads)

    @functools.cached_property
    def plan(self) -> tuple[str, str, tuple[float, ...] | None]:
        """For a manifest: the back end, cpu or cuda, and the measured error."""
        body = self.model.body
        if self.elsewhere and device_kind(self.device) == "cuda":
            name = "transformers" if isinstance(body, TorchModule) else self.asked_backend
            return likely_backend() if name == "auto" else name, "cuda", None
        on_gpu = self.choice.gpus or (isinstance(body, TorchModule) and body.device.type == "cuda")
        return self.backend.name, "cuda" if on_gpu else "cpu", self.choice.error

    @functools.cached_property
    def hardware(self) -> dict[str, object]:
        """For a part's marker."""
        described: dict[str, object] = {"processor": processor_name(), "layertap": version("layertap")}
        return described | (
            {"gpu": gpu_name(gpus[0]), "error": self.choice.error} if (gpus := self.choice.gpus) else {}
        )

    @property
    def lanes(self) -> int:
        """How many parts are tokenized and written at once. On a CPU the model needs most of the cores."""
        return max(1, min(MOST_LANES, self.threads if self.choice.gpus else self.threads // 4))

    def as_planned(self, store: StoreFolder) -> "Extractor":
        """One store never mixes two back ends, or CPUs and GPUs."""
        manifest = store.manifest
        check_choice("backend", manifest.backend, BackendName)
        device = manifest.device if device_kind(self.device) == "auto" else self.device
        if device == "cuda" and not (self.elsewhere or gpu_count()):
            raise InputError(f"{store.path} was begun for a GPU, and there is none here. Move, or start a new store.")
        if device == "cpu" and device_kind(self.device) == "auto" and gpu_count():
            log.warning(
                "There is a GPU, but %s was planned for the CPU. Plan again with --device cuda --overwrite.", store.path
            )
        return replace(self, asked_backend=cast(BackendName, manifest.backend), device=device)

    def check_fits(self, store: StoreFolder) -> None:
        """Loads the back end, which may turn out to be another than was asked for."""
        if self.backend.name != (planned := store.manifest.backend):
            raise InputError(
                f"{store.path} was begun on the {planned} back end. Give --backend {planned}, or --overwrite."
            )

    @property
    def backend(self) -> Backend:
        return self.choice.backend

    def load(self) -> None:
        """Load the back end now, if it is to run here."""
        _ = self.plan

    @functools.cached_property
    def columns(self) -> dict[str, int]:
        """The width of each vector column."""
        return self.model.card.widths(self.options)

    @property
    def vector_bytes(self) -> int:
        """The size of one row's vectors, if they are stored."""
        return sum(self.columns.values()) * np.dtype(self.options.dtype).itemsize


def make_extractor(
    model: Model,
    *,
    layers: Layers = "all",
    sites: Sites = "layer",
    ablate: Ablate = (),
    seed: int = 0,
    unit: Unit = "word",
    spans: str | None = None,
    pool: Pool = "mean",
    special: Special = "drop",
    word_rule: WordRule = "punctuation",
    long: Long = "window",
    max_length: int | None = None,
    precision: Precision = "fast",
    dtype: DType | None = None,
    no_vectors: bool = False,
    device: Device = "cpu",
    backend: BackendName = "auto",
    threads: int | None = None,
    elsewhere: bool = False,
) -> Extractor:
    check_choice("backend", backend, BackendName)
    check_positive("threads", threads)
    check_positive("max-length", max_length)
    shortest = 1 + (0 if special == "none" else model.tokenizer.special_count(paired=False))
    longest = model.body.max_length
    if max_length is not None and not shortest <= max_length <= longest:
        raise InputError(
            f"--max-length cannot be {max_length}. It counts special tokens: for {model.card.name}, "
            f"choose from {shortest} to {longest}."
        )
    if pool == "cls" and not model.tokenizer.lead:
        raise InputError(f"{model.card.name} puts no special token before the text. Choose a --pool other than cls.")
    chosen, own_sites = parse_layers(layers, model.card.depth), parse_sites(sites)
    if chosen == (0,) and own_sites[0] == "layer" and own_sites[1:]:
        log.warning("Layer 0 has no block, so --sites %s adds nothing.", ",".join(own_sites[1:]))
        own_sites = own_sites[:1]
    ablations = parse_ablations([*parse_ablations(ablate), *model.ablated])
    options = Options(
        layers=chosen if "layer" in own_sites else tuple(filter(None, chosen)),
        sites=own_sites,
        ablate=ablations,
        seed=operator.index(seed) if set(ablations) & set(SEEDED) else 0,
        unit=unit,
        pool=pool,
        special=special,
        word_rule=word_rule,
        long=long,
        max_length=operator.index(max_length or longest),
        precision=precision,
        dtype=dtype or ("float32" if precision == "exact" else "float16"),
        no_vectors=bool(no_vectors),
        spans=spans,
    )
    lent = isinstance(model.body, TorchModule) and model.body.lent  # its hooks expect one batch at a time
    return Extractor(model, options, backend, 1 if lent else threads or usable_threads(), device, elsewhere)
