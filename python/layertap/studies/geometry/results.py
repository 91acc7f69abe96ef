"""What `layertap.geometry` and `layertap.compare` return, and how it is shown.

A figure is None where the rows cannot give it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from layertap.analysis.anisotropy import Dimension
from layertap.analysis.results import NEAR_ISOTROPIC
from layertap.output.results import SavedResult
from layertap.output.sheet import (
    Chart,
    Heatmap,
    Line,
    LineChart,
    Sheet,
    Table,
    decimal,
    layer_names,
    short_names,
    without_empty,
)
from layertap.output.values import values_table
from layertap.views.choices import transform_name
from layertap_engine.config.layers import Layer, Site, place_name

_NOTES = {
    "Anisotropy": "The mean cosine between two rows taken at random. High means that all vectors point the same way.",
    "r² without the top dimension": (
        "How much of the cosines survives without the worst rogue dimension. High means that it does not decide them."
    ),
    "IsoScore": "How evenly the variance is spread. It is 1 if it is even in all directions, and 0 if it is on a line.",
    "Self-similarity": (
        "The mean cosine between two occurrences of one word. High means that context changes a word little. "
        "The adjusted line has the anisotropy subtracted."
    ),
    "Intra-sentence similarity": (
        "The mean cosine between a word and its sentence's mean. High means that a sentence's words are alike. "
        "The adjusted line has the anisotropy subtracted."
    ),
    "Maximum explainable variance": (
        "How much of a word's vectors one direction explains. High means that a static vector could stand for them. "
        "The adjusted line has the share for all rows together subtracted."
    ),
}
"""What each chart of the geometry shows, by its title."""
_CKA_NOTE = (
    "CKA (centred kernel alignment) is 1 if two layers arrange the same rows alike, apart from rotation and scale, "
    "and near 0 if they are unrelated."
)
_COSINE_NOTE = "The cosine is between a row's two vectors, and means something only if one model came from the other."


@dataclass(frozen=True)
class WordCosine:
    word: str
    count: int
    cosine: float


@dataclass(frozen=True)
class Coverage:
    """How much of a word similarity file the store covers."""

    file: str
    pairs: int
    covered: int
    """The number of pairs whose words both occur in the store. Only those pairs are scored."""


@dataclass(frozen=True)
class LayerGeometry:
    layer: Layer
    anisotropy: float
    top_dims: tuple[Dimension, ...]
    r2: tuple[float | None, ...]
    """The r² between the cosines with and without the first of `top_dims`, then the first two, and so on."""
    isoscore: float | None
    self_similarity: float | None
    """The mean cosine between a word's occurrences, averaged over words."""
    self_similarity_adjusted: float | None
    """`self_similarity` minus the anisotropy."""
    intra_similarity: float | None
    """The mean cosine between a row and its record's mean, averaged over records."""
    intra_similarity_adjusted: float | None
    """`intra_similarity` minus the anisotropy."""
    mev: float | None
    """Maximum explainable variance: the first singular value's share of the squares of a word's occurrences."""
    mev_adjusted: float | None
    """`mev` minus the same share for all rows together."""
    most_contextual: tuple[WordCosine, ...]
    """The words with the lowest self-similarity."""
    least_contextual: tuple[WordCosine, ...]
    wordsim: dict[str, float | None]
    """Spearman's rho between cosines and ratings, for each word similarity file."""
    site: Site = "layer"


@dataclass(frozen=True)
class Geometry(SavedResult):
    store: str
    model: str
    rows: int
    words: int
    """The number of words that occur `min_count` times or more."""
    min_count: int
    seed: int
    wordsim: tuple[Coverage, ...]
    layers: tuple[LayerGeometry, ...]
    """The measures of the raw vectors."""
    transformed: dict[str, tuple[LayerGeometry, ...]]
    """The measures of the transformed vectors, by transform."""
    fingerprint: str
    """A hash that is equal for two results that measured the same vectors."""

    def sheet(self) -> Sheet:
        variants = {"raw": self.layers} | {transform_name(name): layers for name, layers in self.transformed.items()}
        facts = {
            "model": self.model,
            "store": PurePath(self.store).name,
            "rows": f"{self.rows:,}",
            "words": f"{self.words:,} seen {self.min_count} times or more",
        }
        tables = [_measures_table(name, layers) for name, layers in variants.items()]
        tables.append(_rogue_dimensions_table(self.layers))
        if self.words:
            rows = [[place_name(one), _words(one.most_contextual), _words(one.least_contextual)] for one in self.layers]
            tables.append(Table(["layer", "most context-dependent (raw self-similarity)", "least"], rows, align="><"))
        files = dict(zip(short_names([file.file for file in self.wordsim]), self.wordsim, strict=True))
        tables += [_wordsim_table(name, file, variants) for name, file in files.items()]
        caption = f"{self.model}, {self.rows:,} rows. Words seen {self.min_count} times or more: {self.words:,}"
        return Sheet("Geometry", facts, tables, _geometry_charts(variants, files), caption)


_Variants = Mapping[str, Sequence[LayerGeometry]]
"""The measures of the raw vectors, and of those under each transform, by name."""


def _measures_table(variant: str, layers: Sequence[LayerGeometry]) -> Table:
    def with_adjusted(value: float | None, adjusted: float | None) -> str:
        return "-" if value is None else f"{decimal(value)} ({decimal(adjusted)})"

    headers = ["layer", "anisotropy", "top dim (share)", "r² without top 1", f"top {len(layers[0].r2)}"]
    headers += ["IsoScore", "self-similarity", "intra-sentence", "explainable"]
    rows = [
        [
            place_name(one),
            decimal(one.anisotropy, 4),
            f"{one.top_dims[0].dim} ({one.top_dims[0].share:.3f})" if one.anisotropy >= NEAR_ISOTROPIC else "",
            decimal(one.r2[0]),
            decimal(one.r2[-1]),
            decimal(one.isoscore),
            with_adjusted(one.self_similarity, one.self_similarity_adjusted),
            with_adjusted(one.intra_similarity, one.intra_similarity_adjusted),
            with_adjusted(one.mev, one.mev_adjusted),
        ]
        for one in layers
    ]
    notes = [
        "“r² without top N” compares the cosines with and without the top N dimensions.",
        "In the last three columns, the figure in parentheses has that of all rows together subtracted.",
    ]
    return Table(headers, rows, title=variant, notes=notes if variant == "raw" else [])


def _rogue_dimensions_table(layers: Sequence[LayerGeometry]) -> Table:
    rows = []
    for layer in layers:
        shares = ", ".join(f"{top.dim} ({top.share:.0%})" for top in layer.top_dims[:3])
        rows.append([place_name(layer), shares if layer.anisotropy >= NEAR_ISOTROPIC else "-"])
    return Table(["layer", "rogue dimensions (share of the raw anisotropy)"], rows, align="><")


def _wordsim_table(name: str, file: Coverage, variants: _Variants) -> Table:
    rows = [
        [place_name(same_layer[0]), *(decimal(one.wordsim.get(file.file)) for one in same_layer)]
        for same_layer in zip(*variants.values(), strict=True)
    ]
    note = f"Of the file's {file.pairs:,} pairs {file.covered:,} occur in the store, and only those are scored."
    return Table(["layer", *variants], rows, title=f"Spearman's rho on {name}", notes=[note])


def _geometry_charts(variants: _Variants, files: Mapping[str, Coverage]) -> list[LineChart]:
    """Return a chart for each measure that has any values, with a line for each variant."""
    raw = variants["raw"]

    def lines(field: str) -> list[Line]:
        return [Line(name, [getattr(one, field) for one in layers]) for name, layers in variants.items()]

    def with_adjusted(field: str) -> list[Line]:
        adjusted = [getattr(one, f"{field}_adjusted") for one in raw]
        return [*lines(field), Line("raw, adjusted", adjusted, dashed=True, colour=0)]

    r2 = [Line(name, [one.r2[0] for one in layers]) for name, layers in variants.items()]
    measures = [
        ("Anisotropy", lines("anisotropy")),
        ("r² without the top dimension", r2),
        ("IsoScore", lines("isoscore")),
        ("Self-similarity", with_adjusted("self_similarity")),
        ("Intra-sentence similarity", with_adjusted("intra_similarity")),
        ("Maximum explainable variance", with_adjusted("mev")),
    ]
    ticks = layer_names(raw)
    charts = [LineChart(title, ticks, own, _NOTES[title]) for title, own in measures]
    for file_name, file in files.items():
        rho = [Line(name, [one.wordsim.get(file.file) for one in layers]) for name, layers in variants.items()]
        note = (
            f"The rank correlation of the cosines with the ratings, on {file.covered:,} of {file.pairs:,} pairs. "
            "Higher is closer to the ratings."
        )
        charts.append(LineChart(f"Word similarity: {file_name}", ticks, rho, note, y_label="Spearman's rho"))
    return [chart for chart in charts if without_empty(chart.lines)]


def _words(words: Iterable[WordCosine]) -> str:
    """List words with their cosines. A very long one, such as a URL, is cut."""
    return "  ".join(f"{one.word[:24]} {one.cosine:z.2f}" for one in words)


@dataclass(frozen=True)
class LayerComparison:
    layer: Layer
    second_layer: Layer
    cka: float | None
    cosine: float | None
    """The mean cosine between a row's vectors in the two stores, or None if they differ in width."""
    most_changed: tuple[WordCosine, ...]
    """The words for which that cosine is lowest."""
    site: Site = "layer"


@dataclass(frozen=True)
class Comparison(SavedResult):
    stores: tuple[str, str]
    models: tuple[str, str]
    transform: str | None
    rows: int
    """The number of rows that are valid in both stores."""
    layers: tuple[LayerComparison, ...]
    first_layers: tuple[str, ...]
    """The names of the first store's layers, such as `3` or `neurons 3`."""
    second_layers: tuple[str, ...]
    cka: tuple[tuple[float | None, ...], ...]
    """The CKA between each of `first_layers` and each of `second_layers`."""
    cka_rows: int
    """The number of rows that `cka` is measured on."""

    def sheet(self) -> Sheet:
        transform = transform_name(self.transform)
        first, second = short_names(self.models, self.stores)
        sides = [f"{PurePath(store).name} ({model})" for store, model in zip(self.stores, self.models, strict=True)]
        facts = {"stores": " against ".join(sides), "rows": f"{self.rows:,}, {transform}"}

        lines = without_empty(
            [
                Line("linear CKA", [one.cka for one in self.layers]),
                Line("mean cosine by row", [one.cosine for one in self.layers]),
            ]
        )
        has_cosines = any(one.cosine is not None for one in self.layers)
        note = f"How alike {first} and {second} are in each layer. {_CKA_NOTE}"
        note += f" {_COSINE_NOTE}" if has_cosines else ""
        across = Heatmap(
            "Linear CKA across layers",
            self.cka,
            x_label=f"layer of {second}",
            x_ticks=self.second_layers,
            y_label=f"layer of {first}",
            y_ticks=self.first_layers,
            note=f"How alike every two layers are, on {self.cka_rows:,} rows. {_CKA_NOTE}",
            limits=(0, 1),
        )
        charts: list[Chart] = [
            LineChart("By layer", layer_names(self.layers), lines, note, y_label="Similarity"),
            across,
        ]

        rows = []
        for one in self.layers:
            name = place_name(one) if one.layer == one.second_layer else f"{place_name(one)} and {one.second_layer}"
            rows.append([name, decimal(one.cka, 4), decimal(one.cosine, 4), _words(one.most_changed)])
        tables = [
            Table(["layer", "CKA", "cosine", "changed most (cosine)"], rows, align=">>><", notes=[_CKA_NOTE]),
            replace(values_table(across), title=f"CKA across layers, on {self.cka_rows:,} rows"),
        ]
        return Sheet("Comparison", facts, tables, charts, caption=f"{facts['stores']}, {transform}")
