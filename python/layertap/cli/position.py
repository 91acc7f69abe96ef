"""The `position` command."""

import layertap
from layertap_engine.config.ablations import ablated_name
from layertap_engine.config.taps import place_name
from .show import decimal, say, split_sizes, table, within


def _show_probe(result: "layertap.PositionProbe") -> None:
    lines = {
        "model": ablated_name(result.model, result.ablate),
        "examples": split_sizes(result.examples, result.folds),
        "positions": f"{result.positions}: chance is {result.chance:.4f}, and the majority {result.majority:.4f}",
    }
    table(lines.items(), "<<")
    say()
    rows = [(place_name(one), within(one.accuracy, one.accuracy_interval), decimal(one.mi)) for one in result.layers]
    table([("layer", "accuracy [95%]", "MI"), *rows], ">>>")


def _show_tables(result: "layertap.PositionEmbeddings") -> None:
    say(f"The first {result.positions} positions. Guessing the middle one is off by {result.guess_mae:.1f}.\n")
    rows = [
        (
            ablated_name(one.model, one.ablate),
            decimal(one.mae, 2),
            *map(decimal, (one.pair_order, one.tightness, one.adjacent)),
            decimal(one.neighbour_gap, 1),
        )
        for one in result.models
    ]
    table(
        [("model", "mae of the index", "pair order", "tightness", "adjacent cosine", "neighbour gap"), *rows], "<>>>>>"
    )
    if overlaps := [(one.first, one.second, decimal(one.overlap)) for one in result.overlaps]:
        say()
        table([("first", "second", "neighbours in common"), *overlaps], "<<>")


def _show_reordering(result: "layertap.Reordering") -> None:
    table([("model", ablated_name(result.model, result.ablate)), ("examples", split_sizes(result.examples))], "<<")
    scores = {f"{one.site} {one.layer}": one.scores for one in result.layers}
    scores |= {f"{name}, from scratch": score for name, score in result.scratch.items()} | {"chance": result.chance}
    rows = [(name, *map(decimal, (score.insert, score.original, score.both))) for name, score in scores.items()]
    say()
    table([("", "Insert", "Original", "Both"), *rows], "<>>>")
