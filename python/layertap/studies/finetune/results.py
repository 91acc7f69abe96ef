"""What `layertap.finetune` returns."""

from dataclasses import dataclass, field
from typing import Literal

from layertap.analysis.results import Sizes
from layertap.output.serialise import Saved

TaskName = Literal[
    "classification", "tagging", "answering", "multiple choice", "coreference", "selection", "summarisation"
]
Scores = dict[str, float]
"""From 0 to 1: `accuracy`; for BIO tags `f1`, `precision` and `recall` of whole spans too; for answers `f1` and
`exact_match`; for coreference `f1`, `precision` and `recall`; for summaries `rouge1`, `rouge2` and `rougeL`."""


@dataclass(frozen=True)
class Epoch:
    loss: float
    """The mean over its training steps."""
    dev: Scores


@dataclass(frozen=True)
class FileScores:
    """Of one of several test files."""

    name: str
    examples: int
    scores: Scores
    baseline: Scores


@dataclass(frozen=True)
class Finetuned(Saved):
    model: str
    """The one that training started from."""
    output: str
    task: TaskName
    target: str | None
    ablate: tuple[str, ...]
    seed: int
    batch_size: int
    learning_rate: float
    examples: Sizes
    """Records, or questions."""
    metric: str
    """The score that chose the epoch."""
    epochs: tuple[Epoch, ...]
    best_epoch: int
    """From 1. Its weights are the ones that were saved and tested."""
    test: Scores
    majority: float | None
    """The test accuracy of always giving the commonest training label."""
    baseline: str | None = None
    """What gets `baseline_test`, with no model."""
    baseline_test: Scores = field(default_factory=dict)
    tests: tuple[FileScores, ...] = ()
    """Empty unless there are several. `test` is of all together."""
    depth: int | None = None
    """Of the new encoder that was trained on the model's word embeddings, if one was."""
    heads: int | None = None
    data: str | None = None
    """A hash of the training and the test split, as the model read them."""
