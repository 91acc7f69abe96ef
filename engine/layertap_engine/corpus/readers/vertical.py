"""Read a vertical file, as CWB, Korp and Sketch Engine have them: a token on each line, between lines of markup."""

import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from layertap_engine.config.choices import find_name
from layertap_engine.corpus.record import MAX_NESTING, MAX_RECORD_BYTES, TOO_LARGE, Blank, Fault, Item, Record, size_of
from layertap_engine.system.errors import InputError
from .columns import SKIP, WORD_NAMES, Columns, no_such_column, repeated
from .source import Head, Source

_TAG = re.compile(
    r"<(?P<closes>/?)(?P<name>[A-Za-z_][\w.:-]*+)(?P<rest>(?:\s++[\w.:-]++=.*?|\s[^\t]*?)?)(?P<empty>/?)>"
)
_ATTRIBUTE = re.compile(r"""([\w.:-]++)\s*+=\s*+(?:"([^"]*+)"|'([^']*+)'|([^\s"']++))""")
_XML_COMMENT = re.compile(r"<!--.*-->|<\?.*\?>|<!DOCTYPE.*>")
_POSITIONAL = re.compile(r"(?i)<!--\s*(?:#vrt\s+)?positional.attributes:(.*)-->")
_ENTITY = re.compile(r"&(amp|lt|gt|quot|apos|#\d{1,7}|#x[0-9a-fA-F]{1,6});")
_SENTENCES = ("s", "sentence", "sent")
_PARAGRAPHS = ("p", "paragraph", "seg", "u", "l")
_USUAL_ELEMENTS = (*_SENTENCES, *_PARAGRAPHS, "text", "doc", "corpus")
_GLUE = "g"
"""The element <g/> says that there is no space between two tokens."""


def looks_vertical(head: Head) -> bool:
    """Return whether the file has tags, and tokens that either have columns or lie in sentences.

    Tags alone do not show it, since a vocabulary has <unk>.
    """
    lines = [line.strip() for _, line in head if not _XML_COMMENT.fullmatch(line.strip())]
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
    """An XML element that is open."""

    name: str
    attributes: dict[str, str]
    """The attributes, named as in CWB, such as `text_id`."""


@dataclass
class _Sentence:
    """A sentence that is being read."""

    line: int
    depth: int
    """How many elements enclose the whole sentence. Elements that open inside it label its words."""
    columns: dict[str, str]
    words: list[dict[str, str | None]] = field(default_factory=list)
    size: int = 0
    fault: Fault | None = None

    def finished(self, word: str) -> Record | Fault:
        names = dict.fromkeys(name for fields in self.words for name in fields if name not in (word, SKIP))
        labels = {name: [fields.get(name) for fields in self.words] for name in names}
        return self.fault or Record([str(fields[word]) for fields in self.words], self.line, {**self.columns}, labels)


def read_vertical(source: Source, columns: Columns) -> Iterator[Item]:
    """Yield a record for each sentence's element or, in a file without those, each paragraph's.

    Outside such elements, any tag or blank line ends a record.
    """
    names, word = _column_names(source, columns)
    tags = [tag for _, line in source.head() if (tag := _TAG.fullmatch(line.strip()))]
    units = _SENTENCES if any(tag["name"].lower() in _SENTENCES for tag in tags) else (*_SENTENCES, *_PARAGRAPHS)
    structures = {*_USUAL_ELEMENTS, *(tag["name"].lower() for tag in tags if tag["closes"])}
    elements: list[_Element] = []
    sentence: _Sentence | None = None
    for number, line in source.lines():
        if isinstance(line, str) and _XML_COMMENT.fullmatch(line.strip()):
            continue
        tag = _TAG.fullmatch(line.strip()) if isinstance(line, str) else None
        if tag and len(names) == 1 and tag[0] == f"<{tag['name']}>" and tag["name"].lower() not in structures:
            tag = None  # a token such as <unk>
        if tag and tag["empty"]:
            if tag["name"] == _GLUE and sentence and sentence.words:
                sentence.words[-1]["misc"] = "SpaceAfter=No"
        elif tag or isinstance(line, Blank):
            if tag:
                _open_or_close(tag, elements, number)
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


def _column_names(source: Source, columns: Columns) -> tuple[Sequence[str], str]:
    """Return the names of all the columns, and the name of the words' column."""
    lines = [line.strip(" ") for _, line in source.head()]
    declared = next(filter(None, map(_POSITIONAL.fullmatch, lines)), None)
    widths = [
        line.count("\t") + 1 for line in lines if not (_TAG.fullmatch(line.strip()) or _XML_COMMENT.fullmatch(line))
    ]
    numbered = ["word", *(f"column_{number}" for number in range(2, max(widths, key=widths.count, default=1) + 1))]
    declared_names = [name.rstrip("/") for name in declared[1].split()] if declared else []
    names = columns.names or declared_names or numbered
    if twice := repeated([name for name in names if name != SKIP]):
        raise InputError(f'{source.name} names the attribute "{twice}" twice. Name them with --columns.')
    wanted = [columns.text] if columns.text else [*WORD_NAMES, *([] if columns.names else names[:1])]
    if not (word := next(filter(None, (find_name(name, names) for name in wanted)), None)):
        raise no_such_column(source.name, columns.text or "word", names, columns.flag)
    return names, word


def _open_or_close(tag: re.Match[str], elements: list[_Element], line: int) -> None:
    """Update the open elements for a tag.

    As in CWB, elements may overlap, and one ends where another of its name begins.
    """
    name = tag["name"]
    elements[:] = [one for one in elements if one.name != name]
    if not tag["closes"]:
        found = _ATTRIBUTE.findall(tag["rest"])
        elements.append(_Element(name, {f"{name}_{key}": _unescaped("".join(values)) for key, *values in found}))
    if len(elements) > MAX_NESTING:
        raise Fault(line, f"leaves over {MAX_NESTING} elements open. Close them, or check --input-format.")


def _sentence_depth(elements: Sequence[_Element], units: Sequence[str]) -> int:
    """Return how many elements are open up to and including the sentence's, or 0 outside a sentence."""
    return next((depth for depth, one in enumerate(elements, 1) if one.name.lower() in units), 0)


def _attributes(elements: Sequence[_Element]) -> dict[str, str]:
    return {name: value for element in elements for name, value in element.attributes.items()}


def _add_token(
    sentence: _Sentence, line: str | Fault, number: int, names: Sequence[str], inner_attributes: dict[str, str]
) -> None:
    if isinstance(line, Fault):
        sentence.fault = sentence.fault or line
        return
    cells = [cell.strip() for cell in line.split("\t")]
    sentence.size += size_of(line) + 1
    if sentence.size > MAX_RECORD_BYTES:
        raise Fault(number, f"{TOO_LARGE} Put each sentence between <s> and </s>.")
    if len(cells) < len(names) or any(cells[len(names) :]) or not cells[0]:
        reason = f"fills {sum(map(bool, cells))} of {len(names)} columns. Give each token all, with tabs between them."
        sentence.fault = sentence.fault or Fault(number, reason)
    else:
        sentence.words.append(
            {**inner_attributes, **{name: _unescaped(cell) for name, cell in zip(names, cells, strict=False)}}
        )


def _unescaped(text: str) -> str:
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text) if "&" in text else text
