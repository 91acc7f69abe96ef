"""Feed conversations through the model's chat template.

A conversation's record holds only what was said, so its words and offsets are the same for every model. While a corpus
is read, a `ChatRenderer` notes what the template writes around each message, and the store keeps that too.
`tokenize_chats` later joins the two again, and marks the tokens that are the template's.

White space at the ends of a message is trimmed by some templates and fed by others. Where it is fed, it counts as the
template's text. What is left of the message without it is called its core.
"""

import functools
import re
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise

import numpy as np
import pyarrow as pa

from layertap_engine.config.ablations import INPUT_ABLATIONS
from layertap_engine.config.options import Options
from layertap_engine.corpus.block import TEMPLATE_FIELDS, TURNS, Words, word_counts
from layertap_engine.corpus.record import Fault, Record, Turn, beside_turns
from layertap_engine.system.errors import InputError, log
from layertap_kernels.ragged import count_up_to, offsets_of, owners
from .prompts import ChatTemplate
from .tokenizer import Tokenizer
from .tokens import FIRST, LEAD, RUNS, Tokens

_END_OF_CORE = "\ue000{}\ue001"
"""A mark that shows where a message ends up in the rendered text. No template contains these private-use characters."""
_MARK = re.compile(_END_OF_CORE.format(r"(\d+)"))

_USUAL_ROLES = ("system", "developer", "user", "assistant")


def needs_conversations(options: Options) -> bool:
    """Return whether the options make every record a conversation, or make no sense for any other."""
    return options.chat or options.generation_prompt or options.unit == "turn"


class _NotFed(Exception):
    """A record that the template does not feed as it is. The message is the reason of its `Fault`."""


class ChatRenderer:
    """Gives the messages of each conversation the text that the model's template writes around them."""

    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._now = datetime.now()  # some templates write the time, which must not change between two renderings
        self._has_warned = False

    def __call__(self, record: Record) -> Record | Fault:
        """Return the record ready to be tokenized, or a fault if the template does not feed it as it is."""
        if not (record.turns or needs_conversations(self._options)):
            return record
        text = record.content if isinstance(record.content, str) else " ".join(record.content)
        if record.turns and self._options.spans:
            raise InputError("--spans cannot point into messages. Choose --unit turn, or give plain texts and --chat.")
        try:
            record.turns = record.turns or [self._as_user_message(record, text)]
            self._add_template_text(record.turns, text)
        except _NotFed as error:
            return Fault(record.line or 0, str(error))
        self._warn_of_unusual_role(record.turns)
        record.columns, record.labels = beside_turns(record.columns), beside_turns(record.labels)
        return record

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        """The model's template. Asking for it refuses the options that do not go with conversations."""
        options = self._options
        if not self._tokenizer.chat:
            raise InputError(
                "A conversation is fed through the model's chat template, and this model has none. Use its chat or "
                "instruct version, or save a chat_template.jinja in its folder."
            )
        conflicts = {
            "the model's sentence-transformers recipe. Give --recipe none": options.recipe,
            "--prompt. Put that text in a system message": options.frame,
            "--special none. Leave that out": options.special == "none",
            "--boundary corrected, which is defined for running text. Leave that out": options.boundary != "none",
            **{f"--ablate {name}. Leave that out": name in options.ablate for name in INPUT_ABLATIONS},
        }
        if conflict := next(filter(conflicts.get, conflicts), None):
            raise InputError(f"A conversation is fed as its chat template writes it, so it cannot follow {conflict}.")
        return self._tokenizer.chat

    def _warn_of_unusual_role(self, turns: Sequence[Turn]) -> None:
        """Most templates write any role that they are given, so a misspelt one would pass unnoticed."""
        if not self._has_warned and (role := next((one.role for one in turns if one.role not in _USUAL_ROLES), None)):
            self._has_warned = True
            log.warning("The role %.40r is fed as it is. Most chat models know only system, user and assistant.", role)

    def _as_user_message(self, record: Record, text: str) -> Turn:
        if not self._options.chat:
            flag = "--unit turn" if self._options.unit == "turn" else "--generation-prompt"
            raise InputError(
                f'{flag} is for conversations, and the input has plain text. Give it a field "messages", or add --chat '
                "to make each text a user's message."
            )
        if record.pair is not None:
            raise InputError("--chat makes one message of each text, so it has no pairs. Leave out --pair-column.")
        if text.lstrip().startswith(self._tokenizer.typed.chat_openings):
            raise _NotFed(
                "begins as the model's chat template does, and --chat would apply that a second time. "
                "Leave out --chat, or if the text is meant so, give --control-tokens text."
            )
        return Turn(0, "user", 0, len(text))

    def _add_template_text(self, turns: Sequence[Turn], text: str) -> None:
        """Cut the rendered conversation around its messages.

        To find the messages, it is rendered a second time with a mark after each core. Searching for their text would
        not do, since a message such as "user" is in the template's text too.
        """
        contents = [text[turn.start : turn.end] for turn in turns]
        rendered = self._render(turns, contents)
        pieces = _MARK.split(self._render(turns, list(map(_marked, turns, contents))))
        marked_turns = list(map(int, pieces[1::2]))
        filled = [turn for turn in turns if contents[turn.number].strip()]
        if marked_turns != [turn.number for turn in filled]:
            lost = next((turn for turn in filled if marked_turns.count(turn.number) != 1), None)
            verb = "moves" if not lost else "repeats" if lost.number in marked_turns else "drops"
            moved = (turn for turn, number in zip(filled, marked_turns, strict=False) if turn.number != number)
            raise _not_fed_as_given(verb, lost or next(moved, turns[0]))
        at = 0
        for turn, piece in zip(filled, pieces[::2], strict=False):
            core = contents[turn.number].strip()
            if not (piece.endswith(core) and rendered.startswith(piece, at)):
                raise _not_fed_as_given("rewrites", turn)
            turn.before = piece.removesuffix(core)
            at += len(piece)
        turns[-1].after = rendered[at:]

    def _render(self, turns: Sequence[Turn], contents: Sequence[str]) -> str:
        template = self._template
        given = (turn.fields | {"role": turn.role, "content": contents[turn.number]} for turn in turns)
        # Parquet gives every message all the fields that any has, so a null is the same as no field.
        messages = [{name: value for name, value in fields.items() if value is not None} for fields in given]
        try:
            return template.render(
                messages, add_generation_prompt=self._options.generation_prompt, strftime_now=self._now.strftime
            )
        except InputError as error:
            roles = ", ".join(turn.role for turn in turns)
            raise _NotFed(f"has the roles {roles:.80}, and {str(error).rstrip('.')}. Change it to suit.") from error


def _marked(turn: Turn, content: str) -> str:
    """Put the turn's mark after the core of its content. An empty message stays as it is, since templates test that."""
    end = len(content.rstrip())
    return content[:end] + _END_OF_CORE.format(turn.number) + content[end:] if end else content


def _not_fed_as_given(verb: str, turn: Turn) -> _NotFed:
    return _NotFed(
        f"has a message that the model's chat template {verb}: turn {turn.number}, with the role {turn.role!r:.30}. "
        "Its rows would not be what the model read. Change or remove that message, or give --on-error skip."
    )


def tokenize_chats(block: pa.RecordBatch, tokenizer: Tokenizer) -> Tokens:
    """Tokenize a block of conversations, each as the one text that its template made of it.

    A token belongs to a message if it overlaps its core. Any other is the template's, and gets an empty span at the end
    of the message before it. Only the very first token is a record's lead, which each of its windows repeats.
    """
    turns, texts = Words.of(block, TURNS), block["text"].to_pylist()
    messages = [texts[record][start:end] for record, start, end in zip(*turns[1:4], strict=True)]
    as_template = functools.cache(tokenizer.as_template)
    before, after = (map(as_template, turns.fields.field(name).to_pylist()) for name in TEMPLATE_FIELDS)
    pieces = [piece for three in zip(before, map(str.strip, messages), after, strict=True) for piece in three]
    first_pieces = 3 * offsets_of(word_counts(block, TURNS))
    lengths, ids, spans = tokenizer.encode_chats(["".join(pieces[one:next_]) for one, next_ in pairwise(first_pieces)])

    # With all the fed texts laid end to end, one search finds the first and the last core that each token overlaps.
    bounds, records = offsets_of(list(map(len, pieces))), owners(lengths)
    fed_starts, fed_ends = spans[:, :2].T + bounds[first_pieces[records]]
    filled = np.flatnonzero(bounds[1::3] < bounds[2::3])
    core_starts, core_ends = bounds[1::3][filled], bounds[2::3][filled]
    firsts, lasts = count_up_to(core_ends, fed_starts), count_up_to(core_starts, fed_ends - 1) - 1
    is_template = firsts > lasts

    # Move the offsets into the records' own texts.
    indents = np.array([len(message) - len(message.lstrip()) for message in messages], np.int64)
    shifts = (turns.starts + indents)[filled] - core_starts
    follows_message = np.append(turns.records[filled], -1)[lasts] == records
    starts = np.where(follows_message, np.append(turns.ends[filled], 0)[lasts], 0)
    ends = starts.copy()
    said = np.flatnonzero(~is_template)
    starts[said] = np.maximum(fed_starts[said], core_starts[firsts[said]]) + shifts[firsts[said]]
    ends[said] = np.minimum(fed_ends[said], core_ends[lasts[said]]) + shifts[lasts[said]]

    runs = np.zeros((len(block), RUNS), np.int64)
    runs[lengths > 0, LEAD] = is_template[offsets_of(lengths)[:-1][lengths > 0]]
    runs[:, FIRST] = lengths - runs[:, LEAD]
    zeros, words = np.zeros_like(ids), spans[:, 2] if spans.shape[1] > 2 else None
    return Tokens(ids, zeros, starts, ends, zeros, runs, words=words, template=is_template)
