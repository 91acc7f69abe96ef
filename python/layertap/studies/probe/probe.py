"""`layertap.probe`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from layertap.analysis.probing.fits import probe_device, train_fits
from layertap.analysis.saving import Saver
from layertap.analysis.splits import open_stores
from layertap.features.examples import excluded_labels
from layertap.output.files import check_output
from layertap.stores.store import Store
from layertap.views.choices import Combine, Exclude, Join, Kind, Transform
from layertap_engine.config.choices import Inputs, PathLike, Where
from layertap_engine.config.declare import takes
from layertap_engine.config.layers import Layers
from layertap_engine.config.taps import Sites
from layertap_engine.system.errors import InputError
from layertap_engine.system.extras import require
from .controls import parse_controls
from .flags import ProbeFlags, ProbeName
from .labels import LabelStudy
from .predictions import SUFFIXES, save_predictions
from .results import Probe, StructuralProbe
from .sheet import probe_sheet, structure_sheet

_ONLY_FOR = {
    ("mlp",): ["trials"],
    ("structural",): ["rank"],
    ("linear", "mlp"): ["join", "target", "exclude", "kind", "pairs", "control", "conditional", "mdl", "predictions"],
}


@takes(ProbeFlags)
def probe(
    store: Store | PathLike | None = None,
    *,
    train: Store | PathLike | None = ProbeFlags.train,
    dev: Store | PathLike | None = ProbeFlags.dev,
    test: Store | PathLike | None = ProbeFlags.test,
    target: str | None = ProbeFlags.target,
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
    device: str = ProbeFlags.device,
    threads: int | None = ProbeFlags.threads,
    output: PathLike | None = ProbeFlags.output,
    plot: PathLike | None = ProbeFlags.plot,
    predictions: PathLike | None = ProbeFlags.predictions,
    overwrite: bool = ProbeFlags.overwrite,
    quiet: bool = ProbeFlags.quiet,
) -> Probe | StructuralProbe:
    """Train a probe on each layer, and test it.

    Give one `store`, to be split by record, or `train` with `dev` and `test`. The result is a `Probe`, or with
    `probe="structural"` a `StructuralProbe`.
    """
    flags = ProbeFlags.of(locals())
    if (store is None) == (train is None):
        raise InputError("Give one store, to be split by record, or else --train with --dev and --test.")
    flags = flags.but(control=parse_controls(control), pairs=_listed(pairs), exclude=excluded_labels(exclude))
    for users, names in _ONLY_FOR.items():
        if probe not in users and (unused := flags.changed(names)):
            raise InputError(f"--probe {probe} does not use --{unused[0]}. Leave it out, or use --probe {users[0]}.")
    saver = Saver(flags)
    path = check_output(predictions, "--predictions", SUFFIXES, overwrite=overwrite) if predictions else None
    views = open_stores([train if store is None else store, dev, test], where)
    if probe != "linear":
        require("torch", f"--probe {probe} trains a network")
    flags = flags.but(device=probe_device(device, linear=probe == "linear"))
    if probe == "structural":
        from .structural import probe_trees

        return saver.save(probe_trees(views, flags), structure_sheet)
    if not target:
        raise InputError(
            f"Name the column to predict with --target. There are: {', '.join(views['train'].row_columns)}."
        )
    study = LabelStudy(views, target, flags)
    outcomes = train_fits(study.fits, study.task, flags, flags.device, study.trials)
    result = saver.save(study.summarise(outcomes), probe_sheet)
    if path:
        save_predictions(path, study.task, {space: outcomes[space.name].scores for space in study.spaces})
    return result


def _listed(pairs: Any) -> list[Inputs]:
    """A list of dictionaries is one table, and any other list holds a table or a file for each store."""
    several = isinstance(pairs, list | tuple) and not any(isinstance(one, Mapping) for one in pairs)
    return list(pairs) if several else [] if pairs is None else [pairs]
