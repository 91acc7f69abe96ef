"""What `layertap.probe` returns. Entropies are in bits, and measured on the test split unless they say otherwise."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from layertap.analysis.results import CodeLength, Interval, Sizes
from layertap.output.serialise import Saved
from layertap.views.choices import Join, Kind
from layertap_engine.config.layers import Layer
from layertap_engine.config.taps import Site
from layertap_engine.system.extras import require


@dataclass(frozen=True)
class Control:
    name: str
    """As it was given."""
    accuracy: float
    h_t_given_r: float
    gain: float
    """The control's `h_t_given_r` minus the layer's. A control task has other labels, so read its selectivity."""
    gain_interval: Interval
    selectivity: float | None
    """For a control task: the layer's accuracy minus the control's."""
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
    """The test split's H(T) minus that. Where `mi_pooled` is None, this is the pooled figure: see `mi_test`."""
    mi_interval: Interval
    dev_loss: float
    settings: dict[str, float]
    """Of the probe that was kept."""
    controls: tuple[Control, ...]
    conditional: Conditional | None
    mdl: CodeLength | None
    site: Site = "layer"
    mi_test: float | None = None
    """The test split's H(T) minus `h_t_given_r`, also in the saved results whose `mi` is pooled."""
    converged: bool = True
    """False if its dev loss was still falling when training stopped."""
    mi_pooled: float | None = None
    """`h_t`, which is counted over all splits, minus `h_t_given_r`."""


@dataclass(frozen=True)
class Probe(Saved):
    model: str
    stores: dict[str, str]
    """The path of each split that has one."""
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
    """By counting over all three splits, as is `h_t_given_word`."""
    h_t_given_word: float
    layers: tuple[LayerProbe, ...]
    h_t_test: float | None = None
    """By counting over the test split alone."""
    unit: str = "word"
    """What the store's rows stand for."""
    names: dict[str, str] = field(default_factory=dict)
    """What the figures call the target and the controls."""
    folds: int = 1
    """With several, the figures are over all held-out examples, and `examples` has one fold's train and dev."""


@dataclass(frozen=True)
class RegressionControl:
    name: str
    r2: float
    r2_interval: Interval
    spearman: float | None
    gain: float
    """The layer's `r2` minus the control's. For a control task, that is the selectivity."""


@dataclass(frozen=True)
class LayerRegression:
    layer: Layer
    site: Site
    r2: float
    """1 minus the squared error over the test split's own variance."""
    r2_interval: Interval
    spearman: float | None
    """None if the predictions or the values are all alike."""
    dev_loss: float
    """The mean squared error."""
    alpha: float
    """The penalty, on standardised features."""
    controls: tuple[RegressionControl, ...]
    beyond_layer_0: float | None
    """With `conditional`: the `r2` that the layer adds."""


@dataclass(frozen=True)
class Regression(Saved):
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


@dataclass(frozen=True)
class Spread:
    """One figure, over the seeds."""

    target: str
    series: str
    """The word probe, or a control as it was given."""
    site: Site
    layer: Layer
    measure: str
    mean: float
    std: float | None
    """The sample standard deviation. None for one seed."""


@dataclass(frozen=True)
class Probes(Saved):
    """Of several targets or seeds."""

    summary: tuple[Spread, ...]
    probes: tuple[Probe, ...]
    """One for each target and seed."""
    regressions: tuple[Regression, ...]

    def to_pandas(self) -> Any:
        """A row for each target, seed, series, site, layer and measure, with its `value`."""
        pandas = require("pandas", "to_pandas makes a data frame", "pandas")
        runs: list[Probe | Regression] = [*self.probes, *self.regressions]
        return pandas.DataFrame([one._asdict() for run in runs for one in figures_of(run)])


class Figure(NamedTuple):
    target: str
    seed: int
    series: str
    site: Site
    layer: Layer
    measure: str
    value: float


def figures_of(run: Probe | Regression) -> Iterator[Figure]:
    measures = ("accuracy", "h_t_given_r", "mi", "mi_test", "mi_pooled", "r2", "spearman", "gain")
    for layer in run.layers:
        for series, holder in (("probe", layer), *((control.name, control) for control in layer.controls)):
            values = ((measure, getattr(holder, measure, None)) for measure in measures)
            place = run.target, run.seed, series, layer.site, layer.layer
            yield from (Figure(*place, measure, value) for measure, value in values if value is not None)


@dataclass(frozen=True)
class LayerStructure:
    layer: Layer
    uuas: float
    """The share of the tree's arcs, undirected and without punctuation, in the predicted minimum spanning tree."""
    uuas_interval: Interval
    spearman: float | None
    """Between true and predicted distances. None if no test sentence has 5 to 50 words."""
    dev_loss: float
    site: Site = "layer"


@dataclass(frozen=True)
class StructuralProbe(Saved):
    model: str
    rank: int
    seed: int
    sentences: Sizes
    chain_uuas: float
    """Of joining each word to the next."""
    layers: tuple[LayerStructure, ...]
    folds: int = 1
