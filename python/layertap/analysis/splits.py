"""The train, dev and test splits: open their stores, refuse those that do not match, and split by record."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from layertap.features.examples import Examples, column_of
from layertap.stores.store import Store, view_of
from layertap.views.compatibility import check_alike, record_texts, warn_of_overlap
from layertap.views.view import View
from layertap_engine.config.choices import PathLike, Where
from layertap_engine.system.errors import InputError, log

SPLITS = ("train", "dev", "test")
HELD_OUT = 0.1
MAX_CLASSES = 10_000
_FEW_RECORDS = 10
_SPLIT_OF = (
    dict.fromkeys(["train", "training", "tr"], "train")
    | dict.fromkeys(["dev", "development", "validation", "valid", "val", "va", "trial"], "dev")
    | dict.fromkeys(["test", "testing", "te"], "test")
)


@dataclass(frozen=True, eq=False)
class Split:
    name: str
    origin: str
    """The split whose store it reads: its own, or train."""
    view: View
    examples: Examples


def open_stores(stores: Sequence[Store | PathLike | None], where: Where) -> dict[str, View]:
    """Those of train, dev and test that are given."""
    views = {name: view_of(store, where) for name, store in zip(SPLITS, stores, strict=True) if store is not None}
    check_alike(list(views.values()))
    return views


def split_by_column(views: Mapping[str, View], column: str) -> dict[str, View]:
    """For a corpus that brings its own splits. Rows that have no value there are left out."""
    if len(views) > 1:
        raise InputError("--split-by divides one store. Leave it out, or --dev and --test.")
    view, values = views["train"], dict[str, list[object]]()
    for value in column_of(view.whole, column, "split-by").take(view.numbers).unique().drop_null().to_pylist():
        if not (split := _SPLIT_OF.get(str(value).strip().lower())):
            raise InputError(
                f"{column} holds {value!r:.40}, and --split-by needs train, dev or test. "
                "Leave those rows out with --where."
            )
        values.setdefault(split, []).append(value)
    if "train" not in values:
        raise InputError(f"No row of {view.name} has the {column} train. Check --split-by and --where.")
    return {split: view.select({column: values[split]}) for split in SPLITS if split in values}


def make_splits(views: Mapping[str, View], examples: Mapping[str, Examples], seed: int) -> list[Split]:
    """A split that has no store gets a tenth of the training store's records."""
    for name, found in examples.items():
        if not len(found):
            raise InputError(f"{views[name].name} has no example for --{name}. Check --target, --where and --exclude.")
    splits = {name: Split(name, name, views[name], examples[name]) for name in views}
    if lacking := [name for name in SPLITS if name not in views]:
        splits |= _divide(splits["train"], lacking, seed)
    _warn_of_weak_tests(*(ordered := [splits[name] for name in SPLITS]))
    return ordered


def _divide(train: Split, lacking: Sequence[str], seed: int) -> dict[str, Split]:
    by_side = train.view.whole.places[0][train.examples.rows]  # (examples, sides)
    records = np.unique(by_side)
    # A record's turn does not depend on which others have examples, so two models' stores split alike.
    records = records[np.argsort(np.random.default_rng(seed).random(records[-1] + 1)[records])]
    shares = np.split(records, max(1, round(HELD_OUT * len(records))) * np.arange(1, len(lacking) + 1))
    parts = [train.examples.take(np.asarray(np.isin(by_side, share).all(axis=1))) for share in shares]
    if not all(map(len, parts)):
        raise InputError(
            f"{train.view.name} has examples in {len(records)} records, which is too few to split. "
            "Extract more, give --dev and --test, or give the pairs a column named split."
        )
    if crossing := len(train.examples) - sum(map(len, parts)):
        log.warning("Leaving out %d pairs whose records fall in two splits. A column named split keeps them.", crossing)
    names = [*reversed(lacking), "train"]
    return {name: Split(name, "train", train.view, part) for name, part in zip(names, parts, strict=True)}


def _warn_of_weak_tests(train: Split, dev: Split, test: Split) -> None:
    known, tuned, tested = (record_texts(split.view, np.unique(split.examples.records)) for split in (train, dev, test))
    for name, others in {"train": known, "dev": tuned}.items():
        warn_of_overlap(tested, others, name)
    if len(tested) < _FEW_RECORDS:
        log.warning("The test split has only %d records, so its intervals mean little.", len(tested))
