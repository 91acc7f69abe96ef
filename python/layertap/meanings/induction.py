"""Cluster one word's occurrences in one space, and describe the clusters."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from layertap.featurizing.gather import blocks
from layertap.meanings.change import changes
from layertap.meanings.clusters import adjusted_rand, cluster
from layertap.meanings.contexts import Context
from layertap.meanings.labels import Labels
from layertap.meanings.maps import plane_of
from layertap.meanings.results import LayerSenses, Occurrence, Sense
from layertap.spaces import Space
from layertap.view import View
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.cosines import UnitSums, unit_rows

FITTED_ROWS = 2000


@dataclass(frozen=True, eq=False)
class Question:
    """What is asked about a word, in every layer."""

    rows: Ints
    clusters: int | None
    target: Labels | None
    by: Labels | None
    query: tuple[View, int] | None
    top: int
    seed: int


class Induction:
    """Centres are fitted on a sample. Then every occurrence streams by, and joins the nearest."""

    def __init__(self, space: Space, question: Question, tick: Callable[[float], None]) -> None:
        self._space, self._question = space, question
        read, rows, by = space.reader().vectors, question.rows, question.by
        fitted = np.sort(np.random.default_rng(question.seed).permutation(rows)[:FITTED_ROWS])
        self._clustering = cluster(sample := unit_rows(read(fitted)), question.clusters, question.seed)
        plane, asked = plane_of(sample), np.zeros(space.width, np.float32)
        if question.query:
            view, row = question.query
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
        self._typical = [own[self._highest(self._fit[own])] for own in self._members]
        self._outliers = self._highest(-self._fit)
        self._nearest = self._highest(self._likeness) if question.query else np.empty(0, np.int64)

    @property
    def quoted(self) -> Ints:
        """The rows whose contexts `describe` needs."""
        return self._question.rows.take(np.concatenate([*self._typical, self._outliers, self._nearest]))

    def describe(self, contexts: dict[int, Context], accuracy: float | None) -> LayerSenses:
        rows, target, by = self._question.rows, self._question.target, self._question.by

        def quote(chosen: Ints, cosines: Floats) -> tuple[Occurrence, ...]:
            return tuple(Occurrence(*contexts[rows[at]], int(self.assigned[at]), float(cosines[at])) for at in chosen)

        agreement = None
        if target:
            agreement = adjusted_rand(self.assigned[labelled := target.numbers >= 0], target.numbers[labelled])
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
        return np.argsort(-cosines, kind="stable")[: self._question.top]
