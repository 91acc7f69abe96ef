"""`layertap.Encoder`."""

from collections.abc import Iterable
from typing import Any

from layertap.stores.store import Store
from layertap.views.view import View
from layertap_engine.config.ablations import Ablate
from layertap_engine.config.choices import (
    BackendName,
    Boundary,
    ControlTokens,
    Device,
    DType,
    Long,
    Names,
    PathLike,
    Pool,
    Precision,
    RecipeName,
    Score,
    Spacing,
    Special,
    Unit,
    WordRule,
)
from layertap_engine.config.declare import takes
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.layers import Layers
from layertap_engine.config.options import Reading
from layertap_engine.config.taps import Sites
from layertap_engine.corpus.corpus import corpus_in_memory
from layertap_engine.corpus.readers.columns import Columns, grouping
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.pipeline.run import run_in_memory


class Encoder:
    """A model that stays loaded, for texts in memory."""

    @takes(ExtractFlags)
    def __init__(
        self,
        model: PathLike | Any = ExtractFlags.model,
        *,
        tokenizer: Any = None,
        revision: str | None = ExtractFlags.revision,
        layers: Layers = ExtractFlags.layers,
        sites: Sites = ExtractFlags.sites,
        ablate: Ablate = ExtractFlags.ablate,
        seed: int = ExtractFlags.seed,
        unit: Unit = ExtractFlags.unit,
        spans: str | None = ExtractFlags.spans,
        pool: Pool | None = ExtractFlags.pool,
        special: Special = ExtractFlags.special,
        start_token: str | None = ExtractFlags.start_token,
        recipe: RecipeName = ExtractFlags.recipe,
        prompt: str | None = ExtractFlags.prompt,
        mask: bool = ExtractFlags.mask,
        score: Score | None = ExtractFlags.score,
        boundary: Boundary = ExtractFlags.boundary,
        control_tokens: ControlTokens = ExtractFlags.control_tokens,
        spacing: Spacing = ExtractFlags.spacing,
        word_rule: WordRule = ExtractFlags.word_rule,
        long: Long = ExtractFlags.long,
        max_length: int | None = ExtractFlags.max_length,
        precision: Precision = ExtractFlags.precision,
        dtype: DType | None = ExtractFlags.dtype,
        device: Device = ExtractFlags.device,
        backend: BackendName = ExtractFlags.backend,
        threads: int | None = ExtractFlags.threads,
    ) -> None:
        """Loads the model. The keywords mean what they do for `extract`."""
        self._extractor = Extractor.of(ExtractFlags.of(locals()))
        self._extractor.load()

    def encode(
        self,
        texts: str | Iterable[Any],
        *,
        text_column: str | None = None,
        pair_column: str | None = None,
        group_by: Names | None = None,
    ) -> Store:
        """A store in memory, with a record for each of the `texts`: a string, a list of words, or a row of a table.

        `text_column`, `pair_column` and `group_by` say how a table's rows are read, as they do for `extract`.
        """
        columns = Columns(text_column, pair_column, group_by=grouping(group_by))
        reading = Reading(text_column, pair_column, seed=self._extractor.options.seed, group_by=columns.group_by or ())
        corpus = corpus_in_memory([texts] if isinstance(texts, str) else texts, columns)
        return Store(View(run_in_memory(self._extractor, corpus, reading)))
