"""Divide examples into train, dev and test splits.

The user may give a store for each split, or a column that names the splits. Any split that is still missing is taken
from the training store's records: once, or by cross-validation where a single test split would be small.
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
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Ints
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
    def test_records(self) -> Ints:
        """The record of each test example, in the order of `test_indices`."""
        return np.concatenate([test.examples.records for test in self.test_splits])

    @property
    def sizes(self) -> Sizes:
        """The mean size of the train and dev splits, and the total size of the test splits."""
        rounds = [splits for fold in self.folds for splits in fold]
        train, dev = np.mean([(len(splits.train), len(splits.dev)) for splits in rounds], axis=0)
        return Sizes(round(train), round(dev), len(self.test_indices))


def plan_splits(views: Mapping[str, View], examples: Mapping[str, Examples], seed: int, folds: int | None) -> SplitPlan:
    """Divide the examples. A split that has no store of its own is taken from the training store's records."""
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

    if len(given) == len(SPLITS):
        plan = SplitPlan(list(given.values()), [[TrainDevTest(**given)]])
    else:
        plan = SplitPlan(list(given.values()), _RecordSplitter(given, seed).make_folds(folds))
    _warn_of_shared_texts(plan.first_round)
    return plan


class _RecordSplitter:
    """Takes the missing splits from the training store.

    Records that have the same text form a group, and a group is never divided between splits. A group is known by the
    number of its first record.
    """

    def __init__(self, given: Mapping[str, DataSplit], seed: int) -> None:
        self._given = given
        self._train = given["train"]
        whole = self._train.view.whole
        records = np.asarray(whole.records["record"])
        texts = record_texts(whole, records).combine_chunks()
        group_of_record = records[np.asarray(pc.index_in(texts, texts))]
        record_of_row = whole.places[0][self._train.examples.rows]
        self._example_groups = group_of_record[np.searchsorted(records, record_of_row)]
        """(examples, sides): the group of each row of each example."""

        # Every record number draws a sort key, whether or not it has examples. So the stores of two models are split
        # alike even if one of them lacks some rows.
        groups = np.unique(self._example_groups)
        sort_keys = np.random.default_rng(seed).random(groups[-1] + 1)
        self._shuffled = groups[np.argsort(sort_keys[groups])]

    def make_folds(self, count: int | None) -> list[Fold]:
        """Return `count` folds. If it is None, the amount of data decides whether to cross-validate."""
        held_out = max(1, round(HELD_OUT * len(self._shuffled)))
        first_tenth, rest = self._shuffled[:held_out], self._shuffled[held_out:]
        if "test" in self._given:
            folds = [self._fold(self._shuffled, first_tenth, self._given["test"], may_rotate_dev=count is None)]
        elif count == 1 or (count is None and not self._is_too_small_to_test(first_tenth)):
            folds = [self._fold(rest, rest[:held_out], self._split_of(first_tenth), may_rotate_dev=count is None)]
        else:
            folds = self._cross_validation(count or min(_DEFAULT_FOLDS, len(self._shuffled)))
        self._refuse_empty_splits(folds)
        self._warn_of_divided_pairs(folds)
        return folds

    def _is_too_small_to_test(self, groups: Ints) -> bool:
        return len(groups) < _MIN_TEST_RECORDS or len(self._split_of(groups)) < _MIN_TEST_EXAMPLES

    def _cross_validation(self, count: int) -> list[Fold]:
        if count > len(self._shuffled):
            raise InputError(
                f"--folds {count} is too many for {len(self._shuffled)} records with different texts. "
                "Give at most that."
            )
        groups = self._stratified()
        folds = []
        for number in range(count):
            test_groups = groups[number::count]
            other_groups = groups[~np.isin(groups, test_groups)]
            dev_groups = other_groups[:: round(1 / HELD_OUT)]
            folds.append(self._fold(other_groups, dev_groups, self._split_of(test_groups), may_rotate_dev=True))
        return folds

    def _stratified(self) -> Ints:
        """Return the shuffled groups sorted by label, so that taking every nth gives a fair share of each label.

        They stay unsorted unless each group has one label, and there are at least twice as many groups as labels.
        """
        labels = self._train.examples.labels
        if labels is None or pa.types.is_floating(labels.type):
            return self._shuffled
        groups = self._example_groups[:, 0]
        codes = np.asarray(pc.rank(labels, tiebreaker="dense"))
        code_of_group = np.zeros(self._example_groups.max() + 1, np.uint64)
        code_of_group[groups] = codes
        if not np.array_equal(code_of_group[groups], codes) or codes.max() > len(self._shuffled) / 2:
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
        texts = "1 different text" if len(self._shuffled) == 1 else f"{len(self._shuffled)} different texts"
        message = (
            f"{self._train.view.name} has examples in only {texts}, which is too few to split. "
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


def _warn_of_shared_texts(splits: TrainDevTest) -> None:
    """Warn if the test split repeats texts of the others. That can happen only with splits that the user gave."""
    train, dev, test = (record_texts(split.view, np.unique(split.examples.records)) for split in splits)
    warn_of_overlap(test, train, "train")
    warn_of_overlap(test, dev, "dev")
