"""The first pass over a corpus: scan its stretches side by side, and number, hash and report them in order."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from layertap_engine.corpus.block import OWN_COLUMNS, BlockSchema, place_of, text_columns
from layertap_engine.corpus.corpus import Corpus, Skipped, Tally
from layertap_engine.corpus.filters import Filter
from layertap_engine.corpus.readers.conllu import MAX_COMMENT_COLUMNS, TOO_MANY_COMMENTS
from layertap_engine.corpus.stretches import Stretch, known_size, size_of_stretch, stretches_of
from layertap_engine.store.manifest import Manifest, Part, Request
from layertap_engine.system.ahead import ahead
from layertap_engine.system.errors import InputError, log
from .extractor import Extractor
from .hosts import Hosts, may_have_hosts
from .scanner import Ended, Event, Scanned, Scanner

WORTH_PROCESSES = 4 << 20
"""In bytes. A smaller corpus is read before they would have started."""
_MOST_READERS = 16


class Readers(NamedTuple):
    """`scan` is called from so many `threads`. What it leaves undone happens as its result is iterated."""

    scan: Callable[[Stretch], Iterable[Event]]
    threads: int


OpenReaders = Callable[[Scanner, Corpus], AbstractContextManager[Readers]]


@contextmanager
def local_readers(scanner: Scanner, corpus: Corpus, threads: int, folder: Path | None) -> Iterator[Readers]:
    """Threads for the tidy pieces, and in a large corpus processes for the others. Those write to `folder`."""
    size, count = known_size(corpus.members), min(threads, _MOST_READERS)
    with ExitStack() as stack:
        hosts = None
        if count > 1 and size >= WORTH_PROCESSES and may_have_hosts():
            hosts = stack.enter_context(closing(Hosts(scanner, count)))

        def scan(stretch: Stretch) -> Iterable[Event]:
            if events := scanner.quickly(stretch):
                return events
            if hosts and size_of_stretch(stretch) and stretch != corpus.members:  # the whole would gain nothing there
                return hosts.call(Scanner.elsewhere, stretch, folder)
            return scanner.slowly(stretch)

        yield Readers(scan, count if size else 1)


@contextmanager
def _hashing(corpus: Corpus) -> Iterator[None]:
    """Beside the scan. After an error nothing waits for it, not even the exit."""

    def run() -> None:
        with suppress(Exception):  # whoever asks for the hashes next meets it again
            _ = corpus.inputs

    (thread := threading.Thread(target=run, name="layertap-hash", daemon=True)).start()
    yield
    thread.join()


class CorpusScan:
    def __init__(
        self,
        extractor: Extractor,
        request: Request,
        on_skip: Callable[[Skipped], object],
        readers: OpenReaders,
        after: pa.RecordBatch | None = None,
        earlier: Callable[[], Iterable[pa.RecordBatch]] = list,
    ) -> None:
        """If it goes on `after` a store's last block, it keeps those columns, in types that fit all `earlier` ones."""
        self._extractor, self._request, self._on_skip, self._readers = extractor, request, on_skip, readers
        self._scanner = Scanner(extractor.tokenizer, request.options, request.reading)
        self._filter, self._tally = Filter(request.reading, self._scanner.rule), Tally()
        self._skipped, self._first_skipped = 0, ""
        # One digest for each quantity, so that the hash does not depend on where blocks are cut.
        self._digests: dict[str, hashlib._Hash] = {}
        self._comments: dict[str, dict[str, None]] = {}
        self.schema, self._after, self._earlier = BlockSchema(), after, earlier
        if after is not None:
            self.schema.add(after)

    def read(self, corpus: Corpus) -> Iterator[Scanned]:
        first = corpus.first_record
        for stretch, event in self._events(corpus):
            if isinstance(event, Scanned):
                yield event._replace(records=self._accept(event, stretch, first), identity={})
            elif isinstance(event, Ended):
                self._tally.add(event.tally)
                self._filter.absorb(*event.findings)
                first += event.tally.records.total()
            elif isinstance(event, list):
                for skipped in event:
                    self._skipped, self._first_skipped = self._skipped + 1, self._first_skipped or skipped.reason
                    self._on_skip(msgspec.structs.replace(skipped, record=first + skipped.record))
            elif isinstance(event, str):
                log.warning("%s", event)
            else:
                raise event
        if self._after is not None:
            self.schema.add_source(self._after, self._earlier)
        corpus.check(self._tally)
        self._filter.check()
        self._report()

    def manifest(self, parts: list[Part], corpus: Corpus, part_rows: int | None) -> Manifest:
        digests = b"".join(name.encode() + digest.digest() for name, digest in sorted(self._digests.items()))
        return Manifest(
            **msgspec.structs.asdict(msgspec.structs.replace(self._request, inputs=corpus.inputs)),
            **self._extractor.load(),
            parts=tuple(parts),
            blank_lines=self._tally.blank_lines,
            rows_hash=hashlib.sha256(self._request.options.unit.encode() + digests).hexdigest(),
            version=version("layertap"),
            part_rows=part_rows,
            skipped=self._skipped,
            unmatched_words=self._filter.unmatched,
            first_record=corpus.first_record,
            start_token=self._extractor.start_token,
            next_record=corpus.first_record + self._tally.records.total(),
        )

    def _events(self, corpus: Corpus) -> Iterator[tuple[Stretch, Event]]:
        """A sample and a search for spans see the whole corpus. So did format 1, whose blocks must come out again."""
        request = self._request
        if (
            request.reading.max_per_word
            or request.options.spans
            or (isinstance(request, Manifest) and request.format == 1)
        ):
            yield from ((corpus.members, event) for event in self._scanner.slowly(corpus.members))
            return
        with ExitStack() as stack:
            scan, count = stack.enter_context(self._readers(self._scanner, corpus))
            if count > 1 and size_of_stretch(corpus.members):
                stack.enter_context(_hashing(corpus))
            scanned = ahead(lambda own: (own, scan(own)), stretches_of(corpus.members, stack), count + (count > 1))
            for stretch, events in scanned:
                yield from ((stretch, event) for event in events)

    def _accept(self, scanned: Scanned, stretch: Stretch, first: int) -> pa.RecordBatch:
        numbers = np.asarray(scanned.records["record"]) + first
        block = scanned.records.set_column(0, "record", pa.array(numbers))
        if self._after is not None and len(text_columns(block)) != len(text_columns(self._after)):
            raise InputError(
                f"Of the store and {place_of(block, 0)}, only one has pairs of texts. Check --pair-column."
            )
        if len(stretch) == 1 and stretch[0].format == "conllu":
            block = self._with_first_comments(block, stretch[0].name)
        self.schema.add(block)
        for name, values in (scanned.identity | {"record": numbers.astype("<i8")}).items():
            self._digests.setdefault(name, hashlib.sha256()).update(values)
        return block

    def _with_first_comments(self, block: pa.RecordBatch, source: str) -> pa.RecordBatch:
        """A treebank keeps only so many kinds of comment, however many pieces it is read in."""
        known, names = (
            self._comments.setdefault(source, {}),
            [name for name in block.schema.names if name not in OWN_COLUMNS],
        )
        known |= dict.fromkeys([name for name in names if name not in known][: MAX_COMMENT_COLUMNS - len(known)])
        if late := [name for name in names if name not in known]:
            self._extractor.warn_once(TOO_MANY_COMMENTS, source, MAX_COMMENT_COLUMNS)
        return block.drop_columns(late) if late else block

    def _report(self) -> None:
        unmatched, reading = self._filter.unmatched, self._request.reading
        listed = ", ".join(unmatched[:20]) + (f" and {len(unmatched) - 20:,} more" if len(unmatched) > 20 else "")
        if not self._digests:
            if reading.words or reading.where:
                missed = f": no hits for {listed}" if unmatched else ""
                remedy = "Check --words, --match and --where." if self._after is None else "The store is as it was."
                raise InputError(f"The filters keep nothing{missed}. {remedy}")
            raise InputError(f"No record can be read. {self._first_skipped}")
        if unmatched:
            log.warning("No hits for: %s.", listed)
        if self._skipped:
            log.warning(
                "Skipped %d bad records, which the store lists. The first: %s", self._skipped, self._first_skipped
            )
