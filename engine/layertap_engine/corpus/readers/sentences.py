"""Group the lines of a file that has one word on each line, and blank lines between sentences."""

from collections.abc import Callable, Iterator
from itertools import groupby, pairwise

from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Blank, Fault, Item, Record, size_of
from .source import Head, NumberedLines, Source

Sentence = list[tuple[int, str]]


def read_tidy_sentences(
    source: Source, parse_tidy: Callable[[str, int], Record | None], parse: Callable[[Sentence], Record | None]
) -> Iterator[Item]:
    """As `read_sentences`, but `parse_tidy` first gets each sentence whole, with its line's number. It may decline.

    From the first sign of damage, the rest of the file is read line by line.
    """
    number, rest = source.first_line, ""
    with source.cursor() as text:
        while text.read_more():
            if "\n" * 9 in text.buffer:  # a long run of blank lines is faster by the line
                break
            *sentences, rest = text.buffer.split("\n\n")
            taken = text.take(len(text.buffer) - len(rest))
            if not sentences or isinstance(taken, Fault) or "\ufeff" in taken:
                break
            for sentence in sentences:
                if record := parse_tidy(sentence, number):
                    yield record
                else:
                    lines = (line if line.strip() else Blank() for line in sentence.split("\n"))
                    yield from read_sentences(enumerate(lines, number), parse)
                number += sentence.count("\n") + 2
        else:
            if not rest:
                return
    yield from read_sentences(source.lines(number), parse)


def read_sentences(lines: NumberedLines, parse: Callable[[Sentence], Record | None]) -> Iterator[Item]:
    """`parse` raises a `Fault` for a bad sentence, and returns None for one that has no words."""
    for group in between_blanks(lines):
        try:
            if record := parse(gather(group, "A blank line ends one.")):
                yield record
        except Fault as fault:
            yield fault


def between_blanks(lines: NumberedLines) -> Iterator[NumberedLines]:
    return (group for blank, group in groupby(lines, lambda numbered: isinstance(numbered[1], Blank)) if not blank)


def gather(lines: NumberedLines, remedy: str) -> Sentence:
    """Up to the size of a record."""
    sentence, size = [], 0
    for number, line in lines:
        if isinstance(line, Fault):
            raise line
        if isinstance(line, str):
            if (size := size + size_of(line) + 1) > MAX_RECORD_BYTES:
                raise Fault(number, f"{TOO_LARGE} {remedy}")
            sentence.append((number, line))
    return sentence


def is_in_sentences(head: Head) -> bool:
    """Whether blank lines part its lines into groups."""
    steps = [later - earlier for (earlier, _), (later, _) in pairwise(head)]
    return 1 in steps and max(steps) > 1
