"""Read CoNLL column files: a word and its tags on each line, split by tabs or spaces."""

import re
from collections import Counter
from collections.abc import Iterator

from layertap_engine.config.names import find_name
from layertap_engine.corpus.record import Fault, Item, Record
from layertap_engine.system.errors import InputError, log
from .columns import SKIP, WORD_NAMES, Columns, no_such_column
from .sentences import Sentence, is_in_sentences, read_sentences
from .shared_tasks import is_2009, is_2012, parse_2009, parse_2012
from .source import Head, Source
from .tables import example_names

_NOT_A_WORD = re.compile(r"-DOCSTART-(\s.*)?|# \w[\w. ]*=[^\t]*|# id .+|#(begin|end) document.*")
_HEADER = re.compile(r"(?i)(words?|tokens?|text|form)\s+(\w+\s+)*(tags?|labels?|[ux]?pos|ner|chunk|\w+_tags?)\s*")
_BIO = re.compile(r"O|[BIESLU]-\S+")


class Shape:
    """What a file's first lines show of its columns."""

    def __init__(self, head: Head) -> None:
        lines = [line for _, line in head if not _NOT_A_WORD.fullmatch(line)]
        first = next((line for line in lines if not line.startswith("#")), "")
        self.header = first if _HEADER.fullmatch(first) else None
        lines = [line for line in lines if line != self.header]
        sure = [line for line in lines if not line.startswith("#")] or lines or [""]
        rows = list(map(_split, sure))
        ((self.width, _),) = Counter(map(len, rows)).most_common(1)
        self.has_tabs = 2 * sum("\t" in line for line in sure) > len(sure)
        self.is_numbered = self.width > 1 and rows[0][0] in ("0", "1") and all(row[0].isdecimal() for row in rows)
        self.is_numbered &= len(rows) > 1
        self._tags = {row[-1] for row in rows}
        self.rows = [_split(line) for line in lines if not self.is_comment(line)]

    def is_comment(self, line: str) -> bool:
        """For a line above a sentence's first word. # and #hashtag can be words too."""
        if not line.startswith("#") or self.is_numbered:
            return line.startswith("#")
        fields = _split(line)
        if len(fields) != self.width or (self.has_tabs and "\t" not in line):
            return not fields[0].strip("#") or " " in line.strip()
        return (
            fields[0] == "#"
            and self.width > 1
            and fields[-1] not in self._tags
            and _is_a_plain_word(fields[-1], self._tags)
        )

    def has_bio_tags(self, place: int = -1) -> bool:
        tagged = (len(row) == self.width > 1 and _BIO.fullmatch(row[place]) for row in self.rows[:100])
        return len(self.rows) >= 3 and all(tagged)

    @property
    def word(self) -> int:
        """Its column. It follows a word's number, and in CoNLL-2012 that follows a document and a part."""
        in_documents = self.width > 3 and all("".join(row[1:3]).isdecimal() for row in self.rows)
        return 3 if in_documents and self.rows and self.rows[0][1:3] in (["0", "0"], ["000", "0"]) else self.is_numbered


def _is_a_plain_word(field: str, tags: set[str]) -> bool:
    """And so unlike the tags, which are in capitals."""
    return field != field.upper() and field[1:2] != "-" and not any(tag.islower() for tag in tags)


def looks_like_conll(head: Head) -> bool:
    starts_a_document = bool(head) and head[0][1].lstrip().startswith("-DOCSTART-")
    return starts_a_document or is_2009(head) or is_2012(head) or Shape(head).has_bio_tags()


def has_tagged_sentences(head: Head) -> bool:
    """For a file that is named as a table: a word and a tag on each line, and blank lines between sentences."""
    shape = Shape(head)
    is_tagged = shape.header or all(row[-1] == row[-1].upper() and not row[-1][:1].isdecimal() for row in shape.rows)
    are_words = all(len(row) == shape.width > 1 and " " not in "".join(row) for row in shape.rows)
    return bool(is_tagged and are_words and shape.has_tabs and is_in_sentences(head))


def read_conll(source: Source, columns: Columns) -> Iterator[Item]:
    head = source.head()
    if not columns.names and columns.text in (None, "2") and is_2009(head):
        return read_sentences(source.lines(), parse_2009)
    if not columns.names and columns.text in (None, "4") and is_2012(head):
        return read_sentences(source.lines(), parse_2012)
    shape = Shape(head)
    if not (columns.names or is_in_sentences(head)):
        _refuse_a_table(shape.rows, source.name)
    width = len(columns.names) or shape.width
    names = columns.names or [*(f"column_{number}" for number in range(1, width)), "tag"]
    word = _find_words(shape, source.name, columns)
    others = [names[place] for place in range(word + 1, width - 1) if not columns.names and shape.has_bio_tags(place)]
    if others and (shape.is_numbered or not shape.has_bio_tags()):
        log.warning("%s: `tag` is the last column, and %s has BIO tags. See --columns.", source.name, others[0])

    def parse(sentence: Sentence) -> Record | None:
        rows: list[list[str]] = []
        first = 0
        for number, line in sentence:
            if line == shape.header or _NOT_A_WORD.fullmatch(line):
                continue
            if (not rows or shape.is_numbered) and shape.is_comment(line):
                continue
            if len(fields := _split(line)) != width:
                raise Fault(
                    number,
                    f"has {len(fields)} columns, and {'--columns names' if columns.names else 'the file has'} {width}. "
                    "Give each word all its tags, and use tabs if a word holds a space.",
                )
            if not (head and number == head[0][0] and columns.are_named_in(fields)):
                rows.append(fields)
                first = first or number
        if not rows:
            return None
        values = list(zip(*rows, strict=True))
        labels = {name: values[place] for place, name in enumerate(names) if place != word and name != SKIP}
        return Record(values[word], first, labels=labels)

    return read_sentences(source.lines(), parse)


def _find_words(shape: Shape, source: str, columns: Columns) -> int:
    width = len(columns.names) or shape.width
    if columns.text and columns.text in map(str, range(1, width + 1)):
        return int(columns.text) - 1
    if columns.names:
        found = (find_name(name, columns.names) for name in ([columns.text] if columns.text else WORD_NAMES))
        if name := next(filter(None, found), None):
            return columns.names.index(name)
        raise no_such_column(source, columns.text or "word", columns.names, columns.flag)
    if columns.text:
        raise InputError(f"{source} has no column names. Give --text-column a number from 1 to {width}.")
    return int(shape.word)


def _refuse_a_table(rows: list[list[str]], source: str) -> None:
    if 2 * sum(any(len(field.split()) > 2 for field in row) for row in rows) > len(rows):
        raise InputError(
            f"{source} has a text on each line, and CoNLL has a word. "
            f"To read it as a table, give --input-format tsv --columns {example_names(rows)}."
        )


def _split(line: str) -> list[str]:
    line = line.rstrip(" \t")
    return [field.strip(" ") for field in line.split("\t")] if "\t" in line else re.split(" +", line.lstrip(" "))
