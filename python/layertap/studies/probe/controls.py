"""Read `--control`: what else might have predicted the labels."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from layertap.analysis.folds import Round
from layertap.analysis.probing.featurizer import Featurizer
from layertap.analysis.probing.inputs import StaticVectors, Vectors, standardised
from layertap.analysis.probing.task import Task
from layertap.analysis.spaces import Space
from layertap.analysis.splits import SPLITS
from layertap.stores.store import view_of
from layertap.views.choices import Join
from layertap.views.compatibility import check_alike, row_difference
from layertap.views.view import View
from layertap_engine.config.choices import as_list
from layertap_engine.config.layers import format_layers
from layertap_engine.config.taps import Site
from layertap_engine.system.errors import InputError, log
from layertap_kernels.featurize import Recipe
from layertap_kernels.ragged import owners
from .static_vectors import static_vectors


@dataclass(frozen=True, eq=False)
class OtherStores:
    views: dict[str, View]
    """For each split that has a store."""
    layers: tuple[int, ...] | None
    """What every layer is compared with, at its own site. None for the same layer."""

    def place_for(self, space: Space) -> tuple[Site, tuple[int, ...]]:
        """The site and the layers that `space` is compared with."""
        first = self.views["train"]
        site, chosen = space.site, self.layers or space.layers
        if self.layers and (len(first.options.taps) == 1 or self.layers == (0,)):  # there is no choice of site
            site = first.site
        for view in self.views.values():
            if missing := sorted(set(chosen) - set(view.at(site).layers)):
                raise InputError(
                    f"The control {view.name} has no layer {missing[0]}. "
                    f"Choose one of {format_layers(view.layers)} with store:PATH@LAYER."
                )
        return site, chosen

    def vectors(self, featurizer: Featurizer, site: Site, layers: Sequence[int], splits: Round) -> list[Vectors]:
        return featurizer.vectors(site, layers, [replace(split, view=self.views[split.origin]) for split in splits])


def parse_controls(control: str | Iterable[str]) -> list[str]:
    names = list(dict.fromkeys(as_list(control)))
    for name in names:
        if not (isinstance(name, str) and re.fullmatch(r"identity|task|(vectors|store):.+", name)):
            raise InputError(f"--control cannot be {name!r}. Choose from: identity, task, vectors:FILE, store:PATH.")
    return names


def open_other_stores(name: str, views: Mapping[str, View]) -> OtherStores:
    """From `store:PATH`, or `store:TRAIN,DEV,TEST`, with or without `@LAYER`."""
    paths, layer = name.removeprefix("store:"), None
    if (pinned := re.fullmatch(r"(.+)@(-?\d+)", paths)) and not Path(paths).exists():
        paths, layer = pinned[1], int(pinned[2])
    listed = [paths] * len(views) if "," not in paths or Path(paths).exists() else paths.split(",")
    order = f"Give a control for each store, as in store:{','.join(views).upper()}."
    if len(listed) != len(views):
        raise InputError(f"--control {name} names {len(listed)} stores, and the probe has {len(views)}. {order}")
    others = dict(zip(views, map(view_of, listed), strict=True))
    for split, other in others.items():
        if difference := row_difference(views[split].whole, other):
            remedy = order if len(views) > 1 else "Extract the same input with the same --unit and filters."
            raise InputError(
                f"The control {other.name} has other rows than {views[split].name}: {difference}. {remedy}"
            )
    check_alike(list(others.values()))
    first = others["train"]
    alone = first.layers if len(first.options.taps) == 1 else None
    return OtherStores(others, alone if layer is None else first.resolve(layer))


def static_inputs(name: str, task: Task, join: Join) -> Callable[[Round], list[Vectors]]:
    """From `vectors:FILE`. A span or a sentence gets the mean of its words that have a vector."""
    vocabulary, members, offsets = task.bags
    vectors, found = static_vectors(file := name.removeprefix("vectors:"), vocabulary)
    texts = owners(np.diff(offsets))
    table = np.zeros((len(task.texts), vectors.shape[1]), np.float32)
    for start in range(0, len(texts), step := 1 << 14):
        np.add.at(table, texts[start : start + step], vectors[members[start : start + step]])
    hits = np.bincount(texts, found[members], len(table))
    table /= np.maximum(hits, 1)[:, None]
    used = task.text_numbers
    log.info("%s covers %.1f%% of the words.", file, 100 * hits[used].sum() / np.diff(offsets)[used].sum())
    recipe = Recipe(np.zeros_like(table[:1]), np.ones_like(table[:1]), join=join)
    readers = [StaticVectors(table, recipe)] * len(SPLITS)
    return lambda splits: standardised(readers, [used[split.places] for split in splits])
