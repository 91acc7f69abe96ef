"""What is particular to regression: examples whose numbers are all there, and the scores of one layer."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from layertap.analysis.probing.scores import Residuals, bootstrap_interval, tested_variances
from layertap.analysis.probing.task import Labels, ProbeTask, RegressionProbeTask, are_measurements, make_task
from layertap.analysis.probing.train import ProbeSpec, RidgeOutcome
from layertap.analysis.results import Interval, finite
from layertap.analysis.spaces import Space
from layertap.analysis.splits import SplitPlan
from layertap.features.examples import Examples
from layertap.flags.studies import ProbeFlags
from layertap.views.view import View
from layertap_engine.config.choices import as_list, find_name
from layertap_engine.corpus.cells import trimmed_texts
from layertap_engine.system.errors import InputError, counted, log
from layertap_kernels.arrays import Doubles
from .measurements import covariates, is_missing, many_targets
from .results import ByTarget, LayerRegression, RegressionControl, RegressionScores


class Numbers:
    """The many targets and the covariates of one study, in each split's store. There may be neither."""

    def __init__(self, views: Mapping[str, View], target: str, flags: ProbeFlags, *, has_pairs: bool) -> None:
        self._views, self._target, self._flags = views, target, flags
        found = {
            split: None if has_pairs else many_targets(view.whole, target, flags.task) for split, view in views.items()
        }
        if len({many and many.names for many in found.values()}) > 1:
            raise InputError(f"The stores do not have the same targets in {target}. Label them alike.")
        self.target_names = found["train"].names if found["train"] else ()
        self._targets = {split: many.values for split, many in found.items() if many}
        self._check_flags()
        self._covariates: dict[str, Doubles] = {}
        if flags.covariates:
            matrices = covariates([view.whole for view in views.values()], as_list(flags.covariates), flags.spillover)
            self._covariates = dict(zip(views, matrices, strict=True))

    def _check_flags(self) -> None:
        flags = self._flags
        if self._targets and (flags.task == "classify" or flags.exclude or "identity" in flags.control):
            raise InputError(
                f"{self._target} has many numbers, which take no --task classify, --exclude or --control identity. "
                "Leave that out, or give one column."
            )
        for name in as_list(flags.covariates):
            if find_name(name, [self._target, *self.target_names]):
                raise InputError(f"{name} is both a target and a covariate. Leave it out of --covariates.")
        if flags.covariates and "identity" in flags.control:
            raise InputError("--control identity takes no --covariates. Use --conditional, or --control vectors:FILE.")

    def complete(self, examples: Mapping[str, Examples]) -> dict[str, Examples]:
        """Leave out the examples that lack a measurement, any of the many targets, or any covariate."""
        kept = dict(examples)
        if self._targets:
            self._make_empty_targets_constant(examples)
        elif self._flags.task != "classify":
            kept = self._without_missing_measurements(kept)
        for split in self._targets:
            kept[split] = self._with_every_target(split, kept[split])
        for split in self._covariates:
            kept[split] = self._with_every_covariate(split, kept[split])
        return kept

    def _without_missing_measurements(self, examples: dict[str, Examples]) -> dict[str, Examples]:
        """Leave out the examples whose target is a text such as NA, unless the others' labels are classes."""
        present = {
            split: own.take(~is_missing(trimmed_texts([own.labels])))
            for split, own in examples.items()
            if own.labels is not None and own.labels.type == pa.string()
        }
        kept, view = examples | present, self._views["train"]
        lacking = sum(map(len, examples.values())) - sum(map(len, kept.values()))
        if not lacking or not len(kept["train"]):
            return examples
        labels, columns = [own.labels for own in kept.values()], [*view.row_columns, *view.record_columns]
        if self._flags.task == "auto" and not are_measurements(labels, self._target, columns):
            return examples
        log.warning("Leaving out %s with no number for %s.", counted(lacking, "example"), self._target)
        return kept

    def _make_empty_targets_constant(self, examples: Mapping[str, Examples]) -> None:
        """A target that no example has, such as a masked voxel, then gets no scores and costs no examples."""
        by_split = [
            np.isfinite(values)[examples[split].rows[:, 0]].any(axis=0) for split, values in self._targets.items()
        ]
        is_empty = ~np.any(by_split, axis=0)
        if is_empty.any() and not is_empty.all():
            first = self.target_names[is_empty.argmax()]
            log.warning(
                "%s will have no scores, for lack of any number. The first is %s.",
                counted(int(is_empty.sum()), "target"),
                first,
            )
            for values in self._targets.values():
                values[:, is_empty] = 0

    def _with_every_target(self, split: str, examples: Examples) -> Examples:
        name, is_given = self._views[split].name, np.isfinite(self._targets[split])[examples.rows[:, 0]]
        has_all, has_some = is_given.all(axis=1), is_given.any(axis=1)
        if has_all.sum() < has_some.sum() / 2:
            sparsest = is_given.sum(axis=0).argmin()
            raise InputError(
                f"Only {has_all.sum():,} of {has_some.sum():,} examples in {name} have every target, and "
                f"{self.target_names[sparsest]} has {is_given[:, sparsest].sum():,}. Targets that are fitted together "
                "share their examples. Leave out the sparse ones, or give each its own --target."
            )
        if lacking := np.count_nonzero(~has_all):
            log.warning("%s: leaving out %d examples that lack a number for some target.", name, lacking)
        return examples.take(has_all)

    def _with_every_covariate(self, split: str, examples: Examples) -> Examples:
        name = self._views[split].name
        has_all = np.asarray(np.isfinite(self._covariates[split][examples.rows[:, 0]]).all(axis=1))
        if not has_all.any():
            raise InputError(f"No example of {name} has every covariate. Check --covariates and --spillover.")
        if lacking := np.count_nonzero(~has_all):
            reason = "a covariate, or the earlier rows of --spillover" if self._flags.spillover else "a covariate"
            log.warning("%s: leaving out %d examples that lack %s.", name, lacking, reason)
        return examples.take(has_all)

    def task(self, plan: SplitPlan) -> ProbeTask:
        """Return the task for the planned examples. A single target may turn out to have classes."""

        def of_examples(matrices: Mapping[str, Labels]) -> Labels:
            return np.concatenate([matrices[split.source][split.examples.rows[:, 0]] for split in plan.given])

        baseline = of_examples(self._covariates) if self._covariates else None
        if self._targets:
            return RegressionProbeTask(plan, self._target, of_examples(self._targets), baseline)
        task = make_task(plan, self._target, self._flags.task, baseline)
        if self._covariates and not isinstance(task, RegressionProbeTask):
            raise InputError(
                f"--covariates are for a regression, and {self._target} has classes. For numbers, give --task regress."
            )
        return task


class RegressionScorer:
    """Turns the outcomes of one study's probes into scores. With many targets, a score is their mean."""

    def __init__(self, outcomes: Mapping[ProbeSpec, RidgeOutcome], seed: int) -> None:
        self._outcomes, self._seed = outcomes, seed
        self._spreads: dict[int, Doubles] = {}
        self._scored: dict[ProbeSpec, RegressionScores] = {}

    def layer(
        self,
        space: Space,
        probe: ProbeSpec,
        controls: Mapping[str, ProbeSpec],
        conditional: tuple[ProbeSpec, ProbeSpec] | None,
    ) -> LayerRegression:
        """Score a layer's `probe`. `conditional` has the probe on layer 0 alone, and that on both."""
        outcome, own = self._outcomes[probe], self._scores(probe)
        scored_controls = []
        for name, control in controls.items():
            scores = self._scores(control)
            scored_controls.append(RegressionControl(name, gain=own.r2 - scores.r2, **vars(scores)))
        layer = LayerRegression(
            layer=space.layer,
            site=space.site,
            **vars(own),
            dev_loss=outcome.dev_loss,
            alpha=float(np.quantile(outcome.alphas, 0.5, method="lower")),
            controls=tuple(scored_controls),
            beyond_layer_0=self._scores(conditional[1]).r2 - self._scores(conditional[0]).r2 if conditional else None,
            by_target=_by_target(outcome) if probe.labels.ndim > 1 else None,
        )
        if not outcome.baseline:
            return layer
        gain, interval = self._explained(probe, outcome.baseline.by_example - outcome.residuals.by_example)
        return replace(layer, beyond_covariates=gain, beyond_covariates_interval=interval)

    def baseline(self, probe: ProbeSpec) -> RegressionScores | None:
        """Score the covariates alone, if there are any."""
        residuals = self._outcomes[probe].baseline
        return self._scores_of(probe, residuals, None) if residuals else None

    def _scores(self, probe: ProbeSpec) -> RegressionScores:
        """A probe that every layer is compared with, such as that of layer 0, is scored only once."""
        if probe not in self._scored:
            outcome = self._outcomes[probe]
            self._scored[probe] = self._scores_of(probe, outcome.residuals, outcome.predicted)
        return self._scored[probe]

    def _scores_of(self, probe: ProbeSpec, residuals: Residuals, predicted: Doubles | None) -> RegressionScores:
        spearman = None
        if predicted is not None and np.ptp(predicted) and np.ptp(true := probe.labels[probe.task.plan.test_indices]):
            from scipy.stats import spearmanr

            spearman = float(spearmanr(true, predicted).statistic)
        correlations = residuals.r[np.isfinite(residuals.r)]
        r2, interval = self._explained(probe, self._spread(probe) - residuals.by_example)
        return RegressionScores(r2, interval, spearman, float(correlations.mean()) if len(correlations) else None)

    def _explained(self, probe: ProbeSpec, savings: Doubles) -> tuple[float, Interval]:
        """Return the examples' `savings` in squared error as a share of the variance, and its interval."""
        spread, groups = self._spread(probe), probe.task.plan.test_groups
        share = savings.sum() / max(spread.sum(), 1)
        return float(share), bootstrap_interval(savings, groups, self._seed, (-np.inf, max(share, 1)), spread)

    def _spread(self, probe: ProbeSpec) -> Doubles:
        """Return `Residuals.by_example` for always predicting the mean of the test values."""
        if id(probe.labels) not in self._spreads:
            true = probe.labels.reshape(len(probe.labels), -1)[probe.task.plan.test_indices]
            means = np.broadcast_to(true.mean(axis=0, dtype=np.float64), true.shape)
            self._spreads[id(probe.labels)] = Residuals.of(true, means, tested_variances(true)).by_example
        return self._spreads[id(probe.labels)]


def _by_target(outcome: RidgeOutcome) -> ByTarget:
    def listed(values: Doubles) -> tuple[float | None, ...]:
        return tuple(map(finite, values))

    residuals = outcome.residuals
    gains = listed(residuals.r2 - outcome.baseline.r2) if outcome.baseline else ()
    return ByTarget(listed(residuals.r), listed(residuals.r2), listed(outcome.alphas), gains)
