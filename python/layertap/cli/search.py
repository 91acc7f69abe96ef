"""The `search` command."""

import layertap
from layertap.views.choices import transform_name
from layertap_engine.config.taps import place_name
from .show import say, table

_REACH = 55


def _show(result: "layertap.Search") -> None:
    say(f"{result.query} ({transform_name(result.transform)})")
    for layer in result.layers:
        say(f"\nLayer {place_name(layer)}{'' if layer.hits else ': no row. Check --where.'}")
        table([(f"  {hit.score:z.3f}", f"row {hit.row}", _line(hit)) for hit in layer.hits], "><<")


def _line(hit: "layertap.Hit") -> str:
    start = hit.context.find(f"[{hit.text}]")
    first, last = max(0, start - _REACH), start + len(hit.text) + 2 + _REACH
    return "…" * bool(first) + hit.context[first:last] + "…" * (last < len(hit.context))
