"""The `label` command."""

import layertap
from .show import table


def _show(result: "layertap.Labelled") -> None:
    lines = {
        "added": ", ".join(f"{name} ({kind})" for name, kind in result.columns.items()) or "nothing",
        "on": ", ".join(result.on),
        "rows": f"{result.rows:,} matched, {result.unmatched_rows:,} did not",
        "unused": f"{result.unmatched_keys:,} of the table's rows",
    }
    table(lines.items(), "<<")
