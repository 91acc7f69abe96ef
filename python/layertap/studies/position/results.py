"""What `layertap.position` returns."""

from dataclasses import dataclass

from layertap.analysis.results import Interval, Sizes
from layertap.output.serialise import Saved
from layertap_engine.config.layers import Layer
from layertap_engine.config.taps import Site


@dataclass(frozen=True)
class LayerPosition:
    layer: Layer
    accuracy: float
    accuracy_interval: Interval
    mi: float
    """What the vector says about the position, in bits, at least."""
    site: Site = "layer"


@dataclass(frozen=True)
class PositionProbe(Saved):
    store: str
    model: str
    ablate: tuple[str, ...]
    seed: int
    examples: Sizes
    positions: int
    chance: float
    """One over `positions`."""
    majority: float
    """The accuracy of always giving the commonest training position."""
    layers: tuple[LayerPosition, ...]
    folds: int = 1


@dataclass(frozen=True)
class PositionTable:
    """One model's position embeddings. What needs a direction is None if they are all zero."""

    model: str
    ablate: tuple[str, ...]
    mae: float
    """The mean absolute error of a linear regression to the index, on held-out positions."""
    pair_order: float
    """How often a linear classifier says rightly which of two held-out positions comes first."""
    tightness: float | None
    """The mean cosine between two positions: 1 if all point the same way."""
    adjacent: float | None
    """The mean cosine between a position and the next."""
    neighbours: tuple[tuple[int, ...], ...]
    """For each position, the nearest others by cosine, nearest first."""
    neighbour_gap: float | None
    """How many places away those are, on average."""
    similarity: tuple[tuple[float, ...], ...]
    """Cosines between positions, averaged over squares of the result's `step` positions a side."""


@dataclass(frozen=True)
class Overlap:
    first: str
    second: str
    overlap: float | None
    """The share of a position's neighbours that it has in both models, on average."""


@dataclass(frozen=True)
class PositionEmbeddings(Saved):
    positions: int
    step: int
    seed: int
    guess_mae: float
    """The error of always giving the middle position."""
    models: tuple[PositionTable, ...]
    overlaps: tuple[Overlap, ...]


@dataclass(frozen=True)
class Detection:
    """Accuracies on the test split."""

    insert: float
    """Of where the moved word is now."""
    original: float
    """Of where it came from."""
    both: float


@dataclass(frozen=True)
class LayerDetection:
    layer: Layer
    scores: Detection
    site: Site = "layer"


@dataclass(frozen=True)
class Reordering(Saved):
    model: str
    ablate: tuple[str, ...]
    seed: int
    examples: Sizes
    chance: Detection
    layers: tuple[LayerDetection, ...]
    scratch: dict[str, Detection]
    """For the "recurrent" and the "self-attention" encoder."""
