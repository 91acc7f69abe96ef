"""A model with its options settled, and the back end that runs it."""

import functools
import operator
from dataclasses import dataclass

import numpy as np

from layertap_engine.backends.backend import Backend
from layertap_engine.backends.choose import Choice, check_backend, choose_backend
from layertap_engine.errors import InputError
from layertap_engine.hardware import usable_threads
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
    layer_name,
    parse_layers,
)


@dataclass(frozen=True)
class Extractor:
    model: Model
    options: Options
    asked_backend: BackendName
    threads: int

    def __post_init__(self) -> None:
        check_backend(self.asked_backend, self.model, self.options)

    @functools.cached_property
    def choice(self) -> Choice:
        """Made on first use, so that bad input fails before the wait."""
        return choose_backend(self.model, self.options, self.asked_backend, self.threads)

    @property
    def backend(self) -> Backend:
        return self.choice.backend

    def load(self) -> None:
        """Load the back end now."""
        _ = self.choice

    @property
    def columns(self) -> list[str]:
        return [layer_name(layer) for layer in self.options.layers]

    @property
    def width(self) -> int:
        return self.options.row_width(self.model.card.width)

    @property
    def vector_bytes(self) -> int:
        """The size of one row's vectors, if they are stored."""
        return len(self.options.layers) * self.width * np.dtype(self.options.dtype).itemsize


def make_extractor(
    model: Model,
    *,
    layers: Layers,
    unit: Unit,
    spans: str | None,
    pool: Pool,
    special: Special,
    word_rule: WordRule,
    long: Long,
    max_length: int | None,
    precision: Precision,
    dtype: DType | None,
    no_vectors: bool,
    device: Device,
    backend: BackendName,
    threads: int | None,
) -> Extractor:
    check_choice("device", device, Device)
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
    options = Options(
        layers=parse_layers(layers, model.card.depth),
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
    return Extractor(model, options, backend, 1 if lent else threads or usable_threads())
