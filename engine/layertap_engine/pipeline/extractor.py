"""A model with its options settled, and the back end that runs it."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from typing import Any, Self, cast

import msgspec
import numpy as np

from layertap_engine.backends.choose import Choice, Placement, able_backends, choose_backend
from layertap_engine.backends.gpu import likely_backend
from layertap_engine.backends.protocol import Backend
from layertap_engine.config.choices import Format
from layertap_engine.config.flags import ExtractorFlags
from layertap_engine.config.options import Options, Reading
from layertap_engine.models.ablated import ablated
from layertap_engine.models.loading.load import check_vocabulary, load_model
from layertap_engine.models.loading.recipe import SentenceRecipe, read_recipe
from layertap_engine.models.model import Model, ModelCard
from layertap_engine.models.network import Head
from layertap_engine.store.manifest import Manifest, Request
from layertap_engine.system.errors import log
from layertap_engine.system.gpus import device_kind, gpu_name, parse_device
from layertap_engine.system.hardware import processor_name, usable_threads
from layertap_engine.tokenize.scoring import token_classes
from layertap_engine.tokenize.tokenizer import Tokenizer
from .layout import Cutter, CutterPool
from .settle import recipe_asked, settle_options, tokenizer_for

MOST_LANES = 8
CHUNK_BYTES, GPU_CHUNK_BYTES = 48 << 20, 384 << 20


@dataclass(frozen=True)
class Extractor:
    model: Model
    options: Options
    placement: Placement
    _recipe: SentenceRecipe | None = field(default=None, compare=False)
    """If it has been read already. Reading it again would ask the hub again."""
    _warned: set[str] = field(default_factory=set, compare=False)

    def __post_init__(self) -> None:
        able_backends(self.running, self.options, self.placement)
        if device_kind(self.placement.device) == "cuda" and not self.placement.remote:
            parse_device(self.placement.device)

    @classmethod
    def of(
        cls, flags: ExtractorFlags, model: Model | None = None, *, planned: Manifest | None = None, remote: bool = False
    ) -> Self:
        """What no flag sets is as in the store that is `planned`, so that its new rows are made like its old ones."""
        model = model or load_model(
            flags.model, flags.revision, flags.tokenizer, as_module=flags.backend == "transformers"
        )
        threads = 1 if model.live_device else flags.threads or usable_threads()
        options = settle_options(model, flags, recipe := recipe_asked(model, flags))
        if planned and planned.model.matches(model.card) and planned.options.flags == options.flags:
            options = msgspec.structs.replace(options, **planned.options.derived)
        return cls(model, options, Placement(flags.backend, flags.device, threads, remote), recipe)

    @cached_property
    def running(self) -> Model:
        """The model as it runs, with its ablations."""
        return ablated(self.model, self.options.ablate, self.options.seed)

    @cached_property
    def choice(self) -> Choice:
        """Made on first use, so that bad input fails before the wait."""
        return choose_backend(self.running, self.options, self.placement)

    @cached_property
    def scorer(self) -> Backend:
        """Beside the other, and of its kind. It has the model's head, and a guard that measures the scores."""
        model, gpus = self.running, self.choice.gpus
        head = cast(Head, model.head)
        head = replace(head, classes=token_classes(self.tokenizer, sum(w.outputs for w in head.slices)))
        placement = replace(
            self.placement, backend=self.backend.name, device=f"cuda:{gpus[0]}" if gpus else "cpu", mix=None
        )
        scoring = replace(model, weights=replace(model.network, head=head))
        return choose_backend(scoring, self.options.for_scoring(model.card.depth), placement).backend

    @cached_property
    def recipe(self) -> SentenceRecipe | None:
        return (self._recipe or read_recipe(self.model)) if self.options.recipe else None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's, as the options have it."""
        tokenizer = tokenizer_for(self.model, self.options, self.recipe)
        if self.options.control_tokens == "feed":
            check_vocabulary(self.model.card.name, tokenizer, self.model.vocabulary)
        return tokenizer

    @cached_property
    def card(self) -> ModelCard:
        card = self.model.card
        if not self.recipe:
            return card
        digest = hashlib.sha256(f"{card.hash} {self.recipe.hash}".encode()).hexdigest()
        return msgspec.structs.replace(card, hash=digest, hash_without_recipe=card.hash, recipe_width=self.recipe.width)

    @property
    def start_token(self) -> str | None:
        """What a causal model reads before each record, by the tokenizer's template or by the options."""
        is_fed = self.options.causal and self.options.special != "none"
        return "".join(self.tokenizer.lead) or None if is_fed else None

    def warn_once(self, message: str, *values: object) -> None:
        """An `Encoder` reads many corpora."""
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, *values)

    @property
    def backend(self) -> Backend:
        return self.choice.backend

    def load(self) -> dict[str, Any]:
        """Load the back end, if it is to run here. Returns what a manifest says of it."""
        if self.placement.remote and device_kind(self.placement.device) == "cuda":
            name = likely_backend(able_backends(self.model, self.options, self.placement))
            return {"backend": name, "device": "cuda", "error": None}
        if self.options.score:
            _ = self.scorer
        device = "cuda" if self.choice.gpus or self.model.live_device == "cuda" else "cpu"
        return {"backend": self.backend.name, "device": device, "error": self.choice.error, "mix": self.choice.mix}

    @cached_property
    def hardware(self) -> dict[str, object]:
        """For a part's marker."""
        gpu = {"gpu": gpu_name(gpus[0]), "error": self.choice.error} if (gpus := self.choice.gpus) else {}
        return {"processor": processor_name(), "layertap": version("layertap"), **gpu}

    @property
    def threads(self) -> int:
        return self.placement.threads

    @property
    def lanes(self) -> int:
        """How many parts are tokenized and written at once. On a CPU the model needs most of the cores."""
        return max(1, min(MOST_LANES, self.threads if self.choice.gpus else self.threads // 4))

    @cached_property
    def cutter(self) -> Cutter:
        # Without vectors, nothing of that size leaves a GPU.
        size = GPU_CHUNK_BYTES * (4 if self.options.no_vectors else 1) if self.choice.gpus else CHUNK_BYTES
        rows, backend = max(1, size // self.vector_bytes), self.backend
        return Cutter(self.tokenizer, self.options, rows, backend.batch_tokens, backend.least_tokens)

    @cached_property
    def cutter_pool(self) -> CutterPool:
        return CutterPool(self.cutter, self.lanes)

    @cached_property
    def columns(self) -> dict[str, int]:
        """The width of each vector column."""
        return self.card.widths(self.options)

    @property
    def vector_bytes(self) -> int:
        """The size of one row's vectors, if they are stored."""
        return sum(self.columns.values()) * np.dtype(self.options.dtype).itemsize

    def request(self, reading: Reading, file_format: Format = "arrow") -> Request:
        """Its inputs are filled in once they have been read."""
        return Request(model=self.card, options=self.options, file_format=file_format, inputs=(), reading=reading)
