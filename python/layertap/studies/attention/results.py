"""What `layertap.attention` returns, and how it is shown."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from statistics import fmean
from typing import Literal

from layertap.output.results import SavedResult
from layertap.output.sheet import Chart, Heatmap, Line, LineChart, Sheet, Table, decimal, short_names
from layertap.output.values import values_table
from layertap_engine.config.ablations import ablated_name
from layertap_engine.system.errors import counted

PATTERNS = ("vertical", "diagonal", "both", "block", "heterogeneous")

_MEASURES = {
    "special": ("Attention to special tokens", "The share of a token's attention that goes to special tokens."),
    "first": ("Attention to the first token", "The share of a token's attention that goes to the input's first token."),
    "itself": ("Attention to itself", "The share of a token's attention that stays on that token."),
    "previous": ("Attention to the previous token", "The share of a token's attention that goes one token back."),
    "following": ("Attention to the next token", "The share of a token's attention that goes one token ahead."),
    "segment": ("Attention to its own segment", "The share of a token's attention that stays in its text of the pair."),
    "entropy": ("Entropy in bits", "How widely a token spreads its attention. It is 0 if all goes to one token."),
    "distance": ("Mean distance in tokens", "How far from a token its attention goes, on average."),
}
"""The title and the explanation of each field of `Head` that has a heat map."""
_PATTERNS_NOTE = (
    "The share of a layer's attention maps that have each pattern. Vertical maps attend to special tokens or the first "
    "token, diagonal ones to a token itself and its neighbours, and some do both. Block maps stay in one text of a "
    "pair, and heterogeneous ones fit none of these."
)
_HEADS_NOTE = (
    "A head is named LAYER.HEAD. The columns before the entropy give the share of a token's attention that goes there."
)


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
            note = "The cosine between a head's attention maps in the two models. It is 1 if they attend alike."
            note += _extreme_head(self.similarity, "cosine", "Lowest")
            cosines = _heatmap("Cosine between the two models' maps", note, self.similarity, "cosine")
            charts.append(cosines)
            tables.append(replace(values_table(cosines), title=cosines.title))
        charts += _charts(self.models, self.paired)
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
    return Table(
        [*numeric, "commonest pattern"], rows, align=">" * len(numeric) + "<", title=title, notes=[_HEADS_NOTE]
    )


def _charts(models: Sequence[ModelAttention], paired: bool) -> list[Chart]:
    """Return a heat map for each measure, and a chart of the patterns. Two models' charts alternate."""
    all_heads = [head for model in models for head in model.heads]
    masses = ["special" if any(head.special for head in all_heads) else "first", "itself", "previous", "following"]
    if paired:
        masses.append("segment")
    names = short_names([model.model for model in models])
    suffixes = [f", {name}" for name in names] if len(models) > 1 else [""]

    charts: list[Chart] = []
    for field in (*masses, "entropy", "distance"):
        title, note = _MEASURES[field]
        limits = (0, 1 if field in masses else max(map(attrgetter(field), all_heads)) or 1)  # the same for both models
        for model, suffix in zip(models, suffixes, strict=True):
            own_note = note + _extreme_head(model.heads, field, "Highest")
            charts.append(_heatmap(title + suffix, own_note, model.heads, field, limits))
    return charts + [_patterns_chart(model, suffix) for model, suffix in zip(models, suffixes, strict=True)]


def _patterns_chart(model: ModelAttention, suffix: str) -> LineChart:
    layers = sorted({head.layer for head in model.heads})
    lines = [
        Line(pattern, [fmean(head.patterns[pattern] for head in model.heads if head.layer == one) for one in layers])
        for pattern in PATTERNS
    ]
    return LineChart(f"Patterns{suffix}", list(map(str, layers)), lines, _PATTERNS_NOTE, y_label="Share of the maps")


def _extreme_head(heads: Sequence[Head | HeadSimilarity], field: str, extreme: Literal["Highest", "Lowest"]) -> str:
    """Return a sentence for the end of a note, which names the head with the highest or the lowest value."""
    value_of = attrgetter(field)
    if len(set(map(value_of, heads))) == 1:
        return f" It is {decimal(value_of(heads[0]))} for every head."
    head = (max if extreme == "Highest" else min)(heads, key=value_of)
    return f" {extreme}: layer {head.layer}, head {head.head}, at {decimal(value_of(head))}."


def _heatmap(
    title: str, note: str, heads: Sequence[Head | HeadSimilarity], field: str, limits: tuple[float, float] | None = None
) -> Heatmap:
    """Show one field of the heads, with a row for each layer."""
    by_layer: dict[str, list[float]] = {}
    for head in heads:
        by_layer.setdefault(str(head.layer), []).append(getattr(head, field))
    numbers = list(dict.fromkeys(str(head.head) for head in heads))
    return Heatmap(title, list(by_layer.values()), "head", numbers, "layer", list(by_layer), note, limits)
