"""Open the stores to probe: one model's splits, or one store for each of several models."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from layertap.analysis.splits import open_stores, split_by_column
from layertap.flags.studies import ProbeFlags
from layertap.output.sheet import short_names
from layertap.views.compatibility import row_difference
from layertap.views.view import View
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Bools

_FLAGS_FOR_ONE_STORE = ["dev", "test", "fit_on", "predictions", "directions"]


class Probed(NamedTuple):
    """What is probed of one model."""

    views: dict[str, View]
    """A view for each split that the user gave. A single store counts as the training split."""
    name: str = ""
    """What charts and tables call it. It is empty unless there are several."""
    shared_rows: Bools | None = None
    """If several stores have the same rows, this marks those that have tokens in all."""


def open_probed(flags: ProbeFlags) -> list[Probed]:
    stores: list[Any] = list(flags.store) if isinstance(flags.store, list | tuple) else [flags.store]
    if (stores in ([None], [])) == (flags.train is None):
        raise InputError("Give one store, to be split by record, or else --train with --dev and --test.")
    if len(stores) > 1 and (unused := flags.changed(_FLAGS_FOR_ONE_STORE)):
        raise InputError(f"--{unused[0]} is for one model's store, and {len(stores)} are given. Probe them one by one.")
    if len(stores) > 1 and flags.probe == "structural":
        raise InputError("--probe structural takes one model's store. Probe them one by one.")

    models = []
    for store in stores if flags.train is None else [flags.train]:
        views = open_stores([store, flags.dev, flags.test], flags.where)
        models.append(split_by_column(views, flags.split_by) if flags.split_by else views)
    if len(models) == 1:
        return [Probed(models[0])]
    wholes = [views["train"].whole for views in models]
    shared_rows = np.all([view.valid for view in wholes], axis=0) if _have_same_rows(wholes) else None
    return [Probed(views, name, shared_rows) for views, name in zip(models, _distinct_names(wholes), strict=True)]


def _have_same_rows(views: Sequence[View]) -> bool:
    for other in views[1:]:
        if difference := row_difference(views[0], other):
            log.warning(
                "%s has other rows than %s (%s), so the two are tested on different examples. "
                "To probe them as one corpus, repeat --train.",
                other.name,
                views[0].name,
                difference,
            )
            return False
    return True


def _distinct_names(views: Sequence[View]) -> list[str]:
    """Name the stores after their models. If those are not all different, use the stores' own names, or numbers."""
    numbered = [f"{PurePath(view.name).name} ({number})" for number, view in enumerate(views, 1)]
    return short_names([view.model.name for view in views], [view.name for view in views], numbered)
