"""`layertap.stats`."""

from dataclasses import dataclass

from layertap.analysis.anisotropy import LayerAnisotropy, rank_dimensions, require_a_pair
from layertap.analysis.spaces import Space, by_view, layers_of, raw_spaces, transformed
from layertap.features.gather import BLOCK_VALUES, measure
from layertap.output.notebook import Shown
from layertap.stores.store import Store, view_of
from layertap.views.choices import Combine, Transform, unless_none
from layertap_engine.config.choices import PathLike, Where
from layertap_engine.config.declare import takes
from layertap_engine.config.layers import Layers
from layertap_engine.config.taps import Sites
from layertap_engine.system.errors import log
from layertap_kernels.moments import Moments
from .flags import StatsFlags


@dataclass(frozen=True)
class Stats(Shown):
    rows: int
    """How many valid rows were measured."""
    transform: Transform | None
    layers: tuple[LayerAnisotropy, ...]


@takes(StatsFlags)
def stats(
    store: Store | PathLike,
    *,
    layers: Layers = StatsFlags.layers,
    sites: Sites | None = StatsFlags.sites,
    combine: Combine | None = StatsFlags.combine,
    where: Where = StatsFlags.where,
    transform: Transform | None = StatsFlags.transform,
    fit_on: Store | PathLike | None = StatsFlags.fit_on,
    top: int | None = StatsFlags.top,
    seed: int = StatsFlags.seed,
) -> Stats:
    """Each layer's anisotropy and rogue dimensions.

    Without `combine`, `where` or `transform` this reads only the statistics that extraction gathered.
    """
    flags = StatsFlags.of(locals())
    if flags.seed:
        log.warning("--seed changes nothing here, since stats measures every row.")
    view = view_of(store, where)
    measured: dict[Space, Moments] = {}
    for at_site, spaces in by_view(transformed(raw_spaces(view, flags), transform, fit_on)):
        if len(spaces[0].layers) > 1:
            read, width = spaces[0].reader(), spaces[0].width
            by_piece = (measure(read, rows[:, None], width) for rows, _ in at_site.walk([], BLOCK_VALUES))
            measured[spaces[0]] = sum(by_piece, Moments.empty(width))
        else:
            measured.update(zip(spaces, at_site.measure(layers_of(spaces), spaces[0].scaling).values(), strict=True))
    require_a_pair(view, rows := next(iter(measured.values())).count)
    return Stats(
        rows, unless_none(transform), tuple(rank_dimensions(space, one, top) for space, one in measured.items())
    )
