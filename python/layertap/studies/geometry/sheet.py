"""The charts of `geometry` and `compare`."""

from collections.abc import Callable, Iterable
from pathlib import PurePath

from layertap.output.charts import Chart, Heatmap, Line, Lines, Sheet, Table, ticks_of, with_values
from layertap.views.choices import transform_name
from layertap_engine.config.taps import place_name
from .results import Comparison, Geometry, LayerGeometry, WordCosine, variants_of


def geometry_sheet(result: Geometry) -> Sheet:
    ticks = ticks_of(result.layers)
    variants = variants_of(result)

    def lines(figure: Callable[[LayerGeometry], float | None]) -> list[Line]:
        return [Line(name, list(map(figure, layers))) for name, layers in variants.items()]

    def adjusted(field: str) -> list[Line]:
        values = [getattr(one, f"{field}_adjusted") for one in result.layers]
        return [*lines(lambda one: getattr(one, field)), Line("raw, adjusted", values, dashed=True, colour=0)]

    measures = {
        "Anisotropy": (lines(lambda one: one.anisotropy), "The cosine between two rows taken at random."),
        "r² without the top dimension": (
            lines(lambda one: one.r2[0]),
            "How much of the cosines survives when the worst rogue dimension goes.",
        ),
        "IsoScore": (lines(lambda one: one.isoscore), "1 if the variance is even in all directions, 0 if on a line."),
        "Self-similarity": (adjusted("self_similarity"), "The cosine between two occurrences of one word."),
        "Intra-sentence similarity": (
            adjusted("intra_similarity"),
            "The cosine between a word and its sentence's mean.",
        ),
        "Maximum explainable variance": (adjusted("mev"), "How much of a word one static vector could stand for."),
    }
    for file in result.wordsim:
        measures[f"Word similarity: {file.file}"] = (
            lines(lambda one, name=file.file: one.wordsim.get(name)),  # type: ignore[misc]
            f"Spearman's rho against the ratings, on {file.covered:,} of {file.pairs:,} pairs.",
        )
    charts = [Lines(title, ticks, drawn, note) for title, (drawn, note) in measures.items() if with_values(drawn)]
    rows = [
        (
            place_name(one),
            ", ".join(f"{top.dim} ({top.share:.0%})" for top in one.top_dims[:3]),
            _words(one.most_contextual),
            _words(one.least_contextual),
        )
        for one in result.layers
    ]
    heads = "Layer", "Rogue dimensions (share of the anisotropy)", "Most context-dependent", "Least context-dependent"
    subtitle = f"{result.model}, {result.rows:,} rows. Words seen {result.min_count} times or more: {result.words:,}"
    return Sheet("Geometry", subtitle, charts, [Table("Dimensions and words, raw", heads, rows)])


def comparison_sheet(result: Comparison) -> Sheet:
    layers = result.layers
    first, second = result.models if len(set(result.models)) > 1 else (PurePath(one).name for one in result.stores)
    lines = [
        Line("linear CKA", [one.cka for one in layers]),
        Line("mean cosine by row", [one.cosine for one in layers]),
    ]
    charts: list[Chart] = [
        Lines("By layer", ticks_of(layers), with_values(lines), y_label="Similarity"),
        Heatmap(
            "Linear CKA across layers",
            result.cka,
            "layer of the second",
            result.second_layers,
            "layer of the first",
            result.first_layers,
            f"On {result.cka_rows:,} rows.",
            (0, 1),
        ),
    ]
    rows = [
        (place_name(one), "   ".join(f"{word.word} {word.cosine:z.2f}" for word in one.most_changed))
        for one in layers
        if one.most_changed
    ]
    tables = [Table("The words that changed most", ("Layer", "Words, with their mean cosines"), rows)] if rows else []
    return Sheet("Comparison", f"{first} against {second}, {transform_name(result.transform)}", charts, tables)


def _words(words: Iterable[WordCosine]) -> str:
    return "  ".join(word.word for word in words)
