"""Read CoNLL column files, which have a word and its tags on each line, split by tabs or spaces.

CoNLL-2009 and CoNLL-2012 have parsers of their own, since their sentences have one more column for each predicate.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from layertap_engine.config.choices import find_name
from layertap_engine.corpus.record import Fault, Item, Record
from layertap_engine.system.errors import InputError, log
from .columns import SKIP, WORD_NAMES, Columns, no_such_column
from .conllu import parse_labels
from .source import Head, Source
from .tables import example_names
from .text import Sentence, is_in_sentences, read_sentences

_NOT_A_WORD = re.compile(r"-DOCSTART-(\s.*)?|# \w[\w. ]*=[^\t]*|# id .+|#(begin|end) document.*")
_HEADER = re.compile(r"(?i)(words?|tokens?|text|form)\s+(\w+\s+)*(tags?|labels?|[ux]?pos|ner|chunk|\w+_tags?)\s*")
_BIO = re.compile(r"O|[BIESLU]-\S+")

_LABELS_2009 = (
    "lemma",
    "plemma",
    "pos",
    "ppos",
    "feat",
    "pfeat",
    "head",
    "phead",
    "deprel",
    "pdeprel",
    "fillpred",
    "pred",
)
_LABELS_2012 = ("pos", "parse", "predicate", "frameset", "sense", "speaker", "ner")
_LINE_2009 = re.compile(r"\d+(\t[^\t]+){7}(\t(\d+|_)){2}(\t[^\t]+){2}\t[Y_]\t.+")
_LINE_2012 = re.compile(r"\S+\s+\d+\s+\d+\s+\S+\s+\S+\s+(\S*\*\S*|[-_])(\s+\S+){5}\s.+")


class Shape:
    """What a file's first lines show about its columns."""

    def __init__(self, head: Head) -> None:
        lines = [line for _, line in head if not _NOT_A_WORD.fullmatch(line)]
        first = next((line for line in lines if not line.startswith("#")), "")
        self.header = first if _HEADER.fullmatch(first) else None
        lines = [line for line in lines if line != self.header]
        word_lines = [line for line in lines if not line.startswith("#")] or lines or [""]
        rows = list(map(_split, word_lines))
        ((self.width, _),) = Counter(map(len, rows)).most_common(1)
        self.has_tabs = 2 * sum("\t" in line for line in word_lines) > len(word_lines)
        self.is_numbered = self.width > 1 and rows[0][0] in ("0", "1") and all(row[0].isdecimal() for row in rows)
        self.is_numbered &= len(rows) > 1
        self._tags = {row[-1] for row in rows}
        self.rows = [_split(line) for line in lines if not self.is_comment(line)]

    def is_comment(self, line: str) -> bool:
        """Return whether a line above a sentence's first word is a comment. "#" and "#hashtag" can be words too."""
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
        """Return whether the column at `place` holds BIO tags."""
        tagged = (len(row) == self.width > 1 and _BIO.fullmatch(row[place]) for row in self.rows[:100])
        return len(self.rows) >= 3 and all(tagged)

    @property
    def word_column(self) -> int:
        """The index of the words' column. It follows a word's number, which in CoNLL-2012 is the third column."""
        in_documents = self.width > 3 and all("".join(row[1:3]).isdecimal() for row in self.rows)
        if in_documents and self.rows and self.rows[0][1:3] in (["0", "0"], ["000", "0"]):
            return 3
        return 1 if self.is_numbered else 0


def _is_a_plain_word(field: str, tags: set[str]) -> bool:
    """Return whether a field is unlike the file's tags, because it has lower-case letters and they do not."""
    return field != field.upper() and field[1:2] != "-" and not any(tag.islower() for tag in tags)


def looks_like_conll(head: Head) -> bool:
    starts_a_document = bool(head) and head[0][1].lstrip().startswith("-DOCSTART-")
    return starts_a_document or _is_2009(head) or _is_2012(head) or Shape(head).has_bio_tags()


def has_tagged_sentences(head: Head) -> bool:
    """Return whether a .tsv file has a word and a tag on each line, and blank lines between sentences."""
    shape = Shape(head)
    is_tagged = shape.header or all(row[-1] == row[-1].upper() and not row[-1][:1].isdecimal() for row in shape.rows)
    are_words = all(len(row) == shape.width > 1 and " " not in "".join(row) for row in shape.rows)
    return bool(is_tagged and are_words and shape.has_tabs and is_in_sentences(head))


def read_conll(source: Source, columns: Columns) -> Iterator[Item]:
    head = source.head()
    if not columns.names and columns.text in (None, "2") and _is_2009(head):
        return read_sentences(source.lines(), _parse_2009)
    if not columns.names and columns.text in (None, "4") and _is_2012(head):
        return read_sentences(source.lines(), _parse_2012)
    shape = Shape(head)
    if not (columns.names or is_in_sentences(head)):
        _refuse_a_table(shape.rows, source.name)
    width = len(columns.names) or shape.width
    names = columns.names or [*(f"column_{number}" for number in range(1, width)), "tag"]
    word = _find_word_column(shape, source.name, columns)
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


def _find_word_column(shape: Shape, source: str, columns: Columns) -> int:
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
    return shape.word_column


def _refuse_a_table(rows: list[list[str]], source: str) -> None:
    """Refuse a file in which most lines hold a text of several words."""
    if 2 * sum(any(len(field.split()) > 2 for field in row) for row in rows) > len(rows):
        raise InputError(
            f"{source} has a text on each line, and CoNLL has a word. "
            f"To read it as a table, give --input-format tsv --columns {example_names(rows)}."
        )


def _split(line: str) -> list[str]:
    line = line.rstrip(" \t")
    return [field.strip(" ") for field in line.split("\t")] if "\t" in line else re.split(" +", line.lstrip(" "))


def _is_2009(head: Head) -> bool:
    return bool(_LINE_2009.fullmatch(_first_word_line(head)))


def _is_2012(head: Head) -> bool:
    return bool(_LINE_2012.fullmatch(_first_word_line(head)))


def _first_word_line(head: Head) -> str:
    return next((line.strip()[:2000] for _, line in head if not line.startswith("#")), "")


def _parse_2009(sentence: Sentence) -> Record | None:
    if not (rows := _numbered_rows(sentence, "\t", min_width=14, counter=0, first=1)):
        return None
    names = [*_LABELS_2009, *(f"apred_{number}" for number in range(1, len(rows[0][1]) - 13))]
    lines = [number for number, _ in rows]
    labels = {
        name: parse_labels(name, [fields[place] for _, fields in rows], lines) for place, name in enumerate(names, 2)
    }
    return Record([fields[1] for _, fields in rows], rows[0][0], labels=labels)


def _parse_2012(sentence: Sentence) -> Record | None:
    if not (rows := _numbered_rows(sentence, None, min_width=12, counter=2, first=0)):
        return None
    documents, parts, _, words, *columns = zip(*(fields for _, fields in rows), strict=True)
    names = [*_LABELS_2012, *(f"arg_{number}" for number in range(1, len(columns) - 7)), "coref"]
    labels = {
        name: list(_as_bio(fields))
        if name == "ner" or name.startswith("arg_")
        else [None if one in ("-", "_") else one for one in fields]
        for name, fields in zip(names, columns, strict=True)
    }
    return Record(words, rows[0][0], {"document": documents[0], "part": parts[0]}, labels)


def _numbered_rows(
    sentence: Sentence, separator: str | None, min_width: int, counter: int, first: int
) -> list[tuple[int, list[str]]]:
    """Split a sentence's lines into fields, and check that the column `counter` numbers the words from `first`."""
    rows = [(number, line.strip().split(separator)) for number, line in sentence if not line.startswith("#")]
    for expected, (number, fields) in enumerate(rows, first):
        if len(fields) != (width := max(min_width, len(rows[0][1]))):
            raise Fault(
                number, f"has {len(fields)} columns, and its sentence needs {width}. Give each word all of them."
            )
        if fields[counter] != str(expected):
            raise Fault(
                number,
                f"has the word number {fields[counter]!r:.30} where {expected} is due. "
                "Put a blank line between sentences.",
            )
    return rows


def _as_bio(brackets: Sequence[str]) -> Iterator[str]:
    """Convert brackets such as `(PERSON*` and `*)` to B-PERSON and I-PERSON. Of nested spans, the outer one counts."""
    depth, label = 0, ""
    for field in brackets:
        if depth > 0:
            yield f"I-{label}"
        elif opening := re.match(r"\(([^()*]+)", field):
            depth, label = 0, opening[1]
            yield f"B-{label}"
        else:
            yield "O"
        depth += field.count("(") - field.count(")")
