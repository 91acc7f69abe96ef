"""The `label` command."""

from typing import Any

import click

import layertap
from layertap.stores.flags import LabelFlags
from .flags import command
from .show import show_json, table


@command(LabelFlags)
@click.argument("store")
@click.argument("file")
def label(as_json: bool, file: str, **options: Any) -> None:
    """Join a table's columns to a store's rows, without running the model again.

    \b
    layertap label dev.store senses.csv
    layertap label dev.store frequencies.tsv --on text=word --match casefold

    FILE is CSV, TSV, Excel, JSON, JSON Lines, Parquet or Arrow.
    """
    result = layertap.label(table=file, **options)
    if as_json:
        show_json(result)
        return
    lines = {
        "added": ", ".join(f"{name} ({kind})" for name, kind in result.columns.items()) or "nothing",
        "on": ", ".join(result.on),
        "rows": f"{result.rows:,} matched, {result.unmatched_rows:,} did not",
        "unused": f"{result.unmatched_keys:,} of the table's rows",
    }
    table(lines.items(), "<<")
