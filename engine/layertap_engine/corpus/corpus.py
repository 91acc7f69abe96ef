"""A corpus: its inputs, what identifies them, and their records in order."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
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
    record: int
    source: str | None
    line: int | None
    reason: str


class Corpus:
    def __init__(self, inputs: Iterable[Input], first_record: int = 0) -> None:
        self._inputs = list(inputs)
        self.first_record = self.next_record = first_record
        self.blank_lines = 0
        """How many blank lines and empty rows have been passed over."""

    @cached_property
    def inputs(self) -> tuple[InputFile, ...]:
        """This reads a pipe to its end, so ask as late as can be."""
        return tuple(file for one in self._inputs for file in one.identify())

    def only(self, keep: Callable[[InputFile], bool], first_record: int) -> "Corpus":
        return Corpus((one for one in self._inputs if keep(one.identify()[0])), first_record)

    def records(
        self, skip: Callable[[Skipped], None] | None = None, spans: SpanFinder | None = None
    ) -> Iterator[Record]:
        """A bad record is an error, unless there is a `skip` to tell. It then keeps its number."""
        number, self.blank_lines = self.first_record, 0
        empty = []
        for file in self._inputs:
            source, first = None if file.format == "python" else file.name, number
            try:
                for item in file.read():
                    if isinstance(item, Blank):
                        self.blank_lines += item.lines
                        continue
                    if spans and isinstance(item, Record):
                        item = spans.with_spans(item)
                    if isinstance(item, Record):
                        item.number, item.source, item.line = number, source, item.line if source else None
                        yield item
                    elif skip:
                        skip(Skipped(number, source, item.line if source else None, _message(file, item)))
                    else:
                        raise item
                    number += 1
            except Fault as fault:
                raise InputError(_message(file, fault)) from None
            if number == first:
                empty.append(file.name)
        self.next_record = number
        if empty and number == self.first_record:
            raise InputError(f"{empty[0]} holds no text. Check that it is the right input.")
        if spans:
            spans.check()
        for name in empty:
            log.warning("%s holds no text.", name)


@contextmanager
def open_corpus(inputs: Inputs, flags: CorpusFlags, optional: Collection[str] = ()) -> Iterator[Corpus]:
    """The flags that are `optional` count only for the files that they apply to."""
    with ExitStack() as stack:
        yield Corpus(open_inputs(inputs, flags, stack, optional))


def corpus_in_memory(objects: Iterable[Any], columns: Columns) -> Corpus:
    return Corpus([input_in_memory(objects, columns)])


def _message(file: Input, fault: Fault) -> str:
    if file.format == "python":
        return f"Item {fault.line} {fault.reason}"
    return f"{file.name}, {'row' if file.format in COUNTED_IN_ROWS else 'line'} {fault.line} {fault.reason}"
