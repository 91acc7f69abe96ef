"""The structural probe: a projection whose squared distances are those in the tree. Importing this needs torch."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from layertap.analysis.folds import make_design
from layertap.analysis.probing.bits import SHARE, interval
from layertap.analysis.probing.descent import averaging, descend
from layertap.analysis.probing.featurizer import Featurizer
from layertap.analysis.probing.inputs import Vectors
from layertap.analysis.results import Sizes
from layertap.analysis.spaces import Space
from layertap.analysis.workers import workers
from layertap.features.gather import shuffled_windows
from layertap.flags.studies import RANK, ProbeFlags
from layertap.views.view import View
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.ragged import offsets_of, ranges
from .results import LayerStructure, StructuralProbe
from .sentences import Recovery, Trees, whole_sentences

BATCH = 20

SentenceBatch = tuple[Ints, Floats]
"""Some sentences, and the vectors of their words, end to end."""


def probe_trees(views: dict[str, View], flags: ProbeFlags) -> StructuralProbe:
    featurizer, rank, seed = Featurizer(flags), flags.rank or RANK, flags.seed
    spaces = featurizer.spaces(list(views.values()))
    design = make_design(views, {name: whole_sentences(view) for name, view in views.items()}, seed, flags.folds)
    # One sentence has many pairs of words, so even a small dev split serves, and a fold needs only its first round.
    folds = [rounds[0] for rounds in design.folds]
    trees = [[Trees.of(split) for split in splits] for splits in folds]

    def in_fold(space: Space, fold: int) -> tuple[Recovery, float]:
        vectors = featurizer.vectors(space.site, space.layers, folds[fold])
        return _fit(vectors, trees[fold], rank, seed, flags.device, pool.ticker(f"layer {space.name}"))

    def job(space: Space) -> LayerStructure:
        recoveries, losses = zip(*pool.run([partial(in_fold, space, fold) for fold in range(len(folds))]), strict=True)
        found = Recovery.joined(recoveries)
        spread = interval(found.recovered, np.arange(len(found.arcs)), seed, SHARE, found.arcs)
        return LayerStructure(space.layer, found.uuas, spread, found.spearman, float(np.mean(losses)), space.site)

    train, dev, _ = np.mean([list(map(len, own)) for own in trees], axis=0)
    heading = f"Training structural probes on {round(train):,} sentences ({flags.device})"
    with workers(heading, len(spaces) * len(folds), flags, torch=True) as pool:
        layers = pool.run([partial(job, space) for space in spaces])
    chain = Recovery.joined(test.score(test.chain()) for _, _, test in trees)
    sizes = Sizes(round(train), round(dev), len(chain.arcs))
    return StructuralProbe(views["train"].model.name, rank, seed, sizes, chain.uuas, tuple(layers), len(folds))


def _fit(
    vectors: Sequence[Vectors],
    trees: Sequence[Trees],
    rank: int,
    seed: int,
    device: str,
    tick: Callable[[float], None],
) -> tuple[Recovery, float]:
    """`vectors` and `trees` are those of train, dev and test. Also returns the dev loss."""
    width, chance = vectors[0].width, np.random.default_rng(seed)
    start = chance.standard_normal((width, rank), np.float32) / math.sqrt(width * rank)
    projection, average = torch.tensor(start, device=device, requires_grad=True), torch.tensor(start, device=device)
    optimiser = torch.optim.Adam([projection], fused=True)

    def steps() -> Iterator[None]:
        taken = 0
        while True:
            for window in shuffled_windows(len(trees[0]), width * len(vectors[0]) // len(trees[0]), BATCH, chance):
                for batch in _batches(vectors[0], trees[0], window):
                    with torch.enable_grad():
                        _losses(projection, trees[0], batch).mean().backward()
                    # Rotating the projection costs nothing, so large steps would make it wander and blur the average.
                    optimiser.param_groups[0]["lr"] = 0.04 / math.sqrt(width * rank * (1 + taken / 500))
                    optimiser.step()
                    optimiser.zero_grad()
                    average.lerp_(projection.detach(), averaging(taken := taken + 1))
                    tick(0)
                    yield

    def in_order(split: int) -> Iterator[SentenceBatch]:
        for first in range(0, len(trees[split]), BATCH):
            yield from _batches(vectors[split], trees[split], np.arange(first, min(first + BATCH, len(trees[split]))))

    def dev_loss(weights: Any) -> float:
        return float(torch.cat([_losses(weights, trees[1], batch) for batch in in_order(1)]).mean())

    def predictions(weights: Any) -> Iterator[Floats]:
        for batch in in_order(2):
            padded, lengths = _distances(weights, trees[2], batch)
            yield from (matrix[:length, :length] for matrix, length in zip(padded.cpu().numpy(), lengths, strict=True))

    epoch, dev_batches = (math.ceil(len(split) / BATCH) for split in trees[:2])
    trained = descend(steps(), average.clone, dev_loss, epoch=epoch, dev_batches=dev_batches)
    tick(1)
    return trees[2].score(predictions(trained.model)), trained.dev_loss


def _batches(vectors: Vectors, trees: Trees, sentences: Ints) -> Iterator[SentenceBatch]:
    lengths = np.diff(trees.offsets)[sentences]
    values, offsets = vectors.read(ranges(trees.offsets[sentences], lengths)), offsets_of(lengths)
    for first in range(0, len(sentences), BATCH):
        yield sentences[first : first + BATCH], values[offsets[first] : offsets[min(first + BATCH, len(sentences))]]


def _distances(projection: Any, trees: Trees, batch: SentenceBatch) -> tuple[Any, list[int]]:
    """Squared, and padded to (sentences, longest, longest); and each sentence's length."""
    sentences, values = batch
    lengths = (trees.offsets[sentences + 1] - trees.offsets[sentences]).tolist()
    points = (torch.from_numpy(values).to(projection.device) @ projection).split(lengths)
    padded = torch.nn.utils.rnn.pad_sequence(points, batch_first=True)
    products = padded @ padded.mT
    squares = products.diagonal(dim1=1, dim2=2)
    return squares[:, :, None] + squares[:, None, :] - 2 * products, lengths


def _losses(projection: Any, trees: Trees, batch: SentenceBatch) -> Any:
    """Each sentence's mean absolute error, over all pairs of its words."""
    predicted, lengths = _distances(projection, trees, batch)
    true, weights = np.zeros((2, *predicted.shape), np.float32)
    for place, (sentence, length) in enumerate(zip(batch[0], lengths, strict=True)):
        true[place, :length, :length], weights[place, :length, :length] = trees.distances(sentence), length**-2
    errors = (predicted - torch.from_numpy(true).to(predicted.device)).abs()
    return (errors * torch.from_numpy(weights).to(predicted.device)).sum(dim=(1, 2))
