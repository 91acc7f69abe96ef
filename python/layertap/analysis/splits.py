"""Divide examples into train, dev and test splits.

The user may give a store for each split, or a column that names the splits. Any split that is still missing is taken
from the training store: once, or by cross-validation where a single test split would be small. Whole records or groups
are held out, or contiguous stretches where there are too few of those.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap.features.examples import Examples, column_of
from layertap.stores.store import Store, view_of
from layertap.views.compatibility import check_alike, record_texts, warn_of_overlap
from layertap.views.view import View
from layertap_engine.config.choices import PathLike, Where
from layertap_engine.system.errors import InputError, counted, log
from layertap_kernels.arrays import Ints
from .fold_groups import by_column, by_stretch, by_text
from .results import Sizes

SPLITS = ("train", "dev", "test")
HELD_OUT = 0.1
"""The share of the training records that a missing dev or test split takes."""
MAX_CLASSES = 10_000
"""The most classes that a probe or a fine-tuned model may have."""

_DEFAULT_FOLDS = 5
_MIN_TEST_EXAMPLES = 200
_MIN_TEST_RECORDS = 5
"""If the test split would have fewer examples or fewer records than these, the store is cross-validated."""
_MIN_DEV_EXAMPLES = 100
"""If the dev split would have fewer examples, quarters of the training records take turns as the dev split."""
_STRETCHES_PER_FOLD = 10
"""A fold of contiguous examples is made of this many shorter stretches. Those serve for dev splits and intervals."""
_MIN_STRETCH = 2
"""The fewest examples in one of those."""

_SPLIT_SPELLINGS = (
    dict.fromkeys(["train", "training", "tr"], "train")
    | dict.fromkeys(["dev", "development", "validation", "valid", "val", "va", "trial"], "dev")
    | dict.fromkeys(["test", "testing", "te"], "test")
)


def open_stores(stores: Sequence[Store | PathLike | None], where: Where) -> dict[str, View]:
    """Open the train, dev and test stores, passing over any that is None, and refuse stores that do not match."""
    views = {name: view_of(store, where) for name, store in zip(SPLITS, stores, strict=True) if store is not None}
    check_alike(list(views.values()))
    return views


def split_by_column(views: Mapping[str, View], column: str) -> dict[str, View]:
    """Divide one store by a column that names each row's split. Rows that have no value there are left out."""
    if len(views) > 1:
        raise InputError("--split-by divides one store. Leave it out, or --dev and --test.")
    view = views["train"]
    values: dict[str, list[object]] = {}
    for value in column_of(view.whole, column, "split-by").take(view.numbers).unique().drop_null().to_pylist():
        split = _SPLIT_SPELLINGS.get(str(value).strip().lower())
        if not split:
            raise InputError(
                f"{column} holds {value!r:.40}, and --split-by needs train, dev or test. "
                "Leave those rows out with --where."
            )
        values.setdefault(split, []).append(value)
    if "train" not in values:
        raise InputError(f"No row of {view.name} has the {column} train. Check --split-by and --where.")
    return {split: view.select({column: values[split]}) for split in SPLITS if split in values}


@dataclass(frozen=True, eq=False)
class DataSplit:
    """Some examples, and the store that has their vectors."""

    source: str
    """Which store the examples come from: "train", "dev" or "test"."""
    view: View
    examples: Examples
    indices: Ints
    """Each example's index when the examples of all the stores are put end to end."""

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, chosen: Ints) -> Self:
        return replace(self, examples=self.examples.take(chosen), indices=self.indices[chosen])


class TrainDevTest(NamedTuple):
    """The three splits with which one probe is trained and tested."""

    train: DataSplit
    dev: DataSplit
    test: DataSplit


Fold = Sequence[TrainDevTest]
"""The rounds of training that share one test split.

There is usually one. Where a dev split would be small there are several, each with a different dev split, and their
predictions are averaged.
"""


@dataclass(frozen=True, eq=False)
class SplitPlan:
    """How a study's examples are divided. Without cross-validation there is one fold."""

    given: Sequence[DataSplit]
    """All the examples of each store that the user gave. The training store is first."""
    folds: Sequence[Fold]
    units: Ints | None = None
    """For each example of the training store, the record, group or stretch that it stays with in any split."""
    tested_groups: Ints | None = None
    """For each of those examples, its group or stretch, if those are tested in place of records."""
    has_stretches: bool = False
    """Whether the test splits are contiguous stretches."""

    @property
    def first_round(self) -> TrainDevTest:
        return self.folds[0][0]

    @property
    def test_splits(self) -> list[DataSplit]:
        return [fold[0].test for fold in self.folds]

    @cached_property
    def test_indices(self) -> Ints:
        """The indices of all the test examples, fold by fold. Predictions come in this order."""
        return np.concatenate([test.indices for test in self.test_splits])

    @cached_property
    def test_groups(self) -> Ints:
        """What an interval resamples: each test example's record, group or stretch, in the order of `test_indices`."""
        if self.tested_groups is not None:
            return self.tested_groups[self.test_indices]
        return np.concatenate([test.examples.records for test in self.test_splits])

    def untested(self, fold: Fold) -> DataSplit | None:
        """Return a fold's train and dev examples as one split, if data is scarce and the user gave no dev split."""
        train, dev, _ = fold[0]
        if dev.source != "train" or len(self.folds) == len(fold) == 1:
            return None
        return self.given[0].take(np.union1d(train.indices, dev.indices))

    @property
    def sizes(self) -> Sizes:
        """The mean size of the train and dev splits, and the total size of the test splits."""
        rounds = [splits for fold in self.folds for splits in fold]
        train, dev = np.mean([(len(splits.train), len(splits.dev)) for splits in rounds], axis=0)
        return Sizes(round(train), round(dev), len(self.test_indices))


def plan_splits(
    views: Mapping[str, View],
    examples: Mapping[str, Examples],
    seed: int,
    folds: int | None,
    group_by: str | None = None,
    *,
    may_cut: bool = False,
) -> SplitPlan:
    """Divide the examples. A split that has no store of its own is taken from the training store.

    That holds out whole records, or the groups that agree in the column `group_by`. If there are too few of them, and
    `may_cut` allows it, they are cut into stretches.
    """
    given: dict[str, DataSplit] = {}
    start = 0
    for name in SPLITS:
        if name not in views:
            continue
        count = len(examples[name])
        if not count:
            raise InputError(f"{views[name].name} has no example for --{name}. Check --target, --where and --exclude.")
        given[name] = DataSplit(name, views[name], examples[name], np.arange(start, start + count))
        start += count
    if "test" in given and folds not in (None, 1):
        raise InputError("--folds tests on each part of the training store in turn. Leave it out, or the test split.")

    if len(given) < len(SPLITS):
        plan = _Splitter(given, seed, group_by).plan(folds, may_cut=may_cut)
    elif group_by:
        raise InputError("--group-by says how to split a store, and all three splits are given. Leave it out.")
    else:
        plan = SplitPlan(list(given.values()), [[TrainDevTest(**given)]])
    _warn_of_shared_texts(plan)
    return plan


class _Splitter:
    """Takes the missing splits from the training store. A group of examples is never divided between splits.

    By default, a group is the records that have one text.
    """

    def __init__(self, given: Mapping[str, DataSplit], seed: int, group_by: str | None) -> None:
        self._given, self._seed, self._group_by = given, seed, group_by
        self._train = train = given["train"]
        self._use(by_column(train.view, train.examples, group_by) if group_by else by_text(train.view, train.examples))

    def _use(self, example_groups: Ints) -> None:
        self._example_groups = example_groups
        """(examples, sides): the group of each row of each example."""
        # Every number draws a sort key, whether or not it has examples. So the stores of two models are split alike
        # even if one of them lacks some rows.
        groups = np.unique(example_groups)
        sort_keys = np.random.default_rng(self._seed).random(groups[-1] + 1)
        self._shuffled = groups[np.argsort(sort_keys[groups])]

    def plan(self, count: int | None, *, may_cut: bool) -> SplitPlan:
        """Plan `count` folds. If it is None, the amount of data decides whether to cross-validate."""
        is_tested = "test" not in self._given
        groups, enough = self._example_groups[:, 0], max(count or 0, _DEFAULT_FOLDS)
        tested_groups, has_stretches = groups if self._group_by and is_tested else None, False
        may_cut &= len(self._shuffled) < enough and len(groups) >= enough * _STRETCHES_PER_FOLD * _MIN_STRETCH
        may_cut = may_cut and not self._has_one_label_in_each_group()  # a probe could tell such labels by their group
        wanted = count or (len(self._shuffled) if self._group_by else _DEFAULT_FOLDS)
        if may_cut and (not is_tested or len(self._shuffled) >= max(2, wanted)):
            folds = self._folds_of_few_groups(wanted if is_tested else count)
        elif may_cut:
            folds = self._folds_of_stretches(count or _DEFAULT_FOLDS)
            tested_groups, has_stretches = self._example_groups[:, 0], True
        else:
            folds = self._folds_of_groups(count)
        self._refuse_empty_splits(folds)
        self._warn_of_divided_pairs(folds)
        return SplitPlan(list(self._given.values()), folds, self._example_groups[:, 0], tested_groups, has_stretches)

    def _folds_of_groups(self, count: int | None) -> list[Fold]:
        held_out = max(1, round(HELD_OUT * len(self._shuffled)))
        first_tenth, rest = self._shuffled[:held_out], self._shuffled[held_out:]
        if "test" in self._given:
            return [self._fold(self._shuffled, first_tenth, self._given["test"], may_rotate_dev=count is None)]
        if count == 1 or (count is None and not self._is_too_small_to_test(first_tenth)):
            return [self._fold(rest, rest[:held_out], self._split_of(first_tenth), may_rotate_dev=count is None)]
        count = count or min(_DEFAULT_FOLDS, len(self._shuffled))
        if count > len(self._shuffled):
            raise InputError(f"--folds {count} is too many for {self._describe_groups()}. Give at most that.")
        groups = self._stratified()
        return [self._fold_that_tests(groups[number::count], groups) for number in range(count)]

    def _folds_of_few_groups(self, count: int | None) -> list[Fold]:
        """Test whole groups, but take the dev split from stretches, since too few groups are left for that."""
        groups, stretches = self._shuffled, _DEFAULT_FOLDS * _STRETCHES_PER_FOLD
        self._use(self._example_groups * stretches + by_stretch(self._train.view, self._train.examples, stretches))
        if "test" in self._given:
            return self._folds_of_groups(count)
        tests = [groups[:1]] if count == 1 else [groups[number::count] for number in range(count or 0)]
        units = self._shuffled
        return [self._fold_that_tests(units[np.isin(units // stretches, test)], units) for test in tests]

    def _folds_of_stretches(self, count: int) -> list[Fold]:
        """Test `count` contiguous parts of the examples in turn or, for a single fold, their last tenth."""
        (log.warning if self._group_by else log.info)(
            "%s has only %s, so contiguous stretches of it are held out.",
            self._train.view.name,
            self._describe_groups(),
        )
        parts = count if count > 1 else round(1 / HELD_OUT)
        self._use(by_stretch(self._train.view, self._train.examples, parts * _STRETCHES_PER_FOLD))
        units = self._shuffled
        tests = (units[units // _STRETCHES_PER_FOLD == part] for part in range(parts - count, parts))
        return [self._fold_that_tests(test, units) for test in tests]

    def _fold_that_tests(self, test_groups: Ints, groups: Ints) -> Fold:
        others = groups[~np.isin(groups, test_groups)]
        return self._fold(others, others[:: round(1 / HELD_OUT)], self._split_of(test_groups), may_rotate_dev=True)

    def _describe_groups(self) -> str:
        count = len(self._shuffled)
        return f"{counted(count, 'value')} of {self._group_by}" if self._group_by else counted(count, "different text")

    def _is_too_small_to_test(self, groups: Ints) -> bool:
        return len(groups) < _MIN_TEST_RECORDS or len(self._split_of(groups)) < _MIN_TEST_EXAMPLES

    def _has_one_label_in_each_group(self) -> bool:
        labels, groups = self._train.examples.labels, self._example_groups[:, 0]
        if labels is None:
            return False
        codes = np.asarray(pc.rank(labels, tiebreaker="dense"), np.int64)
        return len(np.unique(groups * (codes.max() + 1) + codes)) == len(np.unique(groups))

    def _stratified(self) -> Ints:
        """Return the shuffled groups sorted by label, so that taking every nth gives a fair share of each label.

        They stay unsorted unless each group has one label, and there are at least twice as many groups as labels.
        """
        labels = self._train.examples.labels
        if labels is None or pa.types.is_floating(labels.type) or not self._has_one_label_in_each_group():
            return self._shuffled
        code_of_group = np.zeros(self._example_groups.max() + 1, np.uint64)
        code_of_group[self._example_groups[:, 0]] = pc.rank(labels, tiebreaker="dense")
        if code_of_group.max() > len(self._shuffled) / 2:
            return self._shuffled
        return self._shuffled[np.argsort(code_of_group[self._shuffled], kind="stable")]

    def _fold(self, groups: Ints, dev_groups: Ints, test: DataSplit, *, may_rotate_dev: bool) -> Fold:
        """Divide the `groups` into train and dev.

        The dev split is the user's, or else the `dev_groups`. If those have too few examples, quarters of the groups
        take turns instead, for as many rounds as it takes to have enough dev examples in all.
        """
        if "dev" in self._given:
            return [TrainDevTest(self._split_of(groups), self._given["dev"], test)]
        turns = [dev_groups]
        if may_rotate_dev and len(groups) > 1 and len(self._split_of(dev_groups)) < _MIN_DEV_EXAMPLES:
            quarters = [groups[start::4] for start in range(min(4, len(groups)))]
            examples_per_quarter = max(1, len(self._split_of(quarters[0])))
            turns = quarters[: math.ceil(_MIN_DEV_EXAMPLES / examples_per_quarter)]
        return [TrainDevTest(self._split_of(groups[~np.isin(groups, dev)]), self._split_of(dev), test) for dev in turns]

    def _split_of(self, groups: Ints) -> DataSplit:
        """Return the examples whose rows all lie in these groups."""
        return self._train.take(np.flatnonzero(np.isin(self._example_groups, groups).all(axis=1)))

    def _refuse_empty_splits(self, folds: Sequence[Fold]) -> None:
        if all(len(split) for fold in folds for splits in fold for split in splits):
            return
        message = (
            f"{self._train.view.name} has examples in only {self._describe_groups()}, which is too few to split. "
            "Extract more, make each sentence a record, or give --dev and --test."
        )
        if self._example_groups.shape[1] > 1:
            message += " Pairs can also have a column named split."
        raise InputError(message)

    def _warn_of_divided_pairs(self, folds: Sequence[Fold]) -> None:
        """Count the pairs that no split has or, under cross-validation, that no fold tests."""
        if len(folds) > 1:
            used = [fold[0].test.indices for fold in folds]
        else:
            used = [split.indices for splits in folds[0] for split in splits]
        lost = np.count_nonzero(~np.isin(self._train.indices, np.concatenate(used)))
        if lost:
            log.warning("Leaving out %d pairs whose records fall in two splits. A column named split keeps them.", lost)


def _warn_of_shared_texts(plan: SplitPlan) -> None:
    """Warn if the test split repeats texts of the others, as it can with splits or groups that the user gave.

    A record that is merely divided between the splits, as one of stretches or of several speakers is, does not count.
    """
    *others, test = plan.first_round
    tested = np.unique(test.examples.records)
    for name, split in zip(SPLITS, others, strict=False):
        records = np.unique(split.examples.records)
        if split.source == test.source and plan.tested_groups is not None:
            records = np.setdiff1d(records, tested)
        warn_of_overlap(record_texts(test.view, tested), record_texts(split.view, records), name)
