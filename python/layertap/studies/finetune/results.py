"""What `layertap.finetune` returns, and how it is shown."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from statistics import fmean
from typing import Literal, NamedTuple

from layertap.analysis.results import Sizes, describe_splits
from layertap.output.results import SavedResult
from layertap.output.sheet import Line, LineChart, Sheet, Table, decimal, distinct
from layertap_engine.config.ablations import ablated_name
from layertap_engine.system.errors import counted

TaskName = Literal[
    "classification", "tagging", "answering", "multiple choice", "coreference", "selection", "summarisation"
]
Scores = dict[str, float]
"""Scores from 0 to 1, by name. Labels get `accuracy`, and BIO tags also the `f1`, `precision` and `recall` of whole
spans. Answers get `f1` and `exact_match`. Coreference gets `f1`, `precision` and `recall`. Summaries get `rouge1`,
`rouge2` and `rougeL`."""


@dataclass(frozen=True)
class Epoch:
    loss: float
    """The mean loss over the epoch's training steps."""
    dev: Scores


@dataclass(frozen=True)
class FileScores:
    """The scores on one of several test files."""

    name: str
    examples: int
    scores: Scores
    baseline: Scores


@dataclass(frozen=True)
class Finetuned(SavedResult):
    model: str
    """The model that training started from."""
    output: str
    task: TaskName
    target: str | None
    ablate: tuple[str, ...]
    seed: int
    batch_size: int
    learning_rate: float
    examples: Sizes
    """The number of records in each split, or of questions for the task of answering."""
    metric: str
    """The name of the dev score that chose the best epoch."""
    epochs: tuple[Epoch, ...]
    best_epoch: int
    """The epoch whose weights were saved and tested, counted from 1."""
    test: Scores
    majority: float | None
    """The test accuracy of always giving the commonest training label."""
    baseline: str | None = None
    """The name of the simple rule, using no model, that scores `baseline_test`."""
    baseline_test: Scores = field(default_factory=dict)
    tests: tuple[FileScores, ...] = ()
    """The scores on each test file, if there are several. `test` then covers all of them together."""
    depth: int | None = None
    """The number of layers, if a new encoder was trained on the model's word embeddings."""
    heads: int | None = None
    data: str | None = None
    """A hash of the training and the test split, as the model read them."""

    def sheet(self) -> Sheet:
        model = _model_name(self)
        facts = {
            "task": _task_name(self),
            "model": f"{model}, without position embeddings" if self.ablate else model,
            "examples": describe_splits(self.examples),
            "training": f"learning rate {self.learning_rate:g}, batches of {self.batch_size}, seed {self.seed}",
            "saved": f"epoch {self.best_epoch}, in {PurePath(self.output).name}",
        }

        def row(name: str, scores: Scores, loss: str = "") -> list[str]:
            return [name, loss, *(decimal(scores.get(metric), 4) for metric in self.test)]

        rows = [row(f"dev, epoch {number}", one.dev, decimal(one.loss, 4)) for number, one in enumerate(self.epochs, 1)]
        rows.append(row("test", self.test))
        rows += [row(f"  {PurePath(file.name).name}", file.scores) for file in self.tests]
        if baseline := _baseline_scores(self):
            rows.append(row(f"test, by {self.baseline or 'the commonest label'}", baseline))
        table = Table(["", "training loss", *self.test], rows, align="<>")

        ticks = [str(number) for number, _ in enumerate(self.epochs, 1)]
        dev_lines = [Line(metric, [epoch.dev[metric] for epoch in self.epochs]) for metric in self.test]
        loss = Line("training loss", [epoch.loss for epoch in self.epochs])
        dev_note = f"The scores on the dev split, from 0 to 1. Higher is better. Epoch {self.best_epoch} was kept."
        loss_note = "The mean loss over each epoch's training steps. Lower means a closer fit to the training examples."
        charts = [
            LineChart("Dev scores", ticks, dev_lines, dev_note, x_label="epoch"),
            LineChart("Training loss", ticks, [loss], loss_note, x_label="epoch"),
        ]
        caption = f"{ablated_name(model, self.ablate)}, {self.examples.train:,} training examples"
        title = f"Fine-tuning for {self.target or self.task}{', without position' if self.ablate else ''}"
        return Sheet(title, facts, [table], charts, caption)


class _Effect(NamedTuple):
    """One test score, with and without position embeddings."""

    task: str
    model: str
    metric: str
    with_position: float
    without: float
    baseline: float | None

    def row(self) -> list[str]:
        figures = self.with_position, self.without, self.without - self.with_position, self.baseline
        return [self.task, self.model, self.metric, *map(decimal, figures)]


def ablation_sheet(results: Sequence[Finetuned]) -> Sheet | None:
    """Compare the runs that were made both with and without position embeddings. Returns None if there are none."""
    experiments: dict[tuple[object, ...], list[Finetuned]] = {}
    for run in results:
        test_files = tuple(file.name for file in run.tests)
        key = run.task, run.target, _model_name(run), run.examples, run.data, test_files
        experiments.setdefault(key, []).append(run)
    pairs = [runs for runs in experiments.values() if len({run.ablate for run in runs}) == 2]
    effects = [effect for runs in pairs for effect in _effects(runs)]
    if not effects:
        return None
    title = "Test scores after fine-tuning"
    method = "Each side has its best settings by dev score, and the mean over their seeds."
    headers = ["task", "model", "score", "with position", "without", "change", "baseline"]
    table = Table(headers, [effect.row() for effect in effects], align="<<<>", title=title, notes=[method])

    names = distinct([f"{effect.task} ({effect.metric}), {effect.model}" for effect in effects])
    lines = [Line(name, [one.with_position, one.without]) for name, one in zip(names, effects, strict=True)]
    note = "Scores run from 0 to 1, and higher is better. The further a line falls, the more its task needs position."
    chart = LineChart(title, ["with", "without"], lines, note, x_label="position embeddings", y_label="Test score")
    return Sheet("With and without position", tables=[table], charts=[chart], caption=method)


def _effects(runs: Sequence[Finetuned]) -> Iterator[_Effect]:
    """Yield the effect of position on each test file of one experiment."""
    first = runs[0]
    metric = first.metric
    intact = _best_settings([run for run in runs if not run.ablate])
    ablated = _best_settings([run for run in runs if run.ablate])

    def effect(name: str, intact_scores: list[Scores], ablated_scores: list[Scores], baseline: Scores) -> _Effect:
        with_position = fmean(scores[metric] for scores in intact_scores)
        without = fmean(scores[metric] for scores in ablated_scores)
        return _Effect(name, _model_name(first), metric, with_position, without, baseline.get(metric))

    if not first.tests:
        yield effect(
            _task_name(first), [run.test for run in intact], [run.test for run in ablated], _baseline_scores(first)
        )
    for index, file in enumerate(first.tests):
        yield effect(
            f"{_task_name(first)}, on {PurePath(file.name).name}",
            [run.tests[index].scores for run in intact],
            [run.tests[index].scores for run in ablated],
            file.baseline,
        )


def _best_settings(runs: Sequence[Finetuned]) -> list[Finetuned]:
    """Group the runs that differ only in their seed, and return the group with the best mean dev score."""
    groups: dict[tuple[float, ...], list[Finetuned]] = {}
    for run in runs:
        groups.setdefault((run.learning_rate, run.batch_size, len(run.epochs)), []).append(run)

    def dev_score(group: list[Finetuned]) -> float:
        return fmean(run.epochs[run.best_epoch - 1].dev[run.metric] for run in group)

    return max(groups.values(), key=dev_score)


def _baseline_scores(result: Finetuned) -> Scores:
    """Return the baseline's test scores. The first release saved only `majority`."""
    return result.baseline_test or ({} if result.majority is None else {"accuracy": result.majority})


def _task_name(result: Finetuned) -> str:
    return f"{result.task} of {result.target}" if result.target else result.task


def _model_name(result: Finetuned) -> str:
    if result.depth:
        return f"depth {result.depth} and {counted(result.heads or 0, 'head')} on the embeddings of {result.model}"
    return result.model
