"""Word reordering detection (Yang et al. 2019). Importing this module needs torch.

One word of each sentence is moved, and a pointer network must say where it is now and where it was. The pointer is
trained on each frozen layer of the model and, as baselines, on small encoders that are trained from scratch with it.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from layertap.analysis.raw_text import open_records
from layertap.analysis.results import Sizes
from layertap.analysis.spaces import Space, raw_spaces
from layertap.analysis.splits import HELD_OUT
from layertap.analysis.training import torch_device
from layertap.analysis.workers import Tick, Workers, workers
from layertap.features.gather import Gatherer, recipe_for
from layertap.flags.shared import SpaceFlags
from layertap.flags.studies import EPOCHS, EXAMPLES, ReorderingFlags
from layertap.running.extract import extract
from layertap.stores.store import view_of
from layertap.views.transforms import TransformSpec
from layertap_engine.config.choices import DEFAULT_MODEL
from layertap_engine.corpus.record import Record
from layertap_engine.corpus.words import locate_words
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.ragged import offsets_of, ranges
from .pointer import SCRATCH_ENCODERS, WIDTH, Pointer, PointerExamples, train_pointer
from .results import Detection, LayerDetection, Reordering

_MIN_WORDS, _MAX_WORDS = 4, 80
_MIN_SENTENCES = 10
_SCRATCH_EPOCH_FACTOR = 3
"""An encoder that is trained from scratch gets this many times the epochs."""

Sentence = tuple[str, ...]


@dataclass(frozen=True)
class Move:
    """A sentence in which one word has been moved."""

    words: Sentence
    insert: int
    """The index at which the moved word is now."""
    original: int
    """The index that it had before."""


def detect_moves(flags: ReorderingFlags) -> Reordering:
    """Make the moved sentences, run the model on them into a temporary store, and train the pointers."""
    if len(flags.model) > 1:
        raise InputError("With --reordering, position has no use for --model twice. Leave one out.")
    count = flags.examples or EXAMPLES
    if count < _MIN_SENTENCES:
        raise InputError(f"--examples cannot be {count}. Give {_MIN_SENTENCES} or more.")
    with open_records(flags.reordering, flags) as read_records:
        sentences = sample_sentences(read_records(), count, flags.seed)
    device = torch_device(flags.device)
    task = ReorderingTask(sentences, count, flags.epochs or EPOCHS, flags.seed, device)

    with tempfile.TemporaryDirectory(prefix="layertap-", ignore_cleanup_errors=True) as folder:
        store = extract(
            [list(move.words) for move in task.all_moves],
            Path(folder, "moved.store"),
            model=flags.model[0] if flags.model else DEFAULT_MODEL,
            revision=flags.revision,
            layers=flags.layers,
            sites=flags.sites or "layer",
            ablate=flags.ablate,
            seed=flags.seed,
            device=flags.device,
            threads=flags.threads,
            quiet=flags.quiet,
        )
        spaces = raw_spaces(view_of(store), SpaceFlags(sites="all", combine=flags.combine))
        total = len(spaces) + len(SCRATCH_ENCODERS)
        with workers(f"Training {total} pointers ({device})", total, flags, torch=True) as pool:
            return task.run(spaces, pool)


def sample_sentences(records: Iterable[Record], count: int, seed: int) -> list[list[Sentence]]:
    """Sample up to `count` distinct sentences, and divide them into train, dev and test.

    The sample is the sentences with the lowest seeded hashes, so it does not depend on the order of the corpus.
    """

    def seeded_hash(sentence: Sentence) -> int:
        return xxhash.xxh3_64_intdigest("\0".join(sentence).encode(), seed)

    kept: set[Sentence] = set()
    for record in records:
        text, spans = locate_words(record.content, "punctuation")
        words = tuple(text[start:end] for start, end in spans)
        if len(words) <= _MAX_WORDS and len(set(words)) >= _MIN_WORDS:
            kept.add(words)
        if len(kept) > 2 * count:  # this bounds the memory
            kept = set(sorted(kept, key=seeded_hash)[:count])
    if len(kept) < _MIN_SENTENCES:
        raise InputError(
            f"The corpus has {len(kept)} different records of {_MIN_WORDS} to {_MAX_WORDS} words, and --reordering "
            f"needs {_MIN_SENTENCES}. Give it one sentence in each record."
        )
    sentences = sorted(kept, key=seeded_hash)[:count]
    held_out = round(HELD_OUT * len(sentences))
    return [sentences[2 * held_out :], sentences[held_out : 2 * held_out], sentences[:held_out]]


def make_moves(sentences: Sequence[Sentence], count: int, rng: np.random.Generator) -> list[Move]:
    """Make `count` moves. If there are too few sentences, they are used again with new moves."""
    return [_move_one_word(sentence, rng) for sentence in islice(cycle(sentences), count)]


def _move_one_word(sentence: Sentence, rng: np.random.Generator) -> Move:
    """Move a word by two places or more. After a swap of neighbours, either could be the one that moved."""
    while True:
        original, insert = rng.integers(len(sentence), size=2).tolist()
        words = list(sentence)
        words.insert(insert, words.pop(original))
        if abs(insert - original) > 1 and tuple(words) != sentence:
            return Move(tuple(words), insert, original)


class ReorderingTask:
    """The moves of train, dev and test, and the training of pointers on them."""

    def __init__(
        self, sentences: Sequence[Sequence[Sentence]], count: int, epochs: int, seed: int, device: str
    ) -> None:
        """Make `count` moves in all, from the `sentences` of train, dev and test."""
        self._epochs = epochs
        self._seed = seed
        self._device = device
        self._train_sentences = sentences[0]
        held_out = round(HELD_OUT * count)
        rng = np.random.default_rng(seed)
        self._train = make_moves(sentences[0], count - 2 * held_out, rng)
        self._dev = make_moves(sentences[1], held_out, rng)
        self._test = make_moves(sentences[2], held_out, rng)
        self.all_moves = [*self._train, *self._dev, *self._test]

    def run(self, spaces: Sequence[Space], pool: Workers) -> Reordering:
        """Train every pointer. The `spaces` must be those of a store that has a record for each of `all_moves`."""
        scratch_jobs = [partial(self._train_from_scratch, name, pool.ticker(name)) for name in SCRATCH_ENCODERS]
        layer_jobs = [partial(self._train_on_layer, space, pool.ticker(f"layer {space.name}")) for space in spaces]
        scores = pool.run([*scratch_jobs, *layer_jobs])
        scratch_scores, layer_scores = scores[: len(scratch_jobs)], scores[len(scratch_jobs) :]
        view = spaces[0].view
        return Reordering(
            model=view.model.name,
            ablate=view.options.ablate,
            seed=self._seed,
            examples=Sizes(len(self._train), len(self._dev), len(self._test)),
            chance=_accuracy_of_guessing(self._test),
            layers=tuple(
                LayerDetection(space.layer, score, space.site)
                for space, score in zip(spaces, layer_scores, strict=True)
            ),
            scratch=dict(zip(SCRATCH_ENCODERS, scratch_scores, strict=True)),
        )

    def _train_on_layer(self, space: Space, tick: Tick) -> Detection:
        """Train a pointer on a frozen layer, whose vectors are z-scored on the training split."""
        view = space.view
        lengths = _lengths(self.all_moves)
        first_rows = offsets_of(lengths)
        train_rows = np.arange(first_rows[len(self._train)])
        scaling = TransformSpec("zscore").fit(view.only(train_rows), space.layers, view)
        reader = Gatherer(view, space.layers, recipe_for(view, space.layers, scaling, space.combine), scattered=True)

        def examples(moves: Sequence[Move], first_record: int) -> PointerExamples:
            def read(batch: Ints) -> Floats:
                records = first_record + batch
                return reader.vectors(ranges(first_rows[records], lengths[records]))

            return _pointer_examples(moves, read)

        train = examples(self._train, 0)
        return train_pointer(
            build_network=lambda: Pointer(space.width),
            train_examples=lambda: train,
            dev=examples(self._dev, len(self._train)),
            test=examples(self._test, len(self._train) + len(self._dev)),
            epochs=self._epochs,
            seed=self._seed,
            device=self._device,
            tick=tick,
        )

    def _train_from_scratch(self, encoder: str, tick: Tick) -> Detection:
        """Train a pointer together with a small encoder.

        Each epoch gets new moves, or the encoder would learn them by heart. They cost nothing, since no model is run.
        """
        counts = Counter(word for sentence in self._train_sentences for word in sentence)
        vocabulary = [word for word, count in counts.items() if count > 1]
        word_ids = {word: number for number, word in enumerate(vocabulary, start=1)}  # 0 is any other word
        rng = np.random.default_rng([self._seed, 1])

        def examples(moves: Sequence[Move]) -> PointerExamples:
            def read(batch: Ints) -> Ints:
                return np.array([word_ids.get(word, 0) for index in batch for word in moves[index].words])

            return _pointer_examples(moves, read)

        return train_pointer(
            build_network=lambda: Pointer(WIDTH, SCRATCH_ENCODERS[encoder](len(vocabulary) + 1)),
            train_examples=lambda: examples(make_moves(self._train_sentences, len(self._train), rng)),
            dev=examples(self._dev),
            test=examples(self._test),
            epochs=_SCRATCH_EPOCH_FACTOR * self._epochs,
            seed=self._seed,
            device=self._device,
            tick=tick,
        )


def _lengths(moves: Sequence[Move]) -> Ints:
    return np.array([len(move.words) for move in moves])


def _pointer_examples(moves: Sequence[Move], read: Callable[[Ints], Any]) -> PointerExamples:
    return PointerExamples(_lengths(moves), np.array([(move.insert, move.original) for move in moves], np.int64), read)


def _accuracy_of_guessing(moves: Sequence[Move]) -> Detection:
    """Return the expected scores of pointing at a random word, and of guessing among the moves that can occur."""
    lengths = _lengths(moves)
    one_place = float(np.mean(1 / lengths))
    both_places = float(np.mean(1 / ((lengths - 1) * (lengths - 2))))
    return Detection(one_place, one_place, both_places)
