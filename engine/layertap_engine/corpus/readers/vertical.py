"""Read a vertical file, as CWB, Korp and Sketch Engine have them: a token on each line, between lines of markup."""

import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from layertap_engine.config.names import find_name
from layertap_engine.corpus.record import MAX_NESTING, MAX_RECORD_BYTES, TOO_LARGE, Blank, Fault, Item, Record, size_of
from layertap_engine.system.errors import InputError
from .columns import SKIP, WORD_NAMES, Columns, no_such_column, repeated
from .source import Head, Source

_TAG = re.compile(
    r"<(?P<closes>/?)(?P<name>[A-Za-z_][\w.:-]*+)(?P<rest>(?:\s++[\w.:-]++=.*?|\s[^\t]*?)?)(?P<empty>/?)>"
)
_ATTRIBUTE = re.compile(r"""([\w.:-]++)\s*+=\s*+(?:"([^"]*+)"|'([^']*+)'|([^\s"']++))""")
_NOTE = re.compile(r"<!--.*-->|<\?.*\?>|<!DOCTYPE.*>")
_POSITIONAL = re.compile(r"(?i)<!--\s*(?:#vrt\s+)?positional.attributes:(.*)-->")
_ENTITY = re.compile(r"&(amp|lt|gt|quot|apos|#\d{1,7}|#x[0-9a-fA-F]{1,6});")
_SENTENCES = ("s", "sentence", "sent")
_PARAGRAPHS = ("p", "paragraph", "seg", "u", "l")
_USUAL = (*_SENTENCES, *_PARAGRAPHS, "text", "doc", "corpus")
_GLUE = "g"


def looks_vertical(head: Head) -> bool:
    """Tags alone do not show it, since a vocabulary has <unk>. Its tokens have columns, or are in sentences."""
    lines = [line.strip() for _, line in head if not _NOTE.fullmatch(line.strip())]
    tokens = [line for line in lines if not _TAG.fullmatch(line)]
    plain = sum(not re.search(r"\s|</", line.partition("\t")[0]) for line in tokens)
    if not (tokens and _TAG.fullmatch(lines[0]) and 3 * len(tokens) >= len(lines) and plain >= 0.9 * len(tokens)):
        return False
    ends_a_sentence = (
        above[0] != "<" and line[2:-1] in _SENTENCES and line[:2] == "</" for above, line in pairwise(lines)
    )
    return any(ends_a_sentence) or (2 * sum("\t" in line for line in tokens) > len(tokens) and "=" in lines[0])


@dataclass
class _Element:
    name: str
    attributes: dict[str, str]
    """Named as in CWB, such as `text_id`."""


@dataclass
class _Sentence:
    line: int
    depth: int
    """How many elements enclose all of it. Those that open inside it label its words."""
    columns: dict[str, str]
    words: list[dict[str, str | None]] = field(default_factory=list)
    size: int = 0
    fault: Fault | None = None

    def finished(self, word: str) -> Record | Fault:
        names = dict.fromkeys(name for fields in self.words for name in fields if name not in (word, SKIP))
        labels = {name: [fields.get(name) for fields in self.words] for name in names}
        return self.fault or Record([str(fields[word]) for fields in self.words], self.line, {**self.columns}, labels)


def read_vertical(source: Source, columns: Columns) -> Iterator[Item]:
    """A record is a sentence's element, or where there are none a paragraph's. Outside those, any markup ends one."""
    names, word = _names(source, columns)
    tags = [tag for _, line in source.head() if (tag := _TAG.fullmatch(line.strip()))]
    units = _SENTENCES if any(tag["name"].lower() in _SENTENCES for tag in tags) else (*_SENTENCES, *_PARAGRAPHS)
    structures = {*_USUAL, *(tag["name"].lower() for tag in tags if tag["closes"])}
    elements: list[_Element] = []
    sentence: _Sentence | None = None
    for number, line in source.lines():
        if isinstance(line, str) and _NOTE.fullmatch(line.strip()):
            continue
        tag = _TAG.fullmatch(line.strip()) if isinstance(line, str) else None
        if tag and len(names) == 1 and tag[0] == f"<{tag['name']}>" and tag["name"].lower() not in structures:
            tag = None  # a token such as <unk>
        if tag and tag["empty"]:
            if tag["name"] == _GLUE and sentence and sentence.words:
                sentence.words[-1]["misc"] = "SpaceAfter=No"
        elif tag or isinstance(line, Blank):
            if tag:
                _follow(tag, elements, number)
            is_boundary = (tag and tag["name"].lower() in units) or not _sentence_depth(elements, units)
            if sentence and is_boundary:
                yield sentence.finished(word)
                sentence = None
        elif not isinstance(line, Blank):
            if not sentence:
                depth = _sentence_depth(elements, units) or len(elements)
                sentence = _Sentence(number, depth, _attributes(elements[:depth]))
            _add_token(sentence, line, number, names, _attributes(elements[sentence.depth :]))
    if sentence:
        yield sentence.finished(word)


def _names(source: Source, columns: Columns) -> tuple[Sequence[str], str]:
    """Of the columns, and of the word's."""
    lines = [line.strip(" ") for _, line in source.head()]
    declared = next(filter(None, map(_POSITIONAL.fullmatch, lines)), None)
    widths = [line.count("\t") + 1 for line in lines if not (_TAG.fullmatch(line.strip()) or _NOTE.fullmatch(line))]
    numbered = ["word", *(f"column_{number}" for number in range(2, max(widths, key=widths.count, default=1) + 1))]
    names = columns.names or ([name.rstrip("/") for name in declared[1].split()] if declared else []) or numbered
    if twice := repeated([name for name in names if name != SKIP]):
        raise InputError(f'{source.name} names the attribute "{twice}" twice. Name them with --columns.')
    wanted = [columns.text] if columns.text else [*WORD_NAMES, *([] if columns.names else names[:1])]
    if not (word := next(filter(None, (find_name(name, names) for name in wanted)), None)):
        raise no_such_column(source.name, columns.text or "word", names, columns.flag)
    return names, word


def _follow(tag: re.Match[str], elements: list[_Element], line: int) -> None:
    """As in CWB, an element ends where another of its name begins. Elements may overlap."""
    name = tag["name"]
    elements[:] = [one for one in elements if one.name != name]
    if not tag["closes"]:
        found = _ATTRIBUTE.findall(tag["rest"])
        elements.append(_Element(name, {f"{name}_{key}": _unescaped("".join(values)) for key, *values in found}))
    if len(elements) > MAX_NESTING:
        raise Fault(line, f"leaves over {MAX_NESTING} elements open. Close them, or check --input-format.")


def _sentence_depth(elements: Sequence[_Element], units: Sequence[str]) -> int:
    """How many of the open elements there are up to the sentence's, or 0."""
    return next((depth for depth, one in enumerate(elements, 1) if one.name.lower() in units), 0)


def _attributes(elements: Sequence[_Element]) -> dict[str, str]:
    return {name: value for element in elements for name, value in element.attributes.items()}


def _add_token(sentence: _Sentence, line: str | Fault, number: int, names: Sequence[str], more: dict[str, str]) -> None:
    if isinstance(line, Fault):
        sentence.fault = sentence.fault or line
        return
    sentence.size, cells = sentence.size + size_of(line) + 1, [cell.strip() for cell in line.split("\t")]
    if sentence.size > MAX_RECORD_BYTES:
        raise Fault(number, f"{TOO_LARGE} Put each sentence between <s> and </s>.")
    if len(cells) < len(names) or any(cells[len(names) :]) or not cells[0]:
        reason = f"fills {sum(map(bool, cells))} of {len(names)} columns. Give each token all, with tabs between them."
        sentence.fault = sentence.fault or Fault(number, reason)
    else:
        sentence.words.append({**more, **{name: _unescaped(cell) for name, cell in zip(names, cells, strict=False)}})


def _unescaped(text: str) -> str:
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text) if "&" in text else text
