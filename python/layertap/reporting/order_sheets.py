"""The charts of `position`, `attention` and `finetune`."""

from collections.abc import Sequence

from layertap.attending.results import PATTERNS, Attention, Head, HeadSimilarity
from layertap.finetuning.results import Finetuned
from layertap.ordering.results import PositionEmbeddings, PositionProbe, Reordering
from layertap.reporting.charts import Chart, Heatmap, Line, Lines, Sheet, Table, ticks_of
from layertap_engine.ablations import ablated_name

_MEASURES = {
    "special": "Mass on special tokens",
    "first": "Mass on the first token",
    "itself": "Mass on itself",
    "neighbours": "Mass on its neighbours",
    "segment": "Mass on its own segment",
    "entropy": "Entropy in bits",
    "distance": "Mean distance in tokens",
}


def position_sheet(result: PositionProbe) -> Sheet:
    ticks = list(dict.fromkeys(str(one.layer) for one in result.layers))
    by_site: dict[str, dict[str, tuple[float, float]]] = {}
    for one in result.layers:
        by_site.setdefault(one.site, {})[str(one.layer)] = one.accuracy, one.mi

    def lines(figure: int) -> list[Line]:
        return [
            Line(site, [own[tick][figure] if tick in own else None for tick in ticks]) for site, own in by_site.items()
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
    heads = "Model", "Index error", "Pair order", "Tightness", "Adjacent cosine", "Gap to neighbours"
    rows = [
        (one.model, *map(_decimal, (one.mae, one.pair_order, one.tightness, one.adjacent, one.neighbour_gap)))
        for one in result.models
    ]
    tables = [Table("By model", heads, rows)]
    if overlaps := [(one.first, one.second, _decimal(one.overlap)) for one in result.overlaps]:
        tables.append(Table("Neighbours in common", ("First", "Second", "Share"), overlaps))
    return Sheet("Position embeddings", f"The first {result.positions} positions", charts, tables)


def reordering_sheet(result: Reordering) -> Sheet:
    notes = {"insert": "Where the moved word is now.", "original": "Where it came from.", "both": "Both at once."}
    charts = []
    for name, note in notes.items():
        lines = [Line("frozen layer", [getattr(one.scores, name) for one in result.layers])]
        lines += [
            Line(kind, [getattr(own, name)] * len(result.layers), dashed=True) for kind, own in result.scratch.items()
        ]
        charts.append(
            Lines(name.capitalize(), ticks_of(result.layers), lines, note, {"chance": getattr(result.chance, name)})
        )
    subtitle = f"{ablated_name(result.model, result.ablate)}, beside two small encoders trained from scratch"
    return Sheet("Word reordering", subtitle, charts)


def attention_sheet(result: Attention) -> Sheet:
    charts: list[Chart] = []
    for number, own in zip(("first", "second"), result.models, strict=False):
        which = f", {number} model" * (len(result.models) > 1)
        idle = {"first" if any(one.special for one in own.heads) else "special"} | (
            set() if result.paired else {"segment"}
        )
        charts += [
            _by_head(title + which, own.heads, name, None if name in ("entropy", "distance") else (0, 1))
            for name, title in _MEASURES.items()
            if name not in idle
        ]
        layers = sorted({one.layer for one in own.heads})
        shares = [
            [[one.patterns[name] for one in own.heads if one.layer == layer] for layer in layers] for name in PATTERNS
        ]
        lines = [Line(name, [sum(one) / len(one) for one in each]) for name, each in zip(PATTERNS, shares, strict=True)]
        charts.append(Lines(f"Patterns{which}", list(map(str, layers)), lines))
    if result.similarity:
        charts.insert(0, _by_head("Cosine between the two models' maps", result.similarity, "cosine", None))
    names = " against ".join(ablated_name(own.model, own.ablate) for own in result.models)
    return Sheet("Attention", f"{names}, on {result.records:,} records", charts)


def finetune_sheet(result: Finetuned) -> Sheet:
    ticks = [str(number) for number, _ in enumerate(result.epochs, 1)]
    dev = [Line(name, [one.dev[name] for one in result.epochs]) for name in result.test]
    charts = [
        Lines("Dev scores", ticks, dev, x_label="epoch"),
        Lines("Training loss", ticks, [Line("loss", [one.loss for one in result.epochs])], x_label="epoch"),
    ]
    scores = result.test | ({} if result.majority is None else {"accuracy of the majority": result.majority})
    table = Table(f"Test scores, of epoch {result.best_epoch}", list(scores), [list(map(_decimal, scores.values()))])
    subtitle = f"{ablated_name(result.model, result.ablate)}, {result.examples.train:,} training examples"
    return Sheet(f"Fine-tuning for {result.target or result.task}", subtitle, charts, [table])


def _by_head(
    title: str, heads: Sequence[Head | HeadSimilarity], name: str, limits: tuple[float, float] | None
) -> Heatmap:
    rows: dict[str, list[float]] = {}
    for one in heads:
        rows.setdefault(str(one.layer), []).append(getattr(one, name))
    numbers = list(dict.fromkeys(str(one.head) for one in heads))
    return Heatmap(title, list(rows.values()), "head", numbers, "layer", list(rows), limits=limits)


def _decimal(value: float | None) -> str:
    return "" if value is None else f"{value:z.3f}"
