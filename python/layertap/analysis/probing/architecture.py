"""The MLPs that a search tries."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Architecture:
    depth: int = 1
    """Hidden layers. Each is half as wide as the one before."""
    hidden: int = 256
    input_dropout: float = 0.3
    dropout: float = 0.3
    rate: float = 0.002
    decay: float = 0.08
    """How much the weights shrink in an epoch. So measured, one range suits small and large treebanks."""
    embedding: int = 64
    """The width of a word's embedding, for the identity control."""


def architectures(seed: int) -> Iterator[Architecture]:
    """A sound default, and then random ones without end. So more trials only add to fewer."""
    chance = np.random.default_rng(seed)

    def spread(low: float, high: float) -> float:
        return float(f"{np.exp(chance.uniform(np.log(low), np.log(high))):.2g}")

    yield Architecture()
    while True:
        yield Architecture(
            depth=int(chance.integers(1, 3)),
            hidden=16 * round(spread(64, 768) / 16),
            input_dropout=round(chance.uniform(0, 0.7), 2),
            dropout=round(chance.uniform(0, 0.5), 2),
            rate=spread(7e-4, 4e-3),
            decay=spread(0.02, 0.3),
            embedding=16 * round(spread(32, 256) / 16),
        )
