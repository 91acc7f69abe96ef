"""Turn `--layers`, `--sites`, `--combine` and `--transform` into the vector spaces that a study measures."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from layertap.features.gather import BLOCK_VALUES, Gatherer, recipe_for
from layertap.flags.shared import SpaceFlags
from layertap.stores.store import Store, scaling_for
from layertap.views.choices import Combine, Transform
from layertap.views.view import Scaling, View
from layertap_engine.config.choices import PathLike
from layertap_engine.config.layers import Layer, Site, format_layers, place_name


@dataclass(frozen=True, eq=False)
class Space:
    """A store's vectors at one site: those of one layer or of several combined, after any transform."""

    layer: Layer
    """What results call the space: a layer's number, or a name such as `sum(9-12)`."""
    view: View
    layers: tuple[int, ...]
    """The stored layers that are read."""
    scaling: Scaling
    """The fitted transform of each layer. It is empty for raw vectors."""
    combine: Combine

    @property
    def site(self) -> Site:
        return self.view.site

    @property
    def name(self) -> str:
        return place_name(self)

    @property
    def width(self) -> int:
        return self.view.width * (len(self.layers) if self.combine == "concat" else 1)

    @property
    def block_rows(self) -> int:
        """The number of rows to read at a time."""
        return max(256, BLOCK_VALUES // self.width)

    def on(self, view: View) -> "Space":
        """Return the same layers of another store, under the transform that was fitted for this one."""
        view = view.at(self.site)
        view.resolve(self.layers)  # raises if the store lacks one of them
        return replace(self, view=view)

    def reader(self) -> Gatherer:
        """Return a reader of the vectors. It keeps some of the store mapped in memory, so drop it when done."""
        return Gatherer(self.view, self.layers, recipe_for(self.view, self.layers, self.scaling, self.combine))


def raw_spaces(view: View, flags: SpaceFlags) -> list[Space]:
    """Return the spaces that the flags choose, without any transform, ordered by site and then by layer."""
    spaces = []
    combine = flags.combine
    for at_site, chosen in view.by_site(flags.sites, flags.layers):
        chosen = tuple(sorted(chosen))
        if combine and len(chosen) > 1:
            spaces.append(Space(f"{combine}({format_layers(chosen)})", at_site, chosen, {}, combine))
        else:
            spaces += [Space(layer, at_site, (layer,), {}, "concat") for layer in chosen]
    return spaces


def transformed(spaces: Sequence[Space], transform: Transform | None, fit_on: Store | PathLike | None) -> list[Space]:
    """Return the spaces with the transform fitted for each of their layers."""
    fitted = []
    for view, group in by_view(spaces):
        scaling = scaling_for(view, layers_of(group), transform, fit_on)
        fitted += [replace(space, scaling=scaling) for space in group]
    return fitted


def by_view(spaces: Sequence[Space]) -> list[tuple[View, list[Space]]]:
    """Group the spaces by site, and return each group with the view that it reads."""
    return [(view, list(group)) for view, group in groupby(spaces, lambda space: space.view)]


def layers_of(spaces: Sequence[Space]) -> list[int]:
    return [layer for space in spaces for layer in space.layers]
