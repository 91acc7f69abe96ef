"""A corpus in Python objects."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from layertap_engine.corpus.record import Record
from layertap_engine.errors import InputError


def read_texts(texts: Iterable[str | Iterable[str]]) -> Iterator[Record]:
    """One record for each item, even a blank one, so that record numbers are places in `texts`."""
    for number, item in enumerate(texts):
        words = list(item) if isinstance(item, Iterable) and not isinstance(item, str | dict | set) else [item]
        for word in words:
            if not isinstance(word, str):
                raise InputError(f"Text {number} holds {word!r:.60}. Give a string, or a list of strings (its words).")
            try:
                word.encode()
            except UnicodeEncodeError as error:
                raise InputError(f"Text {number} holds a lone surrogate. Decode its source again.") from error
        yield Record(item if isinstance(item, str) else [str(word) for word in words])


def sample_texts() -> list[str]:
    """A little varied English, for measuring speed and accuracy."""
    return Path(__file__).with_name("sample.txt").read_text(encoding="utf-8").splitlines()
