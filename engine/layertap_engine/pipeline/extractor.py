"""The `Extractor`: a model with its settled options, and the back end that runs it."""

import hashlib
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import msgspec
import numpy as np

from layertap_engine.backends.choose import Placement, able_backends, choose_backend, likely_backend
from layertap_engine.backends.protocol import Backend, Choice
from layertap_engine.backends.value_range import may_outgrow_float16, outgrows_float16
from layertap_engine.config.choices import TEMPLATE, Format, PathLike
from layertap_engine.config.flags import ExtractorFlags
from layertap_engine.config.options import Options, Reading
from layertap_engine.models.ablated import ablated
from layertap_engine.models.loading.load import check_vocabulary, load_model
from layertap_engine.models.loading.recipe import SentenceRecipe, read_recipe
from layertap_engine.models.model import Model, ModelCard
from layertap_engine.store.manifest import Manifest, Request, layertap_version
from layertap_engine.system.cpus import processor_name, usable_threads
from layertap_engine.system.errors import InputError, log
from layertap_engine.system.gpus import device_kind, gpu_name, parse_device
from layertap_engine.tokenize.scoring import token_classes
from layertap_engine.tokenize.tokenizer import Tokenizer
from .batching import Batcher
from .precompile import Compilation, compile_later_kernels, compile_products, compiling_ahead
from .processes import ProcessPool
from .settle import recipe_to_follow, settle_options, tokenizer_for

MAX_PARTS_AT_ONCE = 8
CHUNK_BYTES = 48 << 20
"""The size of a chunk's vectors is at most this on a CPU."""
GPU_CHUNK_BYTES = 384 << 20
LONG_INPUT_BYTES = 1 << 30
"""A chunk may grow to this size to hold all of one long input, which would otherwise run once for each chunk."""


@dataclass(frozen=True)
class Extractor:
    """Everything that is needed to turn records into rows. Whatever is slow to make is made on first use."""

    model: Model
    options: Options
    placement: Placement
    _recipe: SentenceRecipe | None = field(default=None, compare=False)
    """The model's recipe, if it has been read already. Reading it again would ask the hub again."""
    is_start_token_named: bool = field(default=False, compare=False)
    """Whether the flags name a start token. The options do not tell that from the model's default."""
    _warned: set[str] = field(default_factory=set, compare=False)

    def __post_init__(self) -> None:
        """Refuse at once a back end or a device that could never run this."""
        able_backends(self.running, self.options, self.placement)
        if device_kind(self.placement.device) == "cuda" and not self.placement.remote:
            parse_device(self.placement.device)

    @classmethod
    def of(cls, flags: ExtractorFlags, model: Model | None = None, *, remote: bool = False) -> Self:
        """Load the model unless it is given, and settle the flags for it. If `remote`, other machines will run it."""
        model = model or load_model(
            flags.model, flags.revision, flags.tokenizer, as_module=flags.backend == "transformers"
        )
        threads = 1 if model.live_device else flags.threads or usable_threads()
        recipe = recipe_to_follow(model, flags)
        options = settle_options(model, flags, recipe)
        placement = Placement(flags.backend, flags.device, threads, remote)
        extractor = cls(model, options, placement, recipe, flags.start_token not in (None, TEMPLATE))
        return extractor if flags.dtype else extractor._with_room_for_values()

    def _with_room_for_values(self) -> Self:
        """Store float32, if a sample shows that the vectors would outgrow float16."""
        if not may_outgrow_float16(self.running, self.options):
            return self
        with self._compiling_ahead(compile_products):
            is_too_large = outgrows_float16(self.running, self.options)
        return replace(self, options=msgspec.structs.replace(self.options, dtype="float32")) if is_too_large else self

    def _compiling_ahead(self, task: Compilation) -> AbstractContextManager[None]:
        is_native = able_backends(self.running, self.options, self.placement)[0] == "native"
        return compiling_ahead(task) if is_native and self.threads > 1 else nullcontext()

    @cached_property
    def running(self) -> Model:
        """The model as it runs, with its ablations applied."""
        return ablated(self.model, self.options)

    @cached_property
    def choice(self) -> Choice:
        """The back end and its device. Loading it takes time, so it is put off until the input has proved good."""
        with self._compiling_ahead(compile_later_kernels):
            return choose_backend(self.running, self.options, self.placement)

    @property
    def backend(self) -> Backend:
        return self.choice.backend

    @cached_property
    def scorer(self) -> Backend:
        """A second back end of the same kind, for `--score`. It runs the model's head, and its guard checks scores."""
        model, gpus = self.running, self.choice.gpus
        if model.head:
            classes = token_classes(self.tokenizer, sum(w.outputs for w in model.head.slices))
            head = replace(model.head, classes=classes, predicts=self.options.lens)
            model = replace(model, weights=replace(model.network, head=head))
        placement = replace(self.placement, backend=self.backend.name, device=f"cuda:{gpus[0]}" if gpus else "cpu")
        return choose_backend(model, self.options.for_scoring(model.card.depth), placement).backend

    @cached_property
    def recipe(self) -> SentenceRecipe | None:
        """The model's sentence-transformers recipe, if the options follow it."""
        if not self.options.recipe:
            return None
        return self._recipe or read_recipe(self.model)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, set up to feed text as the options say."""
        tokenizer = tokenizer_for(self.model, self.options, self.recipe)
        if self.options.control_tokens == "feed":
            check_vocabulary(self.model.card.name, tokenizer, self.model.vocabulary)
        return tokenizer

    @cached_property
    def card(self) -> ModelCard:
        """The model's card as a store records it. Its hash covers the recipe too, if one is followed."""
        card = self.model.card
        if not self.recipe:
            return card
        digest = hashlib.sha256(f"{card.hash} {self.recipe.hash}".encode()).hexdigest()
        return msgspec.structs.replace(card, hash=digest, hash_without_recipe=card.hash, recipe_width=self.recipe.width)

    @property
    def start_token(self) -> str | None:
        """The token that a causal model reads before each record, whether the tokenizer or the options add it."""
        if not self.options.causal or self.options.special == "none":
            return None
        return "".join(self.tokenizer.lead) or None

    def warn_once(self, message: str, *values: object) -> None:
        """Log a warning only the first time. An `Encoder` reads many corpora, and would otherwise repeat it."""
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, *values)

    def load(self) -> dict[str, Any]:
        """Load the back end, unless only other machines' GPUs will run it. Returns the manifest's fields about it."""
        if self.placement.remote and device_kind(self.placement.device) == "cuda":
            name = likely_backend(able_backends(self.model, self.options, self.placement))
            return {"backend": name, "device": "cuda", "error": None}
        if self.options.score:
            _ = self.scorer
        device = "cuda" if self.choice.gpus or self.model.live_device == "cuda" else "cpu"
        measured = {"error": self.choice.error, "mix": self.choice.mix, "recomputed": self.choice.recomputed}
        return {"backend": self.backend.name, "device": device} | measured

    @cached_property
    def hardware(self) -> dict[str, object]:
        """What each part's marker records about the machine that computed it."""
        hardware: dict[str, object] = {"processor": processor_name(), "layertap": layertap_version()}
        if self.choice.gpus:
            hardware |= {"gpu": gpu_name(self.choice.gpus[0]), "error": self.choice.error}
        return hardware

    @property
    def threads(self) -> int:
        return self.placement.threads

    @property
    def parts_at_once(self) -> int:
        """How many parts are tokenized and written at once. On a CPU, the model needs most of the cores."""
        spare_threads = self.threads if self.choice.gpus else self.threads // 4
        return max(1, min(MAX_PARTS_AT_ONCE, spare_threads))

    @cached_property
    def batcher(self) -> Batcher:
        chunk_bytes = CHUNK_BYTES
        if self.choice.gpus:  # with --no-vectors, the vectors never leave the GPU, so a chunk may be larger
            chunk_bytes = 4 * GPU_CHUNK_BYTES if self.options.no_vectors else GPU_CHUNK_BYTES
        chunk_rows = max(1, chunk_bytes // self.vector_bytes)
        most_rows = max(chunk_rows, LONG_INPUT_BYTES // self.vector_bytes)
        batch_sizes = self.backend.batch_tokens, self.backend.least_tokens
        return Batcher(self.tokenizer, self.options, chunk_rows, most_rows, *batch_sizes)

    @cached_property
    def batcher_processes(self) -> ProcessPool[Batcher]:
        """Processes that tokenize for a GPU. They are kept between runs, and end when idle or with the extractor."""
        return ProcessPool(self.batcher, self.parts_at_once)

    @cached_property
    def columns(self) -> dict[str, int]:
        """The width of each vector column."""
        return self.card.widths(self.options)

    @property
    def vector_bytes(self) -> int:
        """The size that one row's vectors have when they are stored."""
        return sum(self.columns.values()) * np.dtype(self.options.dtype).itemsize

    def request(self, reading: Reading, file_format: Format = "arrow") -> Request:
        """Describe the store that this extractor would make. The inputs are filled in once they have been read."""
        return Request(model=self.card, options=self.options, file_format=file_format, inputs=(), reading=reading)


def reload_model(manifest: Manifest, folder: PathLike | None, flag: str) -> Model:
    """Load the model that made a store, from `folder` or else from where it was then.

    Error messages name `flag` as the feature that needs the model.
    """
    card = manifest.model
    if card.name.startswith("<"):
        raise InputError(f"{flag} needs the store's model, which was a live module and cannot be loaded again.")
    name, revision = (folder, None) if folder else (card.name, card.revision)
    try:
        model = load_model(name, revision, as_module=manifest.backend == "transformers")
    except InputError as error:
        raise InputError(
            f"{flag} needs the store's model. If it has moved, give its folder with --model. {error}"
        ) from error
    if not model.card.matches(card):
        raise InputError(f"{model.card.name} is not the model that made the store. Give that one with --model.")
    return model


def reload_extractor(
    manifest: Manifest, options: Options, placement: Placement, folder: PathLike | None, flag: str
) -> Extractor:
    """Load a store's model, to run it with `options` that were derived from the store's own."""
    extractor = Extractor(reload_model(manifest, folder, flag), options, placement)
    if not extractor.card.matches(manifest.model):
        raise InputError(
            f"The recipe of {extractor.card.name} has changed since it made the store. Give the old one with --model."
        )
    return extractor
