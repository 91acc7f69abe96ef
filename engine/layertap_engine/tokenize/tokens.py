"""The tokens of a block of records as flat arrays, and their alignment with its words."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from layertap_engine.corpus.block import Words
from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import count_up_to, covered, offsets_of, owners, places

RUNS = 5
LEAD, FIRST, BETWEEN, SECOND, TRAIL = range(RUNS)
"""The five runs of a record's tokens. For BERT and a pair, they are [CLS], a text, [SEP], the second text and [SEP].

Any run may be empty. The runs with even numbers hold the special tokens.
"""


@dataclass(frozen=True)
class Tokens:
    """The tokens of many records, end to end. Every array but `runs` has one entry for each token."""

    ids: Ints
    types: Ints
    """The token type ids, which the model is given."""
    starts: Ints
    """Offsets into the token's own text, in code points. A special token has an empty span at one end of a text."""
    ends: Ints
    segments: Ints
    """0, or 1 for a token of a pair's second text or after it."""
    runs: Ints
    """(records, 5): the number of tokens in each run."""
    framing: Bools | None = None
    """Whether the token comes from a prompt or a recipe's template. Such tokens are special, and never get a row."""
    words: Ints | None = None
    """The number of the token's word in its text, as the tokenizer splits words. Only `--score pll-l2r` needs it."""
    template: Bools | None = None
    """In conversations, whether the token is the chat template's. Such tokens are special, whatever their run."""

    @cached_property
    def lengths(self) -> Ints:
        """The number of tokens in each record."""
        return np.asarray(self.runs.sum(axis=1))

    @cached_property
    def offsets(self) -> Ints:
        """Record r has the tokens from offsets[r] up to offsets[r + 1]."""
        return offsets_of(self.lengths)

    @cached_property
    def kinds(self) -> Ints:
        """The run that each token is in, from `LEAD` to `TRAIL`."""
        return owners(self.runs.ravel()) % RUNS

    @cached_property
    def special(self) -> Bools:
        in_special_run = np.asarray(self.kinds % 2 == 0)
        return in_special_run if self.template is None else in_special_run | self.template

    @property
    def leads(self) -> Ints:
        """The number of special tokens before each record's text. Every window of the record repeats them."""
        return self.runs[:, LEAD]

    @property
    def trails(self) -> Ints:
        """The number of special tokens after each record's text. Every window of the record repeats them."""
        return self.runs[:, TRAIL]

    @property
    def special_outside_prompt(self) -> Bools:
        """Marks the special tokens to which `--special keep` gives a row."""
        return self.special if self.framing is None else self.special & ~self.framing

    def truncated(self, max_length: int, *, from_left: bool = False, as_one_text: bool = False) -> "Tokens":
        """Cut each record to `max_length` tokens.

        As in transformers, a pair loses tokens from its longer text first, unless it is fed `as_one_text`.
        """
        first, second = self.runs[:, FIRST], self.runs[:, SECOND]
        room = max_length - (self.lengths - first - second)
        runs = self.runs.copy()
        if as_one_text:
            runs[:, FIRST] = np.minimum(first, np.maximum(room - second, 0) if from_left else room)
        else:
            shorter = np.minimum(np.minimum(first, second), room // 2)
            runs[:, FIRST] = np.where(first > second, np.minimum(first, room - shorter), shorter)
        runs[:, SECOND] = np.minimum(second, room - runs[:, FIRST])

        # Each run loses one range of tokens. `cut_starts` says where in the run that range begins.
        cut_starts = np.zeros_like(runs) if from_left else runs
        if from_left and self.framing is not None:  # sentence-transformers cuts off the prompt before the text
            prompts = np.bincount(owners(self.lengths)[self.framing & (self.kinds == LEAD)], minlength=len(runs))
            cut_starts[:, LEAD] = self.leads - prompts
            lost = np.minimum(prompts, first - runs[:, FIRST])
            runs[:, LEAD] -= lost
            runs[:, FIRST] += lost
        sizes = self.runs.ravel()
        past_cut_start = places(sizes) - np.repeat(cut_starts.ravel(), sizes)
        keep = (past_cut_start < 0) | (past_cut_start >= np.repeat(sizes - runs.ravel(), sizes))
        per_token = ("ids", "types", "starts", "ends", "segments", "framing", "words", "template")
        kept = {name: values[keep] for name in per_token if (values := getattr(self, name)) is not None}
        return replace(self, runs=runs, **kept)


@dataclass(frozen=True)
class Alignment:
    """Says which tokens each word has. A token belongs to every word whose characters it overlaps.

    Words and tokens are identified by their index in the block.
    """

    firsts: Ints
    """Word w has the tokens from firsts[w] up to stops[w]. It has none if the tokenizer dropped it."""
    stops: Ints
    words: Ints
    """The first word that each token belongs to, or -1."""

    @classmethod
    def of(cls, block: pa.RecordBatch, tokens: Tokens) -> Self:
        """Align a block's words with its tokens."""
        return cls.between(Words.of(block), tokens)

    @classmethod
    def between(cls, words: Words, tokens: Tokens) -> Self:
        """Align words, or spans, with tokens. Spans may nest, so ignore the result's `words` for them."""
        word_starts, word_ends = _in_one_line(words, words.records)
        token_starts, token_ends = _in_one_line(tokens, owners(tokens.lengths))
        firsts, stops = _overlaps(word_starts, word_ends, token_starts, token_ends)
        first_words, stop_words = _overlaps(token_starts, token_ends, word_starts, word_ends)
        return cls(firsts, stops, np.where(first_words < stop_words, first_words, -1))

    def tokens_of(self, words: Bools) -> Bools:
        """Return whether each token belongs to any of the marked words."""
        return covered(self.firsts[words], self.stops[words], len(self.words))

    def partitioned(self, tokens: Tokens) -> Self:
        """Give each token of a text to exactly one word, so that the words' scores add up to the text's.

        A token that several words share goes to the first. A token that is in no word, such as a space, goes to the
        next word, or to the last if it is at the end of the text.
        """
        has_tokens = np.flatnonzero(self.firsts < self.stops)
        run_bounds = offsets_of(tokens.runs.ravel())
        if tokens.template is not None:  # each message is a text of its own
            run_bounds = np.union1d(run_bounds, np.flatnonzero(np.diff(tokens.template)) + 1)
        runs = count_up_to(run_bounds, self.firsts[has_tokens]) - 1
        is_last_in_text = np.diff(runs, append=-1) != 0
        firsts, stops = self.firsts.copy(), self.stops.copy()
        stops[has_tokens] = np.where(is_last_in_text, run_bounds[runs + 1], np.maximum.accumulate(stops[has_tokens]))
        previous_stops = np.append(0, stops[has_tokens])[:-1]
        firsts[has_tokens] = np.maximum(previous_stops, run_bounds[runs])
        return replace(self, firsts=firsts, stops=stops)

    def of_spans(self, span_rows: Words, words: Words, tokens: Tokens) -> "Alignment":
        """Align the block's spans. A span that begins or ends with a whole word gets the tokens that it has here."""
        spans = self.between(span_rows, tokens)
        if not len(self.firsts):
            return spans
        starts, ends = _in_one_line(span_rows, span_rows.records)
        word_starts, word_ends = _in_one_line(words, words.records)
        first_words, stop_words = _overlaps(starts, ends, word_starts, word_ends)
        has_words = (first_words < stop_words) & (spans.firsts < spans.stops)
        first_words = np.minimum(first_words, len(word_starts) - 1)
        last_words = stop_words - 1
        firsts = np.where(has_words & (starts <= word_starts[first_words]), self.firsts[first_words], spans.firsts)
        stops = np.where(has_words & (ends >= word_ends[last_words]), self.stops[last_words], spans.stops)
        return replace(spans, firsts=firsts, stops=np.maximum(firsts, stops))


def _in_one_line(spans: Words | Tokens, records: Ints) -> tuple[Ints, Ints]:
    """Return the starts and the ends as if the block's texts stood in a line, so that one search serves them all.

    Each text gets 2³² places, which is more than an Arrow string can fill.
    """
    shifts = (2 * records + spans.segments) << 32
    return spans.starts + shifts, spans.ends + shifts


def _overlaps(starts: Ints, ends: Ints, other_starts: Ints, other_ends: Ints) -> tuple[Ints, Ints]:
    """For each span, return the range of the other spans that share a character with it."""
    # Normalising can reorder combining marks, so token offsets are not always sorted.
    firsts = count_up_to(np.maximum.accumulate(other_ends), starts)
    stops = count_up_to(np.minimum.accumulate(other_starts[::-1])[::-1], ends - 1)
    return firsts, np.where(starts < ends, np.maximum(firsts, stops), firsts)
