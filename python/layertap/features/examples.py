"""Decide a probe's examples: which rows each one reads, and its label."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap.views.choices import Exclude, Kind
from layertap.views.selection import feature_values
from layertap.views.view import View
from layertap_engine.config.choices import as_list, check_choice
from layertap_engine.config.names import find_name
from layertap_engine.corpus.features import split_feature
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Bools, Ints
from .pairs import Pairs

OWN = "layertap."
"""Before a column's name, it asks for the store's own, and not for the input's of that name."""


@dataclass(frozen=True, eq=False)
class Examples:
    rows: Ints
    """(examples, 1 or 2), as numbered in the whole store."""
    records: Ints
    labels: pa.Array | None
    missing_heads: int = 0
    excluded: tuple[str, ...] = ()
    """Those of the labels to exclude that occurred."""

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: Bools | Ints) -> "Examples":
        numbers = np.arange(len(self))[chosen]
        labels = None if self.labels is None else self.labels.take(numbers)
        return replace(self, rows=self.rows[numbers], records=self.records[numbers], labels=labels)


def settle_kind(kind: Kind | None, target: str | None, *, has_pairs: bool) -> Kind:
    if kind is None:
        return "pair" if has_pairs else "arc" if find_name("deprel", [target or ""]) else "word"
    check_choice("kind", kind, Kind)
    if kind == "pair" and not has_pairs:
        raise InputError("--kind pair needs to know the pairs. List them in a file, and name it with --pairs.")
    if kind != "pair" and has_pairs:
        raise InputError(f"--pairs lists the examples of --kind pair. Leave out --kind {kind}.")
    return kind


def excluded_labels(exclude: Exclude) -> list[str]:
    """As Arrow writes them, which is how they are compared."""
    return [str(label).lower() if isinstance(label, bool) else str(label) for label in as_list(exclude)]


def find_examples(
    view: View, kind: Kind, target: str | None, pairs: Pairs | None, exclude: Exclude, valid: Bools | None = None
) -> Examples:
    """The view chooses the first row of each example. The second may be any row of its whole store.

    Only rows that are `valid` take part, by default those with tokens.
    """
    valid = view.whole.valid if valid is None else valid
    labels, excluded = None, []
    if pairs is not None:
        rows, labels = pairs.locate(view), pairs.labels(target) if target else None
    else:
        rows = np.arange(len(view.whole))[:, None]
    if target and labels is None:
        labels = column_of(view.whole, target, "target", pairs.label_names if pairs else ()).take(rows[:, 0])
    wanted = np.ones(len(rows), bool) if view.mask is None else view.mask[rows[:, 0]]
    if labels is not None:
        check_labels(labels, target, "target")
        if exclusions := excluded_labels(exclude):
            unwanted = pc.is_in(texts := labels.cast(pa.string()), pa.array(exclusions))
            wanted, excluded = wanted & ~np.asarray(unwanted), pc.unique(texts.filter(unwanted)).to_pylist()
    elif excluded_labels(exclude):
        raise InputError("--exclude leaves out some labels of the target. Name it with --target.")
    if hollow := int(np.count_nonzero(wanted & ~valid[rows].all(axis=1))):
        log.warning("%s: leaving out %d examples with a row that has no tokens.", view.name, hollow)
    wanted &= valid[rows].all(axis=1)

    missing = 0
    if kind == "arc":
        heads, roots = find_heads(view.whole)
        rows, wanted = np.column_stack([rows, heads]), wanted & ~roots
        found = (heads >= 0) & valid[heads]
        if missing := int(np.count_nonzero(wanted & ~found)):
            log.warning(
                "%s: leaving out %d arcs whose head is not given, not stored or has no tokens.", view.name, missing
            )
        wanted &= found
    if labels is not None:
        labelled = ~np.asarray(labels.is_null(nan_is_null=True))
        if blank := int(np.count_nonzero(wanted & ~labelled)):
            log.warning("%s: leaving out %d examples that have no %s.", view.name, blank, target)
        wanted &= labelled
    return Examples(rows, view.whole.places[0][rows[:, 0]], labels, missing, tuple(excluded)).take(wanted)


def find_heads(view: View) -> tuple[Ints, Bools]:
    """For each row of a whole store: its head's row, or -1, and whether it is a root."""
    if view.options.unit != "word":
        raise InputError(
            f"Arcs join words, and {view.name} has a row for each {view.options.unit}. "
            f"Make a store of words with: {view.command(unit='word')}"
        )
    if not (name := find_name("head", view.row_columns)):
        raise InputError(
            f'{view.name} has no column named "head", which arcs need. Extract a treebank, or use --kind word.'
        )
    table = view.table([name, "segment"])
    if np.any(table["segment"]):
        raise InputError(f"{view.name} holds pairs of texts, so a head could count in either. Extract them one by one.")
    try:
        heads = np.asarray(table[name].cast(pa.int64()).fill_null(-1))
    except pa.ArrowException as error:
        raise InputError(
            f'The column "{name}" of {view.name} must hold word numbers from 1, and 0 for a root.'
        ) from error
    records, indices = view.places
    lead = 0
    if view.options.special == "keep" and len(words := np.flatnonzero(heads >= 0)):  # `index` counts special tokens
        lead = indices[words[0]] - _word_number(
            view, records[words[0]], view.table(["start"])["start"][words[0]].as_py()
        )
    return np.where(heads > 0, view.find_rows(records, heads - 1 + lead), -1), heads == 0


def _word_number(view: View, record: int, start: int) -> int:
    blocks = (block.filter(pc.equal(block["record"], record)) for block in view.contents.records())
    starts: list[int] = next(filter(len, blocks))["words"].flatten().field("start").to_pylist()
    return starts.index(start)


def column_of(view: View, target: str, flag: str, others: Iterable[str] = ()) -> pa.Array:
    """For every row of a whole store: its own label, or its record's."""
    shadowed = find_name(f"input_{target}", [*view.row_columns, *view.records.column_names])
    if shadowed:
        raise InputError(
            f'{view.name} has two columns that "{target}" could mean. Give --{flag} {shadowed} for that of the input, '
            f"or --{flag} {OWN}{target} for layertap's own."
        )
    target = target.removeprefix(OWN)
    if name := find_name(target, view.row_columns):
        return view.table([name])[name].combine_chunks()
    if name := find_name(target, view.records.column_names):
        return view.records[name].combine_chunks().take(np.searchsorted(view.records["record"], view.places[0]))
    if feature := split_feature(target, view.row_columns):
        view.find_column(target)  # it refuses a feature that no row has
        return feature_values(view.table(feature[:1])[0].combine_chunks(), feature[1])
    known = ", ".join(dict.fromkeys([*others, *view.row_columns, *view.records.column_names]))
    raise InputError(f'{view.name} has no column named "{target}". Choose a --{flag} from: {known}.')


def check_labels(values: pa.Array, column: str | None, flag: str) -> None:
    if pa.types.is_nested(values.type) or pa.types.is_binary(values.type):
        raise InputError(f'The column "{column}" holds {values.type}. Choose a --{flag} with one label in each row.')
