"""The `senses` command."""

from collections.abc import Sequence

import layertap
from layertap.views.choices import transform_name
from layertap_engine.config.taps import place_name
from .show import decimal, say, table

_REACH = 55


def _show(result: "layertap.Senses") -> None:
    what = "labelled words" if result.word is None else result.word
    say(f"{_counted(result.occurrences)} of {what}, {transform_name(result.transform)}")
    if result.tested:
        say(f"{result.tested:,} tested, where the commonest sense has accuracy {decimal(result.majority, 4)}")
    if one := result.one_cluster:
        say(f"One cluster would have adjusted Rand {decimal(one.adjusted_rand)}, B-cubed {decimal(one.b_cubed)}")
    rows = list(map(_figures, result.layers))
    say()
    table([list(rows[0]), *(list(row.values()) for row in rows)], ">" * len(rows[0]))
    if any(
        (one.site, one.layer) == ("layer", 0) and one.senses[1:] and one.method != "substitutes"
        for one in result.layers
    ):
        say("Layer 0 has seen no context. Its clusters are positions and spellings.")
    last = result.layers[-1]
    for number, sense in enumerate(last.senses):
        labels = ", ".join(f"{name} {count:,}" for name, count in list(sense.labels.items())[:5])
        like = f", like {', '.join(sense.substitutes)}" * bool(sense.substitutes)
        _quote(
            f"Layer {place_name(last)}, sense {number}{like}: {_counted(sense.count)}{labels and f' ({labels})'}",
            sense.typical,
        )
    _quote("Outliers", last.outliers)
    _quote("Nearest to the sentence", last.nearest)
    if last.groups:
        _show_change(last)


def _counted(count: int) -> str:
    return f"{count:,} occurrence{'s' * (count != 1)}"


def _figures(layer: "layertap.LayerSenses") -> dict[str, str]:
    cells = {"layer": place_name(layer)}
    if layer.senses:
        cells |= {
            "method": str(layer.method),
            "senses": str(len(layer.senses)),
            "silhouette": decimal(layer.silhouette),
        }
    if layer.adjusted_rand is not None:
        cells["adjusted Rand"] = decimal(layer.adjusted_rand)
        cells["B-cubed"] = decimal(layer.b_cubed)
    if layer.accuracy is not None:
        cells["accuracy"] = decimal(layer.accuracy, 4)
    if layer.changes:
        cells["largest JSD"] = decimal(max(change.jsd for change in layer.changes))
    return cells


def _quote(heading: str, occurrences: Sequence["layertap.Occurrence"]) -> None:
    if occurrences:
        say(f"\n{heading}")
        rows = [
            (f"  {one.cosine:z.2f}", f"sense {one.sense}", f"record {one.record}", _line(one)) for one in occurrences
        ]
        table(rows, "><<<")


def _line(one: "layertap.Occurrence") -> str:
    before, after = "…" * (len(one.before) > _REACH) + one.before[-_REACH:], one.after[:_REACH]
    return f"{before}[{one.text}]{after}{'…' * (len(one.after) > _REACH)}"


def _show_change(layer: "layertap.LayerSenses") -> None:
    heads = ["group", "count", "distance within", *(f"sense {number}" for number in range(len(layer.senses)))]
    rows = [
        [group.name, f"{group.count:,}", decimal(group.distance), *map(decimal, group.shares)] for group in layer.groups
    ]
    say()
    table([heads, *rows], "<" + ">" * (len(heads) - 1))
    rows = [[one.first, one.second, decimal(one.jsd), decimal(one.distance)] for one in layer.changes]
    say()
    table([["from", "to", "JSD", "mean pairwise distance"], *rows], "<<>>")
