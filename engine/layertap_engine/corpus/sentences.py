"""Group the lines of a file that has one word on each line, and blank lines between sentences."""

from collections.abc import Callable, Iterator
from itertools import groupby

from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Fault, Item, Record, size_of
from layertap_engine.corpus.source import Lines

Sentence = list[tuple[int, str]]


def read_sentences(lines: Lines, parse: Callable[[Sentence], Record | None]) -> Iterator[Item]:
    """`parse` raises a `Fault` for a bad sentence, and returns None for one that has no words."""
    for blank, group in groupby(lines, lambda numbered: isinstance(numbered[1], str) and not numbered[1].strip()):
        try:
            if not blank and (record := parse(_gather(group))):
                yield record
        except Fault as fault:
            yield fault


def _gather(lines: Lines) -> Sentence:
    sentence, size = [], 0
    for number, line in lines:
        if isinstance(line, Fault):
            raise line
        if (size := size + size_of(line) + 1) > MAX_RECORD_BYTES:
            raise Fault(number, f"{TOO_LARGE} A blank line ends a sentence.")
        sentence.append((number, line))
    return sentence
