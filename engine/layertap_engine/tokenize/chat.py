"""Render a model's chat template as transformers does, in Jinja's sandbox."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from layertap_engine.config.options import Frame
from layertap_engine.system.errors import InputError, first_line

_CONTENT = "\ue000content\ue001"
"""Stands in for a message's text. No template has these private characters."""


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    tokens: Mapping[str, str]
    """The variables that name special tokens, such as `bos_token`."""

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        given = {"add_generation_prompt": False, "tools": None, "documents": None, **self.tokens, **variables}
        try:
            return str(_compiled(self.source).render(messages=messages, **given))
        except Exception as error:  # it is somebody else's program
            raise InputError(f"the model's chat template fails: {first_line(error)}") from error

    def frame(self, system: str | None, *, structured: bool, **variables: Any) -> Frame:
        """What the template puts around one message of the user's. `structured` content is a list of parts."""
        turns = [("system", system)] * bool(system) + [("user", f" {_CONTENT} ")]
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if structured else text} for role, text in turns
        ]
        rendered = self.render(messages, **variables)
        trims = f" {_CONTENT} " not in rendered
        if len(sides := rendered.split(_CONTENT if trims else f" {_CONTENT} ")) != 2:
            raise InputError("the model's chat template drops, repeats or rewrites a message")
        return Frame(sides[0], sides[1], trims=trims, bare=True)

    def openings(self, marks: Sequence[str]) -> tuple[str, ...]:
        """How its conversations begin: up to the first of the `marks` after the start token, or else up to the text."""
        start, found, failure = self.tokens.get("bos_token", ""), dict[str, None](), None
        for roles in (["user"], ["system", "user"]):
            try:
                rendered = self.render([{"role": role, "content": _CONTENT} for role in roles])
            except InputError as error:  # many templates refuse a system message
                failure = failure or error
                continue
            opening = rendered.partition(_CONTENT)[0].strip() if _CONTENT in rendered else ""
            skipped = len(start) if opening.startswith(start) and self._adds_start else 0
            ends = [at + len(mark) for mark in marks if (at := opening.find(mark, skipped)) >= 0]
            found[opening[: min(ends, default=None)]] = None
        if failure and not found:
            raise InputError(f"--control-tokens auto cannot tell chats from prose, as {failure}. Choose text or feed.")
        return tuple(filter(None, found))

    def without_start(self, openings: Sequence[str]) -> tuple[str, ...]:
        """People often cut the start token off a rendered chat, since the tokenizer adds it again."""
        start = self.tokens.get("bos_token", "") if self._adds_start else ""
        return tuple(filter(None, (one.removeprefix(start).lstrip() for one in openings)))

    @property
    def _adds_start(self) -> bool:
        """Whether the start token only begins a conversation. In some models it begins every turn."""
        start = self.tokens.get("bos_token", "")
        turns = [{"role": role, "content": _CONTENT} for role in ("user", "assistant")]
        try:
            return bool(start) and self.render(turns).count(start) == 1
        except InputError:
            return False


@functools.cache
def _compiled(source: str) -> Any:
    from jinja2 import TemplateError
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """transformers has this tag to mark the assistant's text. It prints what it encloses."""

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
