"""`layertap.stats`."""

from dataclasses import dataclass

from layertap.analysis.anisotropy import LayerAnisotropy, rank_dimensions, require_a_pair
from layertap.analysis.spaces import Space, by_view, layers_of, raw_spaces, transformed
from layertap.features.gather import BLOCK_VALUES, measure
from layertap.flags.shared import within_threads
from layertap.flags.studies import StatsFlags
from layertap.output.notebook import Shown
from layertap.stores.store import view_of
from layertap.views.choices import Transform, unless_none
from layertap_engine.config.declare import takes
from layertap_kernels.moments import Moments


@dataclass(frozen=True)
class Stats(Shown):
    rows: int
    """How many valid rows were measured."""
    transform: Transform | None
    layers: tuple[LayerAnisotropy, ...]


@takes(StatsFlags)
@within_threads
def stats(flags: StatsFlags) -> Stats:
    """Each layer's anisotropy and rogue dimensions.

    Without `combine`, `where` or `transform` this reads only the statistics that extraction gathered.
    """
    view = view_of(flags.store, flags.where)
    measured: dict[Space, Moments] = {}
    for at_site, spaces in by_view(transformed(raw_spaces(view, flags), flags.transform, flags.fit_on)):
        if len(spaces[0].layers) > 1:
            read, width = spaces[0].reader(), spaces[0].width
            by_piece = (measure(read, rows[:, None], width) for rows, _ in at_site.walk([], BLOCK_VALUES))
            measured[spaces[0]] = sum(by_piece, Moments.empty(width))
        else:
            measured.update(zip(spaces, at_site.measure(layers_of(spaces), spaces[0].scaling).values(), strict=True))
    require_a_pair(view, rows := next(iter(measured.values())).count)
    return Stats(
        rows,
        unless_none(flags.transform),
        tuple(rank_dimensions(space, one, flags.top) for space, one in measured.items()),
    )
