"""Measure a layer's anisotropy, and find the dimensions that contribute most to it."""

from dataclasses import dataclass

import numpy as np

from layertap.stores.store import describe
from layertap.views.view import View
from layertap_engine.config.layers import Layer, Site
from layertap_engine.system.errors import InputError
from layertap_kernels.moments import Moments
from .spaces import Space


@dataclass(frozen=True)
class Dimension:
    """One dimension of a layer's vectors."""

    dim: int
    share: float
    """The dimension's contribution divided by the anisotropy. This means little when the anisotropy is near zero."""
    mean: float
    std: float


@dataclass(frozen=True)
class LayerAnisotropy:
    """How far a layer's vectors all point the same way."""

    layer: Layer
    """The layer's number or, for combined layers, a name such as `sum(9-12)`."""
    anisotropy: float
    """The mean cosine over all pairs of rows."""
    mean_norm: float
    top_dims: tuple[Dimension, ...]
    """The dimensions that contribute most to the anisotropy, largest first."""
    site: Site = "layer"


def require_a_pair(view: View, rows: int) -> None:
    """Refuse a view with fewer than two valid rows, since a cosine needs a pair."""
    if rows < 2:
        remedy = (
            "Extract more text." if view.chosen is None else "Check --where, and repeat it to allow several values."
        )
        raise InputError(f"{view.name} has {rows} valid rows to measure, and this needs a pair. {remedy}")


def rank_dimensions(space: Space, moments: Moments, top: int | None) -> LayerAnisotropy:
    """Return a space's anisotropy with its `top` dimensions, or with all of them if `top` is None."""
    statistics = describe(moments)
    shares = statistics.contributions / (statistics.anisotropy or np.inf)
    dimensions = (
        Dimension(int(dim), float(shares[dim]), float(statistics.mean[dim]), float(statistics.std[dim]))
        for dim in moments.rogues(top or len(shares))
    )
    return LayerAnisotropy(space.layer, statistics.anisotropy, statistics.mean_norm, tuple(dimensions), space.site)
