"""The class `layertap.Encoder`, which runs a model over texts in memory."""

from collections.abc import Iterable
from dataclasses import field
from typing import Any

from layertap.stores.store import Store
from layertap.views.view import View
from layertap_engine.config.choices import DEFAULT_MODEL, Names
from layertap_engine.config.declare import method_takes
from layertap_engine.config.flags import ExtractorFlags, HardwareFlags, ModelFlag, ModelFlags, RowFlags, TokenFlags
from layertap_engine.config.options import Reading
from layertap_engine.corpus.corpus import corpus_in_memory
from layertap_engine.corpus.readers.columns import Columns, grouping
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.pipeline.run import run_in_memory


class EncoderFlags(ModelFlags, RowFlags, TokenFlags, HardwareFlags):
    model: ModelFlag = field(default=DEFAULT_MODEL, kw_only=False)


class Encoder:
    """Keeps a model loaded, and turns texts into stores in memory."""

    @method_takes(EncoderFlags)
    def __init__(self, flags: EncoderFlags) -> None:
        """Load the model. The keywords mean what they do for `extract`."""
        self._extractor = Extractor.of(ExtractorFlags.of(flags))
        self._extractor.load()

    def encode(
        self,
        texts: str | Iterable[Any],
        *,
        text_column: str | None = None,
        pair_column: str | None = None,
        group_by: Names | None = None,
    ) -> Store:
        """Return a store in memory that has one record for each of the `texts`.

        Each text is a string, a list of words, a list of messages, or a row of a table.
        `text_column`, `pair_column` and `group_by` say how a table's rows are read, as they do for `extract`.
        """
        columns = Columns(text_column, pair_column, group_by=grouping(group_by))
        reading = Reading(text_column, pair_column, seed=self._extractor.options.seed, group_by=columns.group_by or ())
        corpus = corpus_in_memory([texts] if isinstance(texts, str) else texts, columns)
        return Store(View(run_in_memory(self._extractor, corpus, reading)))
