"""Whether two stores go together: vectors of one kind, rows that stand for the same things, or texts in common."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Ints
from .view import View

_USUAL_REPEATS = 0.15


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
        for option in ("unit", "pool", "special", "recipe"):
            if (ours := getattr(first.options, option)) != (theirs := getattr(view.options, option)):
                found.append(f"--{option} ({ours} and {theirs})")
        if found:
            raise InputError(f"{first.name} and {view.name} differ in {', and in '.join(found)}. Extract them alike.")
        warn_of_ablations(first, view)


def warn_of_ablations(first: View, second: View) -> None:
    """Fitting on one and testing on the other may be the experiment, so it is allowed."""
    if first.options.mask != second.options.mask:
        log.warning("Only one of %s and %s was made with --mask.", first.name, second.name)
    if first.options.ablate != second.options.ablate:
        ours, theirs = (",".join(one.options.ablate) or "nothing" for one in (first, second))
        log.warning("%s ablates %s, and %s ablates %s.", first.name, ours, second.name, theirs)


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


def record_texts(view: View, records: Ints) -> pa.ChunkedArray:
    """With a pair's two texts joined by a space."""
    table = view.whole.records
    columns = [table[name].cast(pa.large_string()) for name in ("text", "text_pair") if name in table.column_names]
    texts = pc.binary_join_element_wise(*columns, pa.scalar(" ", pa.large_string()))
    return texts.take(np.searchsorted(table["record"], records))


def warn_of_overlap(tested: pa.ChunkedArray, others: pa.ChunkedArray, name: str, split: str = "test") -> None:
    """Given the texts of one `split`'s records, and those of the split that has this `name`."""
    if (shared := np.count_nonzero(pc.is_in(tested, others.combine_chunks()))) > _USUAL_REPEATS * len(tested):
        log.warning(
            "%d of %d %s records also occur in %s, so the figures are too good.", shared, len(tested), split, name
        )
