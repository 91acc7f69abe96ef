"""What every task gives to the training loop: its splits, as model inputs, and a way to score the model's outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Protocol, TypeVar

import numpy as np
import xxhash

from layertap.analysis.splits import HELD_OUT
from layertap_engine.system.errors import InputError, log
from layertap_engine.tokenize.tokenizer import Tokenizer
from layertap_kernels.arrays import Ints
from .results import Scores, TaskName

IGNORED = -100
"""The label that torch leaves out of the loss."""

HeadName = Literal["SequenceClassification", "TokenClassification", "QuestionAnswering", "MultipleChoice", "Seq2SeqLM"]
"""The kinds of head, as in the names of transformers' `AutoModelFor...` classes."""

Example = TypeVar("Example")
Content = TypeVar("Content")
Converted = TypeVar("Converted")


@dataclass(frozen=True)
class Splits(Generic[Content]):
    """The train, dev and test splits. Each is a list of examples at first, and an `EncodedSplit` once tokenized."""

    train: Content
    dev: Content
    test: Content
    test_files: Sequence[Content] = ()
    """If the test split was read from several files, the part of it that came from each."""

    def map(self, convert: Callable[[Content], Converted]) -> "Splits[Converted]":
        """Return the result of `convert` for every split."""
        return self.map_held_out(convert(self.train), convert)

    def map_held_out(self, train: Converted, convert: Callable[[Content], Converted]) -> "Splits[Converted]":
        """Return the given `train`, with the result of `convert` for every other split."""
        return Splits(train, convert(self.dev), convert(self.test), [convert(part) for part in self.test_files])


@dataclass(frozen=True, eq=False)
class ModelInput:
    """One sequence of tokens, with its labels. For multiple choice it holds a sequence for each ending, end to end."""

    ids: Ints
    types: Ints
    labels: Ints
    """By task: a class, a class for each token, an answer's first and last token, a choice, or a summary's tokens."""
    cuts: Sequence[int] = ()
    """For multiple choice, where each sequence after the first begins."""


@dataclass(frozen=True, eq=False)
class EncodedSplit:
    """A tokenized split. A long example may take several inputs."""

    examples: int
    inputs: list[ModelInput]
    score: Callable[[Sequence[Any]], Scores]
    """Scores the model's output for each of the `inputs`: its logits, or the tokens that it generated."""
    baseline: Scores = field(default_factory=dict)
    """The scores of the task's baseline on this split."""


class FinetuneTask(Protocol):
    """A task, with its examples read and tokenized."""

    name: TaskName
    head: HeadName
    classes: list[str]
    """The names of the head's outputs."""
    metric: str
    """The dev score that chooses the best epoch."""
    baseline: str | None
    """What the baseline predicts, such as "the commonest label". A baseline uses no model."""
    splits: Splits[EncodedSplit]


def complete_splits(
    train: list[Example],
    dev: list[Example] | None,
    test: list[Example] | None,
    text_of: Callable[[Example], object],
    seed: int,
) -> tuple[list[Example], list[Example], list[Example]]:
    """Return train, dev and test. A split that is None is given a random tenth of the training texts.

    Examples that have the same text stay together, so no text is in two splits.
    """
    missing = [name for name, split in (("dev", dev), ("test", test)) if split is None]
    texts = list(dict.fromkeys(map(text_of, train)))
    size = max(1, round(HELD_OUT * len(texts)))
    if len(texts) <= size * len(missing):
        remedy = " and ".join(f"--{name}" for name in missing)
        raise InputError(f"The training corpus has {len(texts)} texts, which is too few to split. Give {remedy}.")
    order = np.random.default_rng(seed).permutation(len(texts))
    split_of_text = {}
    for turn, name in enumerate(reversed(missing)):
        for number in order[turn * size : (turn + 1) * size]:
            split_of_text[texts[number]] = name

    def examples_of(name: str) -> list[Example]:
        return [example for example in train if split_of_text.get(text_of(example), "train") == name]

    return (
        examples_of("train"),
        examples_of("dev") if dev is None else dev,
        examples_of("test") if test is None else test,
    )


def hash_splits(splits: Sequence[EncodedSplit]) -> str:
    """Hash the splits' tokens and labels. Saved results and interrupted runs hold this, so it cannot change."""
    digest = xxhash.xxh3_128()
    for split in splits:
        for one in split.inputs:
            digest.update(np.concatenate([[len(one.ids)], one.ids, one.types, np.ravel(one.labels)]).tobytes())
        # Reference summaries are not among the labels, but the baseline's scores depend on them.
        digest.update(repr(split.baseline).encode())
    return digest.hexdigest()


def warn_of_truncation(count: int, what: str, max_length: int) -> None:
    if count:
        log.warning("%d %s are truncated to %d tokens.", count, what, max_length)


def require_room_for_pair(tokenizer: Tokenizer, max_length: int, what: str) -> None:
    """Refuse a length that cannot hold a pair's special tokens and one token of each text."""
    shortest = tokenizer.special_count(paired=True) + 2
    if max_length < shortest:
        raise InputError(f"--max-length {max_length} leaves no room for {what}. Give {shortest} or more.")
