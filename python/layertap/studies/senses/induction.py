"""Cluster one word's occurrences in one space, and describe the clusters."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from layertap.analysis.groups import Groups
from layertap.analysis.spaces import Space
from layertap.features.gather import blocks
from layertap.views.contexts import Context
from layertap.views.view import View
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.cosines import UnitSums, unit_rows
from .agreement import agreement
from .change import changes
from .clusters import by_kmeans, by_linkage, by_substitutes
from .maps import plane_of
from .results import LayerSenses, Occurrence, Sense
from .substitutes import Substitutes

FITTED_ROWS = 2000


@dataclass(frozen=True, eq=False)
class WordStudy:
    """What is asked about a word, in every layer."""

    rows: Ints
    clusters: int | None
    target: Groups | None
    by: Groups | None
    query: tuple[View, int] | None
    top: int
    seed: int
    substitutes: Substitutes | None = None
    """Of the `sample` of their number."""

    def sample(self, size: int) -> Ints:
        """Places in `rows`."""
        return np.sort(np.random.default_rng(self.seed).permutation(len(self.rows))[:size])


class Induction:
    """A sample is clustered. Then every other occurrence streams by, and joins the nearest centre."""

    def __init__(self, space: Space, study: WordStudy, method: str, tick: Callable[[float], None]) -> None:
        self._space, self._study, self._method = space, study, method
        read, rows, by = space.reader().vectors, study.rows, study.by
        weights = study.substitutes.weights if study.substitutes and method == "substitutes" else None
        sample = unit_rows(read(rows[fitted := study.sample(FITTED_ROWS if weights is None else len(weights))]))
        if weights is not None:
            self._clustering = by_substitutes(sample, weights, study.clusters)
        elif method == "kmeans":
            self._clustering = by_kmeans(sample, study.clusters, study.seed)
        else:
            self._clustering = by_linkage(sample, study.clusters)
        plane, asked = plane_of(sample), np.zeros(space.width, np.float32)
        if study.query:
            view, row = study.query
            asked = unit_rows(space.on(view).reader().vectors(np.array([row])))[0]

        self.assigned, self.points = np.full(len(rows), -1), np.empty((len(rows), 2))
        self.assigned[fitted] = self._clustering.labels
        self._fit, self._likeness = np.empty(len(rows), np.float32), np.empty(len(rows), np.float32)
        self._sums = UnitSums(len(by.names) if by else 0, space.width)
        for block in blocks(len(rows), space.width):
            units = unit_rows(read(rows[block]))
            cosines, known = self._clustering.cosines(units), self.assigned[block]
            self.assigned[block] = np.where(known < 0, cosines.argmax(axis=1), known)
            self._fit[block] = cosines[np.arange(len(units)), self.assigned[block]]
            self.points[block], self._likeness[block] = units @ plane, units @ asked
            if by:
                self._sums.add(units, by.numbers[block])
            tick(0)
        self.points -= self.points.mean(axis=0)

        self._members = [np.flatnonzero(self.assigned == sense) for sense in range(len(self._clustering.centres))]
        self._typical = [members[self._highest(self._fit[members])] for members in self._members]
        self._outliers = self._highest(-self._fit)[: len(rows) // 5]  # among few, none stands out
        self._nearest = self._highest(self._likeness) if study.query else np.empty(0, np.int64)

    @property
    def quoted(self) -> Ints:
        """The rows whose contexts `describe` needs."""
        return self._study.rows.take(np.concatenate([*self._typical, self._outliers, self._nearest]))

    def describe(self, contexts: dict[int, Context], accuracy: float | None) -> LayerSenses:
        rows, target, by = self._study.rows, self._study.target, self._study.by

        def quote(chosen: Ints, cosines: Floats) -> tuple[Occurrence, ...]:
            return tuple(Occurrence(*contexts[rows[at]], int(self.assigned[at]), float(cosines[at])) for at in chosen)

        adjusted_rand, b_cubed = agreement(self.assigned, target.numbers) if target else (None, None)
        groups, changed = changes(by, self.assigned, len(self._members), self._sums) if by else ((), ())
        return LayerSenses(
            layer=self._space.layer,
            site=self._space.site,
            senses=tuple(
                Sense(
                    len(members), quote(typical, self._fit), target.tally(members) if target else {}, self._name(number)
                )
                for number, (members, typical) in enumerate(zip(self._members, self._typical, strict=True))
            ),
            silhouette=self._clustering.silhouette,
            outliers=quote(self._outliers, self._fit),
            adjusted_rand=adjusted_rand,
            b_cubed=b_cubed,
            method=self._method,
            accuracy=accuracy,
            groups=groups,
            changes=changed,
            nearest=quote(self._nearest, self._likeness),
        )

    def _name(self, sense: int) -> tuple[str, ...]:
        known = self._study.substitutes
        return known.typical(self.assigned[self._study.sample(len(known.weights))] == sense) if known else ()

    def _highest(self, cosines: Floats) -> Ints:
        return np.argsort(-cosines, kind="stable")[: self._study.top]
