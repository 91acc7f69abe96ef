"""Decide which control tokens, such as [MASK], are fed as the model's real tokens when they are typed in a text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_kernels.arrays import Bools


@dataclass(frozen=True)
class TypedTokens:
    """The control tokens that count as real when a text holds them. Any others are tokenized as plain text."""

    anywhere: tuple[str, ...] = ()
    """The tokens that count in a text that is not a chat."""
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
        pattern = "|".join([*map(literal, self.anywhere), *(rf"^\s*{literal(one)}" for one in self.chat_openings)])
        return np.asarray(pc.match_substring_regex(texts, pattern)) if pattern else np.zeros(len(texts), bool)


def begin_with(texts: pa.Array, openings: Sequence[str]) -> Bools:
    """Return whether each text begins with any of the `openings`, after any white space."""
    if not openings:
        return np.zeros(len(texts), bool)
    return np.asarray(pc.match_substring_regex(texts, rf"^\s*({'|'.join(map(literal, openings))})"))


def literal(text: str) -> str:
    """Return the pattern that matches exactly this text. It is `re.escape` for Arrow's regular expressions."""
    return re.sub(r"\W", lambda other: f"\\x{{{ord(other[0]):x}}}", text)
