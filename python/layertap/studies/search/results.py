"""What `layertap.search` returns."""

from dataclasses import dataclass

from layertap.output.serialise import Saved
from layertap_engine.config.layers import Layer
from layertap_engine.config.taps import Site


@dataclass(frozen=True)
class Hit:
    row: int
    record: int
    text: str
    context: str
    """Up to 200 characters on either side, with the row's own text in square brackets."""
    score: float
    """The cosine with the query, or the dimension's value."""


@dataclass(frozen=True)
class LayerSearch:
    layer: Layer
    site: Site
    hits: tuple[Hit, ...]
    """The best first. Of equal ones, the earlier row."""


@dataclass(frozen=True)
class Search(Saved):
    model: str
    query: str
    """The row in its context, or the dimension."""
    transform: str | None
    layers: tuple[LayerSearch, ...]
