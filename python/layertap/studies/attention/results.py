"""What `layertap.attention` returns."""

from dataclasses import dataclass

from layertap.output.serialise import Saved

PATTERNS = ("vertical", "diagonal", "both", "block", "heterogeneous")


@dataclass(frozen=True)
class Head:
    """A mass is the share of a token's attention that goes there. All figures are means over every token."""

    layer: int
    """From 1."""
    head: int
    """From 0."""
    special: float
    first: float
    """On the input's first token, special or not."""
    itself: float
    previous: float
    following: float
    neighbours: float
    """`previous` and `following` together."""
    segment: float
    """On its own text of a pair, with that text's special tokens. 1 without pairs."""
    entropy: float
    """In bits."""
    distance: float
    """In tokens."""
    patterns: dict[str, float]
    """The share of the records in which its map has each pattern."""


@dataclass(frozen=True)
class ModelAttention:
    model: str
    ablate: tuple[str, ...]
    heads: tuple[Head, ...]
    patterns: dict[str, float]
    """Over all heads."""


@dataclass(frozen=True)
class HeadSimilarity:
    layer: int
    head: int
    cosine: float
    """Between its flattened maps in the two models, averaged over records."""


@dataclass(frozen=True)
class Attention(Saved):
    records: int
    tokens: int
    truncated: int
    """How many records were cut short."""
    paired: bool
    models: tuple[ModelAttention, ...]
    similarity: tuple[HeadSimilarity, ...]
    """Empty for one model."""
