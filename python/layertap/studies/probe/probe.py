"""`layertap.probe`: check the flags, open the stores, train the probes, and save the result."""

import os
from collections.abc import Mapping
from typing import Any

from layertap.analysis.probing.inputs import Featurizer
from layertap.analysis.probing.train import probe_device, train_probes
from layertap.analysis.saving import Saver
from layertap.features.examples import excluded_labels
from layertap.flags.studies import TRIALS, ProbeFlags
from layertap.output.files import check_output
from layertap_engine.config.choices import Inputs, as_list, column_names
from layertap_engine.config.declare import takes
from layertap_engine.storage.locations import Location
from layertap_engine.system.errors import InputError, log_filtered, require
from .controls import parse_controls
from .directions import check_directions, save_directions
from .labels import LabelStudy, over_seeds
from .results import Probe, Probes, Regression, StructuralProbe
from .sheet import parse_names
from .stores import Probed, open_probed
from .tables import SUFFIXES, save_predictions, save_scores

_FLAGS_OF_PROBES = {
    ("linear",): ["directions", "direction"],
    ("mlp",): ["trials"],
    ("structural",): ["rank"],
    ("linear", "mlp"): [
        "target",
        "task",
        "covariates",
        "exclude",
        "kind",
        "pairs",
        "join",
        "control",
        "conditional",
        "mdl",
        "seeds",
        "predictions",
        "table",
        "name",
    ],
}
"""The flags that only some values of `--probe` use."""


@takes(ProbeFlags)
def probe(flags: ProbeFlags) -> Probe | Regression | Probes | StructuralProbe:
    """Train a probe on each layer, and test it.

    Give one `store`, to be split by record, a list of several models' stores, or `train` with `dev` and `test`. The
    result is a `Probe`, a `Regression` for measurements, `Probes` for several targets, seeds or stores, or with
    `probe="structural"` a `StructuralProbe`.
    """
    targets = _parse_targets(flags.target)
    flags = flags.but(
        target=targets,
        control=parse_controls(flags.control),
        pairs=_pair_tables(flags.pairs),
        exclude=excluded_labels(flags.exclude),
        covariates=[name for names in as_list(flags.covariates) for name in column_names(names)],
    )
    _refuse_unused_flags(flags)
    if flags.predictions and len(targets) * flags.seeds > 1:
        raise InputError("--predictions holds those of one target and one seed. Leave it out, or run them one by one.")
    saver = Saver(flags)
    predictions_path, table_path = _check_table_paths(flags)

    models = open_probed(flags)
    models, names = _named(models, flags)
    if flags.probe != "linear":
        require("torch", f"--probe {flags.probe} trains a network")
    flags = flags.but(device=probe_device(flags.device, linear=flags.probe == "linear"))
    if flags.probe == "structural":
        from .structural import probe_trees

        return saver.save(probe_trees(models[0].views, flags))

    trials = (flags.trials or TRIALS) if flags.probe == "mlp" else None
    studies = [study for model in models for study in _plan_studies(model, targets, flags)]
    directions_path = check_directions(flags, studies)
    if predictions_path and studies[0].task.labels.ndim > 1:
        raise InputError("--predictions holds those of one target. Save the scores of many with --table.")
    outcomes = train_probes([spec for study in studies for spec in study.probes], flags, flags.device, trials)
    runs = [study.result(outcomes, trials, names) for study in studies]

    result = saver.save(runs[0] if len(runs) == 1 else over_seeds(runs))
    if table_path:
        save_scores(table_path, runs)
    if directions_path:
        save_directions(directions_path, studies[0], outcomes, flags.direction)
    if predictions_path:
        (study,) = studies
        by_space = {space: outcomes[spec] for space, spec in study.layer_probes.items()}
        save_predictions(predictions_path, study.task, by_space)
    return result


def _parse_targets(target: object) -> list[str]:
    """Return the distinct column names in `--target`."""
    names = [] if target is None else as_list(target)
    if hasattr(target, "shape") or not all(isinstance(name, str) for name in names):
        raise InputError(
            'The target names a column. To probe for an array, give store.with_labels(y=array) and target="y".'
        )
    return list(dict.fromkeys(name for name in names if name))


def _pair_tables(pairs: Any) -> list[Inputs]:
    """Return `--pairs` as a list of tables or files. A list of dictionaries is the rows of a single table."""
    if pairs is None:
        return []
    if isinstance(pairs, list | tuple) and not any(isinstance(item, Mapping) for item in pairs):
        return list(pairs)
    return [pairs]


def _refuse_unused_flags(flags: ProbeFlags) -> None:
    if flags.spillover and not flags.covariates:
        raise InputError("--spillover repeats the covariates of earlier rows. Name them with --covariates.")
    for probes, names in _FLAGS_OF_PROBES.items():
        if flags.probe not in probes and (unused := flags.changed(names)):
            raise InputError(
                f"--probe {flags.probe} does not use --{unused[0]}. Leave it out, or use --probe {probes[0]}."
            )


def _check_table_paths(flags: ProbeFlags) -> tuple[Location | None, Location | None]:
    """Return the paths of `--predictions` and `--table`, having checked that they can be written."""
    predictions = table = None
    if flags.predictions:
        predictions = check_output(flags.predictions, "--predictions", SUFFIXES, overwrite=flags.overwrite)
    if flags.table:
        table = check_output(flags.table, "--table", SUFFIXES, overwrite=flags.overwrite)
    if predictions and table and os.path.realpath(predictions) == os.path.realpath(table):
        raise InputError(f"--predictions and --table both name {predictions}. Give each a file of its own.")
    return predictions, table


def _named(models: list[Probed], flags: ProbeFlags) -> tuple[list[Probed], dict[str, str]]:
    """Apply `--name` to the stores, by their paths or their present names. Also returns the names of other things."""
    paths = [model.views["train"].whole.name for model in models] if len(models) > 1 else []
    keys = [key for model, path in zip(models, paths, strict=False) for key in (path, model.name)]
    names = parse_names(flags.name, list(dict.fromkeys([*as_list(flags.target), *flags.control, *keys])))
    for number, (model, path) in enumerate(zip(models, paths, strict=False)):
        models[number] = model._replace(name=names.get(path) or names.get(model.name) or model.name)
    if len({model.name for model in models}) < len(models):
        raise InputError("--name gives two stores the same name. Give each its own.")
    return models, {key: name for key, name in names.items() if key not in keys}


def _plan_studies(model: Probed, targets: list[str], flags: ProbeFlags) -> list[LabelStudy]:
    """Return a study for each target and seed."""
    if not targets:
        raise InputError(
            f"Name the column to predict with --target. There are: {', '.join(model.views['train'].row_columns)}."
        )
    featurizer = Featurizer(flags, flags.join)
    studies = []
    for target in targets:
        studies.append(LabelStudy(model, target, flags, featurizer))
        with log_filtered(lambda _: False):  # the other seeds would repeat the first one's warnings
            for seed in range(flags.seed + 1, flags.seed + flags.seeds):
                studies.append(LabelStudy(model, target, flags.but(seed=seed), featurizer))
    return studies
