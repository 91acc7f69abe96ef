"""The charts of `finetune`."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from statistics import fmean

from layertap.output.charts import Line, Lines, Sheet, Table, cell
from layertap_engine.config.ablations import ablated_name
from .results import Finetuned, Scores


def finetune_sheet(result: Finetuned) -> Sheet:
    ticks = [str(number) for number, _ in enumerate(result.epochs, 1)]
    dev = [Line(name, [one.dev[name] for one in result.epochs]) for name in result.test]
    charts = [
        Lines("Dev scores", ticks, dev, x_label="epoch"),
        Lines("Training loss", ticks, [Line("loss", [one.loss for one in result.epochs])], x_label="epoch"),
    ]
    rows = [["the model", *map(cell, result.test.values())]]
    rows += [[one.name, *map(cell, one.scores.values())] for one in result.tests]
    if baseline := baseline_of(result):
        rows.append([result.baseline or "the commonest label", *(cell(baseline.get(name)) for name in result.test)])
    table = Table(f"Test scores, of epoch {result.best_epoch}", ["", *result.test], rows)
    subtitle = f"{ablated_name(model_name(result), result.ablate)}, {result.examples.train:,} training examples"
    return Sheet(f"Fine-tuning for {result.target or result.task}", subtitle, charts, [table])


def position_sheets(results: Sequence[Finetuned]) -> list[Sheet]:
    """One table of the runs that were made both with and without position, if there are any."""
    groups: dict[tuple[object, ...], list[Finetuned]] = {}
    for one in results:
        alike = one.task, one.target, model_name(one), one.examples, one.data, *(test.name for test in one.tests)
        groups.setdefault(alike, []).append(one)
    rows = [row for runs in groups.values() if len({one.ablate for one in runs}) == 2 for row in _side_by_side(runs)]
    heads = ["Task", "Model", "Score", "With position", "Without", "Change", "Baseline"]
    table = Table(
        "Test scores", heads, rows, "Each side has its best settings by dev score, and the mean over their seeds."
    )
    return [Sheet("With and without position", "Fine-tuning", [], [table])] if rows else []


def _side_by_side(runs: Sequence[Finetuned]) -> Iterator[list[str]]:
    first, metric = runs[0], runs[0].metric
    sides = [_best_settings([one for one in runs if bool(one.ablate) == ablated]) for ablated in (False, True)]
    title = first.task + f" of {first.target}" * bool(first.target)
    for place, test in enumerate(first.tests or [None]):
        whole, ablated = (
            fmean((one.tests[place].scores if test else one.test)[metric] for one in own) for own in sides
        )
        baseline = (test.baseline if test else baseline_of(first)).get(metric)
        name = f"{title}, on {PurePath(test.name).name}" if test else title
        yield [name, model_name(first), metric, cell(whole), cell(ablated), cell(ablated - whole), cell(baseline)]


def _best_settings(runs: Sequence[Finetuned]) -> list[Finetuned]:
    """Of runs that differ only in their seed, those with the best dev scores."""
    groups: dict[tuple[float, ...], list[Finetuned]] = {}
    for one in runs:
        groups.setdefault((one.learning_rate, one.batch_size, len(one.epochs)), []).append(one)
    return max(groups.values(), key=lambda own: fmean(one.epochs[one.best_epoch - 1].dev[one.metric] for one in own))


def baseline_of(result: Finetuned) -> Scores:
    """The first release saved only `majority`."""
    return result.baseline_test or ({} if result.majority is None else {"accuracy": result.majority})


def model_name(result: Finetuned) -> str:
    shape = f"depth {result.depth} and {result.heads} head{'s' * (result.heads != 1)}"
    return f"{shape} on the embeddings of {result.model}" if result.depth else result.model
