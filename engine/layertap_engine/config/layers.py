"""Read and write `--layers`."""

import operator
import re
from collections.abc import Iterable
from typing import SupportsIndex

from layertap_engine.system.errors import InputError
from .choices import as_list

Layers = str | int | Iterable[int]
Layer = int | str
"""What a result is about: a number or, for combined layers, a name such as `sum(9-12)`."""


def parse_layers(layers: Layers, depth: int) -> tuple[int, ...]:
    """The layers that `all`, `0,6,12`, `9-12`, `-1` or some integers name, in order, for a model of `depth` blocks."""

    def resolve(layer: int) -> int:
        if not -depth - 1 <= layer <= depth:
            raise InputError(
                f"The model has no layer {layer}. Choose --layers from 0 (the embeddings) to {depth}, "
                "or from -1 (the last) backwards."
            )
        return layer % (depth + 1)

    malformed = InputError(f"Cannot read --layers {layers!r}. Write all, a list (0,6,12), a range (9-12) or -1.")
    chosen: set[int] = set()
    if not isinstance(layers, str):
        for layer in as_list(layers):
            if not isinstance(layer, SupportsIndex):
                raise malformed
            chosen.add(resolve(operator.index(layer)))
    elif layers.strip().lower() == "all":
        chosen.update(range(depth + 1))
    else:
        for item in layers.split(","):
            match = re.fullmatch(r"\s*(-?\d{1,9})(?:\s*-\s*(-?\d{1,9}))?\s*", item)
            if not match or (first := resolve(int(match[1]))) > (last := resolve(int(match[2] or match[1]))):
                raise malformed
            chosen.update(range(first, last + 1))
    if not chosen:
        raise malformed
    return tuple(sorted(chosen))


def format_layers(layers: Iterable[int]) -> str:
    """The inverse of `parse_layers`: 0, 9, 10, 11 becomes `0,9-11`."""
    runs: list[list[int]] = []
    for layer in layers:
        if runs and runs[-1][-1] == layer - 1:
            runs[-1][1:] = [layer]
        else:
            runs.append([layer])
    return ",".join("-".join(map(str, run)) for run in runs)
