"""The `cache` command."""

from typing import Any

from rich import filesize

import layertap
from layertap.caching.flags import CacheFlags
from .flags import command
from .show import say, show_json, table


@command(CacheFlags)
def cache(as_json: bool, **options: Any) -> None:
    """Show or prune the cache of packed weights and compiled kernels.

    LAYERTAP_CACHE names its folder, and LAYERTAP_CACHE_GB its limit.
    """
    result, size = layertap.cache(**options), filesize.decimal
    if as_json:
        show_json(result)
        return
    removed = f", after removing {size(result.removed_bytes)}" * any(options.values())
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
