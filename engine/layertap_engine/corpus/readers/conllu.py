"""Read CoNLL-U: one record for each sentence, and one word for each syntactic word."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.corpus.record import Fault, Item, Record
from layertap_engine.system.errors import log
from .sentences import Sentence, read_tidy_sentences
from .source import Source

LABELS = ("lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
MAX_COMMENT_COLUMNS = 64

_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # a multiword token, or an empty node
_COMMENT = re.compile(r"#\s*(\w[\w.:\- ]{0,63}?)\s*=(.*)")
_NO_WORD_LINE = re.compile(r"\n\d+[-.]\d+(\t\S+){9}(?=\n)")
_WORD_LINE = re.compile(r"\n(\d++)\t(\S++)\t\S++\t\S++\t\S++\t\S++\t(\S++)\t\S++\t\S++\t\S++(?=\n)")
_NUMBERS = tuple(map(str, range(1000)))


class TidyLabels(Mapping[str, Sequence[object]]):
    """A sentence's word lines, left as text. Arrow then splits those of a whole block at once."""

    def __init__(self, lines: str) -> None:
        self._lines = lines

    def __getitem__(self, name: str) -> Sequence[object]:
        if name not in LABELS:
            raise KeyError(name)
        fields = self._lines.split()[2 + LABELS.index(name) :: 10]
        return [None if field == "_" else int(field) if name == "head" else field for field in fields]

    def __iter__(self) -> Iterator[str]:
        return iter(LABELS)

    def __len__(self) -> int:
        return len(LABELS)

    @staticmethod
    def columns(sentences: Sequence["TidyLabels"]) -> dict[str, pa.Array]:
        """As `to_array` would make them."""
        fields = pc.ascii_split_whitespace(pa.array([one._lines for one in sentences], pa.string())).flatten()
        columns = {}
        for place, name in enumerate(LABELS, 2):
            numbers = np.arange(place, len(fields), 10)
            blank = np.asarray(pc.equal(fields.take(numbers), "_"))
            columns[name] = pa.nulls(len(blank)) if blank.all() else fields.take(pa.array(numbers, mask=blank))
        return columns | {"head": columns["head"].cast(pa.int64())}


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
    if len(words := _WORD_LINE.findall(body)) != body.count("\n") - 1:
        body = _NO_WORD_LINE.sub("", body)
    if not words or len(words) != body.count("\n") - 1 or comments.count("\n") != comments.count("\n#"):
        return None
    ids, forms, heads = zip(*words, strict=True)
    if ids != _NUMBERS[1 : len(ids) + 1] or not set(heads).issubset(_NUMBERS[: len(ids) + 1]):
        return None
    described: dict[str, object] = {}
    for comment in comments.split("\n")[1:]:
        _note_comment(comment, described)
    return Record(forms, line + comments.count("\n"), described, TidyLabels(body[1:-1]))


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
