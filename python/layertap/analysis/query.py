"""Run a new sentence through a store's model, as the store's own sentences were."""

from collections.abc import Sequence

import msgspec

from layertap.views.view import View
from layertap_engine.backends.choose import Placement
from layertap_engine.config.choices import Match, PathLike
from layertap_engine.config.options import Reading
from layertap_engine.corpus.corpus import corpus_in_memory
from layertap_engine.corpus.filters import word_key
from layertap_engine.corpus.readers.columns import Columns
from layertap_engine.pipeline.reload import reload_extractor
from layertap_engine.pipeline.run import run_in_memory
from layertap_engine.system.errors import InputError, log


def encode_word(
    view: View, sentence: str, forms: Sequence[str], match: Match, model: PathLike | None
) -> tuple[View, int]:
    """A store of the sentence, and its first row that is one of the word's `forms`."""
    options = view.options
    options = msgspec.structs.replace(options, unit="word", spans=None) if options.spans else options
    options = msgspec.structs.replace(options, score=None, boundary="none")
    extractor = reload_extractor(view.contents.manifest, options, Placement(), model, "--sentence")
    query = View(run_in_memory(extractor, corpus_in_memory([sentence], Columns()), Reading()))
    keys, texts = {word_key(form, match) for form in forms}, query.table(["text"])["text"].to_pylist()
    rows = [row for row, text in enumerate(texts) if word_key(text, match) in keys and query.valid[row]]
    if not rows:
        raise InputError(
            f'--sentence does not hold "{forms[0]}" as a {options.unit} by itself, or it was truncated. Put it in.'
        )
    if len(rows) > 1:
        log.warning("--sentence holds the word %d times. This is about the first.", len(rows))
    return query, rows[0]
