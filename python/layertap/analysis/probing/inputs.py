"""What a probe reads: standardised vectors or, for the identity control, the words themselves.

An example has one *side* if it is a single row of a store, and two if it is an arc or a pair.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np
import xxhash

from layertap.analysis.spaces import Space, by_view, layers_of, raw_spaces
from layertap.analysis.splits import DataSplit
from layertap.features.gather import Gatherer, blocks, measure, recipe_for
from layertap.features.sampler import shuffled_windows
from layertap.flags.shared import SpaceFlags
from layertap.stores.store import settle_transform, view_of
from layertap.views.choices import Join, transform_or_none
from layertap.views.transforms import TransformSpec
from layertap.views.view import Scaling, View
from layertap_engine.config.layers import Site
from layertap_kernels.arrays import Bools, Floats, Ints
from layertap_kernels.featurize import FeatureRecipe, featurize
from layertap_kernels.half import narrow
from layertap_kernels.ragged import offsets_of, ranges

UNKNOWN_WORD = 0
"""The id of every word that the training split lacks."""
_MAX_CACHED_BYTES = 384 << 20
"""A linear probe keeps its training features in memory if they fit in this."""


class FeatureReader(Protocol):
    """Turns (examples, sides) row numbers into features. A `Gatherer` does so for a store."""

    @property
    def recipe(self) -> FeatureRecipe: ...

    def __call__(self, rows: Ints) -> Floats: ...


@dataclass(frozen=True, eq=False)
class MemoryReader:
    """A `FeatureReader` for vectors that are in memory, such as static word vectors."""

    vectors: Floats
    recipe: FeatureRecipe

    def __call__(self, rows: Ints) -> Floats:
        out = np.empty((len(rows), self.recipe.width(rows.shape[1])), np.float32)
        featurize([[self.vectors]] * rows.shape[1], rows, self.recipe, out, np.arange(len(rows)))
        return out


def standardising_recipe(reader: FeatureReader, train_rows: Ints) -> FeatureRecipe:
    """Extend the reader's recipe so that every feature has mean 0 and deviation 1 on the training rows."""
    moments = measure(reader, train_rows, reader.recipe.width(train_rows.shape[1]))
    return reader.recipe.standardising(moments)


@dataclass(frozen=True, eq=False)
class VectorInputs:
    """The features of one split's examples. They are not kept in memory: each call of `read` goes to the readers."""

    readers: tuple[FeatureReader, ...]
    """If there are several, their features are concatenated."""
    rows: Ints
    """(examples, sides): the rows to read."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return sum(reader.recipe.width(self.rows.shape[1]) for reader in self.readers)

    def take(self, chosen: Ints | Bools) -> Self:
        return replace(self, rows=self.rows[chosen])

    def read(self, chosen: Ints | slice, rng: np.random.Generator | None = None) -> Floats:
        """Return the chosen examples' features. Only `WordInputs.read` has a use for the `rng`."""
        features = [reader(self.rows[chosen]) for reader in self.readers]
        return features[0] if len(features) == 1 else np.hstack(features)


@dataclass(frozen=True, eq=False)
class Featurizer:
    """Turns the layers of stores into a probe's features, which are standardised on the training split alone."""

    flags: SpaceFlags
    join: Join = "concat"
    _recipes: dict[Hashable, FeatureRecipe] = field(default_factory=dict)
    """The recipes fitted so far. Targets and seeds that train on the same rows share them."""

    def spaces(self, views: Sequence[View]) -> list[Space]:
        """Return the spaces of the first store that are to be probed, and check that every other store has them."""
        spaces = raw_spaces(views[0], self.flags)
        for view, spaces_at_site in by_view(spaces):
            layers = layers_of(spaces_at_site)
            for other in views:
                other.at(view.site).resolve(layers)
            settle_transform(view, layers, self.flags.transform, self.flags.fit_on)
        return spaces

    def vectors(self, site: Site, layers: Sequence[int], splits: Sequence[DataSplit]) -> list[VectorInputs]:
        """Return the inputs of each split. The first must be the training split."""
        recipe = self._fitted_recipe(site, layers, splits[0])
        return [VectorInputs((Gatherer(split.view.at(site), layers, recipe),), split.examples.rows) for split in splits]

    def _fitted_recipe(self, site: Site, layers: Sequence[int], train: DataSplit) -> FeatureRecipe:
        view, rows = train.view.at(site).whole, train.examples.rows
        key = view, tuple(layers), rows.shape, xxhash.xxh3_128_digest(rows.tobytes())
        if key not in self._recipes:
            scaling: Scaling = {}
            if transform_or_none(self.flags.transform):
                fit_on = view.only(rows) if self.flags.fit_on is None else view_of(self.flags.fit_on).at(site)
                scaling = dict(TransformSpec.parse(self.flags.transform).fit(fit_on, layers, view))
            recipe = recipe_for(view, layers, scaling, self.flags.combine or "concat", self.join)
            self._recipes[key] = standardising_recipe(Gatherer(view, layers, recipe), rows)
        return self._recipes[key]


@dataclass(frozen=True, eq=False)
class Bags:
    """A batch of examples, with a bag of word ids for each side of each."""

    words: Ints
    offsets: Ints
    """Bag b is words[offsets[b] : offsets[b + 1]]. The bags of one example are next to each other."""
    sides: int

    def __len__(self) -> int:
        return (len(self.offsets) - 1) // self.sides

    def __getitem__(self, chosen: slice) -> "Bags":
        offsets = self.offsets[chosen.start * self.sides : chosen.stop * self.sides + 1]
        return Bags(self.words[offsets[0] : offsets[-1]], offsets - offsets[0], self.sides)


@dataclass(frozen=True, eq=False)
class WordInputs:
    """The word types of one split's examples, for the identity control. A span or a sentence is a bag of words."""

    text_ids: Ints
    """(examples, sides): which of the distinct texts each row has."""
    word_ids: Ints
    offsets: Ints
    """Text t has the words word_ids[offsets[t] : offsets[t + 1]]."""
    is_rare: Bools
    """For each word id, whether the training split has the word only once."""
    width = 64
    """A nominal number of features, which only decides how many examples are read at a time."""

    def __len__(self) -> int:
        return len(self.text_ids)

    @property
    def sides(self) -> int:
        return int(self.text_ids.shape[1])

    @property
    def vocabulary_size(self) -> int:
        return len(self.is_rare)

    def take(self, chosen: Ints | Bools) -> Self:
        return replace(self, text_ids=self.text_ids[chosen])

    def read(self, chosen: Ints | slice, rng: np.random.Generator | None = None) -> Bags:
        """Return the chosen examples' words.

        Training passes an `rng`. A rare word then becomes `UNKNOWN_WORD` half of the time, so that the probe also
        learns what to say about words that it has not seen.
        """
        texts = self.text_ids[chosen].ravel()
        lengths = self.offsets[texts + 1] - self.offsets[texts]
        words = self.word_ids[ranges(self.offsets[texts], lengths)]
        if rng is not None:
            words[self.is_rare[words] & (rng.random(len(words)) < 0.5)] = UNKNOWN_WORD
        return Bags(words, offsets_of(lengths), self.sides)


ProbeInputs = VectorInputs | WordInputs
Batches = Iterator[tuple[Any, Ints]]
"""Training batches, each with the indices of its examples."""


def reshuffled_batches(inputs: ProbeInputs, size: int, rng: np.random.Generator) -> Batches:
    """Yield batches without end, in a new order in each epoch."""
    while True:
        yield from _one_epoch(inputs, size, rng)


def repeated_batches(inputs: VectorInputs, size: int, seed: int) -> Batches:
    """Return batches without end, in the same shuffled order in every epoch.

    Reading a batch takes longer than a linear probe's step, so features that fit are cached, as float16.
    """
    if 2 * len(inputs) * inputs.width > _MAX_CACHED_BYTES:
        epochs = (_one_epoch(inputs, size, np.random.default_rng(seed)) for _ in itertools.count())
        return itertools.chain.from_iterable(epochs)
    destinations = np.random.default_rng(seed).permutation(len(inputs))
    cached = np.empty((len(inputs), inputs.width), np.float16)
    for block in blocks(len(inputs), inputs.width):
        narrow(inputs.read(block), cached, destinations[block])
    cuts = range(size, len(inputs), size)
    return itertools.cycle(zip(np.split(cached, cuts), np.split(np.argsort(destinations), cuts), strict=True))


def _one_epoch(inputs: ProbeInputs, size: int, rng: np.random.Generator) -> Batches:
    for window in shuffled_windows(len(inputs), inputs.width, size, rng):
        values = inputs.read(window, rng)
        for start in range(0, len(window), size):
            yield values[start : start + size], window[start : start + size]
        del values  # before the next window is read
