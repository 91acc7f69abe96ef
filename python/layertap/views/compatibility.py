"""Check whether stores go together: whether their vectors are alike, their rows line up, or their texts overlap."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.config.declare import dashed
from layertap_engine.config.options import format_flag_value
from layertap_engine.store.contents import JoinedContents
from layertap_engine.store.conventions import CONVENTION_OPTIONS
from layertap_engine.store.manifest import HASH_SEPARATOR
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Ints
from .view import RowMask, View

_USUAL_REPEATS = 0.15
"""Up to this share of a test set's texts may also occur in training without a warning."""


def check_alike(views: Sequence[View]) -> None:
    """Raise an error unless a probe or transform that is fitted on the first view can be applied to the others."""
    first = views[0]
    for view in views:
        view.require_vectors()
        found = []
        if not view.model.matches(first.model):
            same_name = view.model.name == first.model.name
            found.append(
                "the model's weights or recipe" if same_name else f"model ({first.model.name} and {view.model.name})"
            )
        if view.model.width != first.model.width:
            found.append(f"width ({first.model.width} and {view.model.width})")
        if random_seed(view) != random_seed(first):
            found.append("--ablate weights, or its --seed")
        found += pooling_differences(first, view)
        if found := found or feeding_differences(first, view):
            raise InputError(f"{first.name} and {view.name} differ in {', and in '.join(found)}. Extract them alike.")
        warn_of_ablations(first, view)


def pooling_differences(first: View, second: View) -> list[str]:
    """Describe how two stores differ in the options that turn tokens into rows."""
    found = []
    for option in ("unit", "pool", "special", "recipe"):
        ours, theirs = getattr(first.options, option), getattr(second.options, option)
        if ours != theirs:
            found.append(f"--{option} ({ours} and {theirs})")
    return found


def feeding_differences(first: View, second: View) -> list[str]:
    """Describe how two stores differ in the way that their texts were fed to the model."""
    if first.contents is second.contents:
        return []
    return list(first.whole.conventions.conflicts(second.whole.conventions))


def check_same_release(first: View, second: View) -> None:
    """Raise an error if two stores' texts were fed differently because an earlier release made one of them.

    A user may compare two ways of feeding text on purpose, but an upgrade must not cause a difference unnoticed.
    """
    is_upgrade = first.options.conventions != second.options.conventions and first.model.family == second.model.family
    if is_upgrade and (found := feeding_differences(first, second)):
        raise InputError(
            f"An earlier release made one of {first.name} and {second.name}, and they differ in "
            f"{', and in '.join(found)}. Extract them alike."
        )


def warn_of_ablations(first: View, second: View) -> None:
    """Warn if two stores differ in --mask or --ablate. That is no error, since it may be the experiment."""
    if first.options.mask != second.options.mask:
        log.warning("Only one of %s and %s was made with --mask.", first.name, second.name)
    if first.options.interventions != second.options.interventions:
        ours, theirs = (",".join(one.options.interventions) or "nothing" for one in (first, second))
        log.warning("%s ablates %s, and %s ablates %s.", first.name, ours, second.name, theirs)


def random_seed(view: View) -> int | None:
    """Return the seed of the model's weights if they are random, and otherwise None."""
    return view.options.seed if "weights" in view.options.ablate else None


def row_difference(view: View, other: View) -> str | None:
    """Describe how the rows of the `other` whole store differ from this one's. Returns None if they line up."""
    check_same_release(view, other)
    hashes = view.contents.manifest.rows_hash, other.contents.manifest.rows_hash
    if hashes[0] == hashes[1]:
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
    is_grown_or_joined = any(HASH_SEPARATOR in rows_hash for rows_hash in hashes)
    return None if is_grown_or_joined and _have_same_texts(view, other) else "they come from other texts"


def _have_same_texts(view: View, other: View) -> bool:
    """Compare what `rows_hash` covers. The hash itself is no guide for a store that was appended to or joined."""
    columns = ["start", "end", "segment"]
    if view.options.unit == "token":
        columns.append("token_id")
    ours, theirs = (record_texts(one, np.asarray(one.records["record"])) for one in (view, other))
    return bool(view.table(columns).equals(other.table(columns)) and ours.equals(theirs))


def joined(views: Sequence[View]) -> View:
    """Return several views as one. Their stores must have been extracted alike, but may be filtered differently."""
    first, paths = views[0], [view.contents.path for view in views if view.chosen is None]
    if twice := next((path for path in paths if path and paths.count(path) > 1), None):
        raise InputError(f"{twice} is given twice. Name each store once.")
    for view in views[1:]:
        if found := "; ".join(_differences(first, view)):
            raise InputError(f"{first.name} and {view.name} differ in {found}. Extract them alike.")
    whole = View(JoinedContents([view.contents for view in views])).at(first.site)
    if all(view.chosen is None for view in views):
        return whole
    masks = (view.mask_of(part) for view in views for part in range(len(view.sizes)))
    return View(whole.contents, RowMask(masks), whole)


def _differences(first: View, second: View) -> Iterator[str]:
    """Describe each difference that keeps two stores from being read as one."""
    if not first.model.matches(second.model):
        names = first.model.name, second.model.name
        yield "the model's weights or recipe" if names[0] == names[1] else f"--model ({names[0]} and {names[1]})"
        return
    for name, ours in msgspec.structs.asdict(first.options).items():
        if name not in CONVENTION_OPTIONS and ours != (theirs := getattr(second.options, name)):
            setting = "the hashes of their directions" if name == "direction_hashes" else f"--{dashed(name)}"
            yield f"{setting} ({format_flag_value(name, ours)} and {format_flag_value(name, theirs)})"
    yield from feeding_differences(first, second)
    if first.site != second.site:
        yield f"the site in view ({first.site} and {second.site})"
    if ("text_pair" in first.record_columns) != ("text_pair" in second.record_columns):
        yield "--pair-column, which only one has"


def record_texts(view: View, records: Ints) -> pa.ChunkedArray:
    """Return the texts of some `records`. The two texts of a pair are joined by a space."""
    table = view.whole.records
    columns = [table[name].cast(pa.large_string()) for name in ("text", "text_pair") if name in table.column_names]
    texts = pc.binary_join_element_wise(*columns, pa.scalar(" ", pa.large_string()))
    return texts.take(np.searchsorted(table["record"], records))


def warn_of_overlap(tested: pa.ChunkedArray, others: pa.ChunkedArray, name: str, split: str = "test") -> None:
    """Warn if many of the texts `tested` in one `split` are among the `others`, which come from the split `name`."""
    shared = np.count_nonzero(pc.is_in(tested, others.combine_chunks()))
    if shared > _USUAL_REPEATS * len(tested):
        log.warning(
            "%d of %d %s records also occur in %s, so the figures are too good.", shared, len(tested), split, name
        )
