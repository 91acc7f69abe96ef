"""The `attention` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import layertap
from layertap.cli import flags
from layertap.cli.show import decimal, show_json, table
from layertap_engine.ablations import ablated_name
from layertap_engine.options import DEFAULT_MODEL

if TYPE_CHECKING:
    from layertap import Attention, Head


@click.command()
@click.argument("inputs", nargs=-1, required=True, type=Path, metavar="INPUT...")
@click.option(
    "--model",
    multiple=True,
    default=(DEFAULT_MODEL,),
    metavar="ID|FOLDER",
    help="Give two to compare them head by head.",
)
@flags.revision
@flags.layers
@flags.ablate("position, order, weights, head-uniform:L.H or head-zero:L.H, as in extract.")
@flags.max_length
@click.option("--records", metavar="0,5,9-12", help="The records whose full maps are saved, counted from 0.")
@click.option("--maps", metavar="FILE", help="The .npz file that they go into.")
@flags.text_column
@flags.pair_column
@flags.reading
@flags.seed("For --ablate order and weights.")
@flags.threads
@flags.saving
def attention(as_json: bool, **options: Any) -> None:
    """Measure what every head attends to, without storing the maps.

    \b
    layertap attention corpus.txt --plot heads.png
    layertap attention pairs.csv --pair-column second --model bert-base-uncased --model tuned

    INPUT is as for extract. A head is named L.H, with blocks from 1 and heads from 0. Long records are truncated.
    """
    (show_json if as_json else _show)(layertap.attention(**options))


def _show(result: "Attention") -> None:
    click.echo(f"{result.records:,} records, {result.tokens:,} tokens")
    masses = ["special", "first", "itself", "previous", "following", *["segment"] * result.paired]
    for own in result.models:
        shares = ", ".join(f"{name} {share:.0%}" for name, share in own.patterns.items())
        click.echo(f"\n{ablated_name(own.model, own.ablate)}: {shares}\n")
        heads = ["head", *masses, "entropy", "distance", "commonest pattern"]
        table([heads, *(_row(one, masses) for one in own.heads)], ">" * (len(heads) - 1) + "<")
    if result.similarity:
        click.echo("\nCosine between the two models' maps: layers down, heads across")
        rows: dict[int, list[str]] = {}
        for one in result.similarity:
            rows.setdefault(one.layer, [str(one.layer)]).append(decimal(one.cosine))
        numbers = list(dict.fromkeys(str(one.head) for one in result.similarity))
        table([["", *numbers], *rows.values()], ">" * (1 + len(numbers)))


def _row(head: "Head", masses: list[str]) -> list[str]:
    pattern = max(head.patterns, key=head.patterns.__getitem__)
    figures = [*(decimal(getattr(head, name)) for name in masses), decimal(head.entropy, 2), decimal(head.distance, 1)]
    return [f"{head.layer}.{head.head}", *figures, f"{pattern} {head.patterns[pattern]:.0%}"]
