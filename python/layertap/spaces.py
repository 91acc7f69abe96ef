"""What a study measures: the vectors of one layer at one site, or those of some layers combined, as transformed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from layertap.featurizing.gather import BLOCK_VALUES, Gatherer, recipe_for
from layertap.store import Store, scaling_for
from layertap.view import Scaling, View
from layertap_engine.corpus.paths import PathLike
from layertap_engine.options import Combine, Layer, Layers, Transform, check_choice, combination_name
from layertap_engine.taps import Site, Sites, place_name


@dataclass(frozen=True, eq=False)
class Space:
    layer: Layer
    view: View
    layers: tuple[int, ...]
    scaling: Scaling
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
        return max(256, BLOCK_VALUES // self.width)

    def on(self, view: View) -> "Space":
        """Another store's rows, under the same fitted transform."""
        (view := view.at(self.site)).resolve(self.layers)
        return replace(self, view=view)

    def reader(self) -> Gatherer:
        """It keeps some of the store mapped, so drop it when done."""
        return Gatherer(self.view, self.layers, recipe_for(self.view, self.layers, self.scaling, self.combine))


def raw_spaces(view: View, sites: Sites | None, layers: Layers, combine: Combine | None) -> list[Space]:
    """Site by site, in layer order."""
    if combine is not None:
        check_choice("combine", combine, Combine)
    spaces = []
    for own, chosen in view.by_site(sites, layers):
        chosen = tuple(sorted(chosen))
        if combine and len(chosen) > 1:
            spaces.append(Space(combination_name(combine, chosen), own, chosen, {}, combine))
        else:
            spaces += [Space(layer, own, (layer,), {}, "concat") for layer in chosen]
    return spaces


def transformed(spaces: Sequence[Space], transform: Transform | None, fit_on: Store | PathLike | None) -> list[Space]:
    fitted = []
    for view, own in by_view(spaces):
        scaling = scaling_for(view, layers_of(own), transform, fit_on)
        fitted += [replace(space, scaling=scaling) for space in own]
    return fitted


def by_view(spaces: Sequence[Space]) -> list[tuple[View, list[Space]]]:
    """Those of each site."""
    return [(view, list(own)) for view, own in groupby(spaces, lambda space: space.view)]


def layers_of(spaces: Sequence[Space]) -> list[int]:
    return [layer for space in spaces for layer in space.layers]
