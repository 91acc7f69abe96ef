"""Read a corpus for a study that makes no store of it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from layertap_engine.corpus.corpus import Inputs, Skipped, open_corpus
from layertap_engine.corpus.fields import Columns
from layertap_engine.corpus.record import Record
from layertap_engine.errors import InputError
from layertap_engine.options import InputFormat, OnError, Reading

log = logging.getLogger("layertap")


@dataclass(frozen=True)
class CorpusReader:
    """The keywords mean what they do for `extract`."""

    text_column: str | None
    pair_column: str | None
    input_format: InputFormat
    encoding: str | None
    on_error: OnError

    def __post_init__(self) -> None:
        Reading(self.text_column, self.pair_column, self.on_error)  # checks them

    @contextmanager
    def open(self, inputs: Inputs) -> Iterator[Callable[[], Iterator[Record]]]:
        """Yields a function, which reads the records from the start at each call."""
        columns, told = Columns(self.text_column, self.pair_column), False

        def records() -> Iterator[Record]:
            nonlocal told
            skipped: list[Skipped] = []
            readable = corpus.records(skipped.append if self.on_error == "skip" else None)
            if (first := next(readable, None)) is None:
                raise InputError(f"No record can be read. {skipped[0].reason}")
            yield first
            yield from readable
            if skipped and not told:
                log.warning("Skipped %d bad records. The first: %s", len(skipped), skipped[0].reason)
            told = True

        with open_corpus(inputs, self.input_format, self.encoding, columns) as corpus:
            yield records
