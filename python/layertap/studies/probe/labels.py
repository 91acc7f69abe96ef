"""Probe for a label: which classifiers to train, and their scores beside each other."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from layertap.analysis.probing.bits import conditional_entropy, interval
from layertap.analysis.probing.featurizer import Featurizer
from layertap.analysis.probing.fits import Fit, Outcome
from layertap.analysis.probing.inputs import ProbeInputs, Vectors
from layertap.analysis.probing.task import ProbeTask
from layertap.analysis.spaces import Space
from layertap.analysis.splits import SPLITS, make_splits
from layertap.features.examples import Examples, excluded_labels, find_examples, settle_kind
from layertap.features.pairs import Pairs
from layertap.views.choices import Exclude
from layertap.views.view import View
from layertap_engine.config.taps import Site
from layertap_engine.system.errors import InputError, log
from .controls import OtherStores, open_other_stores, static_inputs
from .flags import TRIALS, ProbeFlags
from .results import Conditional, Control, LayerProbe, Probe

_BASELINE = "0"


class LabelStudy:
    def __init__(self, views: dict[str, View], target: str, flags: ProbeFlags) -> None:
        self._flags, self._featurizer = flags, Featurizer(flags, flags.join)
        self.spaces = self._featurizer.spaces(list(views.values()))
        self.trials = (flags.trials or TRIALS) if flags.probe == "mlp" else None
        self._kind = settle_kind(flags.kind, target, has_pairs=bool(flags.pairs))
        self._views, pairs = _pairs_by_split(flags.pairs, views)
        stores = {name: open_other_stores(name, self._views) for name in flags.control if name.startswith("store:")}
        examples = {}
        for split, view in self._views.items():
            valid = np.all([view.whole.valid, *(other.views[split].valid for other in stores.values())], axis=0)
            examples[split] = find_examples(view, self._kind, target, pairs.get(split), flags.exclude, valid)
        _warn_of_idle_exclusions(examples, flags.exclude, target)
        self.task = task = ProbeTask(make_splits(self._views, examples, flags.seed), target)

        self.fits: dict[Hashable, Fit] = {}
        """By key. A control that does not depend on the layer is trained once."""
        self._controls: dict[str, dict[str, Hashable]] = {space.name: {} for space in self.spaces}
        for space in self.spaces:
            inputs = partial(self._vectors, space.site, space.layers)
            self.fits[space.name] = Fit(f"layer {space.name}", inputs, task.labels, flags.mdl)
        if flags.conditional:
            self._add_conditional()
        for name in flags.control:
            self._add_control(name, stores.get(name))

    def summarise(self, outcomes: Mapping[Hashable, Outcome]) -> Probe:
        task, flags = self.task, self._flags
        return Probe(
            model=self._views["train"].model.name,
            stores={split: view.name for split, view in self._views.items()},
            target=task.target,
            exclude=tuple(excluded_labels(flags.exclude)),
            kind=self._kind,
            join=flags.join,
            probe=flags.probe,
            trials=self.trials,
            seed=flags.seed,
            examples=task.sizes,
            classes=len(task.classes),
            unseen=len(task.unseen),
            majority=task.majority,
            h_t=task.h_t,
            h_t_given_word=conditional_entropy(np.concatenate(task.labels), np.concatenate(task.text_numbers)[:, 0]),
            layers=tuple(self._summarise_layer(space, outcomes) for space in self.spaces),
        )

    def _add_control(self, control: str, stores: OtherStores | None) -> None:
        task, flags = self.task, self._flags
        static = static_inputs(control, task, flags.join) if control.startswith("vectors:") else None
        labels = task.control_labels(flags.seed) if control == "task" else task.labels
        for space in self.spaces:
            inputs: Callable[[], Sequence[ProbeInputs]] = partial(list, static) if static else task.words
            same, place = (space.site, space.layers), None
            if stores:
                splits = [replace(split, view=stores.views[split.origin]) for split in task.splits]
                place = stores.place_for(space)
                inputs = partial(Featurizer(flags.but(fit_on=None), flags.join).vectors, splits, *place)
            elif control == "task":
                inputs, place = partial(self._vectors, *same), same
            self._controls[space.name][control] = control, place
            self.fits[control, place] = Fit(control + f", layer {space.name}" * (place == same), inputs, labels)

    def _add_conditional(self) -> None:
        for view in self._views.values():
            view.at("layer").resolve(0)
        self.fits.setdefault(_BASELINE, Fit("layer 0", partial(self._vectors, "layer", (0,)), self.task.labels))
        for space in self.spaces:
            if (name := space.name) != _BASELINE:
                self.fits["both", name] = Fit(f"layers {name} and 0", partial(self._both, space), self.task.labels)

    def _summarise_layer(self, space: Space, outcomes: Mapping[Hashable, Outcome]) -> LayerProbe:
        spread = partial(interval, records=self.task.splits[2].examples.records, seed=self._flags.seed)
        probe = outcomes[space.name]
        bits, accuracy = float(probe.scores.bits.mean()), float(probe.scores.correct.mean())
        controls = []
        for name, key in self._controls[space.name].items():
            scores = outcomes[key].scores
            control_bits, right = float(scores.bits.mean()), float(scores.correct.mean())
            selectivity, gains = accuracy - right if name == "task" else None, scores.bits - probe.scores.bits
            controls.append(Control(name, right, control_bits, control_bits - bits, spread(gains), selectivity))
        conditional = None
        if both := outcomes.get(("both", space.name)):
            before, after = outcomes[_BASELINE].scores.bits, both.scores.bits
            gains = before - after
            conditional = Conditional(float(before.mean()), float(after.mean()), float(gains.mean()), spread(gains))
        low, high = spread(probe.scores.bits)
        return LayerProbe(
            layer=space.layer,
            site=space.site,
            accuracy=accuracy,
            accuracy_interval=spread(probe.scores.correct),
            h_t_given_r=bits,
            h_t_given_r_interval=(low, high),
            mi=self.task.h_t - bits,
            mi_interval=(self.task.h_t - high, self.task.h_t - low),
            dev_loss=probe.dev_loss,
            settings=probe.settings,
            controls=tuple(controls),
            conditional=conditional,
            mdl=probe.mdl,
        )

    def _vectors(self, site: Site, layers: Sequence[int]) -> list[Vectors]:
        return self._featurizer.vectors(self.task.splits, site, layers)

    def _both(self, space: Space) -> list[Vectors]:
        pairs = zip(self._vectors(space.site, space.layers), self._vectors("layer", (0,)), strict=True)
        return [Vectors(layer.readers + baseline.readers, layer.rows) for layer, baseline in pairs]


def _pairs_by_split(pairs: Sequence[Any], views: dict[str, View]) -> tuple[dict[str, View], dict[str, Pairs]]:
    """A split that the pairs name, and that has no store, reads the training store."""
    if len(pairs) not in (0, 1, len(views)):
        raise InputError(
            f"There are {len(views)} stores and {len(pairs)} --pairs. Give one for each: {', '.join(views)}."
        )
    tables = list(map(Pairs.read, pairs))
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
