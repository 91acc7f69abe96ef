"""Read plain text with parallel files of labels, whose line n belongs to its line n."""

from collections.abc import Iterator, Mapping

from layertap_engine.corpus.record import Blank, Fault, Item, Record
from layertap_engine.system.errors import InputError
from .source import Source

_SAME_LINES = "Give both files the same lines, blank ones too."


def read_parallel(source: Source, labels: Mapping[str, Source]) -> Iterator[Item]:
    """If any file labels words, the words are those between white space."""
    per_word = {name: _labels_words(source, file) for name, file in labels.items()}
    others = {name: file.filled_lines() for name, file in labels.items()}
    for number, line in source.lines():
        if isinstance(line, Blank):
            yield line
            continue
        beside = {name: _line_beside(number, next(lines, None), source, labels[name]) for name, lines in others.items()}
        try:
            yield line if isinstance(line, Fault) else _record(line, number, beside, per_word, labels)
        except Fault as fault:
            yield fault
    for name, lines in others.items():
        if left := next(lines, None):
            raise _unmatched(labels[name], left[0], source)


def _labels_words(source: Source, labels: Source) -> bool:
    """And not whole lines, as it does if most texts of several words have one label."""
    beside = dict(labels.head())
    counts = [
        len(beside[number].split()) for number, line in source.head() if number in beside and len(line.split()) > 1
    ]
    return 2 * counts.count(1) <= len(counts)


def _line_beside(number: int, found: tuple[int, str | Fault] | None, source: Source, labels: Source) -> str | Fault:
    if found is None or found[0] > number:
        raise _unmatched(source, number, labels)
    if found[0] < number:
        raise _unmatched(labels, found[0], source)
    return found[1]


def _unmatched(filled: Source, number: int, other: Source) -> InputError:
    return InputError(f"{filled.name}, line {number} has nothing beside it in {other.name}. {_SAME_LINES}")


def _record(
    text: str, number: int, beside: Mapping[str, str | Fault], per_word: Mapping[str, bool], files: Mapping[str, Source]
) -> Record:
    words, columns, labels = text.split(), dict[str, object](), dict[str, list[str]]()
    for name, line in beside.items():
        if isinstance(line, Fault):
            raise Fault(number, f"has a line in {files[name].name} that {line.reason}")
        if not per_word[name]:
            columns[name] = line.strip()
        elif len(labels.setdefault(name, line.split())) != len(words):
            raise Fault(
                number,
                f"has {len(words)} words, and {len(labels[name])} labels in {files[name].name}. "
                "Give one label for each word between white space, or one without spaces for each line.",
            )
    return Record(words if labels else text, number, columns, labels)
