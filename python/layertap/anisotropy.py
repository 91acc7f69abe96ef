"""`layertap.stats`."""

from dataclasses import dataclass

import numpy as np

from layertap.selection import Where, parse_where
from layertap.store import Statistics, Store, describe, scaling_for, view_of
from layertap_engine.corpus.paths import PathLike
from layertap_engine.errors import InputError
from layertap_engine.options import Layers, Transform, check_positive


@dataclass(frozen=True)
class Dimension:
    dim: int
    share: float
    """Its contribution over the anisotropy. This means little when the anisotropy is near zero."""
    mean: float
    std: float


@dataclass(frozen=True)
class LayerAnisotropy:
    layer: int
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
    where: Where = (),
    transform: Transform | None = None,
    fit_on: Store | PathLike | None = None,
    top: int = 3,
) -> Stats:
    """Each layer's anisotropy and its `top` rogue dimensions. The keywords are the flags of `layertap stats`.

    Without `where` or `transform` this reads only the statistics that extraction gathered.
    """
    check_positive("top", top)
    view = view_of(store)
    if conditions := parse_where(where):
        view = view.select(conditions)
    chosen = view.resolve(layers)
    measured = view.measure(chosen, scaling_for(view, chosen, transform, fit_on))
    if (rows := measured[chosen[0]].count) < 2:
        remedy = "Check --where, and repeat it to allow several values." if conditions else "Extract more text."
        raise InputError(f"{view.name} has {rows} valid rows to measure, and anisotropy needs a pair. {remedy}")
    return Stats(rows, transform, tuple(_rank(layer, describe(one), top) for layer, one in measured.items()))


def _rank(layer: int, statistics: Statistics, top: int) -> LayerAnisotropy:
    shares = statistics.contributions / (statistics.anisotropy or np.inf)
    dimensions = (
        Dimension(int(dim), float(shares[dim]), float(statistics.mean[dim]), float(statistics.std[dim]))
        for dim in np.argsort(-statistics.contributions, kind="stable")[:top]
    )
    return LayerAnisotropy(layer, statistics.anisotropy, statistics.mean_norm, tuple(dimensions))
