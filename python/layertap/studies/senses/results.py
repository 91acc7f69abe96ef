"""What `layertap.senses` returns."""

from dataclasses import dataclass

from layertap.output.serialise import Saved
from layertap_engine.config.layers import Layer
from layertap_engine.config.taps import Site


@dataclass(frozen=True)
class Occurrence:
    record: int
    index: int
    before: str
    """The text around the word, cut to some 200 characters on each side."""
    text: str
    after: str
    sense: int
    cosine: float
    """To its sense's centre or, among the nearest, to the word in the sentence that was given."""


@dataclass(frozen=True)
class Sense:
    count: int
    typical: tuple[Occurrence, ...]
    """The nearest to its centre."""
    labels: dict[str, int]
    """How many of its occurrences have each value of the target."""
    substitutes: tuple[str, ...] = ()
    """What a masked model would put in the word's place here, more than in the other senses."""


@dataclass(frozen=True)
class Group:
    """The occurrences that share a value of the column `by`."""

    name: str
    count: int
    shares: tuple[float, ...]
    """Of each sense."""
    distance: float | None
    """The mean cosine distance between two of them. Read a change's distance against this."""


@dataclass(frozen=True)
class Change:
    first: str
    second: str
    jsd: float
    """The Jensen-Shannon divergence between the two groups' shares of the senses, in bits: from 0 to 1."""
    distance: float
    """The mean cosine distance between an occurrence in one and an occurrence in the other."""


@dataclass(frozen=True)
class LayerSenses:
    layer: Layer
    senses: tuple[Sense, ...]
    """The commonest first. A sense's number is its place here. Empty without a word."""
    silhouette: float | None
    """Of the chosen split, also if that was too weak to keep."""
    outliers: tuple[Occurrence, ...]
    """The farthest from any centre."""
    adjusted_rand: float | None
    """How far the senses agree with the target."""
    accuracy: float | None
    """On the test store."""
    groups: tuple[Group, ...]
    changes: tuple[Change, ...]
    nearest: tuple[Occurrence, ...]
    site: Site = "layer"
    method: str | None = None
    """How it was clustered: by substitutes, linkage or kmeans."""
    b_cubed: float | None = None
    """The same as `adjusted_rand`, as a B-cubed F score."""


@dataclass(frozen=True)
class OneCluster:
    """What putting every occurrence together would score."""

    adjusted_rand: float
    b_cubed: float


@dataclass(frozen=True)
class Senses(Saved):
    store: str
    model: str
    word: str | None
    transform: str | None
    occurrences: int
    accuracy: float | None
    """That of the last of `layers`."""
    tested: int
    unseen: int
    """How many tested occurrences have a word, or a sense of it, that training lacks. They count as wrong."""
    majority: float | None
    """The accuracy of always giving a word's commonest training sense."""
    layers: tuple[LayerSenses, ...]
    rows: tuple[int, ...]
    """Each occurrence's place in the `rows` of the whole store."""
    assigned: tuple[int, ...]
    """Its sense, in the last of `layers`."""
    points: tuple[tuple[float, float], ...]
    """Its place on that layer's map."""
    one_cluster: OneCluster | None = None
