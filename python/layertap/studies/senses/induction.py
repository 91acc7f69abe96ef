"""Cluster one word's occurrences in one space, and describe the clusters."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import adjusted_rand_score

from layertap.analysis.groups import Groups
from layertap.analysis.spaces import Space
from layertap.features.gather import blocks
from layertap.views.contexts import Context
from layertap.views.view import View
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.cosines import UnitSums, unit_rows
from .change import changes
from .clusters import cluster
from .maps import plane_of
from .results import LayerSenses, Occurrence, Sense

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


class Induction:
    """Centres are fitted on a sample. Then every occurrence streams by, and joins the nearest."""

    def __init__(self, space: Space, study: WordStudy, tick: Callable[[float], None]) -> None:
        self._space, self._study = space, study
        read, rows, by = space.reader().vectors, study.rows, study.by
        fitted = np.sort(np.random.default_rng(study.seed).permutation(rows)[:FITTED_ROWS])
        self._clustering = cluster(sample := unit_rows(read(fitted)), study.clusters, study.seed)
        plane, asked = plane_of(sample), np.zeros(space.width, np.float32)
        if study.query:
            view, row = study.query
            asked = unit_rows(space.on(view).reader().vectors(np.array([row])))[0]

        self.assigned, self.points = np.empty(len(rows), np.int64), np.empty((len(rows), 2))
        self._fit, self._likeness = np.empty(len(rows), np.float32), np.empty(len(rows), np.float32)
        self._sums = UnitSums(len(by.names) if by else 0, space.width)
        for block in blocks(len(rows), space.width):
            units = unit_rows(read(rows[block]))
            self.assigned[block], self._fit[block] = self._clustering.assign(units)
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

        agreement = None
        if target:
            labelled = target.numbers >= 0
            agreement = float(adjusted_rand_score(self.assigned[labelled], target.numbers[labelled]))
        groups, changed = changes(by, self.assigned, len(self._members), self._sums) if by else ((), ())
        return LayerSenses(
            layer=self._space.layer,
            site=self._space.site,
            senses=tuple(
                Sense(len(members), quote(typical, self._fit), target.tally(members) if target else {})
                for members, typical in zip(self._members, self._typical, strict=True)
            ),
            silhouette=self._clustering.silhouette,
            outliers=quote(self._outliers, self._fit),
            adjusted_rand=agreement,
            accuracy=accuracy,
            groups=groups,
            changes=changed,
            nearest=quote(self._nearest, self._likeness),
        )

    def _highest(self, cosines: Floats) -> Ints:
        return np.argsort(-cosines, kind="stable")[: self._study.top]
