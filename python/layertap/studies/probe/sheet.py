"""How the results of `layertap.probe` are shown. `charts.py` has their charts.

A run is the result for one store, target and seed. Its series are the probe itself and each of its controls.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING

from layertap.analysis.results import Interval, describe_splits
from layertap.output.sheet import Line, LineChart, Sheet, Table, decimal, layer_names, with_interval
from layertap_engine.config.choices import as_list
from layertap_engine.config.layers import place_name
from layertap_engine.system.errors import InputError, counted
from .charts import (
    CONTROLS,
    bands_note,
    by_series,
    classification_charts,
    correlation_of,
    has_words,
    lines_of,
    regression_charts,
    series_names,
    tested_entropy,
)

if TYPE_CHECKING:
    from .results import (
        LayerProbe,
        LayerRegression,
        Probe,
        Probes,
        Regression,
        RegressionControl,
        RegressionScores,
        Spread,
        StructuralProbe,
    )

    Run = Probe | Regression

_HEADERS = {"accuracy": "accuracy", "h_t_given_r": "H(T|R)", "mi": "MI", "r2": "R²", "r": "r"}
_HEADERS |= {"spearman": "Spearman", "beyond_covariates": "R² beyond the covariates"}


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
        **_split_facts(run),
        **_store_facts(run),
        "H(T)": f"{tested_entropy(run):.4f} bits; the majority label has accuracy {run.majority:.4f}",
        "H(T), pooled": "" if run.h_t_test is None else f"{run.h_t:.4f} bits",
        "H(T|word)": f"{run.h_t_given_word:.4f} bits" if has_words(run) else "",
    }
    notes = _best_layer_notes([run], ["h_t_given_r", "accuracy"]) + _caveats([run])
    tables = [Table.from_dicts([_layer_cells(layer) for layer in run.layers], notes)]
    if run.layers[0].controls:
        tables.append(_controls_table(run))
    caption = _caption([run], run.probe)
    return Sheet(f"Probe for {_target_name(run)}", facts, tables, classification_charts([run]), caption)


def regression_sheet(run: Regression) -> Sheet:
    facts = {
        "model": run.model,
        "probe": f"ridge regression, for {run.target} from {_features(run)}",
        "targets": f"{len(run.targets):,}, each with its own penalty. Scores are their means" if run.targets else "",
        "covariates": _describe_covariates(run),
        **_split_facts(run),
        **_store_facts(run),
    }
    rows = [_regression_cells("covariates alone", "", run.baseline)] if run.baseline else []
    for layer in run.layers:
        cells = _regression_cells("with the layer" if run.baseline else "probe", place_name(layer), layer)
        if layer.beyond_covariates is not None and layer.beyond_covariates_interval:
            cells["R² beyond the covariates [95%]"] = with_interval(
                layer.beyond_covariates, layer.beyond_covariates_interval
            )
        if layer.beyond_layer_0 is not None:
            cells["gain"] = f"{layer.beyond_layer_0:z.4f} beyond layer 0"
        rows.append(cells)
    for index in range(len(run.layers[0].controls)):
        for layer in run.layers:
            control = layer.controls[index]
            cells = _regression_cells(_without_folders(control.name), place_name(layer), control)
            rows.append(cells | {"gain": decimal(control.gain, 4)})
    table = replace(Table.from_dicts(rows, _regression_notes([run])), align="<>")
    caption = _caption([run], "ridge")
    return Sheet(f"Probe for {_target_name(run)}", facts, [table], regression_charts([run]), caption)


def probes_sheet(result: Probes) -> Sheet:
    runs: list[Run] = [*result.probes, *result.regressions]
    first, models = runs[0], by_series(runs)
    names = {run.target: _target_name(run) for run in runs}
    seeds = len({run.seed for run in runs})
    kind = result.probes[0].probe if result.probes else "ridge"
    is_split_alike = len(names) == 1 and len({own[0].examples.test for own in models.values()}) == 1
    facts = {
        "model": first.model if len(models) == 1 else "",
        "probe": f"{kind} and ridge" if result.probes and result.regressions else kind,
        "covariates": _describe_covariates(result.regressions[0]) if result.regressions else "",
        **(_split_facts(first) if is_split_alike else {}),
        **(_store_facts(first) if len(models) == 1 else _model_facts(models)),
        "seeds": f"{seeds}, shown as mean ± standard deviation" if seeds > 1 else "",
        "brackets": "95% intervals" if seeds == 1 else "",
    }
    tables, charts = [], []
    for target, name in names.items():
        prefix = f"{name}: " if len(names) > 1 else ""
        if probes := [run for run in result.probes if run.target == target]:
            charts += classification_charts(probes, prefix)
            notes = _best_layer_notes(probes, ["h_t_given_r", "accuracy"]) + _caveats(probes)
            notes += _control_notes(probes[0])
            if probes[0].layers[0].mi_pooled is None:  # See `LayerProbe.mi`.
                notes.append("MI uses the H(T) of all splits together.")
        else:
            regressions = [run for run in result.regressions if run.target == target]
            charts += regression_charts(regressions, prefix)
            notes = _regression_notes(regressions)
        tables.append(_summary_table(target, result.summary, notes, _intervals(runs, target)))
    return Sheet(f"Probe for {' and '.join(names.values())}", facts, tables, charts, _caption(runs, kind))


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
    charts = [
        LineChart(
            "UUAS", ticks, [uuas], "The share of the tree's arcs that the probe recovers. Higher is better.", levels
        ),
        LineChart(
            "Distance Spearman",
            ticks,
            [spearman],
            "The rank correlation with the distances in the true tree. Higher is better.",
        ),
    ]
    return Sheet("Structural probe", facts, [table], charts, caption=f"{result.model}, rank {result.rank}")


# Names and facts


def _target_name(run: Run) -> str:
    return run.names.get(run.target, run.target)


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


def _split_facts(run: Run) -> dict[str, str]:
    held_out = "" if run.held_out == "records" else run.held_out
    return {"examples": describe_splits(run.examples, run.folds), "held out": held_out}


def _model_facts(models: Mapping[str, Sequence[Run]]) -> dict[str, str]:
    facts = {}
    for number, (name, (run, *_)) in enumerate(models.items(), 1):
        store = _store_names(run)["train"]
        named = name if name == store else f"{name}, which is {store}"
        facts[f"store {number}"] = f"{named}, of {run.model}. {run.examples.test:,} examples are tested"
    return facts


def _describe_covariates(run: Regression) -> str:
    earlier = f", also of the {counted(run.spillover, 'row')} before" if run.spillover else ""
    return ", ".join(run.covariates) + earlier


def _caption(runs: Sequence[Run], kind: str) -> str:
    first, is_one_model = runs[0], len(by_series(runs)) == 1
    parts = [first.model, f"{kind} probe"] if is_one_model else [f"{kind.capitalize()} probe"]
    if len({(run.target, run.examples.test) for run in runs if run.seed == first.seed}) == 1:
        folds = f" in each of {first.folds} folds" if first.folds > 1 else ""
        parts.append(f"{first.examples.train:,} training examples{folds}")
    if first.held_out != "records":
        parts.append(f"holding out {first.held_out}")
    if is_one_model:
        parts += [f"{split}: {name}" for split, name in _store_names(first).items()]
    return f"{', '.join(parts)}. {bands_note(runs)}"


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


def _regression_cells(
    series: str, layer: str, scores: RegressionScores | LayerRegression | RegressionControl
) -> dict[str, str]:
    correlations = {"r": scores.r, "Spearman": scores.spearman}
    cells = {"series": series, "layer": layer, "R² [95%]": with_interval(scores.r2, scores.r2_interval)}
    return cells | {header: decimal(value, 4) for header, value in correlations.items() if value is not None}


def _regression_notes(runs: Sequence[Regression]) -> list[str]:
    notes = _best_layer_notes(runs, ["r2", correlation_of(runs[0])]) + _control_notes(runs[0])
    if runs[0].targets:
        notes.append("Each target's own scores are in the JSON, and in the file that --table saves.")
    return notes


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


def _intervals(runs: Sequence[Run], target: str) -> dict[tuple[str, str, str], Interval]:
    """Return the probes' confidence intervals for one target, by series, layer and measure."""
    return {
        (run.series, place_name(layer), measure): interval
        for run in runs
        for layer in run.layers
        for measure in _HEADERS
        if run.target == target and (interval := getattr(layer, f"{measure}_interval", None))
    }


def _summary_table(
    target: str, summary: Sequence[Spread], notes: Sequence[str], intervals: Mapping[tuple[str, str, str], Interval]
) -> Table:
    """Show one target's means over the seeds, with a row for each series and layer. One seed gets its intervals."""
    series_cells: dict[str, dict[str, dict[str, str]]] = {}
    headers = []
    for one in summary:
        if one.target == target and (header := _HEADERS.get(one.measure)):
            cells = series_cells.setdefault(one.series, {}).setdefault(place_name(one), {})
            cells[header] = decimal(one.mean, 4) if one.std is None else f"{one.mean:z.4f} ± {one.std:.4f}"
            if one.std is None and (interval := intervals.get((one.series, place_name(one), one.measure))):
                cells[header] = with_interval(one.mean, interval)
            if header not in headers:
                headers.append(header)
    rows = [
        [_without_folders(series), layer, *(cells.get(header, "") for header in headers)]
        for series, by_layer in series_cells.items()
        for layer, cells in by_layer.items()
    ]
    return Table([target, "layer", *headers], rows, align="<>", notes=notes)


def _best_layer_notes(runs: Sequence[Run], measures: Sequence[str]) -> list[str]:
    """Return a note for each store that names its best layer by each measure, unless it has only one layer."""
    notes = []
    for series, own in by_series(runs).items():
        parts = []
        for measure in measures:
            means = zip(layer_names(own[0].layers), lines_of(own, measure)[0].values, strict=True)
            values = {name: mean for name, mean in means if mean is not None}
            if len(values) > 1:
                best = min(values.values()) if measure == "h_t_given_r" else max(values.values())
                winners = ", ".join(name for name, value in values.items() if value == best)
                parts.append(f"Best layer by {_HEADERS[measure]}: {winners}.")
        if parts:
            notes.append(" ".join(parts if series == "probe" else [f"{series}.", *parts]))
    return notes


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
        f"{_without_folders(control)} ({name}) is {CONTROLS[control.partition(':')[0]][1]}."
        for control, name in zip(controls, series_names(run)[1:], strict=True)
    ]
