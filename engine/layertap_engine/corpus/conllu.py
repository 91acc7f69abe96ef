"""Read CoNLL-U: one record for each sentence, and one word for each syntactic word."""

import logging
import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from layertap_engine.corpus.record import Record
from layertap_engine.errors import InputError

LABELS = ("lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
MAX_COMMENT_COLUMNS = 64

_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # a multiword token, or an empty node
_COMMENT = re.compile(r"#\s*(\w[\w.:\- ]{0,63}?)\s*=(.*)")

log = logging.getLogger("layertap")


def looks_like_conllu(line: str) -> bool:
    """Whether a file's first line of content is a CoNLL-U word line."""
    return re.fullmatch(r"\d+([-.]\d+)?(\t[^\t]*){9}", line.rstrip()) is not None


def read_conllu(lines: Iterable[tuple[int, str]], source: str) -> Iterator[Record]:
    keys: set[str] = set()
    warned = False
    for blank, group in groupby(lines, lambda numbered: not numbered[1].strip()):
        if blank or not (record := _sentence(group, source)):
            continue
        keys.update([key for key in record.columns if key not in keys][: MAX_COMMENT_COLUMNS - len(keys)])
        if not warned and not keys.issuperset(record.columns):
            log.warning("%s has over %d kinds of comment. Only the first are kept.", source, MAX_COMMENT_COLUMNS)
            warned = True
        record.columns = {key: value for key, value in record.columns.items() if key in keys}
        yield record


def _sentence(lines: Iterable[tuple[int, str]], source: str) -> Record | None:
    columns: dict[str, object] = {}
    words: list[list[str]] = []
    numbers: list[int] = []
    for number, line in lines:
        if line.startswith("#"):
            if comment := _COMMENT.fullmatch(line):
                key = comment[1].replace(" ", "_")
                columns[f"input_{key}" if key in LABELS else key] = comment[2].strip()
            continue
        fields = line.split("\t")
        while len(fields) > 10 and not fields[-1].strip():
            fields.pop()
        if len(fields) != 10:
            raise InputError(
                f"{source}, line {number} has {len(fields)} tab-separated fields, and CoNLL-U has 10. "
                "Fix the line, or read the file as plain text with --input-format text."
            )
        if (word_id := fields[0].strip()) == str(len(words) + 1):
            words.append(fields)
            numbers.append(number)
        elif not _NOT_A_WORD.fullmatch(word_id):
            raise InputError(
                f"{source}, line {number} has the word ID {word_id!r} where {len(words) + 1} is due. "
                "Number each sentence's words from 1, and put a blank line between sentences."
            )
    if not words:
        return None
    _, forms, *fields_by_label = zip(*words, strict=True)
    labels: dict[str, list[str | None] | list[int | None]] = {
        name: [None if (value := field.strip()) in ("_", "") else value for field in values]
        for name, values in zip(LABELS, fields_by_label, strict=True)
    }
    labels["head"] = [
        _head(word[6].strip(), len(words), source, number) for word, number in zip(words, numbers, strict=True)
    ]
    return Record(forms, source, numbers[0], columns, labels)


def _head(field: str, length: int, source: str, number: int) -> int | None:
    if field in ("_", ""):
        return None
    if not (field.isdecimal() and len(field) < 10 and int(field) <= length):
        raise InputError(f"{source}, line {number} has the head {field!r}. Give a word ID from 0 to {length}, or _.")
    return int(field)
