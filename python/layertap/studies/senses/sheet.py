"""The charts of `senses`."""

from layertap.output.charts import Chart, Dots, Line, Lines, Sheet, ticks_of, with_values
from layertap.views.choices import transform_name
from layertap_engine.config.taps import place_name
from .results import Senses


def senses_sheet(result: Senses) -> Sheet:
    layers, last = result.layers, result.layers[-1]
    names = [
        f"sense {number}{': ' * bool(sense.substitutes)}{', '.join(sense.substitutes[:2])} ({sense.count:,})"
        for number, sense in enumerate(last.senses)
    ]
    charts: list[Chart] = [Dots(f"Layer {place_name(last)}", result.points, result.assigned, names)] if names else []
    lines = [
        Line("silhouette", [one.silhouette for one in layers]),
        Line("adjusted Rand index", [one.adjusted_rand for one in layers]),
        Line("accuracy", [one.accuracy for one in layers]),
    ]
    if (lines := with_values(lines)) and (len(layers) > 1 or not charts):
        levels = {} if result.majority is None else {"commonest sense": result.majority}
        levels |= {"one cluster's adjusted Rand index": result.one_cluster.adjusted_rand} if result.one_cluster else {}
        marks = zip(ticks_of(layers), layers, strict=True)
        ticks = [tick + "*" * (one.method == "substitutes") for tick, one in marks]
        x_label = "layer (* clustered by substitutes)" if ticks != ticks_of(layers) else "layer"
        charts.append(Lines("By layer", ticks, lines, levels=levels, x_label=x_label, y_label="Score"))
    if last.groups:
        shares = [Line(name, [group.shares[at] for group in last.groups]) for at, name in enumerate(names)]
        charts.append(Lines("Share of each sense", [group.name for group in last.groups], shares, x_label="group"))
    title = "Disambiguation" if result.word is None else f"Senses of “{result.word}”"
    return Sheet(title, f"{result.model}, {transform_name(result.transform)}", charts)
