"""What `layertap.attention` returns, and how it is shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from layertap.output.results import SavedResult
from layertap.output.sheet import Chart, Heatmap, Line, LineChart, Sheet, Table, decimal
from layertap_engine.config.ablations import ablated_name
from layertap_engine.system.errors import counted

PATTERNS = ("vertical", "diagonal", "both", "block", "heterogeneous")

_MASS_TITLES = {
    "special": "Mass on special tokens",
    "first": "Mass on the first token",
    "itself": "Mass on itself",
    "neighbours": "Mass on its neighbours",
    "segment": "Mass on its own segment",
}


@dataclass(frozen=True)
class Head:
    """Where one head attends. Every figure is a mean over all tokens.

    The fields from `special` to `segment` are masses: the share of a token's attention that goes to that place.
    """

    layer: int
    """Layers are counted from 1."""
    head: int
    """Heads are counted from 0."""
    special: float
    first: float
    """The mass on the input's first token, whether that is a special token or not."""
    itself: float
    previous: float
    following: float
    neighbours: float
    """The sum of `previous` and `following`."""
    segment: float
    """The mass on the token's own text of a pair, including that text's special tokens. It is 1 without pairs."""
    entropy: float
    """The entropy of a token's attention, in bits."""
    distance: float
    """How far away a token attends on average, in tokens."""
    patterns: dict[str, float]
    """For each pattern, the share of the records in which the head's attention map has it."""


@dataclass(frozen=True)
class ModelAttention:
    model: str
    ablate: tuple[str, ...]
    heads: tuple[Head, ...]
    patterns: dict[str, float]
    """Each pattern's share, averaged over all heads."""


@dataclass(frozen=True)
class HeadSimilarity:
    layer: int
    head: int
    cosine: float
    """The cosine between the head's flattened attention maps in the two models, averaged over records."""


@dataclass(frozen=True)
class Attention(SavedResult):
    records: int
    tokens: int
    truncated: int
    """How many records were cut short."""
    paired: bool
    models: tuple[ModelAttention, ...]
    similarity: tuple[HeadSimilarity, ...]
    """This is empty unless two models were compared."""

    def sheet(self) -> Sheet:
        tables = [_heads_table(model, self.paired) for model in self.models]
        charts: list[Chart] = []
        if self.similarity:
            cosines = _heatmap("Cosine between the two models' maps", self.similarity, "cosine")
            charts.append(cosines)
            rows = [[layer, *map(decimal, row)] for layer, row in zip(cosines.y_ticks, cosines.values, strict=True)]
            tables.append(Table(["", *cosines.x_ticks], rows, title=f"{cosines.title}: layers down, heads across"))
        suffixes = [", first model", ", second model"] if len(self.models) > 1 else [""]
        for model, suffix in zip(self.models, suffixes, strict=False):
            charts += _model_charts(model, self.paired, suffix)
        names = " against ".join(ablated_name(model.model, model.ablate) for model in self.models)
        records = counted(self.records, "record")
        facts = {"model": names, "corpus": f"{records}, {self.tokens:,} tokens"}
        if self.truncated:
            facts["cut short"] = counted(self.truncated, "record")
        return Sheet("Attention", facts, tables, charts, caption=f"{names}, on {records}")


def _heads_table(model: ModelAttention, paired: bool) -> Table:
    masses = ["special", "first", "itself", "previous", "following"]
    if paired:
        masses.append("segment")
    rows = []
    for head in model.heads:
        pattern = max(head.patterns, key=head.patterns.__getitem__)
        rows.append(
            [
                f"{head.layer}.{head.head}",
                *(decimal(getattr(head, mass)) for mass in masses),
                decimal(head.entropy, 2),
                decimal(head.distance, 1),
                f"{pattern} {head.patterns[pattern]:.0%}",
            ]
        )
    numeric = ["head", *masses, "entropy", "distance"]
    shares = ", ".join(f"{pattern} {share:.0%}" for pattern, share in model.patterns.items())
    title = f"{ablated_name(model.model, model.ablate)}: {shares}"
    return Table([*numeric, "commonest pattern"], rows, align=">" * len(numeric) + "<", title=title)


def _model_charts(model: ModelAttention, paired: bool, suffix: str) -> list[Chart]:
    """Return a heatmap for each measure, and a chart of the patterns by layer. Each title ends in `suffix`."""
    has_special_tokens = any(head.special for head in model.heads)
    masses = ["special" if has_special_tokens else "first", "itself", "neighbours"]
    if paired:
        masses.append("segment")
    layers = sorted({head.layer for head in model.heads})
    lines = [
        Line(pattern, [fmean(head.patterns[pattern] for head in model.heads if head.layer == one) for one in layers])
        for pattern in PATTERNS
    ]
    return [
        *(_heatmap(_MASS_TITLES[mass] + suffix, model.heads, mass, limits=(0, 1)) for mass in masses),
        _heatmap(f"Entropy in bits{suffix}", model.heads, "entropy"),
        _heatmap(f"Mean distance in tokens{suffix}", model.heads, "distance"),
        LineChart(f"Patterns{suffix}", [str(layer) for layer in layers], lines),
    ]


def _heatmap(
    title: str, heads: Sequence[Head | HeadSimilarity], field: str, limits: tuple[float, float] | None = None
) -> Heatmap:
    """Show one field of the heads, with a row for each layer."""
    by_layer: dict[str, list[float]] = {}
    for head in heads:
        by_layer.setdefault(str(head.layer), []).append(getattr(head, field))
    numbers = list(dict.fromkeys(str(head.head) for head in heads))
    return Heatmap(title, list(by_layer.values()), "head", numbers, "layer", list(by_layer), limits=limits)
