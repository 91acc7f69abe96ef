"""Read CoNLL column files: a word and its tags on each line, split by tabs or spaces."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from layertap_engine.corpus.record import Fault, Item, Record
from layertap_engine.system.errors import InputError
from .sentences import Sentence, read_sentences
from .source import Source

_NOT_A_WORD = re.compile(  # any other line that starts with # is a word
    r"-DOCSTART-(\s.*)?|# \w[\w. ]*=[^\t]*|# id .+|(?i:(words?|tokens?)\s+(\w+\s+)*(tags?|labels?|ner_tags))"
)


def looks_like_columns(lines: Iterable[str]) -> bool:
    """Whether a file's first lines are words with BIO tags."""
    rows = [_split(line) for line in lines if line.strip() and not _NOT_A_WORD.fullmatch(line)]
    tagged = all(len(row) == len(rows[0]) > 1 and re.fullmatch(r"O|[BIESLU]-\S+", row[-1]) for row in rows)
    return tagged and len(rows) >= 3


def read_conll(source: Source, text_column: str | None) -> Iterator[Item]:
    """The last column is called `tag`, and any other `column_N`."""
    head = [line for _, line in islice(source.lines(), 200) if isinstance(line, str) and line.strip()]
    rows = [_split(line) for line in head if not _NOT_A_WORD.fullmatch(line)] or [[""]]
    ((width, _),) = Counter(map(len, rows)).most_common(1)
    numbered = width > 1 and len(rows) > 1 and rows[0][0] in "01" and all(row[0].isdecimal() for row in rows)
    if text_column is not None and text_column not in map(str, range(1, width + 1)):
        raise InputError(f"{source.name} has no column names. Give --text-column a number from 1 to {width}.")
    word = int(text_column) - 1 if text_column else int(numbered)

    def parse(sentence: Sentence) -> Record | None:
        lines = [(number, _split(line)) for number, line in sentence if not _NOT_A_WORD.fullmatch(line)]
        for number, fields in lines:
            if len(fields) != width:
                raise Fault(
                    number,
                    f"has {len(fields)} columns, and the file has {width}. "
                    "Give each word all its tags, and use tabs if a word holds a space.",
                )
        if not lines:
            return None
        columns = list(zip(*(fields for _, fields in lines), strict=True))
        labels = {"tag" if n == width - 1 else f"column_{n + 1}": tags for n, tags in enumerate(columns) if n != word}
        return Record(columns[word], lines[0][0], labels=labels)

    return read_sentences(source.lines(), parse)


def _split(line: str) -> list[str]:
    line = line.rstrip(" \t")
    return [field.strip(" ") for field in line.split("\t")] if "\t" in line else re.split(" +", line.lstrip(" "))
