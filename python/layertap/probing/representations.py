"""What is probed: each layer of the stores, or their combination, scaled by the training split alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from layertap.featurizing.gather import Gatherer, recipe_for
from layertap.probing.inputs import Vectors, standardised
from layertap.spaces import Space, by_view, layers_of, raw_spaces
from layertap.store import Store, settle_transform, view_of
from layertap.transforms import Transformer
from layertap.view import View
from layertap_engine.corpus.paths import PathLike
from layertap_engine.options import Combine, Join, Layers, Transform, check_choice
from layertap_engine.taps import Site, Sites
from layertap_kernels.arrays import Ints


@dataclass(frozen=True)
class Reader:
    """How layers become features."""

    combine: Combine | None
    join: Join
    transform: Transform | None
    fit_on: Store | PathLike | None

    def spaces(self, views: Sequence[View], sites: Sites | None, layers: Layers) -> list[Space]:
        """One for each probe, on the first store. Every store must have them."""
        check_choice("join", self.join, Join)
        spaces = raw_spaces(views[0], sites, layers, self.combine)
        for view, own in by_view(spaces):
            for other in views:
                other.at(view.site).resolve(layers_of(own))
            settle_transform(view, layers_of(own), self.transform, self.fit_on)
        return spaces

    def vectors(self, views: Sequence[View], rows: Sequence[Ints], site: Site, layers: Sequence[int]) -> list[Vectors]:
        """For train, dev and test."""
        views = [view.at(site) for view in views]
        train, scaling = views[0].whole, {}
        if self.transform:
            source = train.only(rows[0]) if self.fit_on is None else view_of(self.fit_on).at(site)
            scaling = dict(Transformer.parse(self.transform).fit(source, layers))
        recipe = recipe_for(train, layers, scaling, self.combine or "concat", self.join)
        return standardised([Gatherer(view, layers, recipe) for view in views], rows)
