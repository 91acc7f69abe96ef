"""`layertap.probe`."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from layertap.analysis.probing.featurizer import Featurizer
from layertap.analysis.probing.fits import Run, probe_device, train_fits
from layertap.analysis.saving import Saver
from layertap.analysis.splits import open_stores, split_by_column
from layertap.features.examples import excluded_labels
from layertap.output.files import check_output
from layertap.stores.store import Store
from layertap.views.choices import Combine, Exclude, Join, Kind, Transform
from layertap_engine.config.choices import Inputs, PathLike, Where, as_list
from layertap_engine.config.declare import takes
from layertap_engine.config.layers import Layers
from layertap_engine.config.taps import Sites
from layertap_engine.system.errors import InputError, log
from layertap_engine.system.extras import require
from .controls import parse_controls
from .flags import ProbeFlags, ProbeName, TaskName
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
def probe(
    store: Store | PathLike | None = None,
    *,
    train: Store | PathLike | None = ProbeFlags.train,
    dev: Store | PathLike | None = ProbeFlags.dev,
    test: Store | PathLike | None = ProbeFlags.test,
    split_by: str | None = ProbeFlags.split_by,
    folds: int | None = ProbeFlags.folds,
    target: str | Iterable[str] | None = ProbeFlags.target,
    task: TaskName = ProbeFlags.task,
    exclude: Exclude = ProbeFlags.exclude,
    kind: Kind | None = ProbeFlags.kind,
    pairs: Inputs | Sequence[Inputs] = ProbeFlags.pairs,
    join: Join = ProbeFlags.join,
    layers: Layers = ProbeFlags.layers,
    sites: Sites | None = ProbeFlags.sites,
    combine: Combine | None = ProbeFlags.combine,
    where: Where = ProbeFlags.where,
    transform: Transform | None = ProbeFlags.transform,
    fit_on: Store | PathLike | None = ProbeFlags.fit_on,
    probe: ProbeName = ProbeFlags.probe,
    trials: int | None = ProbeFlags.trials,
    rank: int | None = ProbeFlags.rank,
    control: str | Iterable[str] = ProbeFlags.control,
    conditional: bool = ProbeFlags.conditional,
    mdl: bool = ProbeFlags.mdl,
    seed: int = ProbeFlags.seed,
    seeds: int = ProbeFlags.seeds,
    device: str = ProbeFlags.device,
    threads: int | None = ProbeFlags.threads,
    output: PathLike | None = ProbeFlags.output,
    plot: PathLike | None = ProbeFlags.plot,
    predictions: PathLike | None = ProbeFlags.predictions,
    table: PathLike | None = ProbeFlags.table,
    name: str | Iterable[str] = ProbeFlags.name,
    overwrite: bool = ProbeFlags.overwrite,
    quiet: bool = ProbeFlags.quiet,
) -> Probe | Regression | Probes | StructuralProbe:
    """Train a probe on each layer, and test it.

    Give one `store`, to be split by record, or `train` with `dev` and `test`. The result is a `Probe`, a `Regression`
    for measurements, `Probes` for several targets or seeds, or with `probe="structural"` a `StructuralProbe`.
    """
    flags = ProbeFlags.of(locals())
    if (store is None) == (train is None):
        raise InputError("Give one store, to be split by record, or else --train with --dev and --test.")
    if not all(isinstance(one, str) for one in ([] if target is None else as_list(target))) or hasattr(target, "shape"):
        raise InputError(
            'The target names a column. To probe for an array, give store.with_labels(y=array) and target="y".'
        )
    targets = [] if target is None else list(dict.fromkeys(filter(None, as_list(target))))
    flags = flags.but(
        target=targets, control=parse_controls(control), pairs=_listed(pairs), exclude=excluded_labels(exclude)
    )
    for users, own_flags in _ONLY_FOR.items():
        if probe not in users and (unused := flags.changed(own_flags)):
            raise InputError(f"--probe {probe} does not use --{unused[0]}. Leave it out, or use --probe {users[0]}.")
    if predictions and len(targets) * flags.seeds > 1:
        raise InputError("--predictions holds those of one target and one seed. Leave it out, or run them one by one.")
    saver, names = Saver(flags), parse_names(flags.name, [*targets, *flags.control])
    path = check_output(predictions, "--predictions", SUFFIXES, overwrite=overwrite) if predictions else None
    table_path = check_output(table, "--table", SUFFIXES, overwrite=overwrite) if table else None
    if path and table_path and os.path.realpath(path) == os.path.realpath(table_path):
        raise InputError(f"--predictions and --table both name {path}. Give each a file of its own.")
    views = open_stores([train if store is None else store, dev, test], where)
    views = split_by_column(views, flags.split_by) if flags.split_by else views
    if probe != "linear":
        require("torch", f"--probe {probe} trains a network")
    flags = flags.but(device=probe_device(device, linear=probe == "linear"))
    if probe == "structural":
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
