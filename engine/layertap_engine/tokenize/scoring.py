"""Work out which predictions a row's surprisal needs, and how they add up."""

from dataclasses import dataclass

import numpy as np

from layertap_engine.config.options import Options
from layertap_kernels.arrays import Bools, Doubles, Floats, Ints
from layertap_kernels.ragged import offsets_of, owners, ranges
from .batch import Spans, hiding, pack_spans
from .jobs import Job
from .rows import Rows
from .tokenizer import Tokenizer
from .tokens import FIRST, SECOND, Tokens

TARGET, SPACED, UNSPACED = range(3)
"""A prediction's columns: the surprisal of its target, and that of each of the other `token_classes`."""


def token_classes(tokenizer: Tokenizer, vocabulary: int) -> Floats:
    """All tokens; those that begin with a space; and the others. The end of the text belongs to both."""
    classes = np.ones((3, vocabulary), np.float32)
    classes[UNSPACED, tokenizer.spaced_ids[tokenizer.spaced_ids < vocabulary]] = 0
    classes[SPACED] -= classes[UNSPACED]
    if (end := tokenizer.id_of("eos")) is not None and end < vocabulary:
        classes[:, end] = 1
    classes[~classes.any(axis=1)] = 1  # WordPiece marks no space, and an empty class would be infinitely surprising
    return classes


@dataclass(frozen=True)
class Scoring:
    """For a chunk. Its jobs number predictions, not rows."""

    jobs: list[Job]
    terms: Ints
    """(4, terms): a row, a prediction, its column, and the sign that it is added with."""
    predictions: int
    has_score: Bools
    """For each row. A word whose tokens all count for the word before it has the score 0."""

    def surprisals(self, results: list[Floats]) -> Doubles:
        """Each row's, from each job's result."""
        (owner, prediction, column, sign), table = self.terms, np.zeros((self.predictions, 3))
        for job, result in zip(self.jobs, results, strict=True):
            table[job.rows] = result
        return np.bincount(owner, table[prediction, column] * sign, len(self.has_score)).astype(np.float64)


def pack_scoring(rows: Rows, chosen: slice, tokenizer: Tokenizer, options: Options, budget: int, least: int) -> Scoring:
    tokens, windows, (firsts, stops) = rows.tokens, rows.windows, (bounds[chosen] for bounds in rows.scored)
    lengths = (stops - firsts).ravel()
    scored, owner = ranges(firsts.ravel(), lengths), owners(lengths) // firsts.shape[1]
    causal = options.score == "surprisal"
    can_be_scored = ~tokens.special
    if causal:  # without a start token, nothing predicts a record's first token
        can_be_scored[tokens.offsets[:-1][tokens.lengths > 0]] = False
    terms = _terms(owner, scored, TARGET, 1)[:, can_be_scored[scored]]
    # A sentence sums what it can. Any other row needs a score for each of its tokens.
    before, (own_firsts, own_stops) = offsets_of(can_be_scored), (bounds[chosen] for bounds in rows.extents)
    able, own = (before[own_stops] - before[own_firsts]).sum(axis=1), (own_stops - own_firsts).sum(axis=1)
    has_score = (able > 0) & ((able == own) | (options.unit == "sentence"))
    if options.boundary == "corrected":
        terms = np.hstack([terms, *_corrections(rows, firsts[:, 0], stops[:, 0], tokenizer)])
    terms = terms[:, has_score[terms[0]]]
    places, terms[1] = np.unique(terms[1] - causal, return_inverse=True)  # a token is predicted at the one before it
    own_windows = windows.owner(places)
    positions, targets = places - windows.origins[own_windows], tokens.ids.take(places + causal, mode="clip")
    spans = Spans(own_windows, positions, positions + 1, targets=targets)
    if not causal:
        spans = hiding(spans, positions, _masked_up_to(tokens, places) - windows.origins[own_windows], tokens, windows)
    packed = pack_spans(tokens, windows, spans, budget, least, tokenizer.id_of("mask") or 0, causal=causal)
    jobs = [Job(copies, own, np.ones(len(own), bool), count) for copies, own, count in packed] if len(places) else []
    return Scoring(jobs, terms, len(places), has_score)


def _terms(rows: Ints, tokens: Ints, column: Ints | int, sign: int) -> Ints:
    return np.stack(np.broadcast_arrays(rows, tokens, column, sign))


def _masked_up_to(tokens: Tokens, places: Ints) -> Ints:
    """Where the mask that starts at each place stops: after one token, or with `pll-l2r` after the tokenizer's word."""
    if tokens.words is None:
        return places + 1
    changes = (np.diff(tokens.words, append=-1) != 0) | (np.diff(owners(tokens.runs.ravel()), append=-1) != 0)
    last_tokens = np.flatnonzero(changes)
    return np.asarray(last_tokens[np.searchsorted(last_tokens, places)] + 1)


def _corrections(rows: Rows, firsts: Ints, stops: Ints, tokenizer: Tokenizer) -> list[Ints]:
    """Pimentel and Meister (2024): a word pays for the space after it, and not for the one before it.

    Where no space lies between two words, there is nothing to move. White space at a text's end is paid for already.
    """
    tokens, owner = rows.tokens, np.flatnonzero(firsts < stops)
    firsts, stops, spaced = firsts[owner], stops[owner], np.append(np.isin(tokens.ids, tokenizer.spaced_ids), False)
    records = owners(tokens.lengths)[firsts]
    text_starts = tokens.offsets[records] + tokens.leads[records]
    text_stops = text_starts + tokens.runs[records, FIRST : SECOND + 1].sum(axis=1)
    is_charged = (spaced[firsts] | (firsts == text_starts)) & (firsts > tokens.offsets[records])
    pays = np.where(stops == text_stops, rows.alignment.words[stops - 1] >= 0, spaced[stops])
    return [
        _terms(owner, firsts, np.where(spaced[firsts], SPACED, UNSPACED), -1)[:, is_charged],
        _terms(owner, stops, SPACED, 1)[:, pays],
    ]
