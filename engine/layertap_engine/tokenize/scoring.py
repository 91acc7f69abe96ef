"""Work out which predictions a row's surprisal needs, and how they add up."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from layertap_engine.config.options import Options
from layertap_kernels.arrays import Bools, Doubles, Floats, Ints
from layertap_kernels.ragged import owners, ranges
from .batch import Spans, hiding, pack_spans
from .jobs import Job
from .rows import Rows
from .tokenizer import Tokenizer
from .windows import Windows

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

    def surprisals(self, results: list[Floats], rows: int) -> tuple[Doubles, Bools]:
        """From each job's result: each row's, and whether it has one."""
        (owner, prediction, column, sign), table = self.terms, np.zeros((self.predictions, 3))
        for job, result in zip(self.jobs, results, strict=True):
            table[job.rows] = result
        sums = np.bincount(owner, table[prediction, column] * sign, rows).astype(np.float64)
        return sums, np.bincount(owner, minlength=rows) > 0


def pack_scoring(rows: Rows, chosen: slice, tokenizer: Tokenizer, options: Options, budget: int, least: int) -> Scoring:
    tokens, windows, (firsts, stops) = rows.tokens, rows.windows, (bounds[chosen] for bounds in rows.extents)
    lengths = (stops - firsts).ravel()
    scored, owner = ranges(firsts.ravel(), lengths), owners(lengths) // firsts.shape[1]
    terms = _terms(owner, scored, TARGET, 1)[:, ~tokens.special[scored]]
    if causal := options.score == "surprisal":
        if options.boundary == "corrected":
            terms = np.hstack([terms, *_corrections(rows, firsts[:, 0], stops[:, 0], tokenizer)])
        records = np.searchsorted(tokens.offsets, np.where(firsts < stops, firsts, 0).max(axis=1), "right") - 1
        if options.special == "none":  # nothing predicts a record's first token, and only a sentence can do without
            opening = terms[1] == tokens.offsets[records[terms[0]]]
            terms = terms[:, ~(opening if options.unit == "sentence" else np.isin(terms[0], terms[0, opening]))]
        elif not tokens.lead:
            terms[1] += records[terms[0]] + 1
            tokens = tokens.started(cast(int, tokenizer.start_id))
        terms[1] -= 1  # a token is predicted at the one before it
        windows = Windows.cut(tokens, options.max_length, earliest=True)
    places, terms[1] = np.unique(terms[1], return_inverse=True)
    own_windows = windows.owner(places)
    positions, targets = places - windows.origins[own_windows], tokens.ids.take(places + causal, mode="clip")
    spans = Spans(own_windows, positions, positions + 1, targets=targets)
    if not causal:
        words = rows.alignment.words[places] if options.score == "pll-l2r" else np.full(len(places), -1)
        word_stops = np.maximum(np.append(rows.alignment.stops, 0)[words], places + 1)
        spans = hiding(spans, positions, word_stops - windows.origins[own_windows], tokens, windows)
    packed = pack_spans(tokens, windows, spans, budget, least, tokenizer.id_of("mask") or 0, causal=causal)
    jobs = [Job(copies, own, np.ones(len(own), bool), count) for copies, own, count in packed] if len(places) else []
    return Scoring(jobs, terms, len(places))


def _terms(rows: Ints, tokens: Ints, column: Ints | int, sign: int) -> Ints:
    return np.stack(np.broadcast_arrays(rows, tokens, column, sign))


def _corrections(rows: Rows, firsts: Ints, stops: Ints, tokenizer: Tokenizer) -> list[Ints]:
    """Pimentel and Meister (2024): a word pays for the space after it, and not for the one before it.

    Where no space lies between two words, there is nothing to move. A space that is a token by itself joins its word.
    """
    tokens, owner = rows.tokens, np.flatnonzero(firsts < stops)
    owner = owner[~tokens.special[firsts[owner]]]
    firsts, stops, spaced = firsts[owner], stops[owner], np.append(np.isin(tokens.ids, tokenizer.spaced_ids), False)
    opens = np.append(np.diff(owners(tokens.runs.ravel()), prepend=-1) > 0, True)  # a run of text, or what follows one
    lone = ~spaced[firsts] & ~opens[firsts] & spaced[firsts - 1] & (rows.alignment.words[firsts - 1] < 0)
    firsts = firsts - lone
    return [
        _terms(owner, firsts, TARGET, 1)[:, lone],
        _terms(owner, firsts, np.where(spaced[firsts], SPACED, UNSPACED), -1)[:, spaced[firsts] | opens[firsts]],
        _terms(owner, stops, SPACED, 1)[:, spaced[stops] | opens[stops]],
    ]
