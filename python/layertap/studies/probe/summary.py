"""Put the scores of a study's probes beside each other, and sum them up over seeds."""

import statistics
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from layertap.analysis.probing.bits import BITS, SHARE, conditional_entropy, interval, r2_interval, self_information
from layertap.analysis.probing.fits import Outcome
from layertap.analysis.probing.ridge import Regressed
from layertap.analysis.probing.task import ProbeTask
from layertap.analysis.spaces import Space
from layertap.features.examples import excluded_labels
from layertap_kernels.arrays import Doubles
from .labels import BASELINE, LabelStudy
from .results import (
    Conditional,
    Control,
    LayerProbe,
    LayerRegression,
    Probe,
    Probes,
    Regression,
    RegressionControl,
    Spread,
    figures_of,
)


def summarise(study: LabelStudy, outcomes: Mapping[Hashable, Any], names: dict[str, str]) -> Probe | Regression:
    task, flags, train = study.task, study.flags, study.views["train"]
    shared: dict[str, Any] = {"model": train.model.name, "unit": train.options.unit, "names": names}
    shared |= {"stores": {split: view.name for split, view in study.views.items()}, "examples": task.design.sizes}
    shared |= {"target": task.target, "exclude": tuple(excluded_labels(flags.exclude)), "seed": flags.seed}
    shared |= {"kind": study.kind, "join": flags.join, "folds": len(task.design.folds)}
    if not isinstance(task, ProbeTask):
        return Regression(**shared, layers=tuple(_regressed(study, space, outcomes) for space in study.spaces))
    return Probe(
        **shared,
        probe=flags.probe,
        trials=study.trials,
        classes=len(task.classes),
        unseen=len(task.unseen),
        majority=task.majority,
        h_t=task.h_t,
        h_t_test=task.h_t_test,
        h_t_given_word=conditional_entropy(task.labels, task.text_numbers[:, 0]),
        layers=tuple(_classified(study, task, space, outcomes) for space in study.spaces),
    )


def over_seeds(runs: Sequence[Probe | Regression]) -> Probes:
    values: dict[Any, list[float]] = {}
    for one in (figure for run in runs for figure in figures_of(run)):
        values.setdefault((one.target, one.series, one.site, one.layer, one.measure), []).append(one.value)
    summary = (
        Spread(target, series, site, layer, measure, statistics.fmean(own), statistics.stdev(own) if own[1:] else None)
        for (target, series, site, layer, measure), own in values.items()
    )
    probes, regressions = (
        (run for run in runs if isinstance(run, Probe)),
        (run for run in runs if isinstance(run, Regression)),
    )
    return Probes(tuple(summary), tuple(probes), tuple(regressions))


def _classified(study: LabelStudy, task: ProbeTask, space: Space, outcomes: Mapping[Hashable, Outcome]) -> LayerProbe:
    spread = partial(interval, records=task.design.tested_records, seed=study.flags.seed)
    probe = outcomes[space.name]
    bits, accuracy = float(probe.scores.bits.mean()), float(probe.scores.correct.mean())
    controls = []
    for name, key in study.controls[space.name].items():
        scores = outcomes[key].scores
        control_bits, right = float(scores.bits.mean()), float(scores.correct.mean())
        selectivity, gains = accuracy - right if name == "task" else None, scores.bits - probe.scores.bits
        bands = spread(scores.correct, limits=SHARE), spread(scores.bits, limits=BITS)
        controls.append(Control(name, right, control_bits, control_bits - bits, spread(gains), selectivity, *bands))
    conditional = None
    if both := outcomes.get(("both", space.name)):
        before, after = outcomes[BASELINE].scores.bits, both.scores.bits
        gains = before - after
        conditional = Conditional(float(before.mean()), float(after.mean()), float(gains.mean()), spread(gains))
    return LayerProbe(
        layer=space.layer,
        site=space.site,
        accuracy=accuracy,
        accuracy_interval=spread(probe.scores.correct, limits=SHARE),
        h_t_given_r=bits,
        h_t_given_r_interval=spread(probe.scores.bits, limits=BITS),
        mi=task.h_t_test - bits,
        mi_interval=spread(self_information(task.labels[task.design.tested]) - probe.scores.bits),
        mi_pooled=task.h_t - bits,
        mi_test=task.h_t_test - bits,
        dev_loss=probe.dev_loss,
        converged=probe.converged,
        settings=probe.settings,
        controls=tuple(controls),
        conditional=conditional,
        mdl=probe.mdl,
    )


def _regressed(study: LabelStudy, space: Space, outcomes: Mapping[Hashable, Regressed]) -> LayerRegression:
    def scores(key: Hashable) -> tuple[float, tuple[float, float], float | None]:
        true, predicted = study.fits[key].labels[study.task.design.tested], outcomes[key].predicted
        r2, bounds = r2_interval(true, predicted, study.task.design.tested_records, study.flags.seed)
        return r2, bounds, _spearman(true, predicted)

    own, both, probe = scores(space.name), ("both", space.name), outcomes[space.name]
    others = {name: scores(key) for name, key in study.controls[space.name].items()}
    controls = tuple(RegressionControl(name, *theirs, own[0] - theirs[0]) for name, theirs in others.items())
    beyond = scores(both)[0] - scores(BASELINE)[0] if both in outcomes else None
    return LayerRegression(space.layer, space.site, *own, probe.dev_loss, probe.alpha, controls, beyond)


def _spearman(true: Doubles, predicted: Doubles) -> float | None:
    from scipy.stats import spearmanr

    return float(spearmanr(true, predicted).statistic) if np.ptp(true) and np.ptp(predicted) else None
