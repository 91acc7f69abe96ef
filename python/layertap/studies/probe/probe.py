"""`layertap.probe`: check the flags, open the stores, train the probes, and save the result."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from layertap.analysis.probing.inputs import Featurizer
from layertap.analysis.probing.train import probe_device, train_probes
from layertap.analysis.saving import Saver
from layertap.analysis.splits import open_stores, split_by_column
from layertap.features.examples import excluded_labels
from layertap.flags.studies import TRIALS, ProbeFlags
from layertap.output.files import check_output
from layertap.views.view import View
from layertap_engine.config.choices import Inputs, as_list
from layertap_engine.config.declare import takes
from layertap_engine.storage.locations import Location
from layertap_engine.system.errors import InputError, log, require
from .controls import parse_controls
from .directions import check_directions, save_directions
from .labels import LabelStudy, over_seeds
from .results import Probe, Probes, Regression, StructuralProbe
from .sheet import parse_names
from .tables import SUFFIXES, save_predictions, save_scores

_FLAGS_OF_PROBES = {
    ("linear",): ["directions", "direction"],
    ("mlp",): ["trials"],
    ("structural",): ["rank"],
    ("linear", "mlp"): [
        "target",
        "task",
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

    Give one `store`, to be split by record, or `train` with `dev` and `test`. The result is a `Probe`, a `Regression`
    for measurements, `Probes` for several targets or seeds, or with `probe="structural"` a `StructuralProbe`.
    """
    if (flags.store is None) == (flags.train is None):
        raise InputError("Give one store, to be split by record, or else --train with --dev and --test.")
    targets = _parse_targets(flags.target)
    flags = flags.but(
        target=targets,
        control=parse_controls(flags.control),
        pairs=_pair_tables(flags.pairs),
        exclude=excluded_labels(flags.exclude),
    )
    _refuse_unused_flags(flags)
    if flags.predictions and len(targets) * flags.seeds > 1:
        raise InputError("--predictions holds those of one target and one seed. Leave it out, or run them one by one.")
    saver = Saver(flags)
    names = parse_names(flags.name, [*targets, *flags.control])
    predictions_path, table_path = _check_table_paths(flags)

    views = _open_splits(flags)
    if flags.probe != "linear":
        require("torch", f"--probe {flags.probe} trains a network")
    flags = flags.but(device=probe_device(flags.device, linear=flags.probe == "linear"))
    if flags.probe == "structural":
        from .structural import probe_trees

        return saver.save(probe_trees(views, flags))

    trials = (flags.trials or TRIALS) if flags.probe == "mlp" else None
    studies = _plan_studies(views, targets, flags)
    directions_path = check_directions(flags, studies)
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


def _open_splits(flags: ProbeFlags) -> dict[str, View]:
    """Return a view for each split that the user gave. A single store counts as the training split."""
    train = flags.train if flags.store is None else flags.store
    views = open_stores([train, flags.dev, flags.test], flags.where)
    return split_by_column(views, flags.split_by) if flags.split_by else views


def _plan_studies(views: dict[str, View], targets: list[str], flags: ProbeFlags) -> list[LabelStudy]:
    """Return a study for each target and seed."""
    if not targets:
        raise InputError(
            f"Name the column to predict with --target. There are: {', '.join(views['train'].row_columns)}."
        )
    featurizer = Featurizer(flags, flags.join)
    studies = []
    for target in targets:
        studies.append(LabelStudy(views, target, flags, featurizer))
        with _log_silenced():  # the other seeds would repeat the first one's warnings
            for seed in range(flags.seed + 1, flags.seed + flags.seeds):
                studies.append(LabelStudy(views, target, flags.but(seed=seed), featurizer))
    return studies


@contextmanager
def _log_silenced() -> Iterator[None]:
    def drop(record: object) -> bool:
        return False

    log.addFilter(drop)
    try:
        yield
    finally:
        log.removeFilter(drop)
