"""`layertap.stats`."""

from dataclasses import dataclass

import numpy as np

from layertap.featurizing.gather import measure
from layertap.selection import Where
from layertap.spaces import Space, by_view, layers_of, raw_spaces, transformed
from layertap.store import Store, describe, view_of
from layertap.view import View
from layertap_engine.corpus.paths import PathLike
from layertap_engine.errors import InputError
from layertap_engine.options import Combine, Layer, Layers, Transform, check_positive, check_seed
from layertap_engine.taps import Site, Sites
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
    layer: Layer
    """A number or, for combined layers, a name such as `sum(9-12)`."""
    anisotropy: float
    """The mean cosine over all pairs of rows."""
    mean_norm: float
    top_dims: tuple[Dimension, ...]
    """The dimensions that contribute most to the anisotropy, largest first."""
    site: Site = "layer"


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
    sites: Sites | None = None,
    combine: Combine | None = None,
    where: Where = (),
    transform: Transform | None = None,
    fit_on: Store | PathLike | None = None,
    top: int = 3,
    seed: int = 0,
) -> Stats:
    """Each layer's anisotropy and its `top` rogue dimensions. The keywords are the flags of `layertap stats`.

    Without `combine`, `where` or `transform` this reads only the statistics that extraction gathered. The
    figures are exact, so they do not depend on the `seed` that every reader of a store takes.
    """
    check_positive("top", top)
    check_seed(seed)
    view = view_of(store, where)
    measured: dict[Space, Moments] = {}
    for own, spaces in by_view(transformed(raw_spaces(view, sites, layers, combine), transform, fit_on)):
        if len(spaces[0].layers) > 1:
            measured[spaces[0]] = measure(spaces[0].reader(), own.numbers[own.valid, None], spaces[0].width)
        else:
            measured.update(zip(spaces, own.measure(layers_of(spaces), spaces[0].scaling).values(), strict=True))
    require_a_pair(view, rows := next(iter(measured.values())).count)
    return Stats(rows, transform, tuple(rank_dimensions(space, one, top) for space, one in measured.items()))


def require_a_pair(view: View, rows: int) -> None:
    if rows < 2:
        remedy = "Extract more text." if view.mask is None else "Check --where, and repeat it to allow several values."
        raise InputError(f"{view.name} has {rows} valid rows to measure, and this needs a pair. {remedy}")


def rank_dimensions(space: Space, moments: Moments, top: int) -> LayerAnisotropy:
    statistics = describe(moments)
    shares = statistics.contributions / (statistics.anisotropy or np.inf)
    dimensions = (
        Dimension(int(dim), float(shares[dim]), float(statistics.mean[dim]), float(statistics.std[dim]))
        for dim in moments.rogues(top)
    )
    return LayerAnisotropy(space.layer, statistics.anisotropy, statistics.mean_norm, tuple(dimensions), space.site)
