"""Read one stretch of a corpus: filter it, and count its rows. It needs no model, so other processes can do it."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from layertap_engine.config.options import Options, Reading
from layertap_engine.corpus.block import block_of, groups_of, kept_words, text_columns, word_counts, word_spans
from layertap_engine.corpus.corpus import Skipped, Tally, read_records
from layertap_engine.corpus.filters import Filter
from layertap_engine.corpus.inputs import FileInput
from layertap_engine.corpus.record import Multiword
from layertap_engine.corpus.spacing import as_written, multiwords_of
from layertap_engine.corpus.spans import SpanFinder
from layertap_engine.corpus.stretches import Stretch
from layertap_engine.corpus.strings import utf8_of
from layertap_engine.corpus.tidy import read_tidy
from layertap_engine.corpus.words import KeepingWhole, Rule
from layertap_engine.system.errors import LayertapError, log
from layertap_engine.tokenize.rows import count_rows, tokens_for_planning
from layertap_engine.tokenize.tokenizer import Tokenizer
from layertap_engine.tokenize.tokens import Tokens
from layertap_engine.tokenize.units import tokens_with_rows
from layertap_kernels.arrays import Ints


class Scanned(NamedTuple):
    records: pa.RecordBatch
    """Numbered from the stretch's first. They are cut into blocks late, since each step costs the same for few."""
    block_starts: list[int]
    rows: Ints
    """Of each record."""
    identity: dict[str, Any]
    """What those rows stand for, as arrays to hash."""


class Ended(NamedTuple):
    tally: Tally
    findings: tuple[Counter[str], dict[str, str]] = Counter(), {}
    """The filter's."""


Event = Scanned | list[Skipped] | Ended | LayertapError | str
"""A string is a warning. An error is an event too, so that it comes out in corpus order wherever it was met."""


@dataclass(frozen=True)
class Scanner:
    tokenizer: Tokenizer
    options: Options
    reading: Reading

    @property
    def rule(self) -> Rule:
        rule = self.options.word_rule
        return KeepingWhole(self.tokenizer.typed.all) if rule == "punctuation" else rule

    def quickly(self, stretch: Stretch) -> list[Event] | None:
        """Mostly without the GIL, or not at all."""
        piece, rule = stretch[0], self.rule
        if not isinstance(piece, FileInput) or self.options.spans or not Filter(self.reading, rule).is_idle:
            return None
        if not (tidy := read_tidy(piece, rule)):
            return None
        ended = Ended(Tally(Counter({piece.name: len(tidy.records)}), tidy.blank_lines))
        try:
            return (
                [self._scan(tidy.records, tidy.block_starts, tidy.multiwords), ended] if len(tidy.records) else [ended]
            )
        except LayertapError as error:
            return [error]

    def slowly(self, stretch: Stretch) -> Iterator[Event]:
        try:
            yield from self._by_record(stretch)
        except LayertapError as error:
            yield error

    def elsewhere(self, stretch: Stretch) -> Iterator[Event]:
        """In a process whose log nobody sees."""
        log.addHandler(notices := _Notices())
        log.propagate = False
        try:
            for event in self.quickly(stretch) or self.slowly(stretch):
                yield from _drained(notices.messages)
                yield event
        finally:
            log.removeHandler(notices)

    def _by_record(self, stretch: Stretch) -> Iterator[Event]:
        rule, tally, skipped = self.rule, Tally(), list[Skipped]()
        spans, keep = SpanFinder(self.options.spans, rule) if self.options.spans else None, Filter(self.reading, rule)
        records = read_records(stretch, tally, skipped.append if self.reading.on_error == "skip" else None, spans)
        for group in groups_of(keep.apply(records)):
            yield _drained(skipped)
            yield self._scan(block := block_of(group, rule), [0], multiwords_of(group, block))
        yield skipped
        yield Ended(tally, keep.findings)

    def _scan(self, block: pa.RecordBatch, block_starts: list[int], multiwords: Iterable[Multiword]) -> Scanned:
        """Words, spans and sentences stand for the same things however they are spaced, so spacing is not hashed."""
        fed = as_written(block, multiwords) if self.options.spacing == "written" else block
        tokens = tokens_for_planning(fed, self.tokenizer, self.options)
        rows = count_rows(fed, tokens, self.tokenizer, self.options)
        return Scanned(fed, block_starts, rows, self._identity(block, tokens, rows))

    def _identity(self, block: pa.RecordBatch, tokens: Tokens | None, rows: Ints) -> dict[str, Any]:
        options, numbers, texts = self.options, {"rows": rows}, {}
        for segment, column in enumerate(text_columns(block)):
            texts[f"text {segment}"], offsets = utf8_of(column)
            numbers[f"length {segment}"] = np.diff(offsets)
        name = "span_rows" if options.unit == "span" else "words"
        if options.unit != "sentence" and (kept := kept_words(block, name)) is not None:
            numbers["kept"] = kept.astype(np.int64)
        if options.unit in ("word", "span"):
            numbers["words"] = word_counts(block, name)
            numbers["start"], numbers["end"], segments = word_spans(block, name)
            numbers |= {"segment": segments} if options.unit == "span" else {}
        elif tokens is not None:
            chosen = tokens_with_rows(tokens, options)
            numbers |= {"id": tokens.ids[chosen], "start": tokens.starts[chosen], "end": tokens.ends[chosen]}
        return texts | {name: np.ascontiguousarray(values, "<i8") for name, values in numbers.items()}


class _Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def _drained(items: list[Any]) -> list[Any]:
    taken, items[:] = items[:], []
    return taken
