"""What `layertap.senses` returns, and how it is shown."""

from collections.abc import Sequence
from dataclasses import dataclass

from layertap.output.results import SavedResult
from layertap.output.sheet import (
    Cell,
    Chart,
    Line,
    LineChart,
    Quote,
    Scatter,
    Sheet,
    Table,
    decimal,
    without_empty,
)
from layertap.views.choices import transform_name
from layertap_engine.config.layers import Layer, Site, place_name
from layertap_engine.system.errors import counted

MAP_NOTE = "Each dot is one occurrence, on the plane where they differ most. Dots that lie close have similar vectors."
_SCORE_NOTES = {
    "silhouette": "The silhouette says how well the clusters are separated.",
    "adjusted Rand index": "The adjusted Rand index says how well they match the gold senses, and is 0 by chance.",
    "accuracy": "The accuracy is the share of test occurrences that get the right sense.",
}


@dataclass(frozen=True)
class Occurrence:
    record: int
    index: int
    before: str
    """The text before the word, cut to about 200 characters. `after` is cut likewise."""
    text: str
    after: str
    sense: int
    cosine: float
    """The cosine with its sense's centre. In `nearest`, it is the cosine with the word in the given sentence."""


@dataclass(frozen=True)
class Sense:
    count: int
    typical: tuple[Occurrence, ...]
    """The occurrences that are nearest to the sense's centre."""
    labels: dict[str, int]
    """How many of its occurrences have each value of the target."""
    substitutes: tuple[str, ...] = ()
    """The words that a masked model would put in this word's place more often in this sense than in the others."""


@dataclass(frozen=True)
class Group:
    """The occurrences that share a value of the column `by`."""

    name: str
    count: int
    shares: tuple[float, ...]
    """The share of these occurrences that has each sense."""
    distance: float | None
    """The mean cosine distance between two of these occurrences. Compare `Change.distance` with this."""


@dataclass(frozen=True)
class Change:
    first: str
    second: str
    jsd: float
    """The Jensen-Shannon divergence between the two groups' shares of the senses, in bits: from 0 to 1."""
    distance: float
    """The mean cosine distance between an occurrence in one group and one in the other. It is high for any word whose
    contexts vary, so compare words by `score`."""
    score: float | None = None
    """The distance between the groups less that within them, as `change` gives it. It is None if a group has under two
    different texts."""


@dataclass(frozen=True)
class LayerSenses:
    layer: Layer
    senses: tuple[Sense, ...]
    """The senses, with the commonest first. A sense's number is its index here. This is empty if no word was given."""
    silhouette: float | None
    """The silhouette of the chosen clustering, even if that was too weak to keep."""
    outliers: tuple[Occurrence, ...]
    """The occurrences that are farthest from any sense's centre."""
    adjusted_rand: float | None
    """The adjusted Rand index between the senses and the target column."""
    accuracy: float | None
    """The accuracy of disambiguation on the test store."""
    groups: tuple[Group, ...]
    changes: tuple[Change, ...]
    nearest: tuple[Occurrence, ...]
    site: Site = "layer"
    method: str | None = None
    """The clustering method: substitutes, linkage or kmeans."""
    b_cubed: float | None = None
    """The B-cubed F score between the senses and the target column."""


@dataclass(frozen=True)
class OneCluster:
    """The scores of a baseline that puts every occurrence into one cluster."""

    adjusted_rand: float
    b_cubed: float


@dataclass(frozen=True)
class Senses(SavedResult):
    store: str
    model: str
    word: str | None
    transform: str | None
    occurrences: int
    accuracy: float | None
    """The accuracy of the last of `layers`."""
    tested: int
    unseen: int
    """How many tested occurrences have a word, or a sense of it, that training lacks. They count as wrong."""
    majority: float | None
    """The accuracy of always giving a word's commonest training sense."""
    layers: tuple[LayerSenses, ...]
    rows: tuple[int, ...]
    """Each occurrence's index in the `rows` of the whole store."""
    assigned: tuple[int, ...]
    """Each occurrence's sense, in the last of `layers`."""
    points: tuple[tuple[float, float], ...]
    """Each occurrence's coordinates on that layer's map."""
    one_cluster: OneCluster | None = None

    def sheet(self) -> Sheet:
        model = f"{self.model}, {transform_name(self.transform)}"
        word = "labelled words" if self.word is None else self.word
        facts = {"model": model, "rows": f"{counted(self.occurrences, 'occurrence')} of {word}"}
        if self.tested:
            facts["tested"] = f"{self.tested:,}, where the commonest sense has accuracy {decimal(self.majority, 4)}"
        if self.unseen:
            facts["unseen"] = f"{self.unseen:,} of those count as wrong, since training lacks their word or sense"
        if baseline := self.one_cluster:
            scores = f"adjusted Rand {decimal(baseline.adjusted_rand)}, B-cubed {decimal(baseline.b_cubed)}"
            facts["baseline"] = f"one cluster would have {scores}"
        last = self.layers[-1]
        tables = [_scores_table(self.layers), *_example_tables(last), *_change_tables(last)]
        title = "Disambiguation" if self.word is None else f"Senses of “{self.word}”"
        return Sheet(title, facts, tables, _charts(self), caption=model)


def _scores_table(layers: Sequence[LayerSenses]) -> Table:
    rows, notes = [], []
    for layer in layers:
        row = {"layer": place_name(layer)}
        if layer.senses:
            row["method"] = layer.method or "-"
            row["senses"] = str(len(layer.senses))
            row["silhouette"] = decimal(layer.silhouette)
        if layer.adjusted_rand is not None:
            row["adjusted Rand"] = decimal(layer.adjusted_rand)
            row["B-cubed"] = decimal(layer.b_cubed)
        if layer.accuracy is not None:
            row["accuracy"] = decimal(layer.accuracy, 4)
        if scores := [change.score for change in layer.changes if change.score is not None]:
            row["largest change"] = decimal(max(scores), 4)
        if layer.changes:
            row["largest JSD"] = decimal(max(change.jsd for change in layer.changes))
        rows.append(row)
        if (layer.site, layer.layer) == ("layer", 0) and len(layer.senses) > 1 and layer.method != "substitutes":
            notes.append("Layer 0 has seen no context. Its clusters are positions and spellings.")
    return Table.from_dicts(rows, notes)


def _example_tables(layer: LayerSenses) -> list[Table]:
    """Quote each sense's typical occurrences, the outliers, and those that are nearest to the given sentence."""
    examples: dict[str, Sequence[Occurrence]] = {}
    for number, sense in enumerate(layer.senses):
        title = f"Layer {place_name(layer)}, sense {number}"
        if sense.substitutes:
            title += f", like {', '.join(sense.substitutes)}"
        title += f": {counted(sense.count, 'occurrence')}"
        if labels := [f"{label} {count:,}" for label, count in sense.labels.items()]:
            title += f" ({', '.join(labels[:5])})"
        examples[title] = sense.typical
    examples |= {"Outliers": layer.outliers, "Nearest to the sentence": layer.nearest}

    def row(one: Occurrence) -> list[Cell]:
        return [decimal(one.cosine, 2), str(one.sense), str(one.record), Quote(one.before, one.text, one.after)]

    return [
        Table(["cosine", "sense", "record", "context"], list(map(row, occurrences)), align=">>><", title=title)
        for title, occurrences in examples.items()
        if occurrences
    ]


def _change_tables(layer: LayerSenses) -> list[Table]:
    if not layer.groups:
        return []
    senses = [f"sense {number}" for number in range(len(layer.senses))]
    groups = [[one.name, f"{one.count:,}", decimal(one.distance), *map(decimal, one.shares)] for one in layer.groups]
    changes = [
        [one.first, one.second, decimal(one.score, 4), decimal(one.jsd), decimal(one.distance)] for one in layer.changes
    ]
    notes = [
        "The score is the distance between two groups less that within them, so it is near 0 without a change.",
        "The raw distance is high for any word whose contexts vary. `layertap change` tests the score.",
    ]
    return [
        Table(["group", "count", "distance within", *senses], groups, align="<>"),
        Table(["from", "to", "score", "JSD", "raw distance"], changes, align="<<>", notes=notes),
    ]


def sense_name(number: int, sense: Sense) -> str:
    """Name a sense for a legend, as in `sense 0: rat, rodent`."""
    return f"sense {number}: {', '.join(sense.substitutes[:2])}" if sense.substitutes else f"sense {number}"


def _charts(result: Senses) -> list[Chart]:
    last = result.layers[-1]
    names = [f"{sense_name(number, sense)} ({sense.count:,})" for number, sense in enumerate(last.senses)]
    charts: list[Chart] = []
    if names:
        charts.append(Scatter(f"Layer {place_name(last)}", result.points, result.assigned, names, MAP_NOTE))
    scores = _scores_chart(result)
    if scores.lines and (len(result.layers) > 1 or not charts):
        charts.append(scores)
    if last.groups:
        shares = [Line(name, [group.shares[number] for group in last.groups]) for number, name in enumerate(names)]
        note = "The share of a group's occurrences that has each sense. A high share means that the sense prevails."
        ticks = [group.name for group in last.groups]
        charts.append(LineChart("Share of each sense", ticks, shares, note, x_label="group"))
    return charts


def _scores_chart(result: Senses) -> LineChart:
    layers = result.layers
    lines = [
        Line("silhouette", [layer.silhouette for layer in layers]),
        Line("adjusted Rand index", [layer.adjusted_rand for layer in layers]),
        Line("accuracy", [layer.accuracy for layer in layers]),
    ]
    levels = {}
    if result.majority is not None:
        levels["commonest sense"] = result.majority
    if result.one_cluster:
        levels["one cluster's adjusted Rand index"] = result.one_cluster.adjusted_rand
    ticks = [place_name(layer) + ("*" if layer.method == "substitutes" else "") for layer in layers]
    has_stars = any(layer.method == "substitutes" for layer in layers)
    x_label = "layer (* clustered by substitutes)" if has_stars else "layer"
    lines = without_empty(lines)
    note = " ".join([*(_SCORE_NOTES[line.name] for line in lines), "Higher is better, up to 1."])
    return LineChart("By layer", ticks, lines, note, levels=levels, x_label=x_label, y_label="Score")
