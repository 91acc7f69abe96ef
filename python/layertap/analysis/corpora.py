"""Read a corpus for a study that makes no store of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from layertap_engine.config.choices import Inputs
from layertap_engine.config.flags import CorpusFlags
from layertap_engine.corpus.corpus import Skipped, open_corpus
from layertap_engine.corpus.record import Record
from layertap_engine.system.errors import InputError, log


@contextmanager
def open_records(inputs: Inputs, flags: CorpusFlags) -> Iterator[Callable[[], Iterator[Record]]]:
    """Yields a function, which reads the records from the start at each call."""
    warned = False

    def records() -> Iterator[Record]:
        nonlocal warned
        skipped: list[Skipped] = []
        readable = corpus.records(skipped.append if flags.on_error == "skip" else None)
        if (first := next(readable, None)) is None:
            raise InputError(f"No record can be read. {skipped[0].reason}")
        yield first
        yield from readable
        if skipped and not warned:
            log.warning("Skipped %d bad records. The first: %s", len(skipped), skipped[0].reason)
        warned = True

    with open_corpus(inputs, flags) as corpus:
        yield records
