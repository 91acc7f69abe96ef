"""Find each row of a view in a table of labels, part by part."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.config.choices import Names, column_names
from layertap_engine.config.names import find_name
from layertap_engine.corpus.readers.columns import no_such_column
from layertap_engine.corpus.side_table import SideTable
from layertap_engine.system.errors import InputError, first_line
from layertap_kernels.arrays import Ints
from .view import View

ROW = "row"
_WORD = ("word", "form", "token")
"""Other names for a row's text."""


def parse_on(on: Names | None) -> dict[str, str]:
    """The store's name for each key, and the table's."""
    pairs = (name.partition("=") for name in column_names(on))
    return {ours.strip(): theirs.strip() or ours.strip() for ours, _, theirs in pairs}


def row_numbers(view: View) -> Iterator[Ints]:
    """For each part of the whole store: each row's number in the view, or -1."""
    before = 0
    for part, count in enumerate(view.counts):
        mask = view.mask_of(part)
        yield np.where(mask, before + np.cumsum(mask) - 1, -1)
        before += count


class _Codes:
    """Numbers the distinct values in one of the table's columns, and finds other values among them.

    Arrow's own lookup would hash the whole column again for each part.
    """

    def __init__(self, column: pa.Array, fold: Callable[[str], str] | None) -> None:
        """Texts that `fold` makes equal are one value."""
        self._fold, self._whole = fold if column.type == pa.string() else None, pa.types.is_integer(column.type)
        distinct = column.drop_null().unique()
        self._sorted = np.sort(np.asarray(distinct)) if self._whole else np.empty(0, np.int64)
        self._known = {} if self._whole else {one: code for code, one in enumerate(self._plain(distinct))}
        self.count, self.own = len(distinct), self(column)

    def __call__(self, column: pa.Array) -> Ints:
        """-1 for a value that is not there, and for a null."""
        if self._whole:
            return np.where(column.is_valid(), _find(self._sorted, np.asarray(column.fill_null(0))), -1)
        encoded = column.dictionary_encode()
        codes = np.array([*(self._known.get(one, -1) for one in self._plain(encoded.dictionary)), -1], np.int64)
        return np.asarray(codes[np.asarray(encoded.indices.fill_null(-1))])

    def _plain(self, values: pa.Array) -> list[Any]:
        return list(map(self._fold, values.to_pylist()) if self._fold else values.to_pylist())


@dataclass(frozen=True)
class _Pairing:
    """One of the table's columns, and the store's that it stands for."""

    name: str
    of_records: bool
    theirs: str
    codes: _Codes


class TableJoin:
    """A column that both have, and that is no key, must agree. So a table for another corpus is found out."""

    def __init__(
        self, view: View, table: SideTable, on: Mapping[str, str], earlier: Sequence[str], fold: bool, overwrite: bool
    ) -> None:
        """With `overwrite`, the store's `earlier` labels may be replaced. With `fold`, letter case does not count."""
        self._view, self._table, self._earlier, self._fold = view, table, earlier, fold
        names = table.columns.column_names
        counters = [name for name in names if _counts_rows(table, name)]
        if not on and "index" in counters:
            raise InputError(
                f'In {table.name}, "index" numbers the table\'s own rows, as pandas does. To label whole records, give '
                "--on record. If it is each word's place in its record, give --on record,index."
            )
        on = on or {name: name for name in ("record", "index") if name == "record" or find_name(name, names)}
        self._keys = [self._pair(*self._store_key(ours), self._table_key(theirs)) for ours, theirs in on.items()]
        self.keys = tuple(key.name for key in self._keys)
        self._checks, self.added = list[_Pairing](), list[str]()
        for theirs in (name for name in names if name not in [*counters, *(key.theirs for key in self._keys)]):
            in_rows, in_records = (find_name(theirs, own) for own in (view.row_columns, view.record_columns))
            is_word = bool({"index", ROW} & {*self.keys} and not in_rows and find_name(theirs, _WORD))
            if is_word and find_name(theirs, ["token"]):  # it may hold a word's pieces, as in "ot.ter"
                if not any(find_name(other, names) for other in ("text", "word", "form")):
                    cells = pa.array(map(_spelling, table.columns[theirs].to_pylist()), pa.string())
                    self._checks.append(_Pairing("text", False, theirs, _Codes(cells, _letters)))
            elif is_word:
                in_rows = "text"
            of_records = bool(in_records) and (not in_rows or self.keys == ("record",) or self._keys[0].of_records)
            if (name := in_records if of_records else in_rows) and not (overwrite and name in earlier):
                self._checks.append(self._pair(name, of_records, theirs))
            else:
                self.added.append(theirs)
        self._levels, codes = list[Ints](), np.zeros(len(table.lines), np.int64)
        for key in self._keys:
            if len(empty := np.flatnonzero(key.codes.own < 0)):
                raise InputError(f'{table.place(empty[0])} has no "{key.theirs}". Fill it in, or remove the row.')
            level, codes = np.unique(codes * key.codes.count + key.codes.own, return_inverse=True)
            self._levels.append(level)
        self._rows = np.append(np.unique(codes, return_index=True)[1], -1)
        """By code. The last is for -1."""
        if len(repeats := np.flatnonzero(self._rows[codes] != np.arange(len(codes)))):
            row, keys = repeats[0], ", ".join(key.theirs for key in self._keys)
            raise InputError(
                f"{table.place(row)} has the same {keys} as {table.row_word} {table.lines[self._rows[codes[row]]]}. "
                f"Keep one of them, or name more keys with --on{', or give --match exact' * fold}."
            )

    def places(self) -> Iterator[Ints]:
        """For each part of the whole store: each row's place in the table, or -1."""
        keys, checks = (list(map(self._codes_of, pairings)) for pairings in (self._keys, self._checks))
        for part in range(len(self._view.sizes)):
            codes = np.where(self._view.mask_of(part), 0, -1)
            for key, level, own in zip(self._keys, self._levels, map(next, keys), strict=True):
                codes = np.where((codes < 0) | (own < 0), -1, _find(level, codes * key.codes.count + own))
            places = self._rows[codes]
            for check, own in zip(self._checks, map(next, checks), strict=True):
                given = check.codes.own[places]
                if len(wrong := np.flatnonzero((places >= 0) & (given >= 0) & (given != own))):
                    raise self._clash(check, places[wrong[0]], part, wrong[0])
            yield places

    def _codes_of(self, pairing: _Pairing) -> Iterator[Ints]:
        if pairing.name == ROW and ROW not in self._view.row_columns:
            return (pairing.codes(pa.array(rows, mask=rows < 0)) for rows in row_numbers(self._view))
        return self._view.for_each_row(pairing.name, pairing.codes, of_records=pairing.of_records)

    def _store_key(self, asked: str) -> tuple[str, bool]:
        if not find_name(asked, [*self._view.row_columns, *self._view.record_columns]):
            if find_name(asked, [ROW]):
                return ROW, False
            if find_name(asked, _WORD):
                return "text", False
        return self._view.find_column(asked)

    def _table_key(self, asked: str) -> str:
        if not (name := find_name(asked, names := self._table.columns.column_names)):
            raise no_such_column(self._table.name, asked, names, "--on")
        return name

    def _pair(self, name: str, of_records: bool, theirs: str) -> _Pairing:
        view, table = self._view, self._table
        schema = next(view.contents.records([0])).schema if of_records else view.contents.schema
        stored = view.record_columns[name] if of_records else name
        kind = schema.field(stored).type if stored in schema.names else pa.int64()
        column = table.columns[theirs].combine_chunks() if kind == pa.string() else table.values(theirs)
        try:
            column = column.cast(pa.int64() if pa.types.is_integer(kind) else kind)
            return _Pairing(name, of_records, theirs, _Codes(column, str.casefold if self._fold else None))
        except pa.ArrowException as error:
            raise InputError(
                f'In {view.name}, "{name}" holds {kind}, and in {table.name} it does not ({first_line(error)}). '
                "Mend that column, or give it another name."
            ) from error

    def _clash(self, check: _Pairing, place: int, part: int, row: int) -> InputError:
        """The table's row at `place` disagrees with a `row` of one of the store's parts."""
        view, name = self._view, check.name
        if name in self._earlier:
            return InputError(f'{view.name} has other labels named "{name}". --overwrite replaces them all.')
        by_part = view.for_each_row(
            name, lambda values: np.array(values.to_pylist(), object), of_records=check.of_records
        )
        ours, theirs = next(islice(by_part, part, None))[row], self._table.columns[check.theirs][place].as_py()
        remedy = "To add the column, give it another name."
        if name == "text" and not check.of_records:
            other_rule = "whitespace" if view.options.word_rule == "punctuation" else "punctuation"
            remedy = f"If the table divides the words otherwise, extract with --word-rule {other_rule}, or --group-by."
        return InputError(
            f'{self._table.place(place)} has {theirs!r:.40} for "{check.theirs}", and the matching row of {view.name} '
            f"has {ours!r:.40}. Check that the table is for this store, and that keys count from 0. {remedy}"
        )

    def check_origin(self, unused: int) -> None:
        """Keys from 1 would put each label on the next row, and leave some of the table's rows `unused`."""
        for key in self._keys:
            if key.name in (ROW, "record", "index") and pc.min(self._table.values(key.theirs)).as_py() == 1:
                raise InputError(
                    f'In {self._table.name}, "{key.theirs}" seems to count from 1, and the store counts from 0. '
                    f"Subtract 1, or else remove the rows that match nothing, such as {self._table.place(unused)}."
                )


def _counts_rows(table: SideTable, name: str) -> bool:
    """Whether a column is the index that a data frame brought along."""
    if name not in ("index", "column_1", "Unnamed: 0", "__index_level_0__", "level_0"):
        return False
    values = table.values(name)
    if not pa.types.is_integer(values.type) or values.null_count:
        return False
    if name != "index":
        return len(values.unique()) == len(values)
    record = find_name("record", table.columns.column_names)
    one_record = record and len(table.columns[record].unique()) == 1
    return len(values) > 2 and not one_record and np.array_equal(values, np.arange(len(values)))


def _spelling(pieces: object) -> str | None:
    """A word's pieces as one text. None where they cannot be read back: bytes of other letters, or an unknown token."""
    text = "".join(map(str, pieces)) if isinstance(pieces, list) else "" if pieces is None else str(pieces)
    text = re.sub("[Ġ▁]|</w>", "", text)
    return text if text and text.isascii() and not re.search(r"(?i)\[UNK\]|<unk>|<0x", text) else None


def _letters(word: str) -> str:
    """Without letter case, accents, punctuation, and the marks that tokenizers put on pieces."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", word))).casefold()


def _find(ordered: Ints, values: Ints) -> Ints:
    """Each one's place, or -1."""
    if not len(ordered):
        return np.full(len(values), -1)
    places = np.minimum(np.searchsorted(ordered, values), len(ordered) - 1)
    return np.where(ordered[places] == values, places, -1)
