"""The charts of `finetune`."""

from layertap.output.charts import Line, Lines, Sheet, Table, cell
from layertap_engine.config.ablations import ablated_name
from .results import Finetuned


def finetune_sheet(result: Finetuned) -> Sheet:
    ticks = [str(number) for number, _ in enumerate(result.epochs, 1)]
    dev = [Line(name, [one.dev[name] for one in result.epochs]) for name in result.test]
    charts = [
        Lines("Dev scores", ticks, dev, x_label="epoch"),
        Lines("Training loss", ticks, [Line("loss", [one.loss for one in result.epochs])], x_label="epoch"),
    ]
    scores = result.test | ({} if result.majority is None else {"accuracy of the majority": result.majority})
    table = Table(f"Test scores, of epoch {result.best_epoch}", list(scores), [list(map(cell, scores.values()))])
    subtitle = f"{ablated_name(result.model, result.ablate)}, {result.examples.train:,} training examples"
    return Sheet(f"Fine-tuning for {result.target or result.task}", subtitle, charts, [table])
