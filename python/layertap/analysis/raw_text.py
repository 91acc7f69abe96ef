"""Read the text that a study is given outside a store: a whole corpus, or the one sentence of `--sentence`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import msgspec

from layertap.views.view import View
from layertap_engine.backends.choose import Placement
from layertap_engine.config.choices import Inputs, Match, PathLike
from layertap_engine.config.flags import CorpusFlags
from layertap_engine.config.options import Reading
from layertap_engine.corpus.corpus import Skipped, corpus_in_memory, open_corpus
from layertap_engine.corpus.filters import word_key
from layertap_engine.corpus.readers.columns import Columns
from layertap_engine.corpus.record import Record
from layertap_engine.pipeline.extractor import reload_extractor
from layertap_engine.pipeline.resume import check_chat_template
from layertap_engine.pipeline.run import run_in_memory
from layertap_engine.system.errors import InputError, log


@contextmanager
def open_records(inputs: Inputs, flags: CorpusFlags) -> Iterator[Callable[[], Iterator[Record]]]:
    """Open a corpus, and yield a function that reads its records from the start each time it is called.

    Skipped records are reported once, after the first complete pass.
    """
    has_been_read = False

    def read_records() -> Iterator[Record]:
        nonlocal has_been_read
        skipped: list[Skipped] = []
        records = map(_plain_text, corpus.records(skipped.append if flags.on_error == "skip" else None))
        first = next(records, None)
        if first is None:
            raise InputError(f"No record can be read. {skipped[0].reason}")
        yield first
        yield from records
        if skipped and not has_been_read:
            log.warning("Skipped %d bad records. The first: %s", len(skipped), skipped[0].reason)
        has_been_read = True

    with open_corpus(inputs, flags) as corpus:
        yield read_records


def _plain_text(record: Record) -> Record:
    if record.turns:
        raise InputError(
            f"{record.source or 'The corpus'} has conversations, which only extract reads. Give plain texts here."
        )
    return record


def encode_word(
    view: View, sentence: str, forms: Sequence[str], match: Match, model: PathLike | None
) -> tuple[View, int]:
    """Run a new sentence through a store's model, in the same way as the store's own sentences.

    Returns a store of the sentence, in memory, and the first of its rows that is one of the word's `forms`.
    """
    is_chat = bool(view.contents.manifest.chat_template)  # the sentence is then a user's message
    options = msgspec.structs.replace(view.options.without_scores(), chat=is_chat)
    if options.spans:  # the new sentence has no spans
        options = msgspec.structs.replace(options, unit="word", spans=None)
    extractor = reload_extractor(view.contents.manifest, options, Placement(), model, "--sentence")
    check_chat_template(view.contents.manifest, extractor)
    query = View(run_in_memory(extractor, corpus_in_memory([sentence], Columns()), Reading()))

    keys = {word_key(form, match) for form in forms}
    texts = query.table(["text"])["text"].to_pylist()
    rows = [row for row, text in enumerate(texts) if word_key(text, match) in keys and query.valid[row]]
    if not rows:
        raise InputError(
            f'--sentence does not hold "{forms[0]}" as a {options.unit} by itself, or it was truncated. Put it in.'
        )
    if len(rows) > 1:
        log.warning("--sentence holds the word %d times. This is about the first.", len(rows))
    return query, rows[0]
