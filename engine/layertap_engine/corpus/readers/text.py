"""Read plain text: by the line, paragraph, sentence or file; with parallel files of labels; or as word/TAG.

The grouping of lines between blank ones is here too. The readers of CoNLL and CoNLL-U share it.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, groupby, pairwise

from layertap_engine.config.choices import Records
from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Blank, Fault, Item, Record, size_of
from layertap_engine.system.errors import InputError
from .source import Head, NumberedLines, Source

_SPLIT_CHARACTERS = 1 << 14
"""A long paragraph is split into sentences about this many characters at a time."""

Sentence = list[tuple[int, str]]
"""The lines between two blank ones, with their numbers."""

_SAME_LINES = "Give both files the same lines, blank ones too."

_TAG_SEPARATORS = "/_|"
_TAG = re.compile(r"[A-Z][\w$*+|:=-]*|[a-z][a-z$*+-]{0,9}|[^\w\s]{1,3}|-[A-Z]+-")


def read_prose(source: Source, records: Records) -> Iterator[Item]:
    """Yield the records of plain text, cut as --records says."""
    match records:
        case "line":
            yield from (Record(line, number) if isinstance(line, str) else line for number, line in source.lines())
        case "paragraph":
            yield from read_sentences(source.lines(), lambda lines: Record(_unwrapped(lines), lines[0][0]))
        case "sentence":
            for paragraph in _between_blanks(source.lines()):
                yield from _read_paragraph(paragraph)
        case "file":
            yield from _read_whole(source)


def _unwrapped(lines: Sentence) -> str:
    return " ".join(line.strip() for _, line in lines)


def _read_whole(source: Source) -> Iterator[Item]:
    """Yield the whole file as one record. A run of blank lines becomes one blank line."""
    try:
        lines = _collect_lines(source.lines(), "Or give --records paragraph.")
    except Fault as fault:
        yield fault
        return
    if lines:
        rest = ("\n" * min(2, number - before) + line for (before, _), (number, line) in pairwise(lines))
        yield Record(lines[0][1] + "".join(rest), lines[0][0])


def _read_paragraph(lines: NumberedLines) -> Iterator[Item]:
    """Yield a paragraph's sentences as records, without holding all of a long paragraph."""
    held: Sentence = []
    size = 0
    limit = _SPLIT_CHARACTERS
    for number, line in lines:
        if not isinstance(line, str):
            yield from _sentence_records(_split_sentences(held))
            yield line
            held, size = [], 0
            continue
        held.append((number, line))
        size += len(line)
        if size > limit:
            *whole, last = _split_sentences(held)  # The last sentence may go on in the next line.
            yield from _sentence_records(whole)
            if len(last[1]) > MAX_RECORD_BYTES:
                raise Fault(last[0], TOO_LARGE)
            held, size = [last], len(last[1])
            limit = 2 * size + _SPLIT_CHARACTERS
    yield from _sentence_records(_split_sentences(held))


def _sentence_records(sentences: Sentence) -> Iterator[Item]:
    for number, text in sentences:
        yield Fault(number, TOO_LARGE) if size_of(text) > MAX_RECORD_BYTES else Record(text, number)


def _split_sentences(lines: Sentence) -> Sentence:
    """Return each sentence with the line that it starts on. The splitter only chooses the cuts, so no text is lost."""
    import sentencex

    text = _unwrapped(lines)
    line_ends = list(accumulate(len(line.strip()) + 1 for _, line in lines))
    cuts = {0, len(text), *(found["start_index"] for found in sentencex.get_sentence_boundaries("en", text))}
    sentences = (
        (end - len(text[start:end].lstrip()), text[start:end].strip()) for start, end in pairwise(sorted(cuts))
    )
    return [(lines[bisect_right(line_ends, start)][0], sentence) for start, sentence in sentences if sentence]


def read_sentences(lines: NumberedLines, parse: Callable[[Sentence], Record | None]) -> Iterator[Item]:
    """Yield a record for each group of lines between blank ones.

    `parse` raises a `Fault` for a bad group, and returns None for one that has no words.
    """
    for group in _between_blanks(lines):
        try:
            if record := parse(_collect_lines(group, "A blank line ends one.")):
                yield record
        except Fault as fault:
            yield fault


def _between_blanks(lines: NumberedLines) -> Iterator[NumberedLines]:
    return (group for blank, group in groupby(lines, lambda numbered: isinstance(numbered[1], Blank)) if not blank)


def _collect_lines(lines: NumberedLines, remedy: str) -> Sentence:
    """Return the lines as a list. Raises a fault if one is bad, or if together they are too large for a record."""
    sentence, size = [], 0
    for number, line in lines:
        if isinstance(line, Fault):
            raise line
        if isinstance(line, str):
            size += size_of(line) + 1
            if size > MAX_RECORD_BYTES:
                raise Fault(number, f"{TOO_LARGE} {remedy}")
            sentence.append((number, line))
    return sentence


def is_in_sentences(head: Head) -> bool:
    """Return whether blank lines divide the file's first lines into groups."""
    steps = [later - earlier for (earlier, _), (later, _) in pairwise(head)]
    return 1 in steps and max(steps) > 1


def read_parallel(source: Source, labels: Mapping[str, Source]) -> Iterator[Item]:
    """Read text with files of labels, whose line n belongs to the text's line n.

    If any of the files labels words, the words are those between white space.
    """
    per_word = {name: _has_word_labels(source, file) for name, file in labels.items()}
    others = {name: file.filled_lines() for name, file in labels.items()}
    for number, line in source.lines():
        if isinstance(line, Blank):
            yield line
            continue
        beside = {name: _line_beside(number, next(lines, None), source, labels[name]) for name, lines in others.items()}
        try:
            yield line if isinstance(line, Fault) else _labelled_record(line, number, beside, per_word, labels)
        except Fault as fault:
            yield fault
    for name, lines in others.items():
        if left := next(lines, None):
            raise _unmatched(labels[name], left[0], source)


def _has_word_labels(source: Source, labels: Source) -> bool:
    """Return whether a file labels words. It labels whole lines if most texts of several words have just one label."""
    beside = dict(labels.head())
    counts = [
        len(beside[number].split()) for number, line in source.head() if number in beside and len(line.split()) > 1
    ]
    return 2 * counts.count(1) <= len(counts)


def _line_beside(number: int, found: tuple[int, str | Fault] | None, source: Source, labels: Source) -> str | Fault:
    """Return the line of labels that was `found`, after checking that it has the same `number` as the text's line."""
    if found is None or found[0] > number:
        raise _unmatched(source, number, labels)
    if found[0] < number:
        raise _unmatched(labels, found[0], source)
    return found[1]


def _unmatched(filled: Source, number: int, other: Source) -> InputError:
    return InputError(f"{filled.name}, line {number} has nothing beside it in {other.name}. {_SAME_LINES}")


def _labelled_record(
    text: str, number: int, beside: Mapping[str, str | Fault], per_word: Mapping[str, bool], files: Mapping[str, Source]
) -> Record:
    words = text.split()
    columns: dict[str, object] = {}
    labels: dict[str, list[str]] = {}
    for name, line in beside.items():
        if isinstance(line, Fault):
            raise Fault(number, f"has a line in {files[name].name} that {line.reason}")
        if not per_word[name]:
            columns[name] = line.strip()
            continue
        labels[name] = line.split()
        if len(labels[name]) != len(words):
            raise Fault(
                number,
                f"has {len(words)} words, and {len(labels[name])} labels in {files[name].name}. "
                "Give one label for each word between white space, or one without spaces for each line.",
            )
    return Record(words if labels else text, number, columns, labels)


def looks_tagged(head: Head) -> bool:
    """Return whether the file's first tokens look like word/TAG."""
    tokens = _tokens(head)
    parts = [token.rpartition(_tag_separator(tokens)) for token in tokens[:20]]
    tagged = sum(bool(word and _TAG.fullmatch(tag)) for word, _, tag in parts)
    return tagged > 0.8 * len(parts) and any(" " in line.strip() for _, line in head)


def read_tagged(source: Source) -> Iterator[Item]:
    """Read word/TAG text, with a sentence on each line. The tag follows the last separator, as in 1/2/CD."""
    separator = _tag_separator(_tokens(source.head()))
    for number, line in source.lines():
        if not isinstance(line, str):
            yield line
        elif not _is_comment(line):
            parts = [token.rpartition(separator) for token in line.split()]
            if bare := next(("".join(part) for part in parts if not all(part)), None):
                yield Fault(
                    number, f"has {bare!r:.40}, which is not word{separator}TAG. Tag it, or check --input-format."
                )
            else:
                yield Record([word for word, _, _ in parts], number, labels={"tag": [tag for _, _, tag in parts]})


def _is_comment(line: str) -> bool:
    return not line.split(maxsplit=1)[0].strip("#")


def _tokens(head: Head) -> list[str]:
    return [token for _, line in head if not _is_comment(line) for token in line[:1000].split()][:1000]


def _tag_separator(tokens: list[str]) -> str:
    """Return the separator that occurs inside the most tokens."""
    return max(_TAG_SEPARATORS, key=lambda separator: sum(separator in token[1:-1] for token in tokens))
