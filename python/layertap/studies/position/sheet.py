"""The charts of `position`."""

from layertap.output.charts import Heatmap, Line, Lines, Sheet, Table, cell, ticks_of
from layertap_engine.config.ablations import ablated_name
from .results import PositionEmbeddings, PositionProbe, Reordering


def position_sheet(result: PositionProbe) -> Sheet:
    ticks = list(dict.fromkeys(str(one.layer) for one in result.layers))
    by_site: dict[str, dict[str, tuple[float, float]]] = {}
    for one in result.layers:
        by_site.setdefault(one.site, {})[str(one.layer)] = one.accuracy, one.mi

    def lines(figure: int) -> list[Line]:
        return [
            Line(site, [figures[tick][figure] if tick in figures else None for tick in ticks])
            for site, figures in by_site.items()
        ]

    levels = {"chance": result.chance} | (
        {"majority": result.majority} if result.majority > 1.1 * result.chance else {}
    )
    charts = [
        Lines("Accuracy", ticks, lines(0), f"Of a linear probe, among {result.positions} positions.", levels),
        Lines("Information in bits", ticks, lines(1), "A lower bound on what a vector says about its position."),
    ]
    return Sheet("Absolute position", ablated_name(result.model, result.ablate), charts)


def embeddings_sheet(result: PositionEmbeddings) -> Sheet:
    ticks = list(map(str, range(0, result.positions, result.step)))
    note = "Cosines between positions" + (
        f", averaged over {result.step} by {result.step}." if result.step > 1 else "."
    )
    charts = [
        Heatmap(one.model, one.similarity, "position", ticks, "position", ticks, note, (-1, 1)) for one in result.models
    ]
    heads = "Model", "MAE of the index", "Pair order", "Tightness", "Adjacent cosine", "Gap to neighbours"
    rows = [
        (one.model, *map(cell, (one.mae, one.pair_order, one.tightness, one.adjacent, one.neighbour_gap)))
        for one in result.models
    ]
    tables = [Table("By model", heads, rows)]
    if overlaps := [(one.first, one.second, cell(one.overlap)) for one in result.overlaps]:
        tables.append(Table("Neighbours in common", ("First", "Second", "Share"), overlaps))
    return Sheet("Position embeddings", f"The first {result.positions} positions", charts, tables)


def reordering_sheet(result: Reordering) -> Sheet:
    notes = {"insert": "Where the moved word is now.", "original": "Where it came from.", "both": "Both at once."}
    charts = []
    for name, note in notes.items():
        lines = [Line("frozen layer", [getattr(one.scores, name) for one in result.layers])]
        lines += [
            Line(kind, [getattr(scores, name)] * len(result.layers), dashed=True)
            for kind, scores in result.scratch.items()
        ]
        charts.append(
            Lines(name.capitalize(), ticks_of(result.layers), lines, note, {"chance": getattr(result.chance, name)})
        )
    subtitle = f"{ablated_name(result.model, result.ablate)}, beside two small encoders trained from scratch"
    return Sheet("Word reordering", subtitle, charts)
