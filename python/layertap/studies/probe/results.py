"""What `layertap.probe` returns. Entropies are in bits, and measured on the test split unless they say otherwise."""

from dataclasses import dataclass

from layertap.analysis.results import CodeLength, Interval, Sizes
from layertap.output.serialise import Saved
from layertap.views.choices import Join, Kind
from layertap_engine.config.layers import Layer
from layertap_engine.config.taps import Site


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
    """H(T) minus that."""
    mi_interval: Interval
    dev_loss: float
    settings: dict[str, float]
    """Of the probe that was kept."""
    controls: tuple[Control, ...]
    conditional: Conditional | None
    mdl: CodeLength | None
    site: Site = "layer"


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
