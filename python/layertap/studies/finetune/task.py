"""What the training loop needs to know of a task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
import xxhash

from layertap.analysis.splits import HELD_OUT, SPLITS
from layertap_engine.system.errors import InputError, log
from layertap_engine.tokenize.tokenizer import Tokenizer
from layertap_kernels.arrays import Ints
from .results import Scores, TaskName

IGNORED = -100
"""The label that torch leaves out of the loss."""

Item = TypeVar("Item")
Head = Literal["SequenceClassification", "TokenClassification", "QuestionAnswering", "MultipleChoice", "Seq2SeqLM"]
"""As transformers names them."""


@dataclass(frozen=True, eq=False)
class Window:
    """One input to the model, or for multiple choice several, end to end."""

    ids: Ints
    types: Ints
    labels: Ints
    """A class, a class for each token, an answer's first and last token, a choice, or a summary's tokens."""
    cuts: Sequence[int] = ()
    """Where each input after the first begins."""


@dataclass(frozen=True, eq=False)
class Encoded:
    """A split."""

    examples: int
    windows: list[Window]
    score: Callable[[Sequence[Any]], Scores]
    """Given the model's logits for each window, or the tokens that it writes."""
    baseline: Scores = field(default_factory=dict)


class Task(Protocol):
    name: TaskName
    head: Head
    classes: list[str]
    metric: str
    baseline: str | None
    """What a split's `baseline` does, with no model."""
    splits: list[Encoded]
    """Train, dev and test, and then the parts of test if it has several."""


def digest_of(splits: Sequence[Encoded]) -> str:
    digest = xxhash.xxh3_128()
    for split in splits:
        for one in split.windows:
            digest.update(np.concatenate([[len(one.ids)], one.ids, one.types, np.ravel(one.labels)]).tobytes())
        digest.update(repr(split.baseline).encode())  # it stands for the references
    return digest.hexdigest()


def warn_of_truncation(count: int, what: str, max_length: int) -> None:
    if count:
        log.warning("%d %s are truncated to %d tokens.", count, what, max_length)


def require_room(tokenizer: Tokenizer, max_length: int, what: str) -> None:
    if max_length < (least := tokenizer.special_count(paired=True) + 2):
        raise InputError(f"--max-length {max_length} leaves no room for {what}. Give {least} or more.")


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
