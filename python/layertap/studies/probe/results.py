"""What `layertap.probe` returns. `sheet.py` says how it is shown.

T is the target, and R a layer's vector. Entropies are in bits, and measured on the test split unless stated otherwise.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from layertap.analysis.results import CodeLength, Interval, Sizes
from layertap.output.results import SavedResult
from layertap.output.sheet import Sheet
from layertap.views.choices import Join, Kind
from layertap_engine.config.layers import Layer, Site
from layertap_engine.system.errors import require
from .sheet import probe_sheet, probes_sheet, regression_sheet, structure_sheet


@dataclass(frozen=True)
class Control:
    name: str
    """The control, as it was given to `--control`."""
    accuracy: float
    h_t_given_r: float
    gain: float
    """The control's `h_t_given_r` minus the layer's. A control task has other labels, so read its selectivity."""
    gain_interval: Interval
    selectivity: float | None
    """The layer's accuracy minus the control's. Only a control task has this."""
    accuracy_interval: Interval | None = None
    h_t_given_r_interval: Interval | None = None


@dataclass(frozen=True)
class Conditional:
    """What a layer adds to layer 0."""

    h_t_given_baseline: float
    h_t_given_both: float
    gain: float
    gain_interval: Interval


@dataclass(frozen=True)
class LayerProbe:
    layer: Layer
    accuracy: float
    accuracy_interval: Interval
    h_t_given_r: float
    """The probe's cross-entropy, which bounds H(T|R) from above."""
    h_t_given_r_interval: Interval
    mi: float
    """The test split's H(T) minus `h_t_given_r`. In older results, which lack `mi_pooled`, it uses the pooled H(T)."""
    mi_interval: Interval
    dev_loss: float
    settings: dict[str, float]
    """The hyperparameters of the probe that was kept."""
    controls: tuple[Control, ...]
    conditional: Conditional | None
    mdl: CodeLength | None
    site: Site = "layer"
    mi_test: float | None = None
    """The test split's H(T) minus `h_t_given_r`, even in older results whose `mi` is pooled."""
    converged: bool = True
    """This is False if the probe's dev loss was still falling when training stopped."""
    mi_pooled: float | None = None
    """`h_t`, which is counted over all splits, minus `h_t_given_r`."""


@dataclass(frozen=True)
class Probe(SavedResult):
    model: str
    stores: dict[str, str]
    """The path of the store of each split that has its own."""
    target: str
    exclude: tuple[str, ...]
    kind: Kind
    join: Join
    probe: str
    trials: int | None
    seed: int
    examples: Sizes
    classes: int
    unseen: int
    """How many test examples have a label that training lacks."""
    majority: float
    """The accuracy of always giving the commonest training label."""
    h_t: float
    """The pooled H(T), counted over all three splits. `h_t_given_word` is counted likewise."""
    h_t_given_word: float
    layers: tuple[LayerProbe, ...]
    h_t_test: float | None = None
    """H(T), counted over the test split alone."""
    unit: str = "word"
    """What the store's rows stand for."""
    names: dict[str, str] = field(default_factory=dict)
    """The names that `--name` gave to the target, the probe and the controls."""
    folds: int = 1
    """With several folds, figures cover all held-out examples, and `examples` has one fold's train and dev sizes."""
    held_out: str = "records"
    """What was held out whole: "records", "contiguous stretches", or "groups of" the column of `--group-by`."""
    series: str = "probe"
    """Among several stores, this is the name of the run's own."""
    depth: int | None = None
    """The number of blocks in the model."""

    def sheet(self) -> Sheet:
        return probe_sheet(self)


@dataclass(frozen=True)
class RegressionScores:
    """The scores that a layer, a control and a baseline all have. `LayerRegression` says what they are."""

    r2: float
    r2_interval: Interval
    spearman: float | None
    r: float | None


@dataclass(frozen=True)
class RegressionControl:
    name: str
    r2: float
    r2_interval: Interval
    spearman: float | None
    gain: float
    """The layer's `r2` minus the control's. For a control task, that is the selectivity."""
    r: float | None = None


@dataclass(frozen=True)
class ByTarget:
    """One layer's figures for each of many targets, in the order of `Regression.targets`. A constant one has None."""

    r: tuple[float | None, ...]
    r2: tuple[float | None, ...]
    alpha: tuple[float | None, ...]
    beyond_covariates: tuple[float | None, ...]
    """This is empty if there are no covariates."""


@dataclass(frozen=True)
class LayerRegression:
    """With many targets, each score is the mean over those that vary, and `alpha` is their median."""

    layer: Layer
    site: Site
    r2: float
    """1 minus the squared error over the test split's own variance."""
    r2_interval: Interval
    spearman: float | None
    """This is None if the predictions, or the true values, are all equal, and for many targets."""
    dev_loss: float
    """The mean squared error."""
    alpha: float
    """The ridge penalty, on standardised features."""
    controls: tuple[RegressionControl, ...]
    beyond_layer_0: float | None
    """The `r2` that the layer adds to layer 0. It is measured only with `conditional`."""
    r: float | None = None
    """Pearson's correlation of the true and the predicted values, averaged over the folds."""
    beyond_covariates: float | None = None
    """The `r2` of the layer with the covariates, which is the one above, minus that of the covariates alone."""
    beyond_covariates_interval: Interval | None = None
    by_target: ByTarget | None = None


@dataclass(frozen=True)
class Regression(SavedResult):
    model: str
    stores: dict[str, str]
    target: str
    exclude: tuple[str, ...]
    kind: Kind
    join: Join
    seed: int
    examples: Sizes
    layers: tuple[LayerRegression, ...]
    unit: str
    names: dict[str, str]
    folds: int = 1
    held_out: str = "records"
    series: str = "probe"
    depth: int | None = None
    targets: tuple[str, ...] = ()
    """If `target` is a column of lists or a pattern, these are the names of the targets that it stands for."""
    covariates: tuple[str, ...] = ()
    spillover: int = 0
    baseline: RegressionScores | None = None
    """The scores of the covariates alone."""

    def sheet(self) -> Sheet:
        return regression_sheet(self)

    def to_pandas(self) -> Any:
        """Return a data frame like that of `Probes.to_pandas`. Each of many targets has rows of its own."""
        return _data_frame([self])


@dataclass(frozen=True)
class Spread:
    """The mean and standard deviation of one figure over the seeds."""

    target: str
    series: str
    """Either "probe", or a control as it was given. Among several stores, each store's name, or "NAME, CONTROL"."""
    site: Site
    layer: Layer
    measure: str
    mean: float
    std: float | None
    """The sample standard deviation, or None if there is only one seed."""


@dataclass(frozen=True)
class Probes(SavedResult):
    """The results for several targets, seeds or stores."""

    summary: tuple[Spread, ...]
    probes: tuple[Probe, ...]
    """There is one run for each store, target and seed, either here or in `regressions`."""
    regressions: tuple[Regression, ...]

    def sheet(self) -> Sheet:
        return probes_sheet(self)

    def to_pandas(self) -> Any:
        """Return a data frame with a row for each target, seed, series, site, layer and measure, with its `value`."""
        return _data_frame([*self.probes, *self.regressions])


class Measurement(NamedTuple):
    """One number from one run, which is a row of `Probes.to_pandas` and of the file that `--table` writes."""

    target: str
    seed: int
    series: str
    site: Site
    layer: Layer
    measure: str
    value: float


def measurements_of(run: Probe | Regression) -> Iterator[Measurement]:
    """Yield every measure that the run has, for each layer's probe and for each of its controls."""
    measures = (
        "accuracy",
        "h_t_given_r",
        "mi",
        "mi_test",
        "mi_pooled",
        "r2",
        "r",
        "spearman",
        "gain",
        "beyond_covariates",
    )
    prefix = "" if run.series == "probe" else f"{run.series}, "
    for layer in run.layers:
        for series, scores in [(run.series, layer), *((prefix + control.name, control) for control in layer.controls)]:
            for measure in measures:
                if (value := getattr(scores, measure, None)) is not None:
                    yield Measurement(run.target, run.seed, series, layer.site, layer.layer, measure, value)


def tidy_rows(run: Probe | Regression) -> Iterator[Measurement]:
    """Yield the run's `measurements_of`, and then those of each of its many targets."""
    yield from measurements_of(run)
    if isinstance(run, Regression):
        for layer in run.layers:
            for measure, values in vars(layer.by_target).items() if layer.by_target else ():
                for target, value in zip(run.targets, values, strict=False):
                    if value is not None:
                        yield Measurement(target, run.seed, run.series, layer.site, layer.layer, measure, value)


def _data_frame(runs: list[Probe | Regression]) -> Any:
    pandas = require("pandas", "to_pandas makes a data frame", "pandas")
    return pandas.DataFrame([one._asdict() for run in runs for one in tidy_rows(run)])


@dataclass(frozen=True)
class LayerStructure:
    layer: Layer
    uuas: float
    """The share of the tree's arcs, undirected and without punctuation, in the predicted minimum spanning tree."""
    uuas_interval: Interval
    spearman: float | None
    """The correlation of true and predicted distances, or None if no test sentence has 5 to 50 words."""
    dev_loss: float
    site: Site = "layer"


@dataclass(frozen=True)
class StructuralProbe(SavedResult):
    model: str
    rank: int
    seed: int
    sentences: Sizes
    chain_uuas: float
    """The UUAS of a baseline that joins each word to the next."""
    layers: tuple[LayerStructure, ...]
    folds: int = 1

    def sheet(self) -> Sheet:
        return structure_sheet(self)
