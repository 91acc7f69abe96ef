"""Look up a column as a person would type it."""

from collections.abc import Iterable


def find_name(wanted: str, names: Iterable[str]) -> str | None:
    """The name that equals `wanted`, or else the first that does apart from letter case and outer spaces."""
    names, plain = list(names), wanted.strip().casefold()
    return wanted if wanted in names else next((name for name in names if name.strip().casefold() == plain), None)
