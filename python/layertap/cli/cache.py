"""The `cache` command."""

from rich import filesize

import layertap
from .show import say, table


def _show(result: "layertap.Cache") -> None:
    size = filesize.decimal
    removed = f", after removing {size(result.removed_bytes)}" * bool(result.removed_bytes)
    say(f"{result.path} holds {size(result.bytes)}{removed}. Its limit is {size(result.limit)}.")
    rows = [
        (
            one.model or "-",
            one.kind,
            size(one.bytes),
            one.last_used.replace("T", " "),
            "of another release" * (not one.usable),
        )
        for one in result.entries
    ]
    if rows:
        say()
        table([("model", "kind", "size", "last used", ""), *rows], "<<><<")
