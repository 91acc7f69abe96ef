"""Read word/TAG text: one sentence on each line."""

import re
from collections.abc import Iterator

from layertap_engine.corpus.record import Fault, Item, Record
from .source import Head, Source

_SEPARATORS = "/_|"
_TAG = re.compile(r"[A-Z][\w$*+|:=-]*|[a-z][a-z$*+-]{0,9}|[^\w\s]{1,3}|-[A-Z]+-")


def looks_tagged(head: Head) -> bool:
    tokens = _tokens(head)
    parts = [token.rpartition(_separator(tokens)) for token in tokens[:20]]
    tagged = sum(bool(word and _TAG.fullmatch(tag)) for word, _, tag in parts)
    return tagged > 0.8 * len(parts) and any(" " in line.strip() for _, line in head)


def read_tagged(source: Source) -> Iterator[Item]:
    """The tag follows the last separator, so 1/2/CD is a word too."""
    separator = _separator(_tokens(source.head()))
    for number, line in source.lines():
        if not isinstance(line, str):
            yield line
        elif not _is_comment(line):
            parts = [token.rpartition(separator) for token in line.split()]
            if bare := next(("".join(part) for part in parts if not all(part)), None):
                yield Fault(
                    number, f"has {bare!r:.40}, which is not word{separator}TAG. Tag it, or check --input-format."
                )
            else:
                yield Record([word for word, _, _ in parts], number, labels={"tag": [tag for _, _, tag in parts]})


def _is_comment(line: str) -> bool:
    return not line.split(maxsplit=1)[0].strip("#")


def _tokens(head: Head) -> list[str]:
    return [token for _, line in head if not _is_comment(line) for token in line[:1000].split()][:1000]


def _separator(tokens: list[str]) -> str:
    return max(_SEPARATORS, key=lambda separator: sum(separator in token[1:-1] for token in tokens))
