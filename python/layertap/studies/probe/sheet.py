"""How the results of `layertap.probe` are shown.

A run is the result for one target and one seed. Its series are the probe itself and each of its controls.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import PurePath
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from layertap.analysis.results import describe_splits
from layertap.output.sheet import Line, LineChart, Sheet, Table, decimal, layer_names, with_interval
from layertap_engine.config.choices import as_list
from layertap_engine.config.layers import place_name
from layertap_engine.system.errors import InputError, counted

if TYPE_CHECKING:
    from .results import LayerProbe, Probe, Probes, Regression, Spread, StructuralProbe

    Run = Probe | Regression

_MEASURES = {
    "accuracy": ("Accuracy", "The share of test examples that get the right label. Higher is better."),
    "h_t_given_r": ("H(T|R) in bits", "What is still unknown about the label T, given the vector R. Lower is better."),
    "r2": ("R²", "The share of the test split's variance that is explained. Higher is better."),
    "spearman": ("Spearman's ρ", "The rank correlation of true and predicted values. Higher is better."),  # noqa: RUF001
}
"""The label and the explanation of each measure that has a chart."""
_HEADERS = {"accuracy": "accuracy", "h_t_given_r": "H(T|R)", "mi": "MI", "r2": "R²", "spearman": "Spearman"}
_CONTROLS = {
    "identity": ("word identity", "the same probe on the word alone, with no context"),
    "task": ("control task", "the same probe and layer, with a random label for each word type"),
    "vectors": ("static vectors", "the same probe on the vectors of a file"),
    "store": ("other store", "the same probe on another store's vectors"),
}
"""The default name and the explanation of each kind of control."""


def parse_names(given: str | Iterable[str], keys: Sequence[str]) -> dict[str, str]:
    """Parse the `KEY=NAME` values of `--name`. A key is a target, "probe", a control, or just a control's kind."""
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


def probe_sheet(run: Probe) -> Sheet:
    facts = {
        "model": run.model,
        "probe": f"{run.probe}, for {run.target} ({run.classes} classes) from {_features(run)}",
        "examples": describe_splits(run.examples, run.folds),
        **_store_facts(run),
        "H(T)": f"{_h_t(run):.4f} bits; the majority label has accuracy {run.majority:.4f}",
        "H(T), pooled": "" if run.h_t_test is None else f"{run.h_t:.4f} bits",
        "H(T|word)": f"{run.h_t_given_word:.4f} bits",
    }
    notes = _best_layer_notes([run], ["h_t_given_r", "accuracy"]) + _caveats([run])
    tables = [Table.from_dicts([_layer_cells(layer) for layer in run.layers], notes)]
    if run.layers[0].controls:
        tables.append(_controls_table(run))
    caption = _caption(run, run.probe, targets=1, seeds=1)
    return Sheet(f"Probe for {_target_name(run)}", facts, tables, _classification_charts([run]), caption)


def regression_sheet(run: Regression) -> Sheet:
    facts = {
        "model": run.model,
        "probe": f"ridge regression, for {run.target} from {_features(run)}",
        "examples": describe_splits(run.examples, run.folds),
        **_store_facts(run),
    }
    rows = []
    for layer in run.layers:
        gain = "" if layer.beyond_layer_0 is None else f"{layer.beyond_layer_0:z.4f} beyond layer 0"
        r2 = with_interval(layer.r2, layer.r2_interval)
        rows.append(["probe", place_name(layer), r2, decimal(layer.spearman, 4), gain])
    for index in range(len(run.layers[0].controls)):
        for layer in run.layers:
            control = layer.controls[index]
            r2 = with_interval(control.r2, control.r2_interval)
            rows.append(
                [
                    _without_folders(control.name),
                    place_name(layer),
                    r2,
                    decimal(control.spearman, 4),
                    decimal(control.gain, 4),
                ]
            )
    notes = _best_layer_notes([run], ["r2", "spearman"]) + _control_notes(run)
    table = Table(["series", "layer", "R² [95%]", "Spearman", "gain"], rows, align="<>", notes=notes)
    caption = _caption(run, "ridge", targets=1, seeds=1)
    return Sheet(f"Probe for {_target_name(run)}", facts, [table], _regression_charts([run]), caption)


def probes_sheet(result: Probes) -> Sheet:
    runs: list[Run] = [*result.probes, *result.regressions]
    first = runs[0]
    names = {run.target: _target_name(run) for run in runs}
    seeds = len(runs) // len(names)
    kind = result.probes[0].probe if result.probes else "ridge"
    facts = {
        "model": first.model,
        "probe": f"{kind} and ridge" if result.probes and result.regressions else kind,
        "examples": describe_splits(first.examples, first.folds) if len(names) == 1 else "",
        **_store_facts(first),
        "seeds": f"{seeds}, shown as mean ± standard deviation" if seeds > 1 else "",
    }
    tables, charts = [], []
    for target, name in names.items():
        prefix = f"{name}: " if len(names) > 1 else ""
        if probes := [run for run in result.probes if run.target == target]:
            charts += _classification_charts(probes, prefix)
            notes = _best_layer_notes(probes, ["h_t_given_r", "accuracy"]) + _caveats(probes)
            notes += _control_notes(probes[0])
            if probes[0].layers[0].mi_pooled is None:  # See `LayerProbe.mi`.
                notes.append("MI uses the H(T) of all splits together.")
        else:
            regressions = [run for run in result.regressions if run.target == target]
            charts += _regression_charts(regressions, prefix)
            notes = _best_layer_notes(regressions, ["r2", "spearman"]) + _control_notes(regressions[0])
        tables.append(_summary_table(target, result.summary, notes))
    caption = _caption(first, kind, targets=len(names), seeds=seeds)
    return Sheet(f"Probe for {' and '.join(names.values())}", facts, tables, charts, caption)


def structure_sheet(result: StructuralProbe) -> Sheet:
    layers = result.layers
    facts = {
        "model": result.model,
        "probe": f"structural, of rank {result.rank}",
        "sentences": describe_splits(result.sentences, result.folds),
        "baseline": f"joining each word to the next has UUAS {result.chain_uuas:.4f}",
    }
    rows = [[place_name(one), with_interval(one.uuas, one.uuas_interval), decimal(one.spearman, 4)] for one in layers]
    table = Table(["layer", "UUAS [95%]", "Spearman"], rows)
    ticks = layer_names(layers)
    uuas = Line("probe", [one.uuas for one in layers], [one.uuas_interval for one in layers])
    spearman = Line("probe", [one.spearman for one in layers])
    levels = {"each word joined to the next": result.chain_uuas}
    uuas_note = f"The share of the true tree's arcs that are found. Higher is better. {_bands_note(seeds=1)}"
    spearman_note = "The rank correlation with the distances in the true tree. Higher is better."
    charts = [
        LineChart("UUAS", ticks, [uuas], uuas_note, levels),
        LineChart("Distance Spearman", ticks, [spearman], spearman_note),
    ]
    return Sheet("Structural probe", facts, [table], charts, caption=f"{result.model}, rank {result.rank}")


# Names and facts


def _target_name(run: Run) -> str:
    return run.names.get(run.target, run.target)


def _series_names(run: Run) -> list[str]:
    """Return the probe's name, and then each control's. Two controls of one kind are named after their first files."""
    controls = [control.name for control in run.layers[0].controls]
    names = [run.names.get("probe", "probe")]
    for control in controls:
        kind, _, paths = control.partition(":")
        is_only_one = sum(other.startswith(kind) for other in controls) == 1
        default = _CONTROLS[kind][0] if is_only_one else PurePath(paths.split(",")[0]).name
        names.append(run.names.get(control, default))
    return names


def _without_folders(series: str) -> str:
    """Keep only the names of a control's files. A sheet may be shared, and folders often name their owner."""
    kind, colon, paths = series.partition(":")
    return kind + colon + ",".join(PurePath(path).name for path in paths.split(","))


def _features(run: Run) -> str:
    return f"{run.unit if run.kind == 'word' else run.kind} features"


def _store_names(run: Run) -> dict[str, str]:
    return {split: PurePath(run.stores[split]).name for split in ("train", "test") if split in run.stores}


def _store_facts(run: Run) -> dict[str, str]:
    names = _store_names(run)
    return {f"{split} store" if len(names) > 1 else "store": name for split, name in names.items()}


def _h_t(run: Probe) -> float:
    """Return the test split's H(T). The first release saved only the pooled one."""
    return run.h_t if run.h_t_test is None else run.h_t_test


def _caption(run: Run, kind: str, *, targets: int, seeds: int) -> str:
    parts = [run.model, f"{kind} probe"]
    if targets == 1:
        folds = f" in each of {run.folds} folds" if run.folds > 1 else ""
        parts.append(f"{run.examples.train:,} training examples{folds}")
    parts += [f"{split}: {name}" for split, name in _store_names(run).items()]
    return f"{', '.join(parts)}. {_bands_note(seeds)}"


def _bands_note(seeds: int) -> str:
    return f"Bands: one standard deviation over {seeds} seeds." if seeds > 1 else "Bands: 95% intervals."


# Tables


def _layer_cells(layer: LayerProbe) -> dict[str, str]:
    mi_header = "MI, pooled" if layer.mi_pooled is None else "MI"  # See `LayerProbe.mi`.
    cells = {
        "layer": place_name(layer),
        "accuracy [95%]": with_interval(layer.accuracy, layer.accuracy_interval),
        "H(T|R) [95%]": with_interval(layer.h_t_given_r, layer.h_t_given_r_interval),
        mi_header: decimal(layer.mi, 4),
    }
    if layer.mdl:
        cells["code kbits"] = f"{layer.mdl.bits / 1000:,.2f}"
        cells["compression"] = decimal(layer.mdl.compression, 2)
    if layer.conditional:
        cells["beyond layer 0 [95%]"] = with_interval(layer.conditional.gain, layer.conditional.gain_interval)
    return cells


def _controls_table(run: Probe) -> Table:
    rows = []
    for index in range(len(run.layers[0].controls)):
        for layer in run.layers:
            control = layer.controls[index]
            is_task = control.selectivity is not None
            gain = "" if is_task else with_interval(control.gain, control.gain_interval)
            selectivity = decimal(control.selectivity, 4) if is_task else ""
            scores = decimal(control.accuracy, 4), decimal(control.h_t_given_r, 4)
            rows.append([_without_folders(control.name), place_name(layer), *scores, gain, selectivity])
    last_header = "selectivity" if any(row[-1] for row in rows) else ""
    headers = ["control", "layer", "accuracy", "H(T|R)", "gain [95%]", last_header]
    return Table(headers, rows, align="<>", notes=_control_notes(run))


def _summary_table(target: str, summary: Sequence[Spread], notes: Sequence[str]) -> Table:
    """Show one target's means over the seeds, with a row for each series and layer."""
    by_series: dict[str, dict[str, dict[str, str]]] = {}
    headers = []
    for one in summary:
        if one.target == target and (header := _HEADERS.get(one.measure)):
            cells = by_series.setdefault(one.series, {}).setdefault(place_name(one), {})
            cells[header] = decimal(one.mean, 4) if one.std is None else f"{one.mean:z.4f} ± {one.std:.4f}"
            if header not in headers:
                headers.append(header)
    rows = [
        [_without_folders(series), layer, *(cells.get(header, "") for header in headers)]
        for series, by_layer in by_series.items()
        for layer, cells in by_layer.items()
    ]
    return Table([target, "layer", *headers], rows, align="<>", notes=notes)


def _best_layer_notes(runs: Sequence[Run], measures: Sequence[str]) -> list[str]:
    """Return a note that names the best layer by each measure, unless there is only one layer."""
    names = layer_names(runs[0].layers)
    parts = []
    for measure in measures:
        means = _lines(runs, measure)[0].values
        values = {name: mean for name, mean in zip(names, means, strict=True) if mean is not None}
        if len(values) > 1:
            best = min(values.values()) if measure == "h_t_given_r" else max(values.values())
            winners = ", ".join(name for name, value in values.items() if value == best)
            parts.append(f"Best layer by {_HEADERS[measure]}: {winners}.")
    return [" ".join(parts)] if parts else []


def _caveats(runs: Sequence[Probe]) -> list[str]:
    notes = []
    if unseen := max(run.unseen for run in runs):
        notes.append(f"Training lacks the label of {counted(unseen, 'test example')}.")
    if unfinished := dict.fromkeys(place_name(one) for run in runs for one in run.layers if not one.converged):
        notes.append(f"The dev loss was still falling when training stopped, in these layers: {', '.join(unfinished)}.")
    return notes


def _control_notes(run: Run) -> list[str]:
    controls = [control.name for control in run.layers[0].controls]
    return [
        f"{_without_folders(control)} ({name}) is {_CONTROLS[control.partition(':')[0]][1]}."
        for control, name in zip(controls, _series_names(run)[1:], strict=True)
    ]


# Charts. Each function takes the runs of one target, which differ only in their seed.


def _classification_charts(runs: Sequence[Probe], prefix: str = "") -> list[LineChart]:
    h_t = fmean(_h_t(run) for run in runs)
    majority = fmean(run.majority for run in runs)
    levels = {"H(T|word), by counting": fmean(run.h_t_given_word for run in runs)}
    return [
        _chart(runs, "h_t_given_r", prefix, f", where H(T) = {h_t:.2f}", levels),
        _chart(runs, "accuracy", prefix, f", where the majority gets {majority:.2f}"),
    ]


def _regression_charts(runs: Sequence[Regression], prefix: str = "") -> list[LineChart]:
    return [_chart(runs, "r2", prefix), _chart(runs, "spearman", prefix)]


def _chart(
    runs: Sequence[Run], measure: str, prefix: str, suffix: str = "", levels: dict[str, float] | None = None
) -> LineChart:
    label, note = _MEASURES[measure]
    lines = _lines(runs, measure)
    if any(line.intervals for line in lines):
        note += f" {_bands_note(len(runs))}"
    return LineChart(prefix + label + suffix, layer_names(runs[0].layers), lines, note, levels or {}, y_label=label)


def _lines(runs: Sequence[Run], measure: str) -> list[Line]:
    """Return the probe's line, and then a dashed line for each control."""
    lines = []
    layers: list[Any] = list(zip(*(run.layers for run in runs), strict=True))  # by layer, and then by seed
    for index, name in enumerate(_series_names(runs[0])):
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
    values = [getattr(scores, measure) for scores in by_seed if getattr(scores, measure) is not None]
    if not values:
        return None, None
    mean = fmean(values)
    if len(by_seed) == 1:
        return mean, getattr(by_seed[0], f"{measure}_interval", None)
    spread = stdev(values) if len(values) > 1 else 0
    return mean, (mean - spread, mean + spread)
