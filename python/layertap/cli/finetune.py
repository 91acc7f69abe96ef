"""The `finetune` command."""

from collections.abc import Mapping
from typing import Any

import click

import layertap
from layertap.studies.finetune.flags import FinetuneFlags
from layertap.studies.finetune.sheet import model_name
from .flags import command
from .show import decimal, say, show_json, split_sizes, table


@command(FinetuneFlags)
@click.argument("inputs", required=False, metavar="[INPUT]")
def finetune(as_json: bool, **options: Any) -> None:
    """Fine-tune a model, with or without position embeddings.

    \b
    layertap finetune reviews.csv --target label -o tuned                          # classify
    layertap finetune --train a.conll --test b.conll --target tag -o tuned         # tag
    layertap finetune squad.json --ablate position -o tuned                        # extract answers
    layertap finetune gap.tsv --task coreference -o tuned                          # and the other tasks

    INPUT is as for extract. The checkpoint works as a --model. Its finetune.json is for `report --results`.
    After an interruption, the same command goes on where it stopped.
    """
    (show_json if as_json else _show)(layertap.finetune(**options))


def _show(result: "layertap.Finetuned") -> None:
    lines = {
        "task": result.task + (f" of {result.target}" if result.target else ""),
        "model": model_name(result) + ", without position embeddings" * bool(result.ablate),
        "examples": split_sizes(result.examples),
        "saved": f"epoch {result.best_epoch}, in {result.output}",
    }
    table((line for line in lines.items() if line[1]), "<<")
    say()
    rows = [_row(f"dev, epoch {number}", f"{one.loss:.4f}", one.dev) for number, one in enumerate(result.epochs, 1)]
    rows += [_row("test", "", result.test), *(_row(f"  {one.name}", "", one.scores) for one in result.tests)]
    if result.baseline:
        rows.append(
            [f"test, by {result.baseline}", "", *(decimal(result.baseline_test.get(one), 4) for one in result.test)]
        )
    table([["", "training loss", *result.test], *rows], "<" + ">" * (1 + len(result.test)))


def _row(name: str, loss: str, scores: Mapping[str, float]) -> list[str]:
    return [name, loss, *(decimal(score, 4) for score in scores.values())]
