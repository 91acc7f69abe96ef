"""What `layertap.geometry` and `layertap.compare` return. A figure is None where the rows cannot give it."""

from dataclasses import dataclass

from layertap.analysis.anisotropy import Dimension
from layertap.output.serialise import Saved
from layertap.views.choices import transform_name
from layertap_engine.config.layers import Layer
from layertap_engine.config.taps import Site


@dataclass(frozen=True)
class WordCosine:
    word: str
    count: int
    cosine: float


@dataclass(frozen=True)
class Coverage:
    """Of a word similarity file."""

    file: str
    pairs: int
    covered: int
    """The pairs whose words both occur. Only they are scored."""


@dataclass(frozen=True)
class LayerGeometry:
    layer: Layer
    anisotropy: float
    top_dims: tuple[Dimension, ...]
    r2: tuple[float | None, ...]
    """Between cosines with and without the first of `top_dims`, the first two, and so on."""
    isoscore: float | None
    self_similarity: float | None
    """The mean cosine between a word's occurrences, averaged over words."""
    self_similarity_adjusted: float | None
    """Minus the anisotropy, as is the next adjusted figure."""
    intra_similarity: float | None
    """The mean cosine between a row and its record's mean, averaged over records."""
    intra_similarity_adjusted: float | None
    mev: float | None
    """Maximum explainable variance: the first singular value's share of the squares of a word's occurrences."""
    mev_adjusted: float | None
    """Minus the same share for all rows together."""
    most_contextual: tuple[WordCosine, ...]
    """The words with the lowest self-similarity."""
    least_contextual: tuple[WordCosine, ...]
    wordsim: dict[str, float | None]
    """Spearman's rho, by file."""
    site: Site = "layer"


@dataclass(frozen=True)
class Geometry(Saved):
    store: str
    model: str
    rows: int
    words: int
    """How many occur `min_count` times or more."""
    min_count: int
    seed: int
    wordsim: tuple[Coverage, ...]
    layers: tuple[LayerGeometry, ...]
    """Of the raw vectors."""
    transformed: dict[str, tuple[LayerGeometry, ...]]
    """By transform."""
    fingerprint: str
    """Equal for two results that measured the same vectors."""


@dataclass(frozen=True)
class LayerComparison:
    layer: Layer
    second_layer: Layer
    cka: float | None
    cosine: float | None
    """The mean over rows, between a row's two vectors. None if they differ in width."""
    most_changed: tuple[WordCosine, ...]
    """The words for which that mean is lowest."""
    site: Site = "layer"


@dataclass(frozen=True)
class Comparison(Saved):
    stores: tuple[str, str]
    models: tuple[str, str]
    transform: str | None
    rows: int
    """How many are valid in both stores."""
    layers: tuple[LayerComparison, ...]
    first_layers: tuple[str, ...]
    """Each as `3`, or as `neurons 3`."""
    second_layers: tuple[str, ...]
    cka: tuple[tuple[float | None, ...], ...]
    """Between each of `first_layers` and each of `second_layers`."""
    cka_rows: int
    """How many rows that is measured on."""


def variants_of(result: Geometry) -> dict[str, tuple[LayerGeometry, ...]]:
    """The raw layers, and those under each transform, by name."""
    return {"raw": result.layers} | {transform_name(name): layers for name, layers in result.transformed.items()}
