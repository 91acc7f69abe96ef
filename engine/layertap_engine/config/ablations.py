"""Read `--ablate`."""

import re
from collections.abc import Iterable

from layertap_engine.system.errors import InputError
from .choices import listed

Ablate = str | Iterable[str]

OF_THE_INPUT = ("order", "context")
"""The others change the model."""
SEEDED = ("order", "weights")
_PLAIN = ("position", "order", "context", "weights")
_HEAD = re.compile(r"head-(uniform|zero):(\d{1,6})\.(\d{1,6})")


def parse_ablations(ablate: Ablate | None) -> tuple[str, ...]:
    """From `position,order` or a list, each once, in a fixed order."""
    plain, heads = set(), set()
    for name in (item.strip().lower() for item in listed(ablate or ())):
        if found := _HEAD.fullmatch(name):
            heads.add((found[1], int(found[2]), int(found[3])))
        elif name in _PLAIN:
            plain.add(name)
        else:
            raise InputError(
                f"--ablate cannot be {name!r}. Choose from: {', '.join(_PLAIN)}, head-uniform:L.H and head-zero:L.H, "
                "where the block L counts from 1 and the head H from 0."
            )
    if plain >= set(OF_THE_INPUT):
        raise InputError("--ablate context runs each word alone, so there is no order to shuffle. Drop one of the two.")
    return *(name for name in _PLAIN if name in plain), *("head-{}:{}.{}".format(*head) for head in sorted(heads))


def ablated_heads(ablations: Iterable[str]) -> list[tuple[str, int, int]]:
    """Each as "uniform" or "zero", its block and its number."""
    return [(found[1], int(found[2]), int(found[3])) for found in filter(None, map(_HEAD.fullmatch, ablations))]


def ablated_name(model: str, ablations: Iterable[str]) -> str:
    return f"{model} (ablated: {listing})" if (listing := ", ".join(ablations)) else model
