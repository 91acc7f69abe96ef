"""What `layertap.search` returns, and how it is shown."""

import re
from dataclasses import dataclass

from layertap.output.results import SavedResult
from layertap.output.sheet import Cell, Line, LineChart, Quote, Sheet, Table, decimal
from layertap.output.text import cell_text, cut
from layertap.views.choices import transform_name
from layertap_engine.config.layers import Layer, Site, place_name

_MAX_TITLE_CHARACTERS = 60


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
    text: str | None = None
    """The text of the row that was searched for, which `query` has in square brackets. It is None for a dimension."""

    def sheet(self) -> Sheet:
        query = _quote(self.query, self.text or _first_in_brackets(self.query))
        if isinstance(query, Quote):
            sought = f"“{cut(query.text, _MAX_TITLE_CHARACTERS)}”"
            y_label = "Cosine with the query"
            note = f"How near each layer's best hits are to {sought}. A cosine of 1 means the same direction."
        else:
            sought = query
            y_label = f"Value of {sought}"
            note = f"The highest values that {sought} takes in each layer."
        ranks = max(len(layer.hits) for layer in self.layers)
        lines = [
            Line(f"{layer.site} {layer.layer}", [hit.score for hit in layer.hits] + [None] * (ranks - len(layer.hits)))
            for layer in self.layers
        ]
        ticks = [str(rank + 1) for rank in range(ranks)]
        chart = LineChart("Score of each hit", ticks, lines, note, x_label="rank", y_label=y_label)
        model = f"{self.model}, {transform_name(self.transform)}"
        tables = [_hits_table(layer) for layer in self.layers]
        caption = f"{model}. Query: {cell_text(query)}" if isinstance(query, Quote) else model
        return Sheet(f"Search for {sought}", {"query": query, "model": model}, tables, [chart], caption)


def _hits_table(layer: LayerSearch) -> Table:
    return Table(
        ["score", "row", "context"],
        [[decimal(hit.score), str(hit.row), _quote(hit.context, hit.text)] for hit in layer.hits],
        align=">><",
        title=f"Layer {place_name(layer)}",
        notes=[] if layer.hits else ["No row was found. Check --where."],
    )


def _quote(context: str, text: str | None) -> Cell:
    """Mark the text that a context has in square brackets."""
    before, found, after = context.partition(f"[{text}]")
    return Quote(before, text, after) if text is not None and found else context


def _first_in_brackets(query: str) -> str | None:
    """Find the text of the query in the result of an earlier release, which did not save it."""
    match = re.search(r"\[(.*?)\]", query, re.DOTALL)
    return match[1] if match else None
