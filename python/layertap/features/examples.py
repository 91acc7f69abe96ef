"""Decide a probe's examples: which rows each one reads, and its label."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap.views.choices import Exclude, Kind
from layertap.views.selection import feature_values
from layertap.views.view import View
from layertap_engine.config.choices import as_list, check_choice, find_name
from layertap_engine.corpus.cells import split_feature
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Bools, Ints
from .pairs import Pairs

OWN = "layertap."
"""A column name with this prefix means layertap's own column, and not the input's column of the same name."""


@dataclass(frozen=True, eq=False)
class Examples:
    """A probe's examples. Each is one row, or two for an arc or a pair."""

    rows: Ints
    """The rows' numbers in the whole store, with the shape (examples, 1 or 2)."""
    records: Ints
    """The record of each example's first row."""
    labels: pa.Array | None
    missing_heads: int = 0
    """How many arcs were left out for lack of a head."""
    excluded: tuple[str, ...] = ()
    """The labels named by --exclude that did occur."""

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: Bools | Ints) -> "Examples":
        numbers = np.arange(len(self))[chosen]
        labels = None if self.labels is None else self.labels.take(numbers)
        return replace(self, rows=self.rows[numbers], records=self.records[numbers], labels=labels)


def settle_kind(kind: Kind | None, target: str | None, *, has_pairs: bool) -> Kind:
    """Check --kind, or choose it from the target and the pairs if it was not given."""
    if kind is None:
        if has_pairs:
            return "pair"
        return "arc" if find_name("deprel", [target or ""]) else "word"
    check_choice("kind", kind, Kind)
    if kind == "pair" and not has_pairs:
        raise InputError("--kind pair needs to know the pairs. List them in a file, and name it with --pairs.")
    if kind != "pair" and has_pairs:
        raise InputError(f"--pairs lists the examples of --kind pair. Leave out --kind {kind}.")
    return kind


def excluded_labels(exclude: Exclude) -> list[str]:
    """Return the labels of --exclude as Arrow would write them, since labels are compared as text."""
    return [str(label).lower() if isinstance(label, bool) else str(label) for label in as_list(exclude)]


def find_examples(
    view: View, kind: Kind, target: str | None, pairs: Pairs | None, exclude: Exclude, valid: Bools | None = None
) -> Examples:
    """Return a view's examples for a `target`, leaving out those that lack a label, a head or tokens.

    The first row of each example is in the view, and the second may be any row of the whole store. Only `valid` rows
    take part, which by default are those with tokens.
    """
    valid = view.whole.valid if valid is None else valid
    labels, excluded = None, []
    if pairs is not None:
        rows = pairs.locate(view)
        labels = pairs.labels(target) if target else None
    else:
        rows = np.arange(len(view.whole))[:, None]
    if target and labels is None:
        labels = column_of(view.whole, target, "target", pairs.label_names if pairs else ()).take(rows[:, 0])
    wanted = np.ones(len(rows), bool) if view.mask is None else view.mask[rows[:, 0]]
    if labels is not None:
        check_labels(labels, target, "target")
        if exclusions := excluded_labels(exclude):
            texts = labels.cast(pa.string())
            unwanted = pc.is_in(texts, pa.array(exclusions))
            wanted &= ~np.asarray(unwanted)
            excluded = pc.unique(texts.filter(unwanted)).to_pylist()
    elif excluded_labels(exclude):
        raise InputError("--exclude leaves out some labels of the target. Name it with --target.")
    has_tokens = valid[rows].all(axis=1)
    if empty := int(np.count_nonzero(wanted & ~has_tokens)):
        log.warning("%s: leaving out %d examples with a row that has no tokens.", view.name, empty)
    wanted &= has_tokens

    missing = 0
    if kind == "arc":
        heads, roots = find_heads(view.whole)
        rows = np.column_stack([rows, heads])
        wanted &= ~roots
        found = (heads >= 0) & valid[heads]
        if missing := int(np.count_nonzero(wanted & ~found)):
            log.warning(
                "%s: leaving out %d arcs whose head is not given, not stored or has no tokens.", view.name, missing
            )
        wanted &= found
    if labels is not None:
        labelled = ~np.asarray(labels.is_null(nan_is_null=True))
        if blank := int(np.count_nonzero(wanted & ~labelled)):
            is_feature = split_feature(target or "", view.row_columns)  # most words lack any given feature
            (log.info if is_feature else log.warning)(
                "%s: leaving out %d examples that have no %s.", view.name, blank, target
            )
        wanted &= labelled
    return Examples(rows, view.whole.places[0][rows[:, 0]], labels, missing, tuple(excluded)).take(wanted)


def find_heads(view: View) -> tuple[Ints, Bools]:
    """Return the row of each word's head in a whole store, or -1 if there is none, and which words are roots."""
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
    # A head counts only words, but `index` also counts any special tokens that come before the first word.
    leading_specials = 0
    if view.options.special == "keep" and len(words := np.flatnonzero(heads >= 0)):
        row = words[0]
        start = view.table(["start"])["start"][row].as_py()
        leading_specials = indices[row] - _word_number(view, records[row], start)
    return np.where(heads > 0, view.find_rows(records, heads - 1 + leading_specials), -1), heads == 0


def _word_number(view: View, record: int, start: int) -> int:
    """Return the number, from 0, of the word that begins at the character `start` of a `record`."""
    blocks = (block.filter(pc.equal(block["record"], record)) for block in view.contents.records())
    starts: list[int] = next(filter(len, blocks))["words"].flatten().field("start").to_pylist()
    return starts.index(start)


def column_of(view: View, target: str, flag: str, others: Iterable[str] = ()) -> pa.Array:
    """Return the column `target` for every row of a whole store. For a record's column, rows share its value.

    Errors name the `flag` that asked for the column, and list `others` among the choices.
    """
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
    """Raise an error unless each of the `values` is a single label."""
    if pa.types.is_nested(values.type) or pa.types.is_binary(values.type):
        raise InputError(f'The column "{column}" holds {values.type}. Choose a --{flag} with one label in each row.')
