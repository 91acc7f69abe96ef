"""What `layertap.position` returns, and how it is shown."""

from dataclasses import dataclass

from layertap.analysis.results import Interval, Sizes, describe_splits
from layertap.output.results import SavedResult
from layertap.output.sheet import (
    Heatmap,
    Line,
    LineChart,
    Sheet,
    Table,
    decimal,
    layer_names,
    short_names,
    with_interval,
)
from layertap_engine.config.ablations import ablated_name
from layertap_engine.config.layers import Layer, Site, place_name

_EMBEDDING_NOTES = (
    "The MAE is how many places a linear regression misses a held-out position by. Lower is better.",
    "Pair order is how often a linear classifier says rightly which of two positions comes first.",
    "Tightness is the mean cosine between any two positions. It is 1 if they all point the same way.",
    "The adjacent cosine is the mean cosine between a position and the next.",
    "The neighbour gap is how many places away a position's nearest neighbours by cosine are, on average.",
)
_OVERLAP_NOTE = "This is the share of a position's nearest neighbours that it has in both models."
_REORDERING_ANSWERS = {
    "insert": "where it is now",
    "original": "where it came from",
    "both": "both where it is now and where it came from",
}


@dataclass(frozen=True)
class LayerPosition:
    layer: Layer
    accuracy: float
    accuracy_interval: Interval
    mi: float
    """A lower bound on the mutual information between the vector and the position, in bits."""
    site: Site = "layer"


@dataclass(frozen=True)
class PositionProbe(SavedResult):
    store: str
    model: str
    ablate: tuple[str, ...]
    seed: int
    examples: Sizes
    positions: int
    chance: float
    """The accuracy of a random guess, which is 1 / `positions`."""
    majority: float
    """The accuracy of always giving the commonest training position."""
    layers: tuple[LayerPosition, ...]
    folds: int = 1

    def sheet(self) -> Sheet:
        model = ablated_name(self.model, self.ablate)
        facts = {
            "model": model,
            "examples": describe_splits(self.examples, self.folds),
            "positions": f"{self.positions}: chance is {self.chance:.4f}, and the majority {self.majority:.4f}",
        }
        rows = [
            [place_name(layer), with_interval(layer.accuracy, layer.accuracy_interval), decimal(layer.mi)]
            for layer in self.layers
        ]
        table = Table(["layer", "accuracy [95%]", "MI"], rows)

        ticks = list(dict.fromkeys(str(layer.layer) for layer in self.layers))

        def line_per_site(field: str) -> list[Line]:
            by_site: dict[str, dict[str, float]] = {}
            for layer in self.layers:
                by_site.setdefault(layer.site, {})[str(layer.layer)] = getattr(layer, field)
            if list(by_site) == ["layer"]:
                by_site = {"probe": by_site["layer"]}
            return [Line(name, [values.get(tick) for tick in ticks]) for name, values in by_site.items()]

        levels = {"chance": self.chance}
        if self.majority > 1.1 * self.chance:  # Otherwise the two lines would lie on each other.
            levels["majority"] = self.majority
        accuracy_note = (
            f"How often a linear probe finds a vector's position, among {self.positions}. "
            "Higher means that the position is easier to read."
        )
        bits_note = "A lower bound on what a vector says about its position. Higher means that it says more."
        charts = [
            LineChart("Accuracy", ticks, line_per_site("accuracy"), accuracy_note, levels),
            LineChart("Information in bits", ticks, line_per_site("mi"), bits_note),
        ]
        return Sheet("Absolute position", facts, [table], charts, caption=model)


@dataclass(frozen=True)
class PositionTable:
    """Measures of one model's position embeddings. Those based on cosines are None if the embeddings are all zero."""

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
    """The mean distance between a position and its `neighbours`, in positions."""
    similarity: tuple[tuple[float, ...], ...]
    """The matrix of cosines between positions, averaged over blocks of `step` by `step`. The result has `step`."""


@dataclass(frozen=True)
class Overlap:
    first: str
    second: str
    overlap: float | None
    """The share of a position's neighbours that it has in both models, on average."""


@dataclass(frozen=True)
class PositionEmbeddings(SavedResult):
    positions: int
    step: int
    seed: int
    guess_mae: float
    """The mean absolute error of always guessing the middle position."""
    models: tuple[PositionTable, ...]
    overlaps: tuple[Overlap, ...]

    def sheet(self) -> Sheet:
        facts = {
            "positions": f"the first {self.positions}",
            "baseline": f"guessing the middle one is off by {self.guess_mae:.1f}",
        }
        rows = [
            [
                ablated_name(one.model, one.ablate),
                decimal(one.mae, 2),
                decimal(one.pair_order),
                decimal(one.tightness),
                decimal(one.adjacent),
                decimal(one.neighbour_gap, 1),
            ]
            for one in self.models
        ]
        headers = ["model", "MAE of the index", "pair order", "tightness", "adjacent cosine", "neighbour gap"]
        tables = [Table(headers, rows, align="<>", notes=_EMBEDDING_NOTES)]
        if overlaps := [[one.first, one.second, decimal(one.overlap)] for one in self.overlaps]:
            tables.append(
                Table(["model", "other model", "neighbours in common"], overlaps, align="<<>", notes=[_OVERLAP_NOTE])
            )

        ticks = [str(position) for position in range(0, self.positions, self.step)]
        averaged = f", averaged over blocks of {self.step} by {self.step}" if self.step > 1 else ""
        note = f"The cosine between two positions' embeddings{averaged}. Red is alike, and blue is opposite."
        names = short_names([one.model for one in self.models])
        charts = [
            Heatmap(name, one.similarity, "position", ticks, "position", ticks, note, limits=(-1, 1))
            for name, one in zip(names, self.models, strict=True)
        ]
        return Sheet("Position embeddings", facts, tables, charts, caption=f"The first {self.positions} positions")


@dataclass(frozen=True)
class Detection:
    """Test accuracies at detecting a word that was moved within its sentence."""

    insert: float
    """The accuracy of finding where the moved word is now."""
    original: float
    """The accuracy of finding where it came from."""
    both: float


@dataclass(frozen=True)
class LayerDetection:
    layer: Layer
    scores: Detection
    site: Site = "layer"


@dataclass(frozen=True)
class Reordering(SavedResult):
    model: str
    ablate: tuple[str, ...]
    seed: int
    examples: Sizes
    chance: Detection
    layers: tuple[LayerDetection, ...]
    scratch: dict[str, Detection]
    """The scores of two small encoders that were trained from scratch: "recurrent" and "self-attention"."""

    def sheet(self) -> Sheet:
        model = ablated_name(self.model, self.ablate)
        facts = {"model": model, "examples": describe_splits(self.examples)}
        scores = {f"{layer.site} {layer.layer}": layer.scores for layer in self.layers}
        scores |= {f"{encoder}, from scratch": own for encoder, own in self.scratch.items()}
        scores["chance"] = self.chance
        rows = [[name, decimal(own.insert), decimal(own.original), decimal(own.both)] for name, own in scores.items()]
        table = Table(["", "Insert", "Original", "Both"], rows, align="<>")

        ticks = layer_names(self.layers)
        charts = []
        for field, answer in _REORDERING_ANSWERS.items():
            note = f"One word of a sentence was moved. This is how often a pointer finds {answer}. Higher is better."
            lines = [Line("frozen layer", [getattr(layer.scores, field) for layer in self.layers])]
            for encoder, own in self.scratch.items():
                lines.append(Line(encoder, [getattr(own, field)] * len(self.layers), dashed=True))
            levels = {"chance": getattr(self.chance, field)}
            charts.append(LineChart(field.capitalize(), ticks, lines, note, levels, y_label="Accuracy"))
        caption = f"{model}, beside two small encoders trained from scratch"
        return Sheet("Word reordering", facts, [table], charts, caption)
