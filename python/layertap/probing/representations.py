"""What is probed: each layer of the stores, or their combination, scaled by the training split alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from layertap.featurizing.gather import Gatherer, recipe_for
from layertap.probing.inputs import Vectors, standardised
from layertap.spaces import group_layers
from layertap.store import Store, settle_transform, view_of
from layertap.transforms import Transformer
from layertap.view import View
from layertap_engine.corpus.paths import PathLike
from layertap_engine.options import Combine, Join, Layer, Layers, Transform, check_choice
from layertap_kernels.arrays import Ints


@dataclass(frozen=True)
class Reader:
    """How layers become features."""

    combine: Combine | None
    join: Join
    transform: Transform | None
    fit_on: Store | PathLike | None

    def groups(self, views: Sequence[View], layers: Layers) -> dict[Layer, tuple[int, ...]]:
        """The layers of each probe, by its name. Every store must have them."""
        chosen = views[0].resolve(layers)
        for view in views:
            view.resolve(chosen)
        check_choice("join", self.join, Join)
        settle_transform(views[0], chosen, self.transform, self.fit_on)
        return group_layers(chosen, self.combine)

    def vectors(self, views: Sequence[View], rows: Sequence[Ints], layers: Sequence[int]) -> list[Vectors]:
        """For train, dev and test."""
        train, scaling = views[0].whole, {}
        if self.transform:
            source = train.only(rows[0]) if self.fit_on is None else view_of(self.fit_on)
            scaling = dict(Transformer.parse(self.transform).fit(source, layers))
        recipe = recipe_for(train, layers, scaling, self.combine or "concat", self.join)
        return standardised([Gatherer(view, layers, recipe) for view in views], rows)
