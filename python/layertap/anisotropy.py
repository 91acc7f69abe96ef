"""`layertap.stats`."""

from dataclasses import dataclass

import numpy as np

from layertap.featurizing.gather import Gatherer, measure, recipe_for
from layertap.selection import Where
from layertap.store import Statistics, Store, describe, scaling_for, view_of
from layertap_engine.corpus.paths import PathLike
from layertap_engine.errors import InputError
from layertap_engine.options import Combine, Layers, Transform, check_positive, combination_name
from layertap_kernels.moments import Moments


@dataclass(frozen=True)
class Dimension:
    dim: int
    share: float
    """Its contribution over the anisotropy. This means little when the anisotropy is near zero."""
    mean: float
    std: float


@dataclass(frozen=True)
class LayerAnisotropy:
    layer: int | str
    """A number or, for combined layers, a name such as `sum(9-12)`."""
    anisotropy: float
    """The mean cosine over all pairs of rows."""
    mean_norm: float
    top_dims: tuple[Dimension, ...]
    """The dimensions that contribute most to the anisotropy, largest first."""


@dataclass(frozen=True)
class Stats:
    rows: int
    """How many valid rows were measured."""
    transform: Transform | None
    layers: tuple[LayerAnisotropy, ...]


def stats(
    store: Store | PathLike,
    *,
    layers: Layers = "all",
    combine: Combine | None = None,
    where: Where = (),
    transform: Transform | None = None,
    fit_on: Store | PathLike | None = None,
    top: int = 3,
) -> Stats:
    """Each layer's anisotropy and its `top` rogue dimensions. The keywords are the flags of `layertap stats`.

    Without `combine`, `where` or `transform` this reads only the statistics that extraction gathered.
    """
    check_positive("top", top)
    view = view_of(store, where)
    chosen = view.resolve(layers)
    scaling = scaling_for(view, chosen, transform, fit_on)
    measured: dict[int | str, Moments] = {}
    if combine and len(chosen) > 1:
        gather = Gatherer(view, chosen, recipe_for(view, chosen, scaling, combine))
        measured[combination_name(combine, chosen)] = measure(
            gather, view.numbers[view.valid, None], gather.recipe.width(1)
        )
    else:
        measured.update(view.measure(chosen, scaling).items())
    if (rows := next(iter(measured.values())).count) < 2:
        remedy = "Extract more text." if view.mask is None else "Check --where, and repeat it to allow several values."
        raise InputError(f"{view.name} has {rows} valid rows to measure, and anisotropy needs a pair. {remedy}")
    return Stats(rows, transform, tuple(_rank(layer, describe(one), top) for layer, one in measured.items()))


def _rank(layer: int | str, statistics: Statistics, top: int) -> LayerAnisotropy:
    shares = statistics.contributions / (statistics.anisotropy or np.inf)
    dimensions = (
        Dimension(int(dim), float(shares[dim]), float(statistics.mean[dim]), float(statistics.std[dim]))
        for dim in np.argsort(-statistics.contributions, kind="stable")[:top]
    )
    return LayerAnisotropy(layer, statistics.anisotropy, statistics.mean_norm, tuple(dimensions))
