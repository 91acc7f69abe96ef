"""What `layertap.search` returns, and how it is shown."""

from dataclasses import dataclass

from layertap.output.results import SavedResult
from layertap.output.sheet import Cell, Line, LineChart, Quote, Sheet, Table, decimal
from layertap.views.choices import transform_name
from layertap_engine.config.layers import Layer, Site, place_name


@dataclass(frozen=True)
class Hit:
    row: int
    record: int
    text: str
    context: str
    """The row's own text in square brackets, with up to 200 characters on either side."""
    score: float
    """The cosine with the query, or the dimension's value."""


@dataclass(frozen=True)
class LayerSearch:
    layer: Layer
    site: Site
    hits: tuple[Hit, ...]
    """The hits, with the highest score first. Ties go to the earlier row."""


@dataclass(frozen=True)
class Search(SavedResult):
    model: str
    query: str
    """What was searched for: a row in its context, or a dimension."""
    transform: str | None
    layers: tuple[LayerSearch, ...]

    def sheet(self) -> Sheet:
        ranks = range(max(len(layer.hits) for layer in self.layers))
        lines = [
            Line(place_name(layer), [layer.hits[rank].score if rank < len(layer.hits) else None for rank in ranks])
            for layer in self.layers
        ]
        ticks = [str(rank + 1) for rank in ranks]
        chart = LineChart("Score of each hit", ticks, lines, "Each line is one layer.", x_label="rank")
        model = f"{self.model}, {transform_name(self.transform)}"
        tables = [_hits_table(layer) for layer in self.layers]
        return Sheet(f"Search for {self.query}", {"query": self.query, "model": model}, tables, [chart], caption=model)


def _hits_table(layer: LayerSearch) -> Table:
    return Table(
        ["score", "row", "context"],
        [[decimal(hit.score), str(hit.row), _quote(hit)] for hit in layer.hits],
        align=">><",
        title=f"Layer {place_name(layer)}",
        notes=[] if layer.hits else ["No row was found. Check --where."],
    )


def _quote(hit: Hit) -> Cell:
    before, found, after = hit.context.partition(f"[{hit.text}]")
    return Quote(before, hit.text, after) if found else hit.context
