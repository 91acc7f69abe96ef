"""The train, dev and test splits: open their stores, refuse those that do not match, and split by record."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from layertap.featurizing.examples import Examples
from layertap.selection import Where
from layertap.store import Store, view_of
from layertap.view import View
from layertap_engine.corpus.paths import PathLike
from layertap_engine.errors import InputError

NAMES = ("train", "dev", "test")
HELD_OUT = 0.1

log = logging.getLogger("layertap")


@dataclass(frozen=True, eq=False)
class Split:
    name: str
    origin: str
    """The split whose store it reads: its own, or train."""
    view: View
    examples: Examples


def open_stores(stores: Sequence[Store | PathLike | None], where: Where) -> dict[str, View]:
    """Those of train, dev and test that are given."""
    views = {name: view_of(store, where) for name, store in zip(NAMES, stores, strict=True) if store is not None}
    check_alike(list(views.values()))
    for (name, view), (other_name, other) in combinations(views.items(), 2):
        same = view.contents.manifest.rows_hash == other.contents.manifest.rows_hash
        if same and (view.mask is None or other.mask is None or (view.mask & other.mask).any()):
            log.warning("--%s and --%s share their rows, so the figures are too good.", name, other_name)
    return views


def check_alike(views: Sequence[View]) -> None:
    """A probe that is trained on the first must be able to read the others."""
    first = views[0]
    for view in views:
        view.require_vectors()
        found = []
        if view.model.hash != first.model.hash:
            same_name = view.model.name == first.model.name
            found.append("the model's weights" if same_name else f"model ({first.model.name} and {view.model.name})")
        if view.width != first.width:
            found.append(f"width ({first.width} and {view.width})")
        for option in ("unit", "pool", "special"):
            if (ours := getattr(first.options, option)) != (theirs := getattr(view.options, option)):
                found.append(f"--{option} ({ours} and {theirs})")
        if found:
            raise InputError(f"{first.name} and {view.name} differ in {', and in '.join(found)}. Extract them alike.")


def make_splits(views: Mapping[str, View], examples: Mapping[str, Examples], seed: int) -> list[Split]:
    """A split that has no store gets a tenth of the training store's records."""
    for name, own in examples.items():
        if not len(own):
            raise InputError(f"{views[name].name} has no example for --{name}. Check --target, --where and --exclude.")
    splits = {name: Split(name, name, views[name], examples[name]) for name in views}
    if lacking := [name for name in NAMES if name not in views]:
        train = examples["train"]
        records = np.unique(train.records)
        if len(records) <= len(lacking):
            raise InputError(
                f"{views['train'].name} has examples in {len(records)} records, which is too few to split. "
                "Extract more, or give --dev and --test."
            )
        # A record's turn does not depend on which others have examples, so two models' stores split alike.
        records = records[np.argsort(np.random.default_rng(seed).random(records[-1] + 1)[records])]
        size = max(1, round(HELD_OUT * len(records)))
        shares = np.split(records, size * np.arange(1, len(lacking) + 1))
        for name, share in zip([*reversed(lacking), "train"], shares, strict=True):
            splits[name] = Split(name, "train", views["train"], train.take(np.isin(train.records, share)))
    return [splits[name] for name in NAMES]
