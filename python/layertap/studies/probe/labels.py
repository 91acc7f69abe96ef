"""Probe for one target under one seed: its examples, and which probes to train."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from layertap.analysis.folds import Round, make_design
from layertap.analysis.probing.featurizer import Featurizer
from layertap.analysis.probing.fits import Fit
from layertap.analysis.probing.inputs import ProbeInputs, Vectors
from layertap.analysis.probing.task import RegressionTask, task_for
from layertap.analysis.spaces import Space
from layertap.analysis.splits import SPLITS
from layertap.features.examples import Examples, excluded_labels, find_examples, settle_kind
from layertap.features.pairs import Pairs
from layertap.flags.studies import TRIALS, ProbeFlags
from layertap.views.choices import Exclude
from layertap.views.view import View
from layertap_engine.system.errors import InputError, log
from .controls import OtherStores, open_other_stores, static_inputs

BASELINE = "0"


class LabelStudy:
    def __init__(self, views: dict[str, View], target: str, flags: ProbeFlags, featurizer: Featurizer) -> None:
        self.flags, self._featurizer = flags, featurizer
        self.spaces = self._featurizer.spaces(list(views.values()))
        self.trials = (flags.trials or TRIALS) if flags.probe == "mlp" else None
        self.kind = settle_kind(flags.kind, target, has_pairs=bool(flags.pairs))
        self.views, pairs = _pairs_by_split(flags.pairs, views, divided=bool(flags.split_by))
        stores = {name: open_other_stores(name, self.views) for name in flags.control if name.startswith("store:")}
        examples = {}
        for split, view in self.views.items():
            valid = np.all([view.whole.valid, *(other.views[split].valid for other in stores.values())], axis=0)
            examples[split] = find_examples(view, self.kind, target, pairs.get(split), flags.exclude, valid)
        _warn_of_idle_exclusions(examples, flags.exclude, target)
        self.task = task = task_for(make_design(self.views, examples, flags.seed, flags.folds), target, flags.task)

        if isinstance(task, RegressionTask) and (unfit := flags.changed(["probe", "mdl"])):
            raise InputError(
                f"{target} is regressed by ridge, which has no --{unfit[0]}. Leave it out, or give --task classify."
            )

        self.fits: dict[Hashable, Fit] = {}
        """By key. A control that does not depend on the layer is trained once."""
        self.controls: dict[str, dict[str, Hashable]] = {space.name: {} for space in self.spaces}
        for space in self.spaces:
            inputs = partial(featurizer.vectors, space.site, space.layers)
            self.fits[space.name] = Fit(f"layer {space.name}", inputs, task.labels, flags.mdl)
        if flags.conditional:
            self._add_conditional()
        for name in flags.control:
            self._add_control(name, stores.get(name))

    def _add_control(self, control: str, stores: OtherStores | None) -> None:
        task, flags = self.task, self.flags
        static = static_inputs(control, task, flags.join) if control.startswith("vectors:") else None
        labels = task.control_labels(flags.seed) if control == "task" else task.labels
        for space in self.spaces:
            inputs: Callable[[Round], Sequence[ProbeInputs]] = static or task.words
            same, place = (space.site, space.layers), None
            if stores:
                place = stores.place_for(space)
                inputs = partial(stores.vectors, Featurizer(flags.but(fit_on=None), flags.join), *place)
            elif control == "task":
                inputs, place = partial(self._featurizer.vectors, *same), same
            self.controls[space.name][control] = control, place
            self.fits[control, place] = Fit(control + f", layer {space.name}" * (place == same), inputs, labels)

    def _add_conditional(self) -> None:
        for view in self.views.values():
            view.at("layer").resolve(0)
        self.fits.setdefault(
            BASELINE, Fit("layer 0", partial(self._featurizer.vectors, "layer", (0,)), self.task.labels)
        )
        for space in self.spaces:
            if (name := space.name) != BASELINE:
                self.fits["both", name] = Fit(f"layers {name} and 0", partial(self._both, space), self.task.labels)

    def _both(self, space: Space, splits: Round) -> list[Vectors]:
        vectors = self._featurizer.vectors
        pairs = zip(vectors(space.site, space.layers, splits), vectors("layer", (0,), splits), strict=True)
        return [Vectors(layer.readers + baseline.readers, layer.rows) for layer, baseline in pairs]


def _pairs_by_split(
    pairs: Sequence[Any], views: dict[str, View], *, divided: bool
) -> tuple[dict[str, View], dict[str, Pairs]]:
    """A split that the pairs name, and that has no store, reads the training store."""
    if len(pairs) not in (0, 1, len(views)):
        raise InputError(
            f"There are {len(views)} stores and {len(pairs)} --pairs. Give one for each: {', '.join(views)}."
        )
    tables = list(map(Pairs.read, pairs))
    if len(tables) == 1 and divided:  # a pair then goes with its first row
        return views, dict.fromkeys(views, tables[0])
    if len(tables) == 1 and (len(views) > 1 or tables[0].splits):
        views = {name: views.get(name, views["train"]) for name in SPLITS if name in views or name in tables[0].splits}
        return views, {split: tables[0].of_split(split) for split in views}
    return views, dict(zip(views, tables, strict=False))


def _warn_of_idle_exclusions(examples: Mapping[str, Examples], exclude: Exclude, target: str) -> None:
    met = {label for split in examples.values() for label in split.excluded}
    if idle := [label for label in excluded_labels(exclude) if label not in met]:
        log.warning(
            "No %s is %s, so that --exclude does nothing. Repeat the flag for several.", target, ", ".join(idle)
        )
