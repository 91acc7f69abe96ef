"""Feed a record together with the text around it: a prompt, a chat template's text, or the other half of a pair.

`ChatTemplate` finds out what a model's template adds. `Splice` joins such text to the record before it is tokenized,
since a token may reach across the join, and afterwards sorts the tokens by where they came from.
"""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.config.options import Frame
from layertap_engine.system.errors import InputError, first_line
from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import owners
from .tokens import FIRST, LEAD, RUNS, SECOND, TRAIL, Tokens

_CONTENT = "\ue000content\ue001"
"""A placeholder for a message's text. No template contains these private-use characters."""
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\x{3000}-\x{30ff}\x{ff00}-\x{ff65}]"
"""The scripts that put no space between words, and their punctuation."""
_NO_SPACE_BETWEEN = (
    (r"(^|\s)$", ""),
    ("", r"^($|\s)"),
    (f"{_UNSPACED}$", f"^{_UNSPACED}"),
    ("", r"^[.,;:!?%)\]}\x{201d}]+(\s|$)"),
    ("", r"(?i)^(['\x{2019}](s|d|m|ll|re|ve)|n['\x{2019}]t)\b"),
    (r"([(\[{]|(^|\s)[\x{201c}\x{2018}])$", ""),
    (r"\p{Sc}$", r"^\d"),
    (r"\pL-$", ""),
)
"""Patterns for the end of a first text and the start of a second, between which no space is added.

Either there is a space already, or a writer would put none.
"""


@dataclass(frozen=True)
class ChatTemplate:
    """A model's chat template. It is rendered as transformers does it, in Jinja's sandbox."""

    source: str
    tokens: Mapping[str, str]
    """The template's variables that name special tokens, such as `bos_token`."""

    @property
    def hash(self) -> str:
        """A digest of the template. A model's own hash does not cover its chat_template.jinja."""
        return hashlib.sha256(self.source.encode()).hexdigest()

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        given = {"add_generation_prompt": False, "tools": None, "documents": None, **self.tokens, **variables}
        try:
            return str(_compile_template(self.source).render(messages=messages, **given))
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the model's chat template fails: {first_line(error)}") from error

    def frame(self, system: str | None, *, structured: bool, **variables: Any) -> Frame:
        """Return the text that the template puts around a user's message, after any `system` message.

        With `structured`, each message's content is given as a list of typed items, and not as a string.
        """
        padded = f" {_CONTENT} "  # the spaces show whether the template trims messages
        turns = [("system", system), ("user", padded)] if system else [("user", padded)]
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if structured else text} for role, text in turns
        ]
        rendered = self.render(messages, **variables)
        trims = padded not in rendered
        sides = rendered.split(_CONTENT if trims else padded)
        if len(sides) != 2:
            raise InputError("the model's chat template drops, repeats or rewrites a message")
        return Frame(sides[0], sides[1], trims=trims, bare=True)

    def openings(self, added_tokens: Sequence[str]) -> tuple[str, ...]:
        """Return the texts with which a rendered chat can begin.

        Each goes up to the end of the first added token after the start token, or else up to the first message.
        """
        openings: list[str] = []
        first_error = None
        for roles in (["user"], ["system", "user"]):
            try:
                rendered = self.render([{"role": role, "content": _CONTENT} for role in roles])
            except InputError as error:  # many templates refuse a system message
                first_error = first_error or error
                continue
            opening = rendered.partition(_CONTENT)[0].strip() if _CONTENT in rendered else ""
            start = self._start_token()
            search_from = len(start) if opening.startswith(start) else 0
            ends = [at + len(token) for token in added_tokens if (at := opening.find(token, search_from)) >= 0]
            openings.append(opening[: min(ends)] if ends else opening)
        if first_error and not openings:
            raise InputError(
                f"--control-tokens auto cannot tell chats from prose, as {first_error}. Choose text or feed."
            )
        return tuple(dict.fromkeys(opening for opening in openings if opening))

    def without_start(self, openings: Sequence[str]) -> tuple[str, ...]:
        """Remove the start token from each opening. People often cut it off a chat, since the tokenizer adds it too."""
        start = self._start_token()
        shortened = (opening.removeprefix(start).lstrip() for opening in openings)
        return tuple(opening for opening in shortened if opening)

    def _start_token(self) -> str:
        """Return the token that the template writes once, to begin a chat, or "". Some write theirs in every turn."""
        start = self.tokens.get("bos_token", "")
        turns = [{"role": role, "content": _CONTENT} for role in ("user", "assistant")]
        try:
            return start if start and self.render(turns).count(start) == 1 else ""
        except InputError:
            return ""


@functools.cache
def _compile_template(source: str) -> Any:
    from jinja2 import TemplateError
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """The tag with which transformers marks the assistant's text. Here it just prints what it encloses."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def fail(message: str) -> None:
        raise TemplateError(message)

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols])
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.globals |= {"raise_exception": fail, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    return jinja.from_string(source)


@dataclass(frozen=True)
class Splice:
    """Records that have been joined to the text around them. All offsets and lengths count code points."""

    texts: pa.Array
    """The joined text of each record. This is what is tokenized."""
    content_start: int
    content_stops: Ints
    """In its joined text, each record's own content lies from `content_start` up to its stop."""
    origins: Ints
    """(records, 1 or 2): where each of the record's own texts would start, if it had not been trimmed."""
    lengths: Ints
    """(records, 1 or 2): the length of each of the record's own texts."""

    @classmethod
    def of(cls, frame: Frame, first: pa.Array, second: pa.Array | None) -> Self:
        """Put each text in the frame. If there are `second` texts, each pair is first joined into one running text."""
        if second is None:
            body = first
            lengths = _lengths(first)[:, None]
            origins = np.zeros_like(lengths)
        else:
            body = pc.binary_join_element_wise(first, second, _separators(first, second))
            lengths = np.column_stack([_lengths(first), _lengths(second)])
            origins = np.column_stack([np.zeros(len(first), np.int64), _lengths(body) - lengths[:, 1]])
        origins += len(frame.before)
        if frame.trims:
            origins -= (_lengths(body) - _lengths(pc.utf8_ltrim_whitespace(body)))[:, None]
            body = pc.utf8_trim_whitespace(body)
        stops = len(frame.before) + _lengths(body)
        if not frame.after:  # every token up to the end is then content, even one with an empty span there
            stops += 1
        texts = pc.binary_join_element_wise(frame.before, body, frame.after, "")
        return cls(texts, len(frame.before), stops, origins, lengths)

    def separate(self, tokens: Tokens) -> Tokens:
        """Sort the tokens of the joined texts into their runs, and give them offsets into the record's own texts."""
        records = owners(tokens.lengths)
        is_joined_pair = self.lengths.shape[1] == 2
        in_joined_text = tokens.kinds == FIRST
        kinds = tokens.kinds.copy()
        if is_joined_pair:  # a token that reaches into the second text belongs to that text
            first_text_ends = (self.origins + self.lengths)[records, 0]
            kinds[in_joined_text & (tokens.ends > first_text_ends)] = SECOND
        kinds[in_joined_text & (tokens.starts >= self.content_stops[records])] = TRAIL
        if self.content_start:
            kinds[in_joined_text & (tokens.ends <= self.content_start)] = LEAD
        # Normalising can reorder offsets a little. So count the tokens of each kind, and assign the kinds in order.
        runs = np.bincount(RUNS * records + kinds, minlength=tokens.runs.size).reshape(-1, RUNS)
        kinds = owners(runs.ravel()) % RUNS
        is_special = kinds % 2 == 0

        # The second text of a pair that was not joined was tokenized by itself, so its offsets are already right.
        segments = (kinds >= SECOND).astype(np.int64) if is_joined_pair else tokens.segments
        needs_shift = (segments == 0) | is_joined_pair
        sides = segments if is_joined_pair else 0
        origins, lengths = self.origins[records, sides], self.lengths[records, sides]
        starts = np.where(needs_shift, np.clip(tokens.starts - origins, 0, lengths), tokens.starts)
        ends = np.where(needs_shift, np.clip(tokens.ends - origins, 0, lengths), tokens.ends)
        follows_text = needs_shift & is_special & (kinds > FIRST)
        starts[follows_text] = ends[follows_text] = lengths[follows_text]
        starts[kinds == LEAD] = ends[kinds == LEAD] = 0
        framing = in_joined_text & is_special
        return replace(tokens, starts=starts, ends=ends, segments=segments, runs=runs, framing=framing)


def _separators(first: pa.Array, second: pa.Array) -> pa.Array:
    """Return what goes between the two texts of each pair: a space, or nothing."""

    def matching(texts: pa.Array, pattern: str) -> Bools:
        return np.asarray(pc.match_substring_regex(texts, pattern))

    no_space = np.any([matching(first, end) & matching(second, start) for end, start in _NO_SPACE_BETWEEN], axis=0)
    is_suspended = matching(first, "-$") & matching(second, r"^(and|or|to)\s")  # as in "pre- and post-war"
    return pc.if_else(no_space & ~is_suspended, "", " ")


def _lengths(texts: pa.Array) -> Ints:
    return np.asarray(pc.utf8_length(texts), np.int64)
