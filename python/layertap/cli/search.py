"""The `search` command."""

from typing import Any

import click

import layertap
from layertap.studies.search.flags import SearchFlags
from layertap.views.choices import transform_name
from layertap_engine.config.taps import place_name
from .flags import command
from .show import say, show_json, table

_REACH = 55


@command(SearchFlags)
@click.argument("store")
def search(as_json: bool, **options: Any) -> None:
    """Find the rows nearest to one, or those where a dimension is highest.

    \b
    layertap search dev.store --sentence "Click the mouse." --word mouse --layers 8
    layertap search dev.store --row 1234 --transform zscore --where upos=VERB
    layertap search dev.store --sites neurons --layers 6 --dim 2021
    """
    result = layertap.search(**options)
    if as_json:
        show_json(result)
        return
    say(f"{result.query} ({transform_name(result.transform)})")
    for layer in result.layers:
        say(f"\nLayer {place_name(layer)}{'' if layer.hits else ': no row. Check --where.'}")
        table([(f"  {hit.score:z.3f}", f"row {hit.row}", _line(hit)) for hit in layer.hits], "><<")


def _line(hit: "layertap.Hit") -> str:
    start = hit.context.find(f"[{hit.text}]")
    first, last = max(0, start - _REACH), start + len(hit.text) + 2 + _REACH
    return "…" * bool(first) + hit.context[first:last] + "…" * (last < len(hit.context))
