"""The `report` command."""

from typing import Any

import click

import layertap
from layertap.reporting.flags import ReportFlags
from .flags import command
from .show import show_path


@command(ReportFlags)
@click.argument("store", required=False)
def report(as_json: bool, **options: Any) -> None:
    """Write a web page of sense maps, geometry and saved results.

    \b
    layertap report corpus.store -o report.html --words mouse,bank --results upos.json
    layertap report -o report.html --results heads.json --results tuned/finetune.json

    The page works offline. It quotes the sentences of the words that it maps.
    """
    show_path(layertap.report(**options), as_json)
