"""What a study measures: one layer's vectors, or those of some layers combined, as transformed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from layertap.featurizing.gather import BLOCK_VALUES, Gatherer, recipe_for
from layertap.view import Scaling, View
from layertap_engine.options import Combine, Layer, check_choice, combination_name


def group_layers(layers: Sequence[int], combine: Combine | None) -> dict[Layer, tuple[int, ...]]:
    """The layers behind each result, by its name."""
    if combine is not None:
        check_choice("combine", combine, Combine)
    if combine and len(layers) > 1:
        return {combination_name(combine, layers): tuple(layers)}
    return {layer: (layer,) for layer in layers}


@dataclass(frozen=True, eq=False)
class Space:
    name: Layer
    view: View
    layers: tuple[int, ...]
    scaling: Scaling
    combine: Combine

    @property
    def width(self) -> int:
        return self.view.width * (len(self.layers) if self.combine == "concat" else 1)

    @property
    def block_rows(self) -> int:
        return max(256, BLOCK_VALUES // self.width)

    def on(self, view: View) -> "Space":
        """Another store's rows, under the same fitted transform."""
        return replace(self, view=view)

    def reader(self) -> Gatherer:
        """It keeps some of the store mapped, so drop it when done."""
        return Gatherer(self.view, self.layers, recipe_for(self.view, self.layers, self.scaling, self.combine))


def spaces_of(view: View, layers: Sequence[int], combine: Combine | None, scaling: Scaling) -> list[Space]:
    view.require_vectors()
    return [Space(name, view, own, scaling, combine or "concat") for name, own in group_layers(layers, combine).items()]
