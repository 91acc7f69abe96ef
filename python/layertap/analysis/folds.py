"""Divide examples into train, dev and test by record: once, or in folds where one test split would be small."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap.features.examples import Examples
from layertap.views.compatibility import record_texts, warn_of_overlap
from layertap.views.view import View
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Ints
from .results import Sizes
from .splits import HELD_OUT, SPLITS

FOLDS = 5
FEW_TESTED, FEW_RECORDS = 200, 5
"""A test split with fewer examples, or fewer records, is small."""
_FEW_TUNING = 100
"""A dev split with fewer examples is small."""
_DEV_SHARES = 4


@dataclass(frozen=True, eq=False)
class Split:
    origin: str
    """The split whose store it reads: its own, or train."""
    view: View
    examples: Examples
    places: Ints
    """Its examples' numbers among those of all the stores."""

    def take(self, chosen: Ints) -> "Split":
        return replace(self, examples=self.examples.take(chosen), places=self.places[chosen])


Round = Sequence[Split]
"""The train, dev and test splits of one probe."""


@dataclass(frozen=True, eq=False)
class Design:
    given: Sequence[Split]
    """All the examples of each store."""
    folds: Sequence[Sequence[Round]]
    """A fold's rounds share its test split. It has several where one dev split would be small."""

    @property
    def first(self) -> Round:
        return self.folds[0][0]

    @property
    def tests(self) -> list[Split]:
        return [rounds[0][2] for rounds in self.folds]

    @cached_property
    def tested(self) -> Ints:
        """The places of the examples that are tested, fold by fold. Predictions come in this order."""
        return np.concatenate([test.places for test in self.tests])

    @cached_property
    def tested_records(self) -> Ints:
        return np.concatenate([test.examples.records for test in self.tests])

    @property
    def sizes(self) -> Sizes:
        """Train and dev are those of an average probe. Test counts all folds."""
        train, dev = np.mean([[len(one.places) for one in own[:2]] for rounds in self.folds for own in rounds], axis=0)
        return Sizes(round(train), round(dev), len(self.tested))


def make_design(views: Mapping[str, View], examples: Mapping[str, Examples], seed: int, folds: int | None) -> Design:
    """A split that has no store is taken from the training store's records."""
    given, first = dict[str, Split](), 0
    for name in (name for name in SPLITS if name in views):
        if not len(found := examples[name]):
            raise InputError(f"{views[name].name} has no example for --{name}. Check --target, --where and --exclude.")
        given[name] = Split(name, views[name], found, np.arange(first, first := first + len(found)))
    if "test" in given and folds not in (None, 1):
        raise InputError("--folds tests on each part of the training store in turn. Leave it out, or the test split.")
    divided = [[list(given.values())]] if len(given) == len(SPLITS) else _Divider(given, seed).folds(folds)
    _warn_of_shared_texts(design := Design(list(given.values()), divided))
    return design


class _Divider:
    """Records with the same text form a group, which is never divided."""

    def __init__(self, given: Mapping[str, Split], seed: int) -> None:
        self._given, self._train = given, given["train"]
        whole = self._train.view.whole
        records = np.asarray(whole.records["record"])
        texts = record_texts(whole, records).combine_chunks()
        first_alike = records[np.asarray(pc.index_in(texts, texts))]
        self._groups = first_alike[np.searchsorted(records, whole.places[0][self._train.examples.rows])]
        """(examples, sides): each is named after its first record."""
        groups = np.unique(self._groups)
        # A group's turn does not depend on which others have examples, so two models' stores split alike.
        self._shuffled = groups[np.argsort(np.random.default_rng(seed).random(groups[-1] + 1)[groups])]

    def folds(self, count: int | None) -> list[list[Round]]:
        held = max(1, round(HELD_OUT * (size := len(self._shuffled))))
        if test := self._given.get("test"):
            folds = [self._rounds(self._shuffled, held, test, may_repeat=count is None)]
        elif count == 1 or (count is None and not self._is_small(self._shuffled[:held])):
            folds = [self._rounds(self._shuffled[held:], held, self._of(self._shuffled[:held]), may_repeat=not count)]
        elif count and count > size:
            raise InputError(f"--folds {count} is too many for {size} records with different texts. Give at most that.")
        else:
            dealt, count = self._stratified(), count or min(FOLDS, size)
            tests = [dealt[fold::count] for fold in range(count)]
            rests = [dealt[~np.isin(dealt, test)] for test in tests]
            folds = [self._rounds(rest, 0, self._of(test)) for rest, test in zip(rests, tests, strict=True)]
        if not all(len(split.places) for rounds in folds for own in rounds for split in own):
            has_pairs = self._groups.shape[1] > 1
            raise InputError(
                f"{self._train.view.name} has examples in only {size} different text{'s' * (size > 1)}, which is "
                "too few to split. Extract more, make each sentence a record, or give --dev and --test."
                + " Pairs can also have a column named split."
                * has_pairs
            )
        used = [rounds[0][2] for rounds in folds] if len(folds) > 1 else [one for own in folds[0] for one in own]
        if crossing := np.count_nonzero(~np.isin(self._train.places, np.concatenate([one.places for one in used]))):
            log.warning(
                "Leaving out %d pairs whose records fall in two splits. A column named split keeps them.", crossing
            )
        return folds

    def _is_small(self, test: Ints) -> bool:
        return len(test) < FEW_RECORDS or len(self._of(test).places) < FEW_TESTED

    def _rounds(self, groups: Ints, held: int, test: Split, *, may_repeat: bool = True) -> list[Round]:
        """Dev takes the first `held` of the groups, or with 0 every tenth. If that is small, quarters take turns."""
        if dev := self._given.get("dev"):
            return [(self._of(groups), dev, test)]
        devs = [groups[:held] if held else groups[:: round(1 / HELD_OUT)]]
        if may_repeat and len(groups) > 1 and len(self._of(devs[0]).places) < _FEW_TUNING:
            shares = [groups[share::_DEV_SHARES] for share in range(min(_DEV_SHARES, len(groups)))]
            devs = shares[: math.ceil(_FEW_TUNING / max(1, len(self._of(shares[0]).places)))]
        return [(self._of(groups[~np.isin(groups, own)]), self._of(own), test) for own in devs]

    def _stratified(self) -> Ints:
        """The groups by label, if each has just one. Every nth of them then has its share of each label."""
        groups, labels = self._groups[:, 0], self._train.examples.labels
        if labels is None or pa.types.is_floating(labels.type):
            return self._shuffled
        codes, of_group = np.asarray(pc.rank(labels, tiebreaker="dense")), np.zeros(self._groups.max() + 1, np.uint64)
        of_group[groups] = codes
        is_fit = np.array_equal(of_group[groups], codes) and codes.max() <= len(self._shuffled) / 2
        return self._shuffled[np.argsort(of_group[self._shuffled] * is_fit, kind="stable")]

    def _of(self, groups: Ints) -> Split:
        return self._train.take(np.flatnonzero(np.isin(self._groups, groups).all(axis=1)))


def _warn_of_shared_texts(design: Design) -> None:
    """Splits that are made here share no text, but those that were given may."""
    known, tuned, tested = (record_texts(split.view, np.unique(split.examples.records)) for split in design.first)
    for name, others in {"train": known, "dev": tuned}.items():
        warn_of_overlap(tested, others, name)
