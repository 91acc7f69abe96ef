"""What the training loop needs to know of a task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from layertap.analysis.splits import HELD_OUT, SPLITS
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Floats, Ints
from .results import Scores, TaskName

IGNORED = -100
"""The label that torch leaves out of the loss."""

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Window:
    """One input to the model."""

    ids: Ints
    types: Ints
    labels: Ints
    """A class, a class for each token, or an answer's first and last token."""


@dataclass(frozen=True, eq=False)
class Encoded:
    """A split."""

    examples: int
    windows: list[Window]
    score: Callable[[Sequence[Floats]], Scores]
    """Given the model's logits for each window."""


class Task(Protocol):
    name: TaskName
    head: str
    """The class in transformers that adds the task's head."""
    classes: list[str]
    metric: str
    majority: float | None
    splits: list[Encoded]
    """Train, dev and test."""


def complete_splits(given: Sequence[list[Item] | None], group: Callable[[Item], object], seed: int) -> list[list[Item]]:
    """A split that is not given gets a tenth of the training groups. A `group` is a text, so none is in two splits."""
    lacking, items = [at for at, split in enumerate(given) if split is None], given[0] or []
    groups = list(dict.fromkeys(map(group, items)))
    size = max(1, round(HELD_OUT * len(groups)))
    if len(groups) <= size * len(lacking):
        missing = " and ".join(f"--{SPLITS[at]}" for at in lacking)
        raise InputError(f"The training corpus has {len(groups)} texts, which is too few to split. Give {missing}.")
    order = np.random.default_rng(seed).permutation(len(groups))
    held = {groups[number]: at for turn, at in enumerate(reversed(lacking)) for number in order[turn * size :][:size]}
    return [
        split if at and split is not None else [item for item in items if held.get(group(item), 0) == at]
        for at, split in enumerate(given)
    ]
