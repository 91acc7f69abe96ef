"""The `report` command."""

from typing import Any

import click

import layertap
from layertap.cli import flags
from layertap.cli.show import show_path


@click.command()
@click.argument("store", required=False)
@click.option("-o", "--output", required=True, metavar="FILE", help="The page to write, such as report.html.")
@click.option("--words", metavar="A,B|@FILE", help="Map these words' senses. By default, some that have several.")
@flags.match
@click.option("--by", metavar="COLUMN", help="Colour the dots by this column, and not by their clusters.")
@click.option("--results", multiple=True, metavar="FILE", help="Add what another command saved with -o. Repeatable.")
@flags.layers
@flags.sites
@flags.combine
@flags.where
@click.option("--transform", default="zscore", metavar="NAME", help=f"Shown beside the raw vectors: {flags.TRANSFORMS}")
@flags.fit_on
@click.option("--figures", metavar="FOLDER", help="Also save every figure there, as PNG and SVG.")
@flags.seed("For the samples and the clusters.")
@flags.threads
@flags.overwrite("Replace files that are already there.")
@flags.quiet
@flags.as_json
def report(as_json: bool, **options: Any) -> None:
    """Write a web page of sense maps, geometry and saved results.

    \b
    layertap report corpus.store -o report.html --words mouse,bank --results upos.json
    layertap report -o report.html --results heads.json --results tuned/finetune.json

    The page works offline. It quotes the sentences of the words that it maps.
    """
    show_path(layertap.report(**options), as_json)
