"""`layertap.probe`."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from layertap.featurizing.examples import Examples, Exclude, excluded_labels, find_examples, settle_kind
from layertap.featurizing.pairs import Pairs
from layertap.outputs import check_output
from layertap.probing.controls import open_other_stores, parse_controls
from layertap.probing.predictions import SUFFIXES, save_predictions
from layertap.probing.representations import Reader
from layertap.probing.results import LayerStructure, Probe, Sizes, StructuralProbe
from layertap.probing.sentences import Trees, whole_sentences
from layertap.probing.splits import NAMES, make_splits, open_stores
from layertap.probing.study import Study
from layertap.probing.task import Task
from layertap.saving import Saver
from layertap.selection import Where
from layertap.spaces import Space
from layertap.store import Store
from layertap.training import torch_device
from layertap.view import View
from layertap.workers import Workers, workers
from layertap_engine.corpus.corpus import Inputs
from layertap_engine.corpus.paths import PathLike
from layertap_engine.errors import InputError
from layertap_engine.extras import require
from layertap_engine.options import (
    Combine,
    Join,
    Kind,
    Layers,
    ProbeName,
    Transform,
    check_choice,
    check_positive,
    check_seed,
)
from layertap_engine.taps import Sites

TRIALS, RANK = 10, 128
_CLASSIFIERS = ("linear", "mlp")

log = logging.getLogger("layertap")


@dataclass(frozen=True)
class _Setting:
    """What every kind of probe needs."""

    views: dict[str, View]
    reader: Reader
    spaces: list[Space]
    seed: int
    device: str
    workers: Callable[[str, int], AbstractContextManager[Workers]]


def probe(
    store: Store | PathLike | None = None,
    *,
    train: Store | PathLike | None = None,
    dev: Store | PathLike | None = None,
    test: Store | PathLike | None = None,
    target: str | None = None,
    exclude: Exclude = (),
    kind: Kind | None = None,
    pairs: Inputs | Sequence[Inputs] = (),
    join: Join = "concat",
    layers: Layers = "all",
    sites: Sites | None = None,
    combine: Combine | None = None,
    where: Where = (),
    transform: Transform | None = None,
    fit_on: Store | PathLike | None = None,
    probe: ProbeName = "linear",
    trials: int | None = None,
    rank: int | None = None,
    control: str | Iterable[str] = (),
    conditional: bool = False,
    mdl: bool = False,
    seed: int = 0,
    device: str = "auto",
    threads: int | None = None,
    output: PathLike | None = None,
    plot: PathLike | None = None,
    predictions: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Probe | StructuralProbe:
    """Train a probe on each layer, and test it. The keywords are the flags of `layertap probe`.

    Give one `store`, to be split by record, or `train` with `dev` and `test`. The result is a `Probe`, or with
    `probe="structural"` a `StructuralProbe`.
    """
    check_choice("probe", probe, ProbeName)
    check_positive("trials", trials)
    check_positive("rank", rank)
    if (store is None) == (train is None):
        raise InputError("Give one store, to be split by record, or else --train with --dev and --test.")
    controls, lists, exclude = parse_controls(control), _listed(pairs), excluded_labels(exclude)
    _refuse_unless(probe, ["mlp"], trials=trials)
    _refuse_unless(probe, ["structural"], rank=rank)
    _refuse_unless(probe, _CLASSIFIERS, join=join != "concat")
    _refuse_unless(probe, _CLASSIFIERS, target=target, exclude=exclude, kind=kind, pairs=lists)
    _refuse_unless(probe, _CLASSIFIERS, control=controls, conditional=conditional, mdl=mdl, predictions=predictions)
    saver = Saver(output, plot, overwrite=overwrite)
    predictions = predictions and check_output(predictions, "--predictions", SUFFIXES, overwrite=overwrite)

    views = open_stores([train if store is None else store, dev, test], where)
    reader, device = Reader(combine, join, transform, fit_on), _choose_device(device, probe)
    start = partial(workers, threads=threads, torch=probe != "linear" or device != "cpu", quiet=quiet)
    setting = _Setting(
        views, reader, reader.spaces(list(views.values()), sites, layers), check_seed(seed), device, start
    )
    result: Probe | StructuralProbe
    if probe == "structural":
        result = _probe_trees(setting, rank or RANK)
    elif not target:
        raise InputError(
            f"Name the column to predict with --target. There are: {', '.join(views['train'].row_columns)}."
        )
    else:
        kind = settle_kind(kind, target, has_pairs=bool(lists))
        trials = (trials or TRIALS) if probe == "mlp" else None
        result, save = _probe_labels(setting, target, kind, lists, exclude, controls, trials, conditional, mdl)
    saver.save(result)
    if predictions:
        save(Path(predictions))
    return result


def _probe_labels(
    setting: _Setting,
    target: str,
    kind: Kind,
    pairs: Sequence[Inputs],
    exclude: Exclude,
    controls: Sequence[str],
    trials: int | None,
    conditional: bool,
    mdl: bool,
) -> tuple[Probe, Callable[[Path], None]]:
    """The result, and what saves its predictions."""
    views, lists = _pairs_by_split(pairs, setting.views)
    stores = {name: open_other_stores(name, views) for name in controls if name.startswith("store:")}
    examples = {}
    for split, view in views.items():
        valid = np.all([view.whole.valid, *(other.views[split].valid for other in stores.values())], axis=0)
        examples[split] = find_examples(view, kind, target, lists.get(split), exclude, valid)
    _warn_of_idle_exclusions(examples, exclude, target)
    task = Task(make_splits(views, examples, setting.seed), target)
    study = Study(task, setting.reader, setting.spaces, setting.seed)
    study.add_layers(mdl=mdl)
    if conditional:
        study.add_conditional()
    for name in controls:
        study.add_control(name, stores.get(name))

    sizes, total = Sizes(*map(len, task.labels)), sum((trials or 1) + fit.mdl for fit in study.fits.values())
    probes = (
        f"{len(study.fits) * trials} MLPs" if trials else f"{len(study.fits)} linear probe{'s' * (len(study.fits) > 1)}"
    )
    with setting.workers(f"Training {probes} on {sizes.train:,} examples ({setting.device})", total) as pool:
        outcomes = study.run(pool, trials, setting.device)
    result = Probe(
        model=views["train"].model.name,
        stores={split: view.name for split, view in views.items()},
        target=target,
        exclude=tuple(excluded_labels(exclude)),
        kind=kind,
        join=setting.reader.join,
        probe="mlp" if trials else "linear",
        trials=trials,
        seed=setting.seed,
        examples=sizes,
        classes=len(task.classes),
        unseen=len(task.unseen),
        majority=float(np.mean(task.labels[2] == np.bincount(task.labels[0]).argmax())),
        h_t=study.h_t,
        h_t_given_word=study.h_t_given_word,
        layers=tuple(study.summarise(space, outcomes) for space in setting.spaces),
    )
    return result, partial(
        save_predictions, task=task, scores={space: outcomes[space.name].scores for space in setting.spaces}
    )


def _probe_trees(setting: _Setting, rank: int) -> StructuralProbe:
    from layertap.probing.structural import fit_structure

    views, seed = setting.views, setting.seed
    splits = make_splits(views, {name: whole_sentences(view) for name, view in views.items()}, seed)
    trees = [Trees.of(split) for split in splits]

    def job(space: Space) -> LayerStructure:
        rows = [split.examples.rows for split in splits]
        vectors = setting.reader.vectors([split.view for split in splits], rows, space.site, space.layers)
        fitted = fit_structure(
            space.layer, vectors, trees, rank, seed, setting.device, pool.ticker(f"layer {space.name}")
        )
        return replace(fitted, site=space.site)

    heading = f"Training structural probes on {len(trees[0]):,} sentences ({setting.device})"
    with setting.workers(heading, len(setting.spaces)) as pool:
        layers = pool.run([partial(job, space) for space in setting.spaces])
    recovered, arcs, _ = trees[2].score(trees[2].chain())
    chain = float(recovered.sum() / max(1, arcs.sum()))
    return StructuralProbe(views["train"].model.name, rank, seed, Sizes(*map(len, trees)), chain, tuple(layers))


def _choose_device(device: str, probe: ProbeName) -> str:
    """A linear probe is too small to gain from a GPU, so it goes there only when sent."""
    if probe != "linear":
        require("torch", f"--probe {probe} trains a network")
    return "cpu" if (device, probe) == ("auto", "linear") else torch_device(device)


def _refuse_unless(probe: ProbeName, users: Sequence[str], **flags: object) -> None:
    for flag, value in flags.items():
        if value and probe not in users:
            raise InputError(f"--probe {probe} does not use --{flag}. Leave it out, or use --probe {users[0]}.")


def _listed(pairs: Any) -> list[Inputs]:
    """A list of dictionaries is one table, and any other list holds a table or a file for each store."""
    several = isinstance(pairs, list | tuple) and not any(isinstance(one, Mapping) for one in pairs)
    return list(pairs) if several else [] if pairs is None else [pairs]


def _pairs_by_split(pairs: Sequence[Inputs], views: dict[str, View]) -> tuple[dict[str, View], dict[str, Pairs]]:
    """A split that the pairs name, and that has no store, reads the training store."""
    if len(pairs) not in (0, 1, len(views)):
        raise InputError(
            f"There are {len(views)} stores and {len(pairs)} --pairs. Give one for each: {', '.join(views)}."
        )
    tables = list(map(Pairs.read, pairs))
    if len(tables) == 1 and (len(views) > 1 or tables[0].splits):
        views = {name: views.get(name, views["train"]) for name in NAMES if name in views or name in tables[0].splits}
        return views, {split: tables[0].of_split(split) for split in views}
    return views, dict(zip(views, tables, strict=False))


def _warn_of_idle_exclusions(examples: Mapping[str, Examples], exclude: Exclude, target: str) -> None:
    met = {label for own in examples.values() for label in own.excluded}
    if idle := [label for label in excluded_labels(exclude) if label not in met]:
        log.warning(
            "No %s is %s, so that --exclude does nothing. Repeat the flag for several.", target, ", ".join(idle)
        )
