"""The `stats` command."""

from typing import Any

import click

import layertap
from layertap.studies.stats.flags import StatsFlags
from layertap.views.choices import transform_name
from layertap_engine.config.taps import place_name
from .flags import command
from .show import ISOTROPIC, say, show_json, table


@command(StatsFlags)
@click.argument("store")
def stats(as_json: bool, **options: Any) -> None:
    """Show each layer's anisotropy and rogue dimensions.

    Anisotropy is the mean cosine over all pairs of rows. A dimension's share is its part of that mean.
    """
    (show_json if as_json else _show)(layertap.stats(**options))


def _show(stats: "layertap.Stats") -> None:
    say(f"{stats.rows:,} rows, {transform_name(stats.transform)}\n")
    rows = [("layer", "anisotropy", "mean norm", "top dimensions (share of the anisotropy)")]
    for layer in stats.layers:
        top = "  ".join(f"{dimension.dim:>4} ({dimension.share:.3f})" for dimension in layer.top_dims)
        shares = top if layer.anisotropy >= ISOTROPIC else "none: there is no anisotropy to share"
        rows.append((place_name(layer), f"{layer.anisotropy:z.4f}", f"{layer.mean_norm:.2f}", shares))
    table(rows, ">>><")
