"""`layertap.Encoder`."""

from collections.abc import Iterable
from typing import Any

from layertap.store import Store
from layertap.view import View
from layertap_engine.ablations import Ablate
from layertap_engine.corpus.corpus import corpus_in_memory
from layertap_engine.corpus.fields import Columns
from layertap_engine.corpus.paths import PathLike
from layertap_engine.models.model import load_model
from layertap_engine.options import (
    DEFAULT_MODEL,
    BackendName,
    Device,
    DType,
    Layers,
    Long,
    Pool,
    Precision,
    Reading,
    Special,
    Unit,
    WordRule,
)
from layertap_engine.pipeline.extractor import make_extractor
from layertap_engine.pipeline.run import run_in_memory
from layertap_engine.taps import Sites


class Encoder:
    """A model that stays loaded, for texts in memory. The keywords mean what they do for `extract`."""

    def __init__(
        self,
        model: PathLike | Any = DEFAULT_MODEL,
        *,
        tokenizer: Any = None,
        revision: str | None = None,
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
        device: Device = "auto",
        backend: BackendName = "auto",
        threads: int | None = None,
    ) -> None:
        self._extractor = make_extractor(
            load_model(model, revision, tokenizer, as_module=backend == "transformers"),
            layers=layers,
            sites=sites,
            ablate=ablate,
            seed=seed,
            unit=unit,
            spans=spans,
            pool=pool,
            special=special,
            word_rule=word_rule,
            long=long,
            max_length=max_length,
            precision=precision,
            dtype=dtype,
            device=device,
            backend=backend,
            threads=threads,
        )
        self._extractor.load()

    def encode(
        self, texts: str | Iterable[Any], *, text_column: str | None = None, pair_column: str | None = None
    ) -> Store:
        """A store in memory, with one record for each item: a string, a list of words, or a row of a table."""
        reading = Reading(text_column, pair_column, seed=self._extractor.options.seed)
        corpus = corpus_in_memory([texts] if isinstance(texts, str) else texts, Columns(text_column, pair_column))
        return Store(View(run_in_memory(self._extractor, corpus, reading)))
