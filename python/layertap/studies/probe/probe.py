"""`layertap.probe`."""

import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from layertap.analysis.probing.featurizer import Featurizer
from layertap.analysis.probing.fits import Run, probe_device, train_fits
from layertap.analysis.saving import Saver
from layertap.analysis.splits import open_stores, split_by_column
from layertap.features.examples import excluded_labels
from layertap.flags.studies import ProbeFlags
from layertap.output.files import check_output
from layertap_engine.config.choices import Inputs, as_list
from layertap_engine.config.declare import takes
from layertap_engine.system.errors import InputError, log
from layertap_engine.system.extras import require
from .controls import parse_controls
from .labels import LabelStudy
from .predictions import SUFFIXES, save_figures, save_predictions
from .results import Probe, Probes, Regression, StructuralProbe
from .sheet import parse_names, probe_sheet, structure_sheet
from .summary import over_seeds, summarise

_ONLY_FOR = {
    ("mlp",): ["trials"],
    ("structural",): ["rank"],
    ("linear", "mlp"): [
        *("target", "task", "exclude", "kind", "pairs", "join", "control", "conditional", "mdl"),
        *("seeds", "predictions", "table", "name"),
    ],
}


@takes(ProbeFlags)
def probe(flags: ProbeFlags) -> Probe | Regression | Probes | StructuralProbe:
    """Train a probe on each layer, and test it.

    Give one `store`, to be split by record, or `train` with `dev` and `test`. The result is a `Probe`, a `Regression`
    for measurements, `Probes` for several targets or seeds, or with `probe="structural"` a `StructuralProbe`.
    """
    if (flags.store is None) == (flags.train is None):
        raise InputError("Give one store, to be split by record, or else --train with --dev and --test.")
    if not all(isinstance(one, str) for one in ([] if flags.target is None else as_list(flags.target))) or hasattr(
        flags.target, "shape"
    ):
        raise InputError(
            'The target names a column. To probe for an array, give store.with_labels(y=array) and target="y".'
        )
    targets = [] if flags.target is None else list(dict.fromkeys(filter(None, as_list(flags.target))))
    flags = flags.but(
        target=targets,
        control=parse_controls(flags.control),
        pairs=_listed(flags.pairs),
        exclude=excluded_labels(flags.exclude),
    )
    for users, own_flags in _ONLY_FOR.items():
        if flags.probe not in users and (unused := flags.changed(own_flags)):
            raise InputError(
                f"--probe {flags.probe} does not use --{unused[0]}. Leave it out, or use --probe {users[0]}."
            )
    if flags.predictions and len(targets) * flags.seeds > 1:
        raise InputError("--predictions holds those of one target and one seed. Leave it out, or run them one by one.")
    saver, names = Saver(flags), parse_names(flags.name, [*targets, *flags.control])
    path = (
        check_output(flags.predictions, "--predictions", SUFFIXES, overwrite=flags.overwrite)
        if flags.predictions
        else None
    )
    table_path = check_output(flags.table, "--table", SUFFIXES, overwrite=flags.overwrite) if flags.table else None
    if path and table_path and os.path.realpath(path) == os.path.realpath(table_path):
        raise InputError(f"--predictions and --table both name {path}. Give each a file of its own.")
    views = open_stores([flags.train if flags.store is None else flags.store, flags.dev, flags.test], flags.where)
    views = split_by_column(views, flags.split_by) if flags.split_by else views
    if flags.probe != "linear":
        require("torch", f"--probe {flags.probe} trains a network")
    flags = flags.but(device=probe_device(flags.device, linear=flags.probe == "linear"))
    if flags.probe == "structural":
        from .structural import probe_trees

        return saver.save(probe_trees(views, flags), structure_sheet)
    if not targets:
        raise InputError(
            f"Name the column to predict with --target. There are: {', '.join(views['train'].row_columns)}."
        )
    featurizer, studies = Featurizer(flags, flags.join), []
    for column, number in itertools.product(targets, range(flags.seeds)):
        with _silenced(bool(number)):  # each seed would say the same
            studies.append(LabelStudy(views, column, flags.but(seed=flags.seed + number), featurizer))
    outcomes = train_fits(
        [Run(one.fits, one.task, one.flags.seed) for one in studies], flags, flags.device, studies[0].trials
    )
    runs = [summarise(study, own, names) for study, own in zip(studies, outcomes, strict=True)]
    result = saver.save(runs[0] if len(runs) == 1 else over_seeds(runs), probe_sheet)
    if table_path:
        save_figures(table_path, runs)
    if path:
        save_predictions(path, studies[0].task, {space: outcomes[0][space.name] for space in studies[0].spaces})
    return result


@contextmanager
def _silenced(silent: bool) -> Iterator[None]:
    def passes(record: object) -> bool:
        return not silent

    log.addFilter(passes)
    try:
        yield
    finally:
        log.removeFilter(passes)


def _listed(pairs: Any) -> list[Inputs]:
    """A list of dictionaries is one table, and any other list holds a table or a file for each store."""
    several = isinstance(pairs, list | tuple) and not any(isinstance(one, Mapping) for one in pairs)
    return list(pairs) if several else [] if pairs is None else [pairs]
