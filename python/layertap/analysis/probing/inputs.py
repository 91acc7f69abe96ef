"""What a probe reads: standardised vectors, or the words themselves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from layertap.features.gather import measure
from layertap_kernels.arrays import Bools, Floats, Ints
from layertap_kernels.featurize import Recipe, featurize
from layertap_kernels.ragged import offsets_of, ranges

UNKNOWN = 0


class FeatureReader(Protocol):
    @property
    def recipe(self) -> Recipe: ...

    def __call__(self, rows: Ints) -> Floats: ...

    def following(self, recipe: Recipe) -> Self: ...


@dataclass(frozen=True, eq=False)
class StaticVectors:
    """Vectors in memory, to be read like a store."""

    vectors: Floats
    recipe: Recipe

    def __call__(self, rows: Ints) -> Floats:
        out = np.empty((len(rows), self.recipe.width(rows.shape[1])), np.float32)
        featurize([[self.vectors]] * rows.shape[1], rows, self.recipe, out, np.arange(len(rows)))
        return out

    def following(self, recipe: Recipe) -> Self:
        return replace(self, recipe=recipe)


@dataclass(frozen=True, eq=False)
class Vectors:
    """The features of one or more readers, side by side. Nothing is held: each epoch reads the store again."""

    readers: tuple[FeatureReader, ...]
    rows: Ints

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return sum(reader.recipe.width(self.rows.shape[1]) for reader in self.readers)

    def take(self, chosen: Ints | Bools) -> Self:
        return replace(self, rows=self.rows[chosen])

    def read(self, chosen: Ints | slice, chance: np.random.Generator | None = None) -> Floats:
        parts = [reader(self.rows[chosen]) for reader in self.readers]
        return parts[0] if len(parts) == 1 else np.hstack(parts)


def standardised(readers: Sequence[FeatureReader], rows: Sequence[Ints]) -> list[Vectors]:
    """For each split. Every feature is scaled by its mean and deviation in the first, which is the training split."""
    moments = measure(readers[0], rows[0], readers[0].recipe.width(rows[0].shape[1]))
    recipe = readers[0].recipe.standardising(moments)
    return [Vectors((reader.following(recipe),), chosen) for reader, chosen in zip(readers, rows, strict=True)]


@dataclass(frozen=True, eq=False)
class Bags:
    """Some examples, each with a bag of words for every side."""

    words: Ints
    offsets: Ints
    sides: int

    def __len__(self) -> int:
        return (len(self.offsets) - 1) // self.sides

    def __getitem__(self, chosen: slice) -> "Bags":
        offsets = self.offsets[chosen.start * self.sides : chosen.stop * self.sides + 1]
        return Bags(self.words[offsets[0] : offsets[-1]], offsets - offsets[0], self.sides)


@dataclass(frozen=True, eq=False)
class Words:
    """Word types, for the identity control. A span or a sentence is the bag of its words."""

    texts: Ints
    """(examples, sides): which of the distinct texts each row has."""
    members: Ints
    """Text t has the words members[offsets[t] : offsets[t + 1]]. Those that training lacks are `UNKNOWN`."""
    offsets: Ints
    rare: Bools
    """For each word of the vocabulary, whether training has it only once."""
    width = 64
    """Only for sizing the windows and blocks that it is read in."""

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, chosen: Ints | Bools) -> Self:
        return replace(self, texts=self.texts[chosen])

    def read(self, chosen: Ints | slice, chance: np.random.Generator | None = None) -> Bags:
        """In training, which has a `chance`, a rare word is unknown half of the time. So that is learnt too."""
        texts = self.texts[chosen].ravel()
        lengths = self.offsets[texts + 1] - self.offsets[texts]
        words = self.members[ranges(self.offsets[texts], lengths)]
        if chance is not None:
            words[self.rare[words] & (chance.random(len(words)) < 0.5)] = UNKNOWN
        return Bags(words, offsets_of(lengths), self.texts.shape[1])


ProbeInputs = Vectors | Words
