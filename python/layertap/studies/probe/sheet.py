"""The charts of a probe."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

from layertap.output.charts import Line, Lines, Sheet, Table, cell, ticks_of
from layertap_engine.config.choices import as_list
from layertap_engine.system.errors import InputError
from .results import Probe, Probes, Regression, StructuralProbe

_MEASURES = {
    "accuracy": ("Accuracy", "The share of test examples that get the right label."),
    "h_t_given_r": ("H(T|R) in bits", "What is still unknown about the label T, given the vector R. Lower is better."),
    "r2": ("R²", "The share of the test split's variance that is explained."),
    "spearman": ("Spearman's ρ", "Between the true and the predicted values."),  # noqa: RUF001
}
_CONTROLS = {
    "identity": ("word identity", "the same probe on the word alone, with no context"),
    "task": ("control task", "the same probe and layer, with a random label for each word type"),
    "vectors": ("static vectors", "the same probe on the vectors of a file"),
    "store": ("other store", "the same probe on another store's vectors"),
}


def parse_names(given: str | Iterable[str], keys: Sequence[str]) -> dict[str, str]:
    """From `KEY=NAME`. A key is a target, the word probe, or a control or its kind alone."""
    names = {}
    for clause in as_list(given):
        key, _, name = str(clause).partition("=")
        found = [one for one in ("probe", *keys) if one == key] or [one for one in keys if one.startswith(f"{key}:")]
        if len(found) != 1 or not name.strip():
            raise InputError(
                f"--name cannot be {clause!r}. Write KEY=NAME, with a key from: {', '.join(['probe', *keys])}."
            )
        names[found[0]] = name.strip()
    return names


def probe_sheet(result: Probe | Regression | Probes) -> Sheet:
    runs: list[Probe | Regression] = [*result.probes, *result.regressions] if isinstance(result, Probes) else [result]
    first, by_target = runs[0], dict[str, list[Probe | Regression]]()
    for run in runs:
        by_target.setdefault(run.target, []).append(run)
    titles = [own[0].names.get(target, target) for target, own in by_target.items()]
    charts, tables, seeds = list[Lines](), list[Table](), len(runs) // len(by_target)
    for title, own in zip(titles, by_target.values(), strict=True):
        for measure in ("h_t_given_r", "accuracy") if isinstance(own[0], Probe) else ("r2", "spearman"):
            charts.append(chart := _chart(own, measure, f"{title}: " * (len(by_target) > 1)))
            tables.append(_table(chart, own[0], min if measure == "h_t_given_r" else max))
    subtitle = f"{first.model}, {first.probe if isinstance(first, Probe) else 'ridge'} probe"
    subtitle += f", {first.examples.train:,} training examples" * (len(by_target) == 1)
    subtitle += f" in each of {first.folds} folds" * (len(by_target) == 1 and first.folds > 1)
    subtitle += "".join(
        f", {split}: {PurePath(first.stores[split]).name}" for split in ("train", "test") if split in first.stores
    )
    subtitle += f". Bands: {f'one standard deviation over {seeds} seeds' if seeds > 1 else '95% intervals'}"
    return Sheet(f"Probe for {' and '.join(titles)}", subtitle, charts, tables)


def _chart(runs: Sequence[Probe | Regression], measure: str, prefix: str) -> Lines:
    first, (label, note), lines = runs[0], _MEASURES[measure], []
    layers: list[Any] = list(zip(*(run.layers for run in runs), strict=True))
    for place, name in enumerate(_series(first)):
        by_layer = [[one.controls[place - 1] if place else one for one in own] for own in layers]
        values = [[value for one in own if (value := getattr(one, measure)) is not None] for own in by_layer]
        means = [statistics.fmean(own) if own else None for own in values]
        bands = [getattr(own[0], f"{measure}_interval", None) for own in by_layer]
        if len(runs) > 1:
            spreads = zip(means, (statistics.stdev(own) if own[1:] else 0 for own in values), strict=True)
            bands = [None if mean is None else (mean - std, mean + std) for mean, std in spreads]
        lines.append(Line(name, means, [band for band in bands if band] if all(bands) else (), dashed=bool(place)))
    title, levels = label, {}
    if probes := [run for run in runs if isinstance(run, Probe)]:
        h_t = statistics.fmean(run.h_t if run.h_t_test is None else run.h_t_test for run in probes)
        majority, given_word = (
            statistics.fmean(getattr(run, name) for run in probes) for name in ("majority", "h_t_given_word")
        )
        title += f", where the majority gets {majority:.2f}" if measure == "accuracy" else f", where H(T) = {h_t:.2f}"
        levels = {} if measure == "accuracy" else {"H(T|word), by counting": given_word}
    return Lines(prefix + title, ticks_of(first.layers), lines, note, levels, y_label=label)


def _series(run: Probe | Regression) -> list[str]:
    """The probe's name, and the controls'. Two of one kind are told apart by their first files."""
    given, names = [control.name for control in run.layers[0].controls], [run.names.get("probe", "probe")]
    for control in given:
        kind, _, paths = control.partition(":")
        is_alone = sum(other.startswith(kind) for other in given) == 1
        names.append(run.names.get(control, _CONTROLS[kind][0] if is_alone else PurePath(paths.split(",")[0]).name))
    return names


def _table(chart: Lines, run: Probe | Regression, best: Any) -> Table:
    top = best((value for value in chart.lines[0].values if value is not None), default=None)
    rows = [
        [
            tick + " (best)" * (len(chart.ticks) > 1 and top is not None and chart.lines[0].values[at] == top),
            *(cell(line.values[at]) for line in chart.lines),
        ]
        for at, tick in enumerate(chart.ticks)
    ]
    controls = zip(chart.lines[1:], [one.name.partition(":")[0] for one in run.layers[0].controls], strict=True)
    notes = [chart.note, *(f"“{line.name}” is {_CONTROLS[kind][1]}." for line, kind in controls)]
    return Table(chart.title, ["Layer", *(line.name for line in chart.lines)], rows, " ".join(notes))


def structure_sheet(result: StructuralProbe) -> Sheet:
    layers, ticks = result.layers, ticks_of(result.layers)
    uuas = Line("probe", [one.uuas for one in layers], [one.uuas_interval for one in layers])
    charts = [
        Lines(
            "UUAS", ticks, [uuas], "The share of arcs recovered.", {"each word joined to the next": result.chain_uuas}
        ),
        Lines("Distance Spearman", ticks, [Line("probe", [one.spearman for one in layers])], "Against the true tree."),
    ]
    return Sheet("Structural probe", f"{result.model}, rank {result.rank}", charts)
