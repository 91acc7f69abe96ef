"""The places in a model that vectors are taken from."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, Protocol, get_args

from layertap_engine.system.errors import InputError
from .choices import listed

Site = Literal["layer", "attn_out", "mlp_out", "neurons"]
Sites = str | Iterable[str]
SITES: tuple[Site, ...] = get_args(Site)
SCORE = "score"
"""The site beyond the last layer, where a model predicts tokens."""


class Tap(NamedTuple):
    site: str
    """A `Site`, `SCORE`, or else "query" or "key", which only the study of attention takes."""
    layer: int

    @property
    def name(self) -> str:
        """Of its column, and of its output in a graph."""
        return f"{self.site}_{self.layer}"


class Placed(Protocol):
    """A result, or what it is measured on."""

    @property
    def site(self) -> str: ...

    @property
    def layer(self) -> int | str: ...


def place_name(placed: Placed) -> str:
    """For a table or an axis: `3`, or `neurons 3`."""
    return str(placed.layer) if placed.site == "layer" else f"{placed.site} {placed.layer}"


def taps_of(layers: Iterable[int], sites: Iterable[str] = ("layer",)) -> tuple[Tap, ...]:
    """Site by site. Layer 0 is the embeddings, which have no block to look inside."""
    layers = tuple(layers)
    return tuple(Tap(site, layer) for site in sites for layer in layers if layer or site == "layer")


def by_width(taps: Iterable[Tap]) -> list[list[Tap]]:
    """In runs that can be stacked. Only the neurons are wider, and they come last."""
    taps = tuple(taps)
    return [run for wide in (False, True) if (run := [tap for tap in taps if (tap.site == "neurons") == wide])]


def parse_sites(sites: Sites, available: Iterable[Site] = SITES) -> tuple[Site, ...]:
    """From `all`, `layer,neurons` or a list, in the order of `SITES`."""
    names = {str(name).strip().lower() for name in listed(sites)}
    if unknown := sorted(names - {"all", *SITES}) or [""] * (not names):
        raise InputError(f"--sites cannot be {unknown[0]!r}. Write all, or some of: {','.join(SITES)}.")
    names |= {*available} if "all" in names else set()
    return tuple(site for site in SITES if site in names)
