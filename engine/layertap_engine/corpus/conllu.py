"""Read CoNLL-U: one record for each sentence, and one word for each syntactic word."""

import logging
import re
from collections.abc import Iterator
from itertools import repeat

from layertap_engine.corpus.record import Fault, Item, Record
from layertap_engine.corpus.sentences import Sentence, read_tidy_sentences
from layertap_engine.corpus.source import Source

LABELS = ("lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
MAX_COMMENT_COLUMNS = 64

_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # a multiword token, or an empty node
_COMMENT = re.compile(r"#\s*(\w[\w.:\- ]{0,63}?)\s*=(.*)")
_NO_WORD_LINE = re.compile(r"\n\d+[-.]\d+(\t\S+){9}(?=\n)")
_NUMBERS = {str(number): number for number in range(1000)}
_WORD_IDS = list(_NUMBERS)[1:]
_NULLS = {"_": None}

log = logging.getLogger("layertap")


def looks_like_conllu(line: str) -> bool:
    """Whether a file's first line of content is a CoNLL-U word line."""
    return re.fullmatch(r"\d+([-.]\d+)?(\t[^\t]*){5}\t(\d+|_)(\t[^\t]*){3}", line.rstrip()) is not None


def read_conllu(source: Source) -> Iterator[Item]:
    keys: set[str] = set()
    warned = False
    for item in read_tidy_sentences(source, _parse_tidy, _parse):
        if isinstance(item, Record) and not keys.issuperset(item.columns):
            keys.update([key for key in item.columns if key not in keys][: MAX_COMMENT_COLUMNS - len(keys)])
            if not warned and not keys.issuperset(item.columns):
                log.warning("%s has over %d kinds of comment. The first are kept.", source.name, MAX_COMMENT_COLUMNS)
                warned = True
            item.columns = {key: value for key, value in item.columns.items() if key in keys}
        yield item


def _parse_tidy(sentence: str, line: int) -> Record | None:
    """With no step in Python for each word. None unless `_parse` would find nothing to trim, skip or refuse."""
    comments, found, rest = f"\n{sentence}\n".partition("\n1\t")
    body = found + rest
    fields = body.split()
    if fields[::10] != _WORD_IDS[: len(fields) // 10]:
        fields = (body := _NO_WORD_LINE.sub("", body)).split()
    ids, forms, *columns = by_column = [fields[column::10] for column in range(10)]
    if not ids or len(fields) % 10 or ids != _WORD_IDS[: len(ids)] or comments.count("\n") != comments.count("\n#"):
        return None
    heads = list(map(_NUMBERS.get, columns[LABELS.index("head")], repeat(len(ids) + 1)))
    if max(heads) > len(ids) or "\n".join(map("\t".join, zip(*by_column, strict=True))) != body[1:-1]:
        return None
    described: dict[str, object] = {}
    for comment in comments.split("\n")[1:]:
        _note_comment(comment, described)
    labels = {name: list(map(_NULLS.get, own, own)) for name, own in zip(LABELS, columns, strict=True)}
    return Record(tuple(forms), line + comments.count("\n"), described, {**labels, "head": heads})


def _note_comment(line: str, columns: dict[str, object]) -> None:
    if comment := _COMMENT.fullmatch(line):
        key = comment[1].replace(" ", "_")
        columns[f"input_{key}" if key in LABELS else key] = comment[2].strip()


def _parse(sentence: Sentence) -> Record | None:
    columns: dict[str, object] = {}
    words: list[list[str]] = []
    numbers: list[int] = []
    for number, line in sentence:
        if line.startswith("#"):
            _note_comment(line, columns)
            continue
        fields = line.split("\t")
        while len(fields) > 10 and not fields[-1].strip():
            fields.pop()
        if len(fields) != 10:
            raise Fault(
                number, f"has {len(fields)} tab-separated fields, and CoNLL-U has 10. Fix it, or check --input-format."
            )
        if (word_id := fields[0].strip()) == str(len(words) + 1):
            words.append(fields)
            numbers.append(number)
        elif not _NOT_A_WORD.fullmatch(word_id):
            raise Fault(
                number,
                f"has the word ID {word_id!r:.30} where {len(words) + 1} is due. "
                "Number each sentence's words from 1, and put a blank line between sentences.",
            )
    if not words:
        return None
    _, forms, *fields_by_label = zip(*words, strict=True)
    labels: dict[str, list[str | None] | list[int | None]] = {
        name: [None if (value := field.strip()) in ("_", "") else value for field in values]
        for name, values in zip(LABELS, fields_by_label, strict=True)
    }
    labels["head"] = [_head(word[6].strip(), len(words), number) for word, number in zip(words, numbers, strict=True)]
    return Record(forms, numbers[0], columns, labels)


def _head(field: str, length: int, number: int) -> int | None:
    if field in ("_", ""):
        return None
    if not (field.isdecimal() and len(field) < 10 and int(field) <= length):
        raise Fault(number, f"has the head {field!r:.30}. Give a word ID from 0 to {length}, or _.")
    return int(field)
