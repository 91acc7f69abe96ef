"""What `layertap.position` returns, and how it is shown."""

from dataclasses import dataclass

from layertap.analysis.results import Interval, Sizes, describe_splits
from layertap.output.results import SavedResult
from layertap.output.sheet import Heatmap, Line, LineChart, Sheet, Table, decimal, layer_names, with_interval
from layertap_engine.config.ablations import ablated_name
from layertap_engine.config.layers import Layer, Site, place_name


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
            return [Line(site, [values.get(tick) for tick in ticks]) for site, values in by_site.items()]

        levels = {"chance": self.chance}
        if self.majority > 1.1 * self.chance:  # Otherwise the two lines would lie on each other.
            levels["majority"] = self.majority
        accuracy_note = f"A linear probe chooses among {self.positions} positions."
        bits_note = "A lower bound on what a vector says about its position."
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
        tables = [Table(headers, rows, align="<>")]
        if overlaps := [[one.first, one.second, decimal(one.overlap)] for one in self.overlaps]:
            tables.append(Table(["first", "second", "neighbours in common"], overlaps, align="<<>"))

        ticks = [str(position) for position in range(0, self.positions, self.step)]
        averaged = f", averaged over {self.step} by {self.step}" if self.step > 1 else ""
        note = f"Cosines between positions{averaged}."
        charts = [
            Heatmap(one.model, one.similarity, "position", ticks, "position", ticks, note, limits=(-1, 1))
            for one in self.models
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

        notes = {"insert": "Where the moved word is now.", "original": "Where it came from.", "both": "Both at once."}
        charts = []
        for field, note in notes.items():
            lines = [Line("frozen layer", [getattr(layer.scores, field) for layer in self.layers])]
            for encoder, own in self.scratch.items():
                lines.append(Line(encoder, [getattr(own, field)] * len(self.layers), dashed=True))
            levels = {"chance": getattr(self.chance, field)}
            charts.append(LineChart(field.capitalize(), layer_names(self.layers), lines, note, levels))
        caption = f"{model}, beside two small encoders trained from scratch"
        return Sheet("Word reordering", facts, [table], charts, caption)
