"""Read plain text by the line, the paragraph, the sentence or the file."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, pairwise

from layertap_engine.config.choices import Records
from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Fault, Item, Record, size_of
from .sentences import Sentence, between_blanks, gather, read_sentences
from .source import NumberedLines, Source

_PIECE_CHARACTERS = 1 << 14
"""A long paragraph is split into sentences a piece at a time."""


def read_prose(source: Source, records: Records) -> Iterator[Item]:
    match records:
        case "line":
            yield from (Record(line, number) if isinstance(line, str) else line for number, line in source.lines())
        case "paragraph":
            yield from read_sentences(source.lines(), lambda lines: Record(_unwrapped(lines), lines[0][0]))
        case "sentence":
            for paragraph in between_blanks(source.lines()):
                yield from _read_paragraph(paragraph)
        case "file":
            yield from _read_whole(source)


def _unwrapped(lines: Sentence) -> str:
    return " ".join(line.strip() for _, line in lines)


def _read_whole(source: Source) -> Iterator[Item]:
    """A run of blank lines becomes one."""
    try:
        lines = gather(source.lines(), "Or give --records paragraph.")
    except Fault as fault:
        yield fault
        return
    if lines:
        rest = ("\n" * min(2, number - before) + line for (before, _), (number, line) in pairwise(lines))
        yield Record(lines[0][1] + "".join(rest), lines[0][0])


def _read_paragraph(lines: NumberedLines) -> Iterator[Item]:
    held, size, limit = Sentence(), 0, _PIECE_CHARACTERS
    for number, line in lines:
        if not isinstance(line, str):
            yield from _records(_split(held))
            yield line
            held, size = [], 0
            continue
        held.append((number, line))
        if (size := size + len(line)) > limit:
            *whole, last = _split(held)  # the last may go on
            yield from _records(whole)
            if len(last[1]) > MAX_RECORD_BYTES:
                raise Fault(last[0], TOO_LARGE)
            held, size, limit = [last], len(last[1]), 2 * len(last[1]) + _PIECE_CHARACTERS
    yield from _records(_split(held))


def _records(sentences: Sentence) -> Iterator[Item]:
    for number, text in sentences:
        yield Fault(number, TOO_LARGE) if size_of(text) > MAX_RECORD_BYTES else Record(text, number)


def _split(lines: Sentence) -> Sentence:
    """Each sentence, with the line that it starts on. Only the cuts are the splitter's, so no text can be lost."""
    import sentencex

    text, starts = _unwrapped(lines), list(accumulate(len(line.strip()) + 1 for _, line in lines))
    cuts = {0, len(text), *(found["start_index"] for found in sentencex.get_sentence_boundaries("en", text))}
    pieces = ((end - len(text[start:end].lstrip()), text[start:end].strip()) for start, end in pairwise(sorted(cuts)))
    return [(lines[bisect_right(starts, start)][0], sentence) for start, sentence in pieces if sentence]
