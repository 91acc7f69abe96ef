"""Word reordering detection, on frozen layers and on encoders trained from scratch. Importing this needs torch."""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from layertap.analysis.corpora import open_records
from layertap.analysis.results import Sizes
from layertap.analysis.spaces import Space, raw_spaces
from layertap.analysis.splits import HELD_OUT
from layertap.analysis.training import torch_device
from layertap.analysis.workers import Workers, workers
from layertap.features.gather import Gatherer, recipe_for
from layertap.flags.shared import SpaceFlags
from layertap.flags.studies import EPOCHS, EXAMPLES, ReorderingFlags
from layertap.running.extract import extract
from layertap.stores.store import view_of
from layertap.views.transforms import TransformSpec
from layertap_engine.config.choices import DEFAULT_MODEL
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.ragged import offsets_of, ranges
from .detector import MoveInputs, detect
from .moves import LEAST_SENTENCES, Move, Sentence, guessing, make_moves, sample_sentences
from .networks import SCRATCH, WIDTH, Pointer
from .results import Detection, LayerDetection, Reordering

_SCRATCH_EPOCHS = 3
"""How many times as long an encoder trains from scratch."""

Tick = Callable[[float], None]


def detect_moves(flags: ReorderingFlags) -> Reordering:
    if flags.model[1:]:
        raise InputError("With --reordering, position has no use for --model twice. Leave one out.")
    if (count := flags.examples or EXAMPLES) < LEAST_SENTENCES:
        raise InputError(f"--examples cannot be {count}. Give {LEAST_SENTENCES} or more.")
    with open_records(flags.reordering, flags) as records:
        sentences = sample_sentences(records(), count, flags.seed)
    task = ReorderingTask(sentences, count, flags.epochs or EPOCHS, flags.seed, device := torch_device(flags.device))
    running = {name: getattr(flags, name) for name in ("revision", "layers", "ablate", "seed", "device", "threads")}
    running |= {"model": (*flags.model, DEFAULT_MODEL)[0], "sites": flags.sites or "layer", "quiet": flags.quiet}
    with tempfile.TemporaryDirectory(prefix="layertap-", ignore_cleanup_errors=True) as folder:
        store = extract(task.records, Path(folder, "moved.store"), **running)
        spaces = raw_spaces(view_of(store), SpaceFlags(sites="all", combine=flags.combine))
        heading, total = f"Training {len(spaces) + len(SCRATCH)} pointers ({device})", len(spaces) + len(SCRATCH)
        with workers(heading, total, flags, torch=True) as pool:
            return task.run(spaces, pool)


class ReorderingTask:
    def __init__(
        self, sentences: Sequence[Sequence[Sentence]], count: int, epochs: int, seed: int, device: str
    ) -> None:
        """`sentences` are those of train, dev and test, which together get `count` moves."""
        held, chance = round(HELD_OUT * count), np.random.default_rng(seed)
        self._sentences, self._epochs, self._seed, self._device = sentences[0], epochs, seed, device
        self._splits = [
            make_moves(*split, chance) for split in zip(sentences, (count - 2 * held, held, held), strict=True)
        ]

    @property
    def records(self) -> list[list[str]]:
        """What the model is to be run on: train, dev and test, end to end."""
        return [list(move.words) for split in self._splits for move in split]

    def run(self, spaces: Sequence[Space], pool: Workers) -> Reordering:
        """`spaces` are those of a store of the `records`."""
        jobs = [partial(self._from_scratch, name, pool.ticker(name)) for name in SCRATCH]
        jobs += [partial(self._frozen, space, pool.ticker(f"layer {space.name}")) for space in spaces]
        scores, view = pool.run(jobs), spaces[0].view
        layers = zip(spaces, scores[len(SCRATCH) :], strict=True)
        return Reordering(
            model=view.model.name,
            ablate=view.options.ablate,
            seed=self._seed,
            examples=Sizes(*map(len, self._splits)),
            chance=guessing(self._splits[2]),
            layers=tuple(LayerDetection(space.layer, score, space.site) for space, score in layers),
            scratch=dict(zip(SCRATCH, scores, strict=False)),
        )

    def _frozen(self, space: Space, tick: Tick) -> Detection:
        """The vectors are z-scored on the training split."""
        view, lengths = space.view, np.array([len(move.words) for split in self._splits for move in split])
        starts, firsts = offsets_of(lengths), offsets_of(list(map(len, self._splits)))
        scaling = TransformSpec("zscore").fit(view.only(np.arange(starts[firsts[1]])), space.layers, view)
        gather = Gatherer(view, space.layers, recipe_for(view, space.layers, scaling, space.combine), scattered=True)

        def read(first: int, batch: Ints) -> Floats:
            return gather.vectors(ranges(starts[first + batch], lengths[first + batch]))

        train, dev, test = (
            MoveInputs(moves, partial(read, first)) for moves, first in zip(self._splits, firsts, strict=False)
        )
        return detect(
            lambda: Pointer(space.width), lambda: train, dev, test, self._epochs, self._seed, self._device, tick
        )

    def _from_scratch(self, name: str, tick: Tick) -> Detection:
        """It costs nothing to move other words in each epoch, and without that an encoder learns the moves by heart."""
        counts = Counter(word for sentence in self._sentences for word in sentence)
        numbers = {word: number for number, word in enumerate((word for word in counts if counts[word] > 1), 1)}
        chance = np.random.default_rng([self._seed, 1])

        def examples(moves: Sequence[Move]) -> MoveInputs:
            return MoveInputs(
                moves, lambda batch: np.array([numbers.get(word, 0) for at in batch for word in moves[at].words])
            )

        return detect(
            lambda: Pointer(WIDTH, SCRATCH[name](len(numbers) + 1)),
            lambda: examples(make_moves(self._sentences, len(self._splits[0]), chance)),
            examples(self._splits[1]),
            examples(self._splits[2]),
            _SCRATCH_EPOCHS * self._epochs,
            self._seed,
            self._device,
            tick,
        )
