"""Read CoNLL-U, CoNLL-U Plus and CoNLL-X: one record for each sentence, and one word for each syntactic word.

This reader defines the format and its errors. `corpus/fast_path.py` gives the same records for clean files.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from layertap_engine.corpus.record import MAX_COLUMNS, Fault, Item, Multiword, Record
from layertap_engine.system.errors import InputError, log
from .columns import SKIP, WORD_NAMES, Columns, repeated
from .source import Head, Source
from .text import Sentence, read_sentences

LABELS = ("lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
MAX_COMMENT_COLUMNS = 64
TOO_MANY_COMMENTS = "%s has over %d kinds of comment. The first are kept."

_STANDARD_COLUMNS = ("id", "form", *LABELS)
_HEADS = ("head", "phead")
_GLOBAL_COLUMNS = re.compile(r"#\s*global\.columns\s*=(.*)")
_COMMENT = re.compile(r"#\s*(\w[\w.:\- ]{0,63}?)\s*=(.*)")
_MULTIWORD_ID = re.compile(r"(\d{1,9})-(\d{1,9})")
_MULTIWORD_OR_EMPTY_NODE_ID = re.compile(r"\d+[-.]\d+")


def looks_like_conllu(head: Head) -> bool:
    """Return whether the file declares its columns, or has a word's ten fields on its first line after the comments."""
    for _, line in head:
        if _GLOBAL_COLUMNS.fullmatch(line):
            return True
        if not line.startswith("#"):
            return re.fullmatch(r"\d+([-.]\d+)?(\t[^\t]*){5}\t(\d+|_)(\t[^\t]*){3}", line.rstrip()) is not None
    return False


def read_conllu(source: Source, columns: Columns) -> Iterator[Item]:
    items = read_sentences(source.lines(), _Parser(source.name, columns.names).parse)
    # A later raw block cannot know which kinds of comment came first. It keeps them all, and planning drops the rest.
    return _with_first_comments(items, source.name) if source.first_line == 1 else items


def _with_first_comments(items: Iterator[Item], source: str) -> Iterator[Item]:
    """Keep only the first `MAX_COMMENT_COLUMNS` kinds of comment, since each becomes a column."""
    keys: set[str] = set()
    warned = False
    for item in items:
        if isinstance(item, Record) and not keys.issuperset(item.columns):
            new_keys = [key for key in item.columns if key not in keys]
            keys.update(new_keys[: MAX_COMMENT_COLUMNS - len(keys)])
            if not warned and not keys.issuperset(item.columns):
                log.warning(TOO_MANY_COMMENTS, source, MAX_COMMENT_COLUMNS)
                warned = True
            item.columns = {key: value for key, value in item.columns.items() if key in keys}
        yield item


class _Labels(Mapping[str, Sequence[object]]):
    """A sentence's columns of labels. Each is parsed when it is first read, since a filter may drop the sentence."""

    def __init__(self, fields: Mapping[str, Sequence[str]], lines: Sequence[int]) -> None:
        self._fields, self._lines = fields, lines
        # Only a head can be at fault, and a fault must be raised while the sentence is being read.
        self._parsed = {name: parse_labels(name, fields[name], lines) for name in _HEADS if name in fields}

    def __getitem__(self, name: str) -> Sequence[object]:
        if name not in self._parsed:
            self._parsed[name] = parse_labels(name, self._fields[name], self._lines)
        return self._parsed[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


class _Parser:
    """Parses a file's sentences in order. It follows the latest `global.columns`, unless --columns names them."""

    def __init__(self, source: str, given_names: Sequence[str]) -> None:
        self._source = source
        self._names_are_given = bool(given_names)
        self._use_columns(given_names or _STANDARD_COLUMNS, "--columns")

    def _use_columns(self, names: Sequence[str], origin: str) -> None:
        self._names = tuple(name.lower().replace(":", "_") for name in names)
        form = next((name for name in ("form", *WORD_NAMES) if name in self._names), None)
        if not form or repeated([name for name in self._names if name != SKIP]):
            raise InputError(f"{self._source}: {origin} must name each column once, and the words' column FORM.")
        self._form = self._names.index(form)
        self._id = self._names.index("id") if "id" in self._names else None
        self._label_places = {
            name: place
            for place, name in enumerate(self._names)
            if place not in (self._id, self._form) and name != SKIP
        }

    def parse(self, sentence: Sentence) -> Record | None:
        """Return the sentence's record, or None if it has no words. A bad line raises its `Fault`."""
        comments: dict[str, object] = {}
        words: list[list[str]] = []
        word_lines: list[int] = []
        other_tokens: list[tuple[str, str, str]] = []
        for number, line in sentence:
            if line.startswith("#") and self._is_comment(line, after_a_word=bool(words)):
                if comment := parse_comment(line):
                    comments[comment[0]] = comment[1]
                declared = _GLOBAL_COLUMNS.fullmatch(line)
                if declared and not (self._names_are_given or words):
                    self._use_columns(declared[1].split()[: MAX_COLUMNS + 1], f"global.columns, on line {number},")
                continue
            fields = line.split("\t")
            if len(fields) != len(self._names):
                self._drop_trailing_tabs(fields, number)
            if self._id is None or (word_id := fields[self._id].strip()) == str(len(words) + 1):
                words.append(fields)
                word_lines.append(number)
            elif _MULTIWORD_OR_EMPTY_NODE_ID.fullmatch(word_id):
                misc = fields[self._names.index("misc")] if "misc" in self._names else ""
                other_tokens.append((word_id, fields[self._form], misc))
            else:
                raise Fault(
                    number,
                    f"has the word ID {word_id!r:.30} where {len(words) + 1} is due. "
                    "Number each sentence's words from 1, and put a blank line between sentences.",
                )
        if not words:
            return None
        by_column = list(zip(*words, strict=True))
        labels = _Labels({name: by_column[place] for name, place in self._label_places.items()}, word_lines)
        multiwords = filter(None, (parse_multiword(*token, len(words)) for token in other_tokens))
        return Record(by_column[self._form], word_lines[0], comments, labels, multiwords=without_overlaps(multiwords))

    def _is_comment(self, line: str, *, after_a_word: bool) -> bool:
        """Return whether a line that begins with # is a comment. Unless the ID comes first, it may be a word's."""
        return self._id == 0 or (not after_a_word and line.startswith("# ") and "\t" not in line)

    def _drop_trailing_tabs(self, fields: list[str], line: int) -> None:
        """Remove blank fields past the last column, and raise a fault if the number of fields is still wrong."""
        width = len(self._names)
        while len(fields) > width and not fields[-1].strip():
            fields.pop()
        if len(fields) == width:
            return
        if self._names_are_given:
            expected = "--columns names"
        else:
            expected = "CoNLL-U has" if self._names == _STANDARD_COLUMNS else "its header has"
        raise Fault(
            line, f"has {len(fields)} tab-separated fields, and {expected} {width}. Fix it, or check --input-format."
        )


def parse_comment(line: str) -> tuple[str, str] | None:
    """Return the column name and the value of a `# key = value` comment, or None for any other comment."""
    comment = _COMMENT.fullmatch(line)
    if not comment:
        return None
    key = comment[1].replace(" ", "_")
    return f"input_{key}" if key in LABELS else key, comment[2].strip()


def parse_labels(name: str, fields: Sequence[str], lines: Sequence[int]) -> Sequence[str | int | None]:
    """Return one column of a sentence's labels, with None for `_`. Heads become numbers."""
    labels = [None if field in ("_", "") else field for field in map(str.strip, fields)]
    if name not in _HEADS:
        return labels
    for head, line in zip(labels, lines, strict=True):
        if head and not (head.isdecimal() and len(head) < 10 and int(head) <= len(labels)):
            raise Fault(line, f"has the head {head!r:.30}. Give a word ID from 0 to {len(labels)}, or _.")
    return [None if head is None else int(head) for head in labels]


def parse_multiword(token_id: str, form: str, misc: str, sentence_length: int) -> Multiword | None:
    """Return the multiword token of a line, or None if its ID is no range of the sentence's words or it has no form."""
    found = _MULTIWORD_ID.fullmatch(token_id)
    if not found or form.strip() in ("", "_"):
        return None
    first, last = int(found[1]), int(found[2])
    return Multiword(first - 1, last - first + 1, form.strip(), misc) if 1 <= first <= last <= sentence_length else None


def without_overlaps(multiwords: Iterable[Multiword]) -> list[Multiword]:
    """Sort the multiword tokens, and drop each one that overlaps an earlier one."""
    kept: list[Multiword] = []
    for token in sorted(multiwords):
        if not kept or token.first >= kept[-1].first + kept[-1].words:
            kept.append(token)
    return kept
