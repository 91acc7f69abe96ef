"""`layertap.stats`, which measures each layer's anisotropy and finds its rogue dimensions."""

from dataclasses import dataclass

from layertap.analysis.anisotropy import LayerAnisotropy, rank_dimensions, require_a_pair
from layertap.analysis.results import NEAR_ISOTROPIC
from layertap.analysis.spaces import Space, by_view, layers_of, raw_spaces, transformed
from layertap.features.gather import BLOCK_VALUES, measure
from layertap.flags.shared import within_threads
from layertap.flags.studies import StatsFlags
from layertap.output.results import Result
from layertap.output.sheet import Sheet, Table, decimal
from layertap.stores.store import view_of
from layertap.views.choices import Transform, transform_name, transform_or_none
from layertap_engine.config.declare import takes
from layertap_engine.config.layers import place_name
from layertap_kernels.moments import Moments


@dataclass(frozen=True)
class Stats(Result):
    rows: int
    """How many valid rows were measured."""
    transform: Transform | None
    layers: tuple[LayerAnisotropy, ...]

    def sheet(self) -> Sheet:
        rows = []
        for layer in self.layers:
            shares = "  ".join(f"{dimension.dim:>4} ({dimension.share:.3f})" for dimension in layer.top_dims)
            if layer.anisotropy < NEAR_ISOTROPIC:
                shares = "none: there is no anisotropy to share"
            rows.append([place_name(layer), decimal(layer.anisotropy, 4), decimal(layer.mean_norm, 2), shares])
        headers = ["layer", "anisotropy", "mean norm", "top dimensions (share of the anisotropy)"]
        facts = {"rows": f"{self.rows:,}, {transform_name(self.transform)}"}
        return Sheet("Statistics", facts, [Table(headers, rows, align=">>><")])


@takes(StatsFlags)
@within_threads
def stats(flags: StatsFlags) -> Stats:
    """Return each layer's anisotropy and rogue dimensions.

    Without `combine`, `where` or `transform` this reads only the statistics that extraction gathered.
    """
    view = view_of(flags.store, flags.where)
    measured: dict[Space, Moments] = {}
    for at_site, spaces in by_view(transformed(raw_spaces(view, flags), flags.transform, flags.fit_on)):
        if len(spaces[0].layers) > 1:  # Extraction gathers no statistics for combined layers.
            read, width = spaces[0].reader(), spaces[0].width
            by_batch = (measure(read, rows[:, None], width) for rows, _ in at_site.walk([], BLOCK_VALUES))
            measured[spaces[0]] = sum(by_batch, Moments.empty(width))
        else:
            measured.update(zip(spaces, at_site.measure(layers_of(spaces), spaces[0].scaling).values(), strict=True))
    count = next(iter(measured.values())).count
    require_a_pair(view, count)
    layers = tuple(rank_dimensions(space, moments, flags.top) for space, moments in measured.items())
    return Stats(count, transform_or_none(flags.transform), layers)
