"""The `finetune` command."""

from collections.abc import Mapping

import layertap
from layertap.studies.finetune.sheet import model_name
from .show import decimal, say, split_sizes, table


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
