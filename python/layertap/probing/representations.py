"""What is probed: each layer of the stores, or their combination, scaled by the training split alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from layertap.featurizing.gather import Gatherer, recipe_for
from layertap.probing.inputs import Vectors, standardised
from layertap.probing.results import Layer
from layertap.store import Store, scaling_for
from layertap.view import View
from layertap_engine.corpus.paths import PathLike
from layertap_engine.options import Combine, Join, Layers, Transform, combination_name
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
        scaling_for(views[0], chosen, self.transform, self.fit_on or (Store(views[0]) if self.transform else None))
        recipe_for(views[0], chosen, {}, self.combine or "concat", self.join)
        if self.combine and len(chosen) > 1:
            return {combination_name(self.combine, chosen): chosen}
        return {layer: (layer,) for layer in chosen}

    def vectors(self, views: Sequence[View], rows: Sequence[Ints], layers: Sequence[int]) -> list[Vectors]:
        """For train, dev and test."""
        train = views[0].whole
        if self.transform and self.fit_on is None:
            scaling = train.only(rows[0]).measure(layers, {})
        else:
            scaling = dict(scaling_for(train, layers, self.transform, self.fit_on))
        recipe = recipe_for(train, layers, scaling, self.combine or "concat", self.join)
        return standardised([Gatherer(view, layers, recipe) for view in views], rows)
