"""The examples of word reordering detection (Yang et al. 2019): sentences in which one word has moved."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np
import xxhash

from layertap.analysis.splits import HELD_OUT
from layertap_engine.corpus.record import Record
from layertap_engine.corpus.words import locate_words
from layertap_engine.system.errors import InputError
from .results import Detection

SHORTEST, LONGEST = 4, 80
LEAST_SENTENCES = 10

Sentence = tuple[str, ...]


@dataclass(frozen=True)
class Move:
    words: Sentence
    insert: int
    """Where the moved word is now."""
    original: int
    """Where it was."""


def sample_sentences(records: Iterable[Record], count: int, seed: int) -> list[list[Sentence]]:
    """Up to `count` different sentences, as train, dev and test. Each draws its lot from its own words."""

    def lot(sentence: Sentence) -> int:
        return xxhash.xxh3_64_intdigest("\0".join(sentence).encode(), seed)

    kept: set[Sentence] = set()
    for record in records:
        text, spans = locate_words(record.content, "punctuation")
        words = tuple(text[start:end] for start, end in spans)
        if len(words) <= LONGEST and len(set(words)) >= SHORTEST:
            kept.add(words)
        if len(kept) > 2 * count:
            kept = set(sorted(kept, key=lot)[:count])
    if len(kept) < LEAST_SENTENCES:
        raise InputError(
            f"The corpus has {len(kept)} different records of {SHORTEST} to {LONGEST} words, and --reordering needs "
            f"{LEAST_SENTENCES}. Give it one sentence in each record."
        )
    sentences = sorted(kept, key=lot)[:count]
    held = round(HELD_OUT * len(sentences))
    return [sentences[2 * held :], sentences[held : 2 * held], sentences[:held]]


def make_moves(sentences: Sequence[Sentence], count: int, chance: np.random.Generator) -> list[Move]:
    """Sentences are used again, with new moves, until there are `count`."""
    return [_move(sentence, chance) for sentence in islice(cycle(sentences), count)]


def guessing(moves: Sequence[Move]) -> Detection:
    """The scores of pointing at any word, and at any move that can occur."""
    lengths = np.array([len(move.words) for move in moves])
    return Detection(
        float(np.mean(1 / lengths)), float(np.mean(1 / lengths)), float(np.mean(1 / ((lengths - 1) * (lengths - 2))))
    )


def _move(sentence: Sentence, chance: np.random.Generator) -> Move:
    """By two places or more: if two neighbours swap, either could be the one that moved."""
    while True:
        original, insert = chance.integers(len(sentence), size=2).tolist()
        words = list(sentence)
        words.insert(insert, words.pop(original))
        if abs(insert - original) > 1 and tuple(words) != sentence:
            return Move(tuple(words), insert, original)
