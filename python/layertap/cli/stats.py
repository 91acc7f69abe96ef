"""The `stats` command."""

import layertap
from layertap.views.choices import transform_name
from layertap_engine.config.taps import place_name
from .show import ISOTROPIC, say, table


def _show(stats: "layertap.Stats") -> None:
    say(f"{stats.rows:,} rows, {transform_name(stats.transform)}\n")
    rows = [("layer", "anisotropy", "mean norm", "top dimensions (share of the anisotropy)")]
    for layer in stats.layers:
        top = "  ".join(f"{dimension.dim:>4} ({dimension.share:.3f})" for dimension in layer.top_dims)
        shares = top if layer.anisotropy >= ISOTROPIC else "none: there is no anisotropy to share"
        rows.append((place_name(layer), f"{layer.anisotropy:z.4f}", f"{layer.mean_norm:.2f}", shares))
    table(rows, ">>><")
