"""Probe for a label: find the examples, list the probes to train, and turn their outcomes into a result."""

import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from layertap.analysis.probing.inputs import Featurizer, VectorInputs
from layertap.analysis.probing.scores import (
    NOT_NEGATIVE,
    ZERO_TO_ONE,
    bootstrap_interval,
    conditional_entropy,
    self_information,
)
from layertap.analysis.probing.task import ClassificationProbeTask, RegressionProbeTask
from layertap.analysis.probing.train import ClassifierOutcome, MakeInputs, ProbeSpec
from layertap.analysis.spaces import Space
from layertap.analysis.splits import SPLITS, TrainDevTest, plan_splits
from layertap.features.examples import Examples, excluded_labels, find_examples, settle_kind
from layertap.features.pairs import Pairs
from layertap.flags.studies import ProbeFlags
from layertap.views.view import View
from layertap_engine.config.choices import as_list
from layertap_engine.system.errors import InputError, log
from .controls import ControlStores, open_control_stores, static_vector_inputs
from .regression import Numbers, RegressionScorer
from .results import (
    Conditional,
    Control,
    LayerProbe,
    Probe,
    Probes,
    Regression,
    Spread,
    measurements_of,
)
from .stores import Probed


class LabelStudy:
    """The probes for one target under one seed. Train all of its `probes`, and pass their outcomes to `result`."""

    def __init__(self, model: Probed, target: str, flags: ProbeFlags, featurizer: Featurizer) -> None:
        self._model, self._flags, views = model, flags, model.views
        self._featurizer = featurizer
        self._spaces = featurizer.spaces(list(views.values()))
        self._kind = settle_kind(flags.kind, target, has_pairs=bool(flags.pairs))
        self._views, pairs = _pairs_by_split(flags.pairs, views, is_split_by_column=bool(flags.split_by))
        self._control_stores = {
            control: open_control_stores(control, self._views)
            for control in flags.control
            if control.startswith("store:")
        }
        numbers = Numbers(self._views, target, flags, has_pairs=bool(pairs))
        self._target_names = numbers.target_names
        examples = numbers.complete(self._find_examples(None if self._target_names else target, pairs))
        plan = plan_splits(self._views, examples, flags.seed, flags.folds, flags.group_by, may_cut=True)
        self.task = numbers.task(plan)
        if isinstance(self.task, RegressionProbeTask) and (unused := flags.changed(["probe", "mdl"])):
            raise InputError(
                f"{target} is regressed by ridge, which has no --{unused[0]}. Leave it out, or give --task classify."
            )

        self.layer_probes = {
            space: self._spec(f"layer {space.name}", self._inputs_of(space), mdl=flags.mdl) for space in self._spaces
        }
        self._conditional_probes = self._plan_conditional() if flags.conditional else {}
        """For each space but layer 0: the probe on layer 0 alone, and the probe on both."""
        self._control_probes = {control: self._plan_control(control) for control in flags.control}
        """For each control: the probe that each space is compared with."""

    @property
    def probes(self) -> list[ProbeSpec]:
        """Every probe that is to be trained. One that serves several layers is listed once."""
        probes = list(self.layer_probes.values())
        probes += [probe for pair in self._conditional_probes.values() for probe in pair]
        probes += [probe for by_space in self._control_probes.values() for probe in by_space.values()]
        return list(dict.fromkeys(probes))

    def _find_examples(self, target: str | None, pairs: Mapping[str, Pairs]) -> dict[str, Examples]:
        """Return each split's examples. Their rows must have tokens in all the stores that are compared."""
        exclude = self._flags.exclude
        examples = {}
        for split, view in self._views.items():
            stores = [view.whole, *(control.views[split] for control in self._control_stores.values())]
            valid = np.all([store.valid for store in stores], axis=0)
            if self._model.shared_rows is not None:
                valid &= self._model.shared_rows
            examples[split] = find_examples(view, self._kind, target, pairs.get(split), exclude, valid)
        found = {label for split in examples.values() for label in split.excluded}
        if absent := [label for label in excluded_labels(exclude) if label not in found]:
            log.warning(
                "No %s is %s, so that --exclude does nothing. Repeat the flag for several.", target, ", ".join(absent)
            )
        return examples

    def _spec(self, title: str, make_inputs: MakeInputs, *, mdl: bool = False) -> ProbeSpec:
        return ProbeSpec(title, self.task, make_inputs, self.task.labels, self._flags.seed, mdl)

    def _inputs_of(self, space: Space) -> MakeInputs:
        return partial(self._featurizer.vectors, space.site, space.layers)

    def _plan_conditional(self) -> dict[Space, tuple[ProbeSpec, ProbeSpec]]:
        for view in self._views.values():
            view.at("layer").resolve(0)  # raises if the store lacks layer 0
        layer_0_inputs = partial(self._featurizer.vectors, "layer", (0,))

        def both_inputs(space: Space, splits: TrainDevTest) -> list[VectorInputs]:
            by_split = zip(
                self._featurizer.vectors(space.site, space.layers, splits), layer_0_inputs(splits), strict=True
            )
            return [VectorInputs(layer.readers + layer_0.readers, layer.rows) for layer, layer_0 in by_split]

        by_name = {space.name: probe for space, probe in self.layer_probes.items()}
        baseline = by_name.get("0") or self._spec("layer 0", layer_0_inputs)
        return {
            space: (baseline, self._spec(f"layers {space.name} and 0", partial(both_inputs, space)))
            for space in self._spaces
            if space.name != "0"
        }

    def _plan_control(self, control: str) -> dict[Space, ProbeSpec]:
        """Return the control's probe for each space. A control that does not depend on the layer is trained once."""
        if control == "task":
            seed = self._flags.seed
            labels = self.task.control_labels(seed)
            return {
                space: ProbeSpec(f"task, layer {space.name}", self.task, self._inputs_of(space), labels, seed)
                for space in self._spaces
            }
        if control in self._control_stores:
            return self._plan_store_control(control, self._control_stores[control])
        if control == "identity":
            probe = self._spec(control, self.task.word_inputs)
        else:
            probe = self._spec(control, static_vector_inputs(control, self.task, self._flags.join))
        return dict.fromkeys(self._spaces, probe)

    def _plan_store_control(self, control: str, stores: ControlStores) -> dict[Space, ProbeSpec]:
        # --fit-on names a store of the probed model, so the control's transform is fitted on its own training split.
        featurizer = Featurizer(self._flags.but(fit_on=None), self._flags.join)
        by_layers, by_space = {}, {}
        for space in self._spaces:
            site, layers = stores.layers_for(space)
            if (site, layers) not in by_layers:
                title = control if stores.fixed_layers else f"{control}, layer {space.name}"
                by_layers[site, layers] = self._spec(title, partial(stores.vectors, featurizer, site, layers))
            by_space[space] = by_layers[site, layers]
        return by_space

    def result(
        self, outcomes: Mapping[ProbeSpec, Any], trials: int | None, names: dict[str, str]
    ) -> Probe | Regression:
        """Score the study's probes. The result also records the number of `trials`, and the `names` for charts."""
        task, flags, train = self.task, self._flags, self._views["train"]
        common: dict[str, Any] = {
            "model": train.model.name,
            "unit": train.options.unit,
            "stores": {split: view.name for split, view in self._views.items()},
            "target": task.target,
            "exclude": tuple(excluded_labels(flags.exclude)),
            "kind": self._kind,
            "join": flags.join,
            "seed": flags.seed,
            "examples": task.sizes,
            "held_out": self._describe_held_out(),
            "series": self._model.name or "probe",
            "depth": train.model.depth,
            "folds": len(task.plan.folds),
            "names": names,
        }
        if not isinstance(task, ClassificationProbeTask):
            return self._regression(RegressionScorer(outcomes, flags.seed), common)
        return Probe(
            **common,
            probe=flags.probe,
            trials=trials,
            classes=len(task.classes),
            unseen=len(task.unseen),
            majority=task.majority_accuracy,
            h_t=task.pooled_entropy,
            h_t_test=task.test_entropy,
            h_t_given_word=conditional_entropy(task.labels, task.text_ids[:, 0]),
            layers=tuple(self._score_classifier(task, space, outcomes) for space in self._spaces),
        )

    def _describe_held_out(self) -> str:
        if self.task.plan.has_stretches:
            return "contiguous stretches"
        return "records" if self.task.plan.tested_groups is None else f"groups of {self._flags.group_by}"

    def _regression(self, scorer: RegressionScorer, common: Mapping[str, Any]) -> Regression:
        layers = []
        for space, probe in self.layer_probes.items():
            controls = {name: by_space[space] for name, by_space in self._control_probes.items()}
            layers.append(scorer.layer(space, probe, controls, self._conditional_probes.get(space)))
        return Regression(
            **common,
            layers=tuple(layers),
            targets=self._target_names,
            covariates=tuple(as_list(self._flags.covariates)),
            spillover=self._flags.spillover,
            baseline=scorer.baseline(self.layer_probes[self._spaces[0]]),
        )

    def _score_classifier(
        self, task: ClassificationProbeTask, space: Space, outcomes: Mapping[ProbeSpec, ClassifierOutcome]
    ) -> LayerProbe:
        interval = partial(bootstrap_interval, records=task.plan.test_groups, seed=self._flags.seed)
        outcome = outcomes[self.layer_probes[space]]
        layer = outcome.predictions

        controls = []
        for name, by_space in self._control_probes.items():
            control = outcomes[by_space[space]].predictions
            controls.append(
                Control(
                    name=name,
                    accuracy=control.accuracy,
                    accuracy_interval=interval(control.correct, limits=ZERO_TO_ONE),
                    h_t_given_r=control.cross_entropy,
                    h_t_given_r_interval=interval(control.bits, limits=NOT_NEGATIVE),
                    gain=control.cross_entropy - layer.cross_entropy,
                    gain_interval=interval(control.bits - layer.bits),
                    selectivity=layer.accuracy - control.accuracy if name == "task" else None,
                )
            )

        conditional = None
        if space in self._conditional_probes:
            baseline, both = (outcomes[probe].predictions for probe in self._conditional_probes[space])
            gains = baseline.bits - both.bits
            conditional = Conditional(baseline.cross_entropy, both.cross_entropy, float(gains.mean()), interval(gains))

        return LayerProbe(
            layer=space.layer,
            site=space.site,
            accuracy=layer.accuracy,
            accuracy_interval=interval(layer.correct, limits=ZERO_TO_ONE),
            h_t_given_r=layer.cross_entropy,
            h_t_given_r_interval=interval(layer.bits, limits=NOT_NEGATIVE),
            mi=task.test_entropy - layer.cross_entropy,
            mi_interval=interval(self_information(task.labels[task.plan.test_indices]) - layer.bits),
            mi_pooled=task.pooled_entropy - layer.cross_entropy,
            mi_test=task.test_entropy - layer.cross_entropy,
            dev_loss=outcome.dev_loss,
            converged=outcome.converged,
            settings=outcome.settings,
            controls=tuple(controls),
            conditional=conditional,
            mdl=outcome.mdl,
        )


def over_seeds(runs: Sequence[Probe | Regression]) -> Probes:
    """Gather the results of several targets, seeds or stores, with each score's mean and deviation over the seeds."""
    by_score: dict[Any, list[float]] = {}
    for run in runs:
        for score in measurements_of(run):
            key = score.target, score.series, score.site, score.layer, score.measure
            by_score.setdefault(key, []).append(score.value)
    summary = []
    for (target, series, site, layer, measure), values in by_score.items():
        deviation = statistics.stdev(values) if len(values) > 1 else None
        summary.append(Spread(target, series, site, layer, measure, statistics.fmean(values), deviation))
    return Probes(
        summary=tuple(summary),
        probes=tuple(run for run in runs if isinstance(run, Probe)),
        regressions=tuple(run for run in runs if isinstance(run, Regression)),
    )


def _pairs_by_split(
    pairs: Sequence[Any], views: dict[str, View], *, is_split_by_column: bool
) -> tuple[dict[str, View], dict[str, Pairs]]:
    """Read `--pairs`, and return each split's view and each split's pairs.

    A table of pairs may name a split that has no store. That split then reads the training store.
    """
    if len(pairs) not in (0, 1, len(views)):
        raise InputError(
            f"There are {len(views)} stores and {len(pairs)} --pairs. Give one for each: {', '.join(views)}."
        )
    tables = [Pairs.read(table) for table in pairs]
    if len(tables) == 1 and is_split_by_column:  # each pair belongs to the split of its first row
        return views, dict.fromkeys(views, tables[0])
    if len(tables) == 1 and (len(views) > 1 or tables[0].splits):  # the table's `split` column decides
        views = {name: views.get(name, views["train"]) for name in SPLITS if name in views or name in tables[0].splits}
        return views, {split: tables[0].of_split(split) for split in views}
    return views, dict(zip(views, tables, strict=False))
