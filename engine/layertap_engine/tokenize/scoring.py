"""Work out which predictions the surprisal of each row needs, and how they add up.

A prediction is the model's output at one token. A row's surprisal is a sum of terms, each taken from a prediction.
"""

from dataclasses import dataclass

import numpy as np

from layertap_engine.config.options import Options
from layertap_kernels.arrays import Bools, Doubles, Floats, Ints
from layertap_kernels.ragged import offsets_of, owners, ranges
from .batch import Spans, pack_spans, with_masks
from .row_batches import RowBatch
from .rows import Rows
from .tokenizer import Tokenizer
from .tokens import FIRST, SECOND, Tokens

TARGET, SPACED, UNSPACED, TOP_TOKEN = range(4)
"""A prediction's columns: the surprisal of its target, of any token that begins with a space, and of any other.
Under `--lens`, the id of the most probable token follows."""


def token_classes(tokenizer: Tokenizer, vocabulary: int) -> Floats:
    """Return three masks over the vocabulary: all tokens, those that begin with a space, and those that do not.

    The end-of-text token is in all three.
    """
    classes = np.ones((3, vocabulary), np.float32)
    classes[UNSPACED, tokenizer.spaced_ids[tokenizer.spaced_ids < vocabulary]] = 0
    classes[SPACED] -= classes[UNSPACED]
    end = tokenizer.id_of("eos")
    if end is not None and end < vocabulary:
        classes[:, end] = 1
    classes[~classes.any(axis=1)] = 1  # WordPiece marks no spaces, and an empty class would have infinite surprisal
    return classes


@dataclass(frozen=True)
class Scoring:
    """The batches that score one chunk, and the terms that turn their results into the surprisal of each row."""

    batches: list[RowBatch]
    """The batches. Their `rows` are the numbers of predictions, not of the chunk's rows."""
    terms: Ints
    """(4, terms): for each term, its row, its prediction, the prediction's column, and its sign."""
    predictions: int
    has_score: Bools
    """Whether each row has a score. A word whose tokens all count for the word before it has one, which is 0."""

    def surprisals(self, results: list[Floats]) -> Doubles:
        """Return the surprisal of each row, given the result of each batch."""
        rows, predictions, columns, signs = self.terms
        bits = self._table(results)[predictions, columns]
        return np.bincount(rows, bits * signs, len(self.has_score)).astype(np.float64)

    def top_tokens(self, results: list[Floats]) -> Ints:
        """Return the most probable token in the place of each row's first one, or -1 if the row has none to predict."""
        rows, predictions = self.terms[:2, self.terms[2] == TARGET]
        scored_rows, firsts = np.unique(rows, return_index=True)
        tokens = np.full(len(self.has_score), -1)
        tokens[scored_rows] = self._table(results)[predictions[firsts], TOP_TOKEN]
        return tokens

    def _table(self, results: list[Floats]) -> Doubles:
        table = np.zeros((self.predictions, TOP_TOKEN + 1))
        for batch, result in zip(self.batches, results, strict=True):
            table[batch.rows, : result.shape[1]] = result
        return table


def pack_scoring(rows: Rows, chosen: slice, tokenizer: Tokenizer, options: Options, budget: int, least: int) -> Scoring:
    """Plan the scoring of the `chosen` rows. `budget` and `least` set the sizes of batches, as in `pack_spans`."""
    tokens, windows = rows.tokens, rows.windows
    causal = options.score == "surprisal"
    terms, has_score = _terms_of_rows(rows, chosen, tokenizer, options)

    # So far each term names a token. A causal model predicts that token at the one before it.
    shift = 1 if causal else 0
    if rows.context is None:
        term_windows = windows.owner(terms[1] - shift)
    else:
        windows, window_of_row = rows.own_windows(rows.scored, chosen)
        term_windows = window_of_row[terms[0]]
    places, terms[1] = np.unique(term_windows * len(tokens.ids) + terms[1] - shift, return_inverse=True)
    if not len(places):
        return Scoring([], terms, 0, has_score)
    span_windows, predicted_at = np.divmod(places, len(tokens.ids))
    origins = windows.origins[span_windows]
    positions = predicted_at - origins
    spans = Spans(span_windows, positions, positions + 1, targets=tokens.ids.take(predicted_at + shift, mode="clip"))
    if not causal:
        spans = with_masks(spans, positions, _mask_stops(tokens, predicted_at) - origins, tokens, windows)
    packed = pack_spans(tokens, windows, spans, budget, least, tokenizer.id_of("mask") or 0, causal=causal)
    batches = [
        RowBatch(batch, predictions, np.ones(len(predictions), bool), count) for batch, predictions, count in packed
    ]
    return Scoring(batches, terms, len(predicted_at), has_score)


def _terms_of_rows(rows: Rows, chosen: slice, tokenizer: Tokenizer, options: Options) -> tuple[Ints, Bools]:
    """Return the terms of the chosen rows, with tokens in place of predictions, and whether each row has a score."""
    tokens = rows.tokens
    can_be_scored = ~tokens.special
    if options.score == "surprisal":  # without a start token, nothing predicts a record's first token
        can_be_scored[tokens.offsets[:-1][tokens.lengths > 0]] = False

    firsts, stops = (bounds[chosen] for bounds in rows.scored)
    lengths = (stops - firsts).ravel()
    term_tokens = ranges(firsts.ravel(), lengths)
    term_rows = owners(lengths) // firsts.shape[1]
    terms = _terms(term_rows, term_tokens, TARGET, 1)[:, can_be_scored[term_tokens]]
    if options.boundary == "corrected":
        terms = np.hstack([terms, *_boundary_corrections(rows, firsts[:, 0], stops[:, 0], tokenizer)])

    # A sentence sums the tokens that can be scored. Any other row has a score only if all its tokens can.
    row_firsts, row_stops = (bounds[chosen] for bounds in rows.extents)
    scorable_before = offsets_of(can_be_scored)
    scorable = (scorable_before[row_stops] - scorable_before[row_firsts]).sum(axis=1)
    has_score = scorable > 0
    if options.unit != "sentence":
        has_score &= scorable == (row_stops - row_firsts).sum(axis=1)
    return terms[:, has_score[terms[0]]], has_score


def _terms(rows: Ints, tokens: Ints, column: Ints | int, sign: int) -> Ints:
    return np.stack(np.broadcast_arrays(rows, tokens, column, sign))


def _mask_stops(tokens: Tokens, starts: Ints) -> Ints:
    """Return where each mask stops: after its first token, or for `pll-l2r` at the end of the tokenizer's word."""
    if tokens.words is None:
        return starts + 1
    ends_word = (np.diff(tokens.words, append=-1) != 0) | (np.diff(owners(tokens.runs.ravel()), append=-1) != 0)
    last_tokens = np.flatnonzero(ends_word)
    return np.asarray(last_tokens[np.searchsorted(last_tokens, starts)] + 1)


def _boundary_corrections(rows: Rows, firsts: Ints, stops: Ints, tokenizer: Tokenizer) -> list[Ints]:
    """Return the terms that charge a word for the space after it, and not for the one before it.

    This follows Pimentel and Meister (2024). Where no space lies between two words, there is nothing to move. White
    space at the end of a text already counts for its last word.
    """
    tokens = rows.tokens
    term_rows = np.flatnonzero(firsts < stops)
    firsts, stops = firsts[term_rows], stops[term_rows]
    is_spaced = np.append(np.isin(tokens.ids, tokenizer.spaced_ids), False)
    records = owners(tokens.lengths)[firsts]
    text_starts = tokens.offsets[records] + tokens.leads[records]
    text_stops = text_starts + tokens.runs[records, FIRST : SECOND + 1].sum(axis=1)
    has_boundary_before = (is_spaced[firsts] | (firsts == text_starts)) & (firsts > tokens.offsets[records])
    has_boundary_after = np.where(stops == text_stops, rows.alignment.words[stops - 1] >= 0, is_spaced[stops])
    return [
        _terms(term_rows, firsts, np.where(is_spaced[firsts], SPACED, UNSPACED), -1)[:, has_boundary_before],
        _terms(term_rows, stops, SPACED, 1)[:, has_boundary_after],
    ]
