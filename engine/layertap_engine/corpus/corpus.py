"""Read a corpus's records in order. This is the one place where a bad record either stops the run or is skipped."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from layertap_engine.config.choices import Inputs
from layertap_engine.config.flags import CorpusFlags
from layertap_engine.config.options import Recorded
from layertap_engine.system.errors import InputError, log
from .inputs import Input, InputFile, input_in_memory, open_inputs
from .readers.columns import Columns
from .readers.formats import COUNTED_IN_ROWS
from .record import Blank, Fault, Record
from .spans import SpanFinder


class Skipped(Recorded, frozen=True):
    """A bad record that was passed over, as `skipped.jsonl` lists it."""

    record: int
    source: str | None
    line: int | None
    reason: str


@dataclass
class Tally:
    """Counts of what has been read."""

    records: Counter[str] = field(default_factory=Counter)
    """The number of records, good or bad, by the input's name."""
    blank_lines: int = 0
    """The number of blank lines and empty rows."""

    def add(self, other: "Tally") -> None:
        self.records.update(other.records)
        self.blank_lines += other.blank_lines


class Corpus:
    """The opened inputs of one run, and the number that their first record gets in the store."""

    def __init__(self, members: Iterable[Input], first_record: int = 0) -> None:
        self.members, self.first_record = list(members), first_record

    @property
    def inputs(self) -> tuple[InputFile, ...]:
        """The files with their hashes. Hashing reads a pipe to its end, so ask for them as late as possible."""
        return tuple(file for one in self.members for file in one.files)

    def only(self, keep: Callable[[InputFile], bool], first_record: int) -> "Corpus":
        """Return a corpus of the inputs that `keep` accepts."""
        return Corpus((one for one in self.members if keep(one.files[0])), first_record)

    def records(self, skip: Callable[[Skipped], None] | None = None) -> Iterator[Record]:
        """Yield every record, as `read_records` does, and then check that there were some."""
        tally = Tally()
        yield from read_records(self.members, tally, skip)
        self.check(tally)

    def check(self, tally: Tally) -> None:
        """Warn of inputs that held no text, or raise if none held any. Call this after the last record."""
        empty = [one.name for one in self.members if not tally.records[one.name]]
        if empty and not tally.records.total():
            raise InputError(f"{empty[0]} holds no text. Check that it is the right input.")
        for name in empty:
            log.warning("%s holds no text.", name)


def read_records(
    inputs: Iterable[Input],
    tally: Tally,
    skip: Callable[[Skipped], None] | None,
    spans: SpanFinder | None = None,
    render_chat: Callable[[Record], Record | Fault] | None = None,
) -> Iterator[Record]:
    """Yield the inputs' records, numbered from 0, and count them in `tally`.

    A bad record is an error, unless there is a `skip` to report it to. A skipped record keeps its number.
    """
    number = 0
    for file in inputs:
        source = None if file.format == "python" else file.name
        first = number
        try:
            for item in file.read():
                if isinstance(item, Blank):
                    tally.blank_lines += item.lines
                    continue
                if render_chat and isinstance(item, Record):
                    item = render_chat(item)
                if spans and isinstance(item, Record):
                    item = spans.with_spans(item)
                line = item.line if source else None
                if isinstance(item, Record):
                    item.number, item.source, item.line = number, source, line
                    yield item
                elif skip:
                    skip(Skipped(number, source, line, _message(file, item)))
                else:
                    raise item
                number += 1
        except Fault as fault:
            raise InputError(_message(file, fault)) from None
        tally.records[file.name] += number - first
    if spans and number:
        spans.check()


@contextmanager
def open_corpus(inputs: Inputs, flags: CorpusFlags, optional: Collection[str] = ()) -> Iterator[Corpus]:
    """Open the inputs as a corpus. Flags named in `optional` are ignored for files that they do not apply to."""
    with ExitStack() as stack:
        yield Corpus(open_inputs(inputs, flags, stack, optional))


def corpus_in_memory(objects: Iterable[Any], columns: Columns) -> Corpus:
    """Return a corpus of Python objects that will be read only once."""
    return Corpus([input_in_memory(objects, columns)])


def _message(file: Input, fault: Fault) -> str:
    if file.format == "python":
        return f"Item {fault.line} {fault.reason}"
    return f"{file.name}, {'row' if file.format in COUNTED_IN_ROWS else 'line'} {fault.line} {fault.reason}"
