"""What is probed: each layer of the stores, or their combination, scaled by the training split alone."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import xxhash

from layertap.analysis.folds import Round
from layertap.analysis.spaces import Space, by_view, layers_of, raw_spaces
from layertap.features.gather import Gatherer, recipe_for
from layertap.flags.shared import SpaceFlags
from layertap.stores.store import settle_transform, view_of
from layertap.views.choices import Join, unless_none
from layertap.views.transforms import TransformSpec
from layertap.views.view import View
from layertap_engine.config.taps import Site
from layertap_kernels.featurize import Recipe
from .inputs import Vectors, standardised


@dataclass(frozen=True, eq=False)
class Featurizer:
    """How layers become features."""

    flags: SpaceFlags
    join: Join = "concat"
    _recipes: dict[Hashable, Recipe] = field(default_factory=dict)
    """Those fitted so far. Targets and seeds that train on the same rows share them."""

    def spaces(self, views: Sequence[View]) -> list[Space]:
        """One for each probe, on the first store. Every store must have them."""
        spaces = raw_spaces(views[0], self.flags)
        for view, of_site in by_view(spaces):
            for other in views:
                other.at(view.site).resolve(layers_of(of_site))
            settle_transform(view, layers_of(of_site), self.flags.transform, self.flags.fit_on)
        return spaces

    def vectors(self, site: Site, layers: Sequence[int], splits: Round) -> list[Vectors]:
        """For train, dev and test."""
        views, rows = [split.view.at(site) for split in splits], [split.examples.rows for split in splits]
        train, scaling = views[0].whole, {}
        key = train, tuple(layers), rows[0].shape, xxhash.xxh3_128_digest(rows[0].tobytes())
        if key not in self._recipes:
            if unless_none(self.flags.transform):
                source = train.only(rows[0]) if self.flags.fit_on is None else view_of(self.flags.fit_on).at(site)
                scaling = dict(TransformSpec.parse(self.flags.transform).fit(source, layers, train))
            recipe = recipe_for(train, layers, scaling, self.flags.combine or "concat", self.join)
            self._recipes[key] = standardised([Gatherer(train, layers, recipe)], rows[:1])[0].readers[0].recipe
        return [
            Vectors((Gatherer(view, layers, self._recipes[key]),), own) for view, own in zip(views, rows, strict=True)
        ]
