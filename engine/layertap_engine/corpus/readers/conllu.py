"""Read CoNLL-U, CoNLL-U Plus and CoNLL-X: one record for each sentence, and one word for each syntactic word."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.corpus.record import MAX_COLUMNS, Fault, Item, Multiword, Record
from layertap_engine.system.errors import InputError, log
from .columns import SKIP, WORD_NAMES, Columns, repeated
from .sentences import Sentence, read_tidy_sentences
from .source import Head, Source

LABELS = ("lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
MAX_COMMENT_COLUMNS = 64
TOO_MANY_COMMENTS = "%s has over %d kinds of comment. The first are kept."

_STANDARD = ("id", "form", *LABELS)
_GLOBAL_COLUMNS = re.compile(r"#\s*global\.columns\s*=(.*)")
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # a multiword token, or an empty node
_COMMENT = re.compile(r"#\s*(\w[\w.:\- ]{0,63}?)\s*=(.*)")
_NO_WORD_LINE = re.compile(r"\n\d+[-.]\d+(\t\S+){9}(?=\n)")
_WORD_LINE = re.compile(r"\n(\d++)\t(\S++)\t\S++\t\S++\t\S++\t\S++\t(\S++)\t\S++\t\S++\t\S++(?=\n)")
MULTIWORD_LINE = r"\n(\d{1,9})-(\d{1,9})\t([^\t\n]*)(?:\t[^\t\n]*){7}\t([^\t\n]*)(?=\n)"
"""Its groups are the arguments of `multiword`."""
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


def looks_like_conllu(head: Head) -> bool:
    """Whether it names its columns, or its first line of content is a word's."""
    for _, line in head:
        if _GLOBAL_COLUMNS.fullmatch(line):
            return True
        if not line.startswith("#"):
            return re.fullmatch(r"\d+([-.]\d+)?(\t[^\t]*){5}\t(\d+|_)(\t[^\t]*){3}", line.rstrip()) is not None
    return False


def read_conllu(source: Source, columns: Columns) -> Iterator[Item]:
    keys: set[str] = set()
    warned, parser = False, Parser(source.name, columns.names)
    is_start = source.first_line == 1  # a later piece cannot know which kinds of comment came first, so it keeps all
    for item in read_tidy_sentences(source, parser.parse_tidy, parser.parse):
        if is_start and isinstance(item, Record) and not keys.issuperset(item.columns):
            keys.update([key for key in item.columns if key not in keys][: MAX_COMMENT_COLUMNS - len(keys)])
            if not warned and not keys.issuperset(item.columns):
                log.warning(TOO_MANY_COMMENTS, source.name, MAX_COMMENT_COLUMNS)
                warned = True
            item.columns = {key: value for key, value in item.columns.items() if key in keys}
        yield item


def _parse_tidy(sentence: str, line: int) -> Record | None:
    """With no step in Python for each word. None unless `Parser` would find nothing to trim, skip or refuse."""
    comments, found, rest = f"\n{sentence}\n".partition("\n1\t")
    body, multiwords = found + rest, list[Multiword]()
    if len(words := _WORD_LINE.findall(body)) != body.count("\n") - 1:
        lines: list[tuple[str, str, str, str]] = re.findall(MULTIWORD_LINE, body)
        tokens = (multiword(*fields, len(words)) for fields in lines)
        multiwords, body = list(filter(None, tokens)), _NO_WORD_LINE.sub("", body)
    if not words or len(words) != body.count("\n") - 1 or comments.count("\n") != comments.count("\n#"):
        return None
    ids, forms, heads = zip(*words, strict=True)
    if ids != _NUMBERS[1 : len(ids) + 1] or not set(heads).issubset(_NUMBERS[: len(ids) + 1]):
        return None
    described: dict[str, object] = {}
    for comment in comments.split("\n")[1:]:
        note_comment(comment, described)
    return Record(forms, line + comments.count("\n"), described, TidyLabels(body[1:-1]), multiwords=apart(multiwords))


def multiword(first: str, last: str, form: str, misc: str, length: int) -> Multiword | None:
    """From the fields of its line, in a sentence of `length` words. None if it has no form, or no such words."""
    is_whole = 1 <= int(first) <= int(last) <= length and form.strip() not in ("", "_")
    return Multiword(int(first) - 1, int(last) - int(first) + 1, form.strip(), misc) if is_whole else None


def apart(multiwords: Iterable[Multiword]) -> list[Multiword]:
    """In order, and without those that overlap an earlier one."""
    kept: list[Multiword] = []
    for one in sorted(multiwords):
        if not kept or one.first >= kept[-1].first + kept[-1].words:
            kept.append(one)
    return kept


def note_comment(line: str, columns: dict[str, object]) -> None:
    if comment := _COMMENT.fullmatch(line):
        key = comment[1].replace(" ", "_")
        columns[f"input_{key}" if key in LABELS else key] = comment[2].strip()


class Parser:
    """Follows the latest `global.columns`, unless the user has named the columns."""

    def __init__(self, source: str, given: Sequence[str] = ()) -> None:
        self._source, self._is_given = source, bool(given)
        self._use(given or _STANDARD, "--columns")

    def _use(self, names: Sequence[str], place: str) -> None:
        self._names = tuple(name.lower().replace(":", "_") for name in names)
        form = next((name for name in ("form", *WORD_NAMES) if name in self._names), None)
        if not form or repeated([name for name in self._names if name != SKIP]):
            raise InputError(f"{self._source}: {place} must name each column once, and the words' column FORM.")
        self._form = self._names.index(form)
        self._id = self._names.index("id") if "id" in self._names else None

    def parse_tidy(self, sentence: str, line: int) -> Record | None:
        return _parse_tidy(sentence, line) if self._names == _STANDARD and "global.columns" not in sentence else None

    def parse(self, sentence: Sentence) -> Record | None:
        columns: dict[str, object] = {}
        words: list[tuple[int, list[str]]] = []
        ranges: list[tuple[str, str, str, str]] = []
        for number, line in sentence:
            if self._is_comment(line, bool(words)):
                note_comment(line, columns)
                if (named := _GLOBAL_COLUMNS.fullmatch(line)) and not (self._is_given or words):
                    self._use(named[1].split()[: MAX_COLUMNS + 1], f"global.columns, on line {number},")
                continue
            fields = self._fields(line, number)
            if self._id is None or (word_id := fields[self._id].strip()) == str(len(words) + 1):
                words.append((number, fields))
            elif found := re.fullmatch(r"(\d{1,9})-(\d{1,9})", word_id):
                misc = fields[self._names.index("misc")] if "misc" in self._names else ""
                ranges.append((found[1], found[2], fields[self._form], misc))
            elif not _NOT_A_WORD.fullmatch(word_id):
                raise Fault(
                    number,
                    f"has the word ID {word_id!r:.30} where {len(words) + 1} is due. "
                    "Number each sentence's words from 1, and put a blank line between sentences.",
                )
        if not words:
            return None
        labels = {
            name: [parse_label(name, fields[place], len(words), number) for number, fields in words]
            for place, name in enumerate(self._names)
            if place not in (self._id, self._form) and name != SKIP
        }
        forms = tuple(fields[self._form] for _, fields in words)
        multiwords = (multiword(*one, len(words)) for one in ranges)
        return Record(forms, words[0][0], columns, labels, multiwords=apart(filter(None, multiwords)))

    def _is_comment(self, line: str, has_begun: bool) -> bool:
        """Where the form comes first, a word's line may begin with # too."""
        if not line.startswith("#") or self._id == 0:
            return line.startswith("#")
        return not has_begun and line.startswith("# ") and "\t" not in line

    def _fields(self, line: str, number: int) -> list[str]:
        fields, width = line.split("\t"), len(self._names)
        while len(fields) > width and not fields[-1].strip():
            fields.pop()
        if len(fields) != width:
            due = (
                "--columns names" if self._is_given else "CoNLL-U has" if self._names == _STANDARD else "its header has"
            )
            raise Fault(
                number, f"has {len(fields)} tab-separated fields, and {due} {width}. Fix it, or check --input-format."
            )
        return fields


def parse_label(name: str, field: str, length: int, line: int) -> str | int | None:
    """Of a word in a sentence of `length` words."""
    if (field := field.strip()) in ("_", ""):
        return None
    if name not in ("head", "phead"):
        return field
    if not (field.isdecimal() and len(field) < 10 and int(field) <= length):
        raise Fault(line, f"has the head {field!r:.30}. Give a word ID from 0 to {length}, or _.")
    return int(field)
