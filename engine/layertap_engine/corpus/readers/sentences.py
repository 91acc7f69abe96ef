"""Group the lines of a file that has one word on each line, and blank lines between sentences."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby, islice

from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Fault, Item, Record, size_of
from .source import NumberedLines, Source

Sentence = list[tuple[int, str]]


def read_tidy_sentences(
    source: Source, parse_tidy: Callable[[str, int], Record | None], parse: Callable[[Sentence], Record | None]
) -> Iterator[Item]:
    """As `read_sentences`, but `parse_tidy` first gets each sentence whole, with its line's number. It may decline.

    From the first sign of damage, the rest of the file is read line by line.
    """
    number, rest = 1, ""
    with source.cursor() as text, suppress(UnicodeError):
        while text.read_more():
            *sentences, rest = text.buffer.split("\n\n")
            taken = text.take(len(text.buffer) - len(rest))
            if not sentences or isinstance(taken, Fault) or "\ufeff" in taken:
                break
            for sentence in sentences:
                if record := parse_tidy(sentence, number):
                    yield record
                else:
                    yield from read_sentences(enumerate(sentence.split("\n"), number), parse)
                number += sentence.count("\n") + 2
        else:
            if not rest:
                return
    yield from read_sentences(islice(source.lines(), number - 1, None), parse)


def read_sentences(lines: NumberedLines, parse: Callable[[Sentence], Record | None]) -> Iterator[Item]:
    """`parse` raises a `Fault` for a bad sentence, and returns None for one that has no words."""
    for blank, group in groupby(lines, lambda numbered: isinstance(numbered[1], str) and not numbered[1].strip()):
        try:
            if not blank and (record := parse(_gather(group))):
                yield record
        except Fault as fault:
            yield fault


def _gather(lines: NumberedLines) -> Sentence:
    sentence, size = [], 0
    for number, line in lines:
        if isinstance(line, Fault):
            raise line
        if (size := size + size_of(line) + 1) > MAX_RECORD_BYTES:
            raise Fault(number, f"{TOO_LARGE} A blank line ends a sentence.")
        sentence.append((number, line))
    return sentence
