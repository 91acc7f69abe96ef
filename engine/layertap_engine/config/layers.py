"""Parse `--layers` and `--sites`, which together name the places in a model that vectors are taken from."""

import operator
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple, Protocol, SupportsIndex, get_args

from layertap_engine.system.errors import InputError
from .choices import as_list, split_commas

Layers = str | int | Iterable[int]
Layer = int | str
"""The layer that a result is about: a number or, for combined layers, a name such as `sum(9-12)`."""
Site = Literal["layer", "attn_out", "mlp_out", "neurons"]
Sites = str | Iterable[str]
SITES: tuple[Site, ...] = get_args(Site)
SCORE = "score"
"""The site after the last layer, where the model predicts tokens. The logit lens has one in earlier layers too."""


class Tap(NamedTuple):
    """One site in one layer. Each tap gives one column of vectors."""

    site: str
    """A `Site`, `SCORE`, or else "query" or "key", which only the study of attention uses."""
    layer: int

    @property
    def name(self) -> str:
        """The name of the tap's column in a store, and of its output in an ONNX graph."""
        return f"{self.site}_{self.layer}"


class HasSiteAndLayer(Protocol):
    """Anything that belongs to one site in one layer, such as a result or the vectors that it was measured on."""

    @property
    def site(self) -> str: ...

    @property
    def layer(self) -> int | str: ...


def parse_layers(layers: Layers, depth: int) -> tuple[int, ...]:
    """Return the sorted layers that `all`, `0,6,12`, `9-12`, `-1` or integers name, in a model of `depth` blocks."""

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
            if not isinstance(layer, int | SupportsIndex):
                raise malformed
            chosen.add(resolve(operator.index(layer)))
    elif layers.strip().lower() == "all":
        chosen.update(range(depth + 1))
    else:
        for item in layers.split(","):
            match = re.fullmatch(r"\s*(-?\d{1,9})(?:\s*-\s*(-?\d{1,9}))?\s*", item)
            if not match:
                raise malformed
            first = resolve(int(match[1]))
            last = resolve(int(match[2] or match[1]))
            if first > last:
                raise malformed
            chosen.update(range(first, last + 1))
    if not chosen:
        raise malformed
    return tuple(sorted(chosen))


def format_layers(layers: Iterable[int]) -> str:
    """Write sorted numbers in the form that `parse_layers` reads: 0, 9, 10, 11 becomes `0,9-11`."""
    ranges: list[list[int]] = []
    for layer in layers:
        if ranges and ranges[-1][1] == layer - 1:
            ranges[-1][1] = layer
        else:
            ranges.append([layer, layer])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)


def parse_sites(sites: Sites, available: Iterable[Site] = SITES) -> tuple[Site, ...]:
    """Return the sites that `all`, `layer,neurons` or a list names, in the order of `SITES`."""
    names = {name.strip().lower() for name in split_commas(sites)}
    unknown = names - {"all", *SITES}
    if unknown or not names:
        raise InputError(f"--sites cannot be {min(unknown, default='')!r}. Write all, or some of: {','.join(SITES)}.")
    if "all" in names:
        names.update(available)
    return tuple(site for site in SITES if site in names)


def taps_of(layers: Iterable[int], sites: Iterable[str] = ("layer",)) -> tuple[Tap, ...]:
    """Return a tap for each site and layer, grouped by site. Layer 0 is the embeddings, and has no inner sites."""
    layers = tuple(layers)
    return tuple(Tap(site, layer) for site in sites for layer in layers if layer or site in ("layer", SCORE))


def group_by_width(taps: Iterable[Tap]) -> list[list[Tap]]:
    """Group the taps whose vectors can be stacked. Only the neurons are wider than the rest, and they come last."""
    taps = tuple(taps)
    narrow = [tap for tap in taps if tap.site != "neurons"]
    wide = [tap for tap in taps if tap.site == "neurons"]
    return [group for group in (narrow, wide) if group]


def place_name(place: HasSiteAndLayer) -> str:
    """Return a label for a table or an axis, such as `3` or `neurons 3`."""
    return str(place.layer) if place.site == "layer" else f"{place.site} {place.layer}"
