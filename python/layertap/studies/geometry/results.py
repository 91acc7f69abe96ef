"""What `layertap.geometry` and `layertap.compare` return, and how it is shown.

A figure is None where the rows cannot give it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from layertap.analysis.anisotropy import Dimension
from layertap.analysis.results import NEAR_ISOTROPIC
from layertap.output.results import SavedResult
from layertap.output.sheet import Chart, Heatmap, Line, LineChart, Sheet, Table, decimal, layer_names, without_empty
from layertap.views.choices import transform_name
from layertap_engine.config.layers import Layer, Site, place_name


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
            "rows": f"{self.rows:,}",
            "words": f"{self.words:,} seen {self.min_count} times or more",
        }
        tables = [_measures_table(name, layers) for name, layers in variants.items()]
        tables.append(_rogue_dimensions_table(self.layers))
        if self.words:
            rows = [[place_name(one), _words(one.most_contextual), _words(one.least_contextual)] for one in self.layers]
            tables.append(Table(["layer", "most context-dependent (raw self-similarity)", "least"], rows, align="><"))
        tables += [_wordsim_table(file, variants) for file in self.wordsim]
        caption = f"{self.model}, {self.rows:,} rows. Words seen {self.min_count} times or more: {self.words:,}"
        return Sheet("Geometry", facts, tables, _geometry_charts(variants, self.wordsim), caption)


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


def _wordsim_table(file: Coverage, variants: _Variants) -> Table:
    rows = [
        [place_name(same_layer[0]), *(decimal(one.wordsim.get(file.file)) for one in same_layer)]
        for same_layer in zip(*variants.values(), strict=True)
    ]
    note = f"Of the file's {file.pairs:,} pairs {file.covered:,} occur in the store, and only those are scored."
    return Table(["layer", *variants], rows, title=f"Spearman's rho on {file.file}", notes=[note])


def _geometry_charts(variants: _Variants, files: Sequence[Coverage]) -> list[LineChart]:
    """Return a chart for each measure that has any values, with a line for each variant."""
    raw = variants["raw"]

    def lines(field: str) -> list[Line]:
        return [Line(name, [getattr(one, field) for one in layers]) for name, layers in variants.items()]

    def with_adjusted(field: str) -> list[Line]:
        adjusted = [getattr(one, f"{field}_adjusted") for one in raw]
        return [*lines(field), Line("raw, adjusted", adjusted, dashed=True, colour=0)]

    r2 = [Line(name, [one.r2[0] for one in layers]) for name, layers in variants.items()]
    measures = [
        ("Anisotropy", lines("anisotropy"), "The cosine between two rows taken at random."),
        ("r² without the top dimension", r2, "How much of the cosines survives when the worst rogue dimension goes."),
        ("IsoScore", lines("isoscore"), "1 if the variance is even in all directions, 0 if on a line."),
        ("Self-similarity", with_adjusted("self_similarity"), "The cosine between two occurrences of one word."),
        (
            "Intra-sentence similarity",
            with_adjusted("intra_similarity"),
            "The cosine between a word and its sentence's mean.",
        ),
        ("Maximum explainable variance", with_adjusted("mev"), "How much of a word one static vector could stand for."),
    ]
    for file in files:
        rho = [Line(name, [one.wordsim.get(file.file) for one in layers]) for name, layers in variants.items()]
        note = f"Spearman's rho against the ratings, on {file.covered:,} of {file.pairs:,} pairs."
        measures.append((f"Word similarity: {file.file}", rho, note))
    return [LineChart(title, layer_names(raw), own, note) for title, own, note in measures if without_empty(own)]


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
        stores = [PurePath(store).name for store in self.stores]
        facts = {
            "first": f"{stores[0]} ({self.models[0]})",
            "second": f"{stores[1]} ({self.models[1]})",
            "rows": f"{self.rows:,}, {transform}",
        }
        by_layer = []
        for one in self.layers:
            name = place_name(one) if one.layer == one.second_layer else f"{place_name(one)} and {one.second_layer}"
            by_layer.append([name, decimal(one.cka, 4), decimal(one.cosine, 4), _words(one.most_changed)])
        across = [
            [name, *(decimal(value, 2) for value in row)] for name, row in zip(self.first_layers, self.cka, strict=True)
        ]
        across_title = f"CKA on {self.cka_rows:,} rows: the first's layers down, the second's across"
        tables = [
            Table(["layer", "CKA", "cosine", "changed most (cosine)"], by_layer, align=">>><"),
            Table(["", *self.second_layers], across, title=across_title),
        ]

        lines = [
            Line("linear CKA", [one.cka for one in self.layers]),
            Line("mean cosine by row", [one.cosine for one in self.layers]),
        ]
        charts: list[Chart] = [
            LineChart("By layer", layer_names(self.layers), without_empty(lines), y_label="Similarity"),
            Heatmap(
                "Linear CKA across layers",
                self.cka,
                x_label="layer of the second",
                x_ticks=self.second_layers,
                y_label="layer of the first",
                y_ticks=self.first_layers,
                note=f"Measured on {self.cka_rows:,} rows.",
                limits=(0, 1),
            ),
        ]
        first, second = self.models
        if first == second:
            first, second = stores
        return Sheet("Comparison", facts, tables, charts, caption=f"{first} against {second}, {transform}")
