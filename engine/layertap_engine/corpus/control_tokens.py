"""Decide which control tokens, such as [MASK], are fed as the model's real tokens when they are typed in a text."""

import functools
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_kernels.arrays import Bools
from .values import utf8_of


@dataclass(frozen=True)
class TypedTokens:
    """The control tokens that count as real when a text holds them. Any others are tokenized as plain text."""

    anywhere: tuple[str, ...] = ()
    """The tokens that count in a text that is not a chat, and in the messages of a conversation."""
    in_chats: tuple[str, ...] = ()
    """The tokens that count in a chat."""
    chat_openings: tuple[str, ...] = ()
    """A text that begins with one of these is a chat: the model's chat template made it."""

    @property
    def all(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.anywhere, *self.in_chats]))

    def fed_in(self, text: str) -> tuple[str, ...]:
        """Return the tokens that count in this text."""
        return self.in_chats if text.lstrip().startswith(self.chat_openings) else self.anywhere

    def found_in(self, texts: pa.Array) -> Bools:
        """Return whether each text is a chat, or holds a token that counts anywhere. The other texts are plain."""
        return hold_any(texts, self.anywhere) | begin_with(texts, self.chat_openings)


def hold_any(texts: pa.Array, tokens: tuple[str, ...]) -> Bools:
    """Return whether each text holds any of the `tokens`."""
    return _search(texts, "", tokens)


def begin_with(texts: pa.Array, openings: tuple[str, ...]) -> Bools:
    """Return whether each text begins with any of the `openings`, after any white space."""
    return _search(texts, r"^\s*", openings)


def _search(texts: pa.Array, prefix: str, tokens: tuple[str, ...]) -> Bools:
    """Return whether each text has a match of the pattern `prefix` that one of the `tokens` follows."""
    if tokens:
        first_bytes, pattern = _first_bytes_and_pattern(tokens)
        # Arrow compiles the pattern in every call. That is not needed if no text has the first byte of a token.
        data = utf8_of(texts)[0].tobytes()
        if any(byte in data for byte in first_bytes):
            return np.asarray(pc.match_substring_regex(texts, f"{prefix}({pattern})"))
    return np.zeros(len(texts), bool)


@functools.lru_cache(maxsize=64)
def _first_bytes_and_pattern(tokens: tuple[str, ...]) -> tuple[set[bytes], str]:
    return {token.encode()[:1] for token in tokens}, "|".join(map(literal, tokens))


def literal(text: str) -> str:
    """Return the pattern that matches exactly this text. It is `re.escape` for Arrow's regular expressions."""
    return re.sub(r"\W", lambda other: f"\\x{{{ord(other[0]):x}}}", text)
