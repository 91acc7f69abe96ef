"""The charts of `attention`."""

from collections.abc import Sequence

from layertap.output.charts import Chart, Heatmap, Line, Lines, Sheet
from layertap_engine.config.ablations import ablated_name
from .results import PATTERNS, Attention, Head, HeadSimilarity

_MEASURES = {
    "special": "Mass on special tokens",
    "first": "Mass on the first token",
    "itself": "Mass on itself",
    "neighbours": "Mass on its neighbours",
    "segment": "Mass on its own segment",
    "entropy": "Entropy in bits",
    "distance": "Mean distance in tokens",
}


def attention_sheet(result: Attention) -> Sheet:
    charts: list[Chart] = []
    for number, model in zip(("first", "second"), result.models, strict=False):
        which = f", {number} model" * (len(result.models) > 1)
        idle = {"first" if any(one.special for one in model.heads) else "special"} | (
            set() if result.paired else {"segment"}
        )
        charts += [
            _by_head(title + which, model.heads, name, None if name in ("entropy", "distance") else (0, 1))
            for name, title in _MEASURES.items()
            if name not in idle
        ]
        layers = sorted({one.layer for one in model.heads})
        shares = [
            [[one.patterns[name] for one in model.heads if one.layer == layer] for layer in layers] for name in PATTERNS
        ]
        lines = [Line(name, [sum(one) / len(one) for one in each]) for name, each in zip(PATTERNS, shares, strict=True)]
        charts.append(Lines(f"Patterns{which}", list(map(str, layers)), lines))
    if result.similarity:
        charts.insert(0, _by_head("Cosine between the two models' maps", result.similarity, "cosine", None))
    names = " against ".join(ablated_name(model.model, model.ablate) for model in result.models)
    return Sheet("Attention", f"{names}, on {result.records:,} records", charts)


def _by_head(
    title: str, heads: Sequence[Head | HeadSimilarity], name: str, limits: tuple[float, float] | None
) -> Heatmap:
    rows: dict[str, list[float]] = {}
    for one in heads:
        rows.setdefault(str(one.layer), []).append(getattr(one, name))
    numbers = list(dict.fromkeys(str(one.head) for one in heads))
    return Heatmap(title, list(rows.values()), "head", numbers, "layer", list(rows), limits=limits)
