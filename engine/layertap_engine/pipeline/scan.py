"""The first pass over a corpus: read it, filter it and count its rows, without running the model.

A `RawBlockReader` reads one raw block of the input at a time, and several may do so at once, in threads or in other
processes. The `CorpusScan` takes their results in corpus order. It numbers and hashes the records, and reports faults.
"""

import hashlib
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from layertap_engine.config.options import Options, Reading
from layertap_engine.corpus.block import (
    OWN_COLUMNS,
    TURNS,
    BlockSchema,
    Words,
    block_of,
    groups_of,
    has_turns,
    mixed_with_conversations,
    place_of,
    text_columns,
)
from layertap_engine.corpus.corpus import Corpus, Skipped, Tally, read_records
from layertap_engine.corpus.fast_path import parse_in_kernels
from layertap_engine.corpus.filters import Filter
from layertap_engine.corpus.inputs import FileInput
from layertap_engine.corpus.raw_blocks import RawBlock, in_memory, known_size, raw_blocks_of, size_of_raw_block
from layertap_engine.corpus.readers.conllu import MAX_COMMENT_COLUMNS, TOO_MANY_COMMENTS
from layertap_engine.corpus.record import Multiword
from layertap_engine.corpus.spacing import as_written, multiwords_of
from layertap_engine.corpus.spans import SpanFinder
from layertap_engine.corpus.values import utf8_of
from layertap_engine.corpus.words import ControlTokenRule, Rule
from layertap_engine.store.manifest import Manifest, Part, Request, layertap_version
from layertap_engine.system.cpus import map_ahead
from layertap_engine.system.errors import InputError, LayertapError, log
from layertap_engine.tokenize.chats import ChatRenderer, needs_conversations
from layertap_engine.tokenize.prompts import ChatTemplate
from layertap_engine.tokenize.rows import count_rows, tokens_for_planning, tokens_with_rows, words_for_planning
from layertap_engine.tokenize.tokenizer import Tokenizer
from layertap_engine.tokenize.tokens import Tokens
from layertap_kernels.arrays import Ints
from layertap_kernels.ragged import lengths_of
from .processes import Executor, ProcessPool, can_start_processes

if TYPE_CHECKING:  # a process that only reads starts sooner if it does not import the back ends
    from .extractor import Extractor

MIN_BYTES_FOR_PROCESSES = 4 << 20
"""A smaller corpus is read in less time than other processes take to start."""
_MAX_LOCAL_READERS = 16
_MAX_REMOTE_BYTES = 16 << 20
"""A larger raw block is not sent to another machine, since all its records would come back at once."""


class CountedRecords(NamedTuple):
    """Some records that passed the filters. A reader numbers them from the first record of their raw block."""

    records: pa.RecordBatch
    block_starts: list[int]
    """Where each block begins. They are cut apart late, since each step costs as much for few records as for many."""
    rows: Ints
    """How many rows each record will have."""
    to_hash: dict[str, Any]
    """The arrays that say what those rows stand for. They go into the manifest's `rows_hash`."""


class EndOfRawBlock(NamedTuple):
    tally: Tally
    filter_findings: tuple[Counter[str], dict[str, str]] = Counter(), {}


Event = CountedRecords | list[Skipped] | EndOfRawBlock | LayertapError | str
"""What a reader yields. A string is a warning. Errors are yielded too, so that they are raised in corpus order."""


@dataclass(frozen=True)
class RawBlockReader:
    """Reads a raw block, filters its records and counts their rows. Other processes can hold a copy."""

    tokenizer: Tokenizer
    options: Options
    reading: Reading

    @property
    def word_rule(self) -> Rule:
        rule = self.options.word_rule
        return ControlTokenRule(self.tokenizer.typed.all) if rule == "punctuation" else rule

    def read_fast(self, raw_block: RawBlock) -> list[Event] | None:
        """Parse the raw block in a kernel, mostly without the GIL. Returns None if it needs the general reader."""
        file, rule = raw_block[0], self.word_rule
        is_plain = not (self.options.spans or needs_conversations(self.options))
        if not (isinstance(file, FileInput) and is_plain and Filter(self.reading, rule).is_idle):
            return None
        parsed = parse_in_kernels(file, rule)
        if not parsed:
            return None
        end = EndOfRawBlock(Tally(Counter({file.name: len(parsed.records)}), parsed.blank_lines))
        if not len(parsed.records):
            return [end]
        try:
            return [self._count(parsed.records, parsed.block_starts, parsed.multiwords), end]
        except LayertapError as error:
            return [error]

    def read_by_record(self, raw_block: RawBlock) -> Iterator[Event]:
        """Read the raw block with the general reader of its format."""
        skipped: list[Skipped] = []
        on_skip = skipped.append if self.reading.on_error == "skip" else None
        try:
            rule, tally = self.word_rule, Tally()
            spans = SpanFinder(self.options.spans, rule) if self.options.spans else None
            record_filter = Filter(self.reading, rule)
            records = read_records(raw_block, tally, on_skip, spans, ChatRenderer(self.tokenizer, self.options))
            for group in groups_of(record_filter.apply(records)):
                yield _take_all(skipped)
                block = block_of(group, rule)
                yield self._count(block, [0], multiwords_of(group, block))
            yield skipped
            yield EndOfRawBlock(tally, record_filter.findings)
        except LayertapError as error:
            yield error

    def read_in_worker(self, raw_block: RawBlock) -> Iterator[Event]:
        """Read the raw block in another process. Nobody sees the log there, so warnings are yielded as events."""
        warnings = _WarningCollector()
        log.addHandler(warnings)
        log.propagate = False
        try:
            for event in self.read_fast(raw_block) or self.read_by_record(raw_block):
                yield from _take_all(warnings.messages)
                yield event
        finally:
            log.removeHandler(warnings)

    def _count(self, block: pa.RecordBatch, block_starts: list[int], multiwords: Iterable[Multiword]) -> CountedRecords:
        fed = as_written(block, multiwords) if self.options.spacing == "written" else block
        tokens = tokens_for_planning(fed, self.tokenizer, self.options)
        words = words_for_planning(fed, self.options)
        rows = count_rows(fed, words, tokens, self.tokenizer, self.options)
        # Words, spans and sentences stand for the same things however they are spaced, so `block` is hashed, not `fed`.
        if fed is not block:
            words = words_for_planning(block, self.options)
        return CountedRecords(fed, block_starts, rows, self._arrays_to_hash(block, words, tokens, rows))

    def _arrays_to_hash(
        self, block: pa.RecordBatch, words: Words | None, tokens: Tokens | None, rows: Ints
    ) -> dict[str, Any]:
        """Return what identifies a block's rows. The keys are hashed too, so they must never change."""
        texts, numbers = {}, {"rows": rows}
        for segment, column in enumerate(text_columns(block)):
            texts[f"text {segment}"], offsets = utf8_of(column)
            numbers[f"length {segment}"] = lengths_of(offsets)
        if words and words.kept is not None:
            numbers["kept"] = words.kept.astype(np.int64)
        if tokens is not None:
            chosen = tokens_with_rows(tokens, self.options)
            numbers |= {"id": tokens.ids[chosen], "start": tokens.starts[chosen], "end": tokens.ends[chosen]}
        elif words:
            counts = np.bincount(words.records, minlength=len(block))
            numbers |= {"words": counts, "start": words.starts, "end": words.ends}
            if self.options.unit == "span":
                numbers["segment"] = words.segments
        return texts | {name: np.ascontiguousarray(values, "<i8") for name, values in numbers.items()}


class _WarningCollector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def _take_all(items: list[Any]) -> list[Any]:
    """Empty the list, and return what it held."""
    taken = items.copy()
    items.clear()
    return taken


@dataclass(frozen=True)
class Readers:
    """Says where raw blocks are read. By default, the calling thread reads them one by one."""

    count: int = 1
    """How many raw blocks are read at once."""
    start_executor: Callable[[RawBlockReader, int], Executor[RawBlockReader]] | None = None
    """Starts that many other processes. It is called only for a large corpus."""
    is_remote: bool = False
    """Whether those processes are on other machines, which cannot see the input."""

    @classmethod
    def local(cls, threads: int, scratch: Path) -> "Readers":
        """Read on this machine. Other processes pass their records through temporary files in `scratch`."""
        count = min(threads, _MAX_LOCAL_READERS)
        return cls(count, partial(ProcessPool, scratch=scratch) if count > 1 and can_start_processes() else None)

    def read(self, reader: RawBlockReader, corpus: Corpus) -> Iterator[tuple[RawBlock, Iterable[Event]]]:
        """Yield each raw block with its events, in corpus order."""
        corpus_bytes = known_size(corpus.members)
        threads = self.count if corpus_bytes else 1
        executor = None

        def events_of(raw_block: RawBlock) -> Iterable[Event]:
            size = size_of_raw_block(raw_block) if executor else None  # there is none if only this process can read it
            if executor and self.is_remote and size and size <= _MAX_REMOTE_BYTES:
                return executor.call(RawBlockReader.read_in_worker, in_memory(raw_block))
            if events := reader.read_fast(raw_block):  # threads are enough for this
                return events
            if executor and not self.is_remote and size and raw_block != corpus.members:  # one alone gains nothing
                return executor.call(RawBlockReader.read_in_worker, raw_block)
            return reader.read_by_record(raw_block)  # a generator, so the caller's thread does this work

        with ExitStack() as stack:
            if self.start_executor and corpus_bytes >= MIN_BYTES_FOR_PROCESSES:
                executor = stack.enter_context(closing(self.start_executor(reader, self.count)))
            if threads > 1 and size_of_raw_block(corpus.members):
                stack.enter_context(_hashing_inputs(corpus))
            under_way = threads + 1 if threads > 1 else 1
            yield from map_ahead(lambda raw: (raw, events_of(raw)), raw_blocks_of(corpus.members, stack), under_way)


@contextmanager
def _hashing_inputs(corpus: Corpus) -> Iterator[None]:
    """Hash the input files in the background. After an error nothing waits for that, not even the process's exit."""

    def hash_inputs() -> None:
        with suppress(Exception):  # whoever asks for the hashes next gets the same error
            _ = corpus.inputs

    thread = threading.Thread(target=hash_inputs, name="layertap-hash", daemon=True)
    thread.start()
    yield
    thread.join()


class CorpusScan:
    """One pass over a corpus. Once `read` has ended, `schema` is complete and `manifest` may be called."""

    def __init__(
        self,
        extractor: "Extractor",
        request: Request,
        readers: Readers,
        on_skip: Callable[[Skipped], object] = lambda skipped: None,
        last_block: pa.RecordBatch | None = None,
        earlier_blocks: Callable[[], Iterable[pa.RecordBatch]] = list,
    ) -> None:
        """For an append, give the store's `last_block` and a function that reads all its `earlier_blocks`.

        The new records then keep the columns of that block, in types that also fit the values of the earlier ones.
        """
        self._extractor = extractor
        self._request = request
        self._readers = readers
        self._on_skip = on_skip
        self._last_block = last_block
        self._earlier_blocks = earlier_blocks
        self._reader = RawBlockReader(extractor.tokenizer, request.options, request.reading)
        self._filter = Filter(request.reading, self._reader.word_rule)
        self._tally = Tally()
        self._skipped = 0
        self._first_skip_reason = ""
        # There is one digest for each kind of array, so that the hash does not depend on where blocks are cut.
        self._digests: dict[str, hashlib._Hash] = {}
        self._comment_columns: dict[str, set[str]] = {}
        self.schema = BlockSchema()
        if last_block is not None:
            self.schema.add(last_block)

    def read(self, corpus: Corpus) -> Iterator[CountedRecords]:
        """Yield the records in corpus order, with their final numbers."""
        first_record = corpus.first_record
        for raw_block, events in self._read_raw_blocks(corpus):
            for event in events:
                if isinstance(event, CountedRecords):
                    yield event._replace(records=self._accept(event, raw_block, first_record), to_hash={})
                elif isinstance(event, EndOfRawBlock):
                    self._tally.add(event.tally)
                    self._filter.absorb(*event.filter_findings)
                    first_record += event.tally.records.total()
                elif isinstance(event, list):
                    for skipped in event:
                        self._skipped += 1
                        self._first_skip_reason = self._first_skip_reason or skipped.reason
                        self._on_skip(msgspec.structs.replace(skipped, record=first_record + skipped.record))
                elif isinstance(event, str):
                    log.warning("%s", event)
                else:
                    raise event
        if self._last_block is not None:
            self.schema.add_source(self._last_block, self._earlier_blocks)
        corpus.check(self._tally)
        self._filter.check()
        self._report_omissions()
        if chat := self._chat_template:
            self._warn_of_template(chat)

    def _warn_of_template(self, chat: ChatTemplate) -> None:
        options, warn_once = self._request.options, self._extractor.warn_once
        if "strftime_now" in chat.source:
            warn_once("The chat template can write today's date, so another day may give other vectors.")
        if options.generation_prompt and options.causal and (options.special != "keep" or options.unit == "turn"):
            warn_once(
                "No row includes the tokens that --generation-prompt adds. For the token from which the model would "
                "reply, give --unit sentence --pool last --special keep."
            )

    @property
    def _chat_template(self) -> ChatTemplate | None:
        """The model's chat template, if the records are conversations."""
        return self._extractor.tokenizer.chat if TURNS in self.schema.names else None

    def manifest(self, parts: list[Part], corpus: Corpus, part_rows: int | None) -> Manifest:
        """Return the manifest of a store that holds the scanned records in these `parts`."""
        digests = b"".join(name.encode() + digest.digest() for name, digest in sorted(self._digests.items()))
        chat = self._chat_template
        return Manifest(
            **msgspec.structs.asdict(msgspec.structs.replace(self._request, inputs=corpus.inputs)),
            **self._extractor.load(),
            parts=tuple(parts),
            blank_lines=self._tally.blank_lines,
            rows_hash=hashlib.sha256(self._request.options.unit.encode() + digests).hexdigest(),
            version=layertap_version(),
            part_rows=part_rows,
            skipped=self._skipped,
            unmatched_words=self._filter.unmatched,
            first_record=corpus.first_record,
            start_token=None if chat else self._extractor.start_token,
            chat_template=chat.hash if chat else None,
            next_record=corpus.first_record + self._tally.records.total(),
        )

    def _read_raw_blocks(self, corpus: Corpus) -> Iterable[tuple[RawBlock, Iterable[Event]]]:
        request = self._request
        # Sampling and finding spans must see the whole corpus as one raw block. Stores of format 1 were read in that
        # way too, and their blocks must come out the same when they are restored.
        is_format_1 = isinstance(request, Manifest) and request.format == 1
        if request.reading.max_per_word or request.options.spans or is_format_1:
            return [(corpus.members, self._reader.read_by_record(corpus.members))]
        return self._readers.read(self._reader, corpus)

    def _accept(self, counted: CountedRecords, raw_block: RawBlock, first_record: int) -> pa.RecordBatch:
        """Give the records their final numbers, and add them to the schema and the hash."""
        numbers = counted.records.column("record").to_numpy() + first_record
        block = counted.records.set_column(0, "record", pa.array(numbers)) if first_record else counted.records
        if self._last_block is not None and len(text_columns(block)) != len(text_columns(self._last_block)):
            raise InputError(
                f"Of the store and {place_of(block, 0)}, only one has pairs of texts. Check --pair-column."
            )
        if self.schema.names and has_turns(block) != (TURNS in self.schema.names):
            raise mixed_with_conversations(place_of(block, 0))
        if has_turns(block) and self._extractor.is_start_token_named:
            raise InputError(
                "A conversation is fed as its chat template writes it, so it cannot follow --start-token. Leave that "
                "out, or write the token at the top of a copy's chat_template.jinja."
            )
        if len(raw_block) == 1 and raw_block[0].format == "conllu":
            block = self._limit_comment_columns(block, raw_block[0].name)
        self.schema.add(block)
        for name, values in (counted.to_hash | {"record": numbers.astype("<i8")}).items():
            self._digests.setdefault(name, hashlib.sha256()).update(values)
        return block

    def _limit_comment_columns(self, block: pa.RecordBatch, source: str) -> pa.RecordBatch:
        """Keep only a treebank's first kinds of comment as columns, however many raw blocks it is read in."""
        kept = self._comment_columns.setdefault(source, set())
        new = [name for name in block.schema.names if name not in OWN_COLUMNS and name not in kept]
        room = MAX_COMMENT_COLUMNS - len(kept)
        kept.update(new[:room])
        if len(new) <= room:
            return block
        self._extractor.warn_once(TOO_MANY_COMMENTS, source, MAX_COMMENT_COLUMNS)
        return block.drop_columns(new[room:])

    def _report_omissions(self) -> None:
        """Warn of words with no hits and of skipped records. It is an error if no record is left at all."""
        unmatched, reading = self._filter.unmatched, self._request.reading
        listed = ", ".join(unmatched[:20])
        if len(unmatched) > 20:
            listed += f" and {len(unmatched) - 20:,} more"
        if not self._digests:
            if reading.words or reading.where:
                missed = f": no hits for {listed}" if unmatched else ""
                remedy = (
                    "Check --words, --match and --where." if self._last_block is None else "The store is as it was."
                )
                raise InputError(f"The filters keep nothing{missed}. {remedy}")
            raise InputError(f"No record can be read. {self._first_skip_reason}")
        if unmatched:
            log.warning("No hits for: %s.", listed)
        if self._skipped:
            log.warning(
                "Skipped %d bad records, which the store lists. The first: %s", self._skipped, self._first_skip_reason
            )
