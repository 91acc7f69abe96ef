"""The charts of `layertap.probe`: one line for each store, and a dashed one for each of its controls.

Each function takes the runs of one target, which differ in their store or their seed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from layertap.output.sheet import Line, LineChart, layer_names

if TYPE_CHECKING:
    from .results import Probe, Regression

    Run = Probe | Regression

CONTROLS = {
    "identity": ("word identity", "the same probe on the word alone, with no context"),
    "task": ("control task", "the same probe and layer, with a random label for each word type"),
    "vectors": ("static vectors", "the same probe on the vectors of a file"),
    "store": ("other store", "the same probe on another store's vectors"),
}
"""The default name and the explanation of each kind of control."""
_MEASURES = {
    "accuracy": ("Accuracy", "The share of test examples that get the right label. Higher is better."),
    "h_t_given_r": ("H(T|R) in bits", "What is still unknown about the label T, given the vector R. Lower is better."),
    "r2": ("R²", "The share of the held-out variance that is explained. Higher is better."),
    "r": ("Pearson's r", "The correlation of the true and the predicted held-out values. Higher is better."),
    "spearman": ("Spearman's ρ", "The rank correlation of the true and the predicted values. Higher is better."),  # noqa: RUF001
    "beyond_covariates": (
        "R² beyond the covariates",
        "The share of the held-out variance that the layer adds to the covariates. Above 0, the layer helps.",
    ),
}
"""The label and the explanation of each measure that has a chart."""


def classification_charts(runs: Sequence[Probe], prefix: str = "") -> list[LineChart]:
    """The figures that depend only on the examples are shown if all the stores have the same."""
    by_store = [
        (fmean(map(tested_entropy, own)), fmean(run.majority for run in own), fmean(run.h_t_given_word for run in own))
        for own in by_series(runs).values()
    ]
    if len(set(by_store)) > 1:
        return [_chart(runs, "h_t_given_r", prefix), _chart(runs, "accuracy", prefix)]
    h_t, majority, h_t_given_word = by_store[0]
    levels = {"H(T|word), by counting": h_t_given_word} if has_words(runs[0]) else {}
    return [
        _chart(runs, "h_t_given_r", prefix, f", where H(T) = {h_t:.2f}", levels),
        _chart(runs, "accuracy", prefix, f", where the majority gets {majority:.2f}"),
    ]


def regression_charts(runs: Sequence[Regression], prefix: str = "") -> list[LineChart]:
    if not runs[0].baseline:
        return [_chart(runs, "r2", prefix), _chart(runs, correlation_of(runs[0]), prefix)]
    baselines = {name: fmean(run.baseline.r2 for run in own if run.baseline) for name, own in by_series(runs).items()}
    levels = {f"covariates alone, {name}": r2 for name, r2 in baselines.items()}
    if len(set(baselines.values())) == 1:  # they differ if a covariate is the model's own, such as its surprisal
        levels = {"covariates alone": baselines[runs[0].series]}
    return [
        _chart(runs, "r2", prefix, levels=levels),
        _chart(runs, "beyond_covariates", prefix),
        _chart(runs, "r", prefix),
    ]


def correlation_of(run: Regression) -> str:
    """Return the correlation to show. Many targets have no Spearman's, and older results have no Pearson's."""
    return "r" if run.targets or run.baseline else "spearman"


def has_words(run: Probe) -> bool:
    """Return whether H(T|word) says anything. A whole text seldom occurs twice, so for texts it is nearly always 0."""
    return run.unit not in ("sentence", "turn")


def tested_entropy(run: Probe) -> float:
    """Return the test split's H(T). The first release saved only the pooled one."""
    return run.h_t if run.h_t_test is None else run.h_t_test


def by_series(runs: Sequence[Any]) -> dict[str, list[Any]]:
    """Group the runs by their store."""
    return {
        series: [run for run in runs if run.series == series] for series in dict.fromkeys(run.series for run in runs)
    }


def series_names(run: Run) -> list[str]:
    """Return the probe's name, and then each control's. Two controls of one kind are named after their first files."""
    controls = [control.name for control in run.layers[0].controls]
    names = [run.names.get("probe", "probe") if run.series == "probe" else run.series]
    for control in controls:
        kind, _, paths = control.partition(":")
        is_only_one = sum(other.startswith(kind) for other in controls) == 1
        default = CONTROLS[kind][0] if is_only_one else PurePath(paths.split(",")[0]).name
        names.append(run.names.get(control, default))
    return names


def bands_note(runs: Sequence[Run]) -> str:
    seeds = len({run.seed for run in runs})
    return f"Bands: one standard deviation over {seeds} seeds." if seeds > 1 else "Bands: 95% intervals."


def _chart(
    runs: Sequence[Run], measure: str, prefix: str, suffix: str = "", levels: Mapping[str, float] | None = None
) -> LineChart:
    label, note = _MEASURES[measure]
    models = list(by_series(runs).values())
    x_label, ticks, places = _shared_axis([own[0] for own in models])
    lines = []
    for own, own_places in zip(models, places, strict=True):
        probe, *controls = (_spread_out(line, own_places, len(ticks)) for line in lines_of(own, measure))
        if len(models) > 1:
            controls = [replace(line, name=f"{probe.name}, {line.name}") for line in controls]
        lines += [probe, *(line for line in controls if any(value is not None for value in line.values))]
    if any(line.intervals for line in lines):
        note += f" {bands_note(runs)}"
    return LineChart(prefix + label + suffix, ticks, lines, note, levels or {}, x_label, label)


def _shared_axis(runs: Sequence[Run]) -> tuple[str, list[str], list[list[int]]]:
    """Return the label and the ticks of an axis for these stores, and the tick of each layer of each store.

    Models of different depths are set against the share of their depth, from the embeddings to the last layer.
    """
    names = [layer_names(run.layers) for run in runs]
    depths = [run.depth or 1 for run in runs]
    are_plain = all(name.isdecimal() for own in names for name in own)
    if len(set(depths)) == 1 or not are_plain:
        ticks = list(dict.fromkeys(name for own in names for name in own))
        ticks = sorted(ticks, key=int) if are_plain else ticks
        return "layer", ticks, [[ticks.index(name) for name in own] for own in names]
    shares = [[round(int(name) / depth, 3) for name in own] for own, depth in zip(names, depths, strict=True)]
    steps = sorted({share for own in shares for share in own})
    places = [[steps.index(share) for share in own] for own in shares]
    return "layer, as a share of the model's depth", [f"{step:g}" for step in steps], places


def _spread_out(line: Line, places: Sequence[int], count: int) -> Line:
    """Move a line's points to these `places` among `count` ticks."""
    if list(places) == list(range(count)):
        return line

    def spread(items: Sequence[Any]) -> list[Any]:
        by_place = dict(zip(places, items, strict=True))
        return [by_place.get(place) for place in range(count)]

    return replace(
        line, values=spread(line.values), intervals=line.intervals and spread(line.intervals), bridges_gaps=True
    )


def lines_of(runs: Sequence[Run], measure: str) -> list[Line]:
    """Given the runs of one store, return the probe's line, and then a dashed line for each control."""
    lines = []
    layers: list[Any] = list(zip(*(run.layers for run in runs), strict=True))  # by layer, and then by seed
    for index, name in enumerate(series_names(runs[0])):
        is_control = index > 0
        means, bands = [], []
        for by_seed in layers:
            scores = [layer.controls[index - 1] for layer in by_seed] if is_control else by_seed
            mean, band = _mean_and_band(scores, measure)
            means.append(mean)
            if band:
                bands.append(band)
        lines.append(Line(name, means, bands if len(bands) == len(means) else (), dashed=is_control))
    return lines


def _mean_and_band(by_seed: Sequence[Any], measure: str) -> tuple[float | None, tuple[float, float] | None]:
    """Return a measure's mean, with its confidence interval for one seed, or its standard deviation for several."""
    values = [value for scores in by_seed if (value := getattr(scores, measure, None)) is not None]
    if not values:
        return None, None
    mean = fmean(values)
    if len(by_seed) == 1:
        return mean, getattr(by_seed[0], f"{measure}_interval", None)
    spread = stdev(values) if len(values) > 1 else 0
    return mean, (mean - spread, mean + spread)
