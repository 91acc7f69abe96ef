"""Whether two stores go together: vectors of one kind, or rows that stand for the same things."""

import logging
from collections.abc import Sequence

import numpy as np

from layertap.view import View
from layertap_engine.errors import InputError

log = logging.getLogger("layertap")


def check_alike(views: Sequence[View]) -> None:
    """What is fitted on the first must be able to read the others."""
    first = views[0]
    for view in views:
        view.require_vectors()
        found = []
        if view.model.hash != first.model.hash:
            same_name = view.model.name == first.model.name
            found.append("the model's weights" if same_name else f"model ({first.model.name} and {view.model.name})")
        if view.model.width != first.model.width:
            found.append(f"width ({first.model.width} and {view.model.width})")
        if random_seed(view) != random_seed(first):
            found.append("--ablate weights, or its --seed")
        for option in ("unit", "pool", "special"):
            if (ours := getattr(first.options, option)) != (theirs := getattr(view.options, option)):
                found.append(f"--{option} ({ours} and {theirs})")
        if found:
            raise InputError(f"{first.name} and {view.name} differ in {', and in '.join(found)}. Extract them alike.")
        if view.options.ablate != first.options.ablate:
            ours, theirs = (",".join(one.options.ablate) or "nothing" for one in (first, view))
            log.warning("%s ablates %s, and %s ablates %s.", first.name, ours, view.name, theirs)


def random_seed(view: View) -> int | None:
    """That of its model's weights, if they are random."""
    return view.options.seed if "weights" in view.options.ablate else None


def row_difference(view: View, other: View) -> str | None:
    """How the rows of the `other` whole store differ, in the user's terms. None if they line up."""
    if view.contents.manifest.rows_hash == other.contents.manifest.rows_hash:
        return None
    if view.options.unit != other.options.unit:
        return f"--unit {other.options.unit} against {view.options.unit}"
    if len(view) != len(other):
        return f"{len(other):,} against {len(view):,}"
    for column in ("text", "record", "index"):
        ours, theirs = (np.asarray(one.table([column])[column]) for one in (view, other))
        if len(unequal := np.flatnonzero(ours != theirs)):
            row = unequal[0]
            return f'the {column} of row {row} is "{theirs[row]!s:.40}" against "{ours[row]!s:.40}"'
    return "they come from other texts"
