"""The hits of a search, such as the rows that excite a neuron most."""

from layertap.output.charts import Line, Lines, Sheet, Table, cell, ticks_of
from .results import Search


def search_sheet(result: Search) -> Sheet:
    places = dict(zip(ticks_of(result.layers), (one.hits for one in result.layers), strict=True))
    ranks = range(max(map(len, places.values())))
    lines = [
        Line(place, [hits[rank].score if rank < len(hits) else None for rank in ranks])
        for place, hits in places.items()
    ]
    chart = Lines(
        "Score of each hit", [str(rank + 1) for rank in ranks], lines, "A line for each layer.", x_label="rank"
    )
    tables = [
        Table(
            f"Layer {place}",
            ["Score", "Row", "Context"],
            [[cell(one.score), str(one.row), one.context] for one in hits],
        )
        for place, hits in places.items()
    ]
    return Sheet(f"Search for {result.query}", f"{result.model}, {result.transform or 'raw'}", [chart], tables)
