"""Join a table of labels to a view: find the table's row for each of the view's rows, part by part."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.config.choices import Names, column_names, find_name
from layertap_engine.corpus.readers.columns import no_such_column
from layertap_engine.corpus.side_table import SideTable
from layertap_engine.system.errors import InputError, first_line
from layertap_kernels.arrays import Ints
from .view import View

_ROW = "row"
"""The key that stands for a row's number in the view."""
_WORD_COLUMNS = ("word", "form", "token")
"""The names that a table may use for a row's `text`."""


def parse_on(on: Names | None) -> dict[str, str]:
    """Read --on, and return a map from the store's name for each key to the table's name for it."""
    pairs = (name.partition("=") for name in column_names(on))
    return {ours.strip(): theirs.strip() or ours.strip() for ours, _, theirs in pairs}


def row_numbers(view: View) -> Iterator[Ints]:
    """Yield an array for each part of the whole store, with each row's number in the view, or -1 if it is not in it."""
    before = 0
    for part, count in enumerate(view.counts):
        mask = view.mask_of(part)
        yield np.where(mask, before + np.cumsum(mask) - 1, -1)
        before += count


class _Codebook:
    """Gives each distinct value in one of the table's columns a code, and looks up other values among them.

    Arrow's own lookup would hash the whole column again for each part of the store.
    """

    def __init__(self, column: pa.Array, normalise: Callable[[str], str] | None) -> None:
        """Texts that `normalise` makes equal count as one value."""
        self._normalise = normalise if column.type == pa.string() else None
        self._is_integer = pa.types.is_integer(column.type)
        distinct = column.drop_null().unique()
        if self._is_integer:
            self._sorted = np.sort(np.asarray(distinct))
        else:
            self._codes = {value: code for code, value in enumerate(self._normalised(distinct))}
        self.size = len(distinct)
        self.table_codes = self.look_up(column)

    def look_up(self, column: pa.Array) -> Ints:
        """Return each value's code. A null, or a value that the table lacks, gets -1."""
        if self._is_integer:
            return np.where(column.is_valid(), _find(self._sorted, np.asarray(column.fill_null(0))), -1)
        encoded = column.dictionary_encode()
        codes = [self._codes.get(value, -1) for value in self._normalised(encoded.dictionary)]
        return np.asarray(np.array([*codes, -1], np.int64)[np.asarray(encoded.indices.fill_null(-1))])

    def _normalised(self, values: pa.Array) -> list[Any]:
        return list(map(self._normalise, values.to_pylist()) if self._normalise else values.to_pylist())


@dataclass(frozen=True)
class _SharedColumn:
    """A column that both the store and the table have."""

    store_name: str
    of_records: bool
    table_name: str
    codebook: _Codebook


class TableJoin:
    """Matches a view's rows with a table's rows, by the keys `on`.

    Any other column that both have must agree, which catches a table that was made for another corpus. The exception
    is the store's `earlier` labels, which `overwrite` allows the table to replace. With `fold`, case is ignored.
    """

    def __init__(
        self, view: View, table: SideTable, on: Mapping[str, str], earlier: Sequence[str], fold: bool, overwrite: bool
    ) -> None:
        self._view, self._table, self._earlier, self._fold = view, table, earlier, fold
        names = table.columns.column_names
        frame_indexes = [name for name in names if _is_frame_index(table, name)]
        if not on and "index" in frame_indexes:
            raise InputError(
                f'In {table.name}, "index" numbers the table\'s own rows, as pandas does. To label whole records, give '
                "--on record. If it is each word's place in its record, give --on record,index."
            )
        if not on:
            on = {"record": "record", "index": "index"} if find_name("index", names) else {"record": "record"}
        self._keys = [self._share(*self._store_key(ours), self._table_key(theirs)) for ours, theirs in on.items()]
        self.keys = tuple(key.store_name for key in self._keys)
        self._checked: list[_SharedColumn] = []
        self.added: list[str] = []
        """The table's columns that become labels."""
        passed_over = {*frame_indexes, *(key.table_name for key in self._keys)}
        for name in names:
            if name not in passed_over:
                self._check_or_add(name, overwrite)
        self._index_table()

    def _check_or_add(self, table_name: str, overwrite: bool) -> None:
        """Decide whether one of the table's columns is checked against the store, or added to it."""
        view, table = self._view, self._table
        in_rows, in_records = find_name(table_name, view.row_columns), find_name(table_name, view.record_columns)
        keys_name_rows = "index" in self.keys or _ROW in self.keys
        if keys_name_rows and not in_rows and find_name(table_name, _WORD_COLUMNS):
            if not find_name(table_name, ["token"]):
                in_rows = "text"
            elif not any(find_name(other, table.columns.column_names) for other in ("text", "word", "form")):
                # The column may hold a word's subwords, as in "ot.ter". So it is added, and only its letters checked.
                cells = pa.array(map(_join_subwords, table.columns[table_name].to_pylist()), pa.string())
                self._checked.append(_SharedColumn("text", False, table_name, _Codebook(cells, _letters)))
        elif self._keys_name_places and not in_rows and find_name(table_name, _WORD_COLUMNS):
            cells = table.columns[table_name].combine_chunks().cast(pa.string())
            self._checked.append(_SharedColumn("text", False, table_name, _Codebook(cells, _letters)))
        keys_name_records = self.keys == ("record",) or self._keys[0].of_records
        of_records = bool(in_records) and (not in_rows or keys_name_records)
        store_name = in_records if of_records else in_rows
        if store_name and not (overwrite and store_name in self._earlier):
            self._checked.append(self._share(store_name, of_records, table_name))
        else:
            self.added.append(table_name)

    @property
    def _keys_name_places(self) -> bool:
        """Whether the keys are a text and a place in it, such as a story and a word's number, and not a word type."""
        of_rows = [key.store_name for key in self._keys if not key.of_records]
        has_types = any(find_name(name, ["text", "lemma"]) for name in of_rows)
        return 0 < len(of_rows) < len(self._keys) and not has_types

    def _index_table(self) -> None:
        """Give each of the table's rows one code for all its keys, and refuse rows that lack a key or repeat one.

        The keys are combined one at a time. The combinations are renumbered after each, so the codes cannot overflow.
        """
        table = self._table
        self._combinations: list[Ints] = []
        codes = np.zeros(len(table.lines), np.int64)
        for key in self._keys:
            if len(empty := np.flatnonzero(key.codebook.table_codes < 0)):
                raise InputError(f'{table.place(empty[0])} has no "{key.table_name}". Fill it in, or remove the row.')
            combinations, codes = np.unique(codes * key.codebook.size + key.codebook.table_codes, return_inverse=True)
            self._combinations.append(combinations)
        self._row_by_code = np.append(np.unique(codes, return_index=True)[1], -1)  # so the code -1 gives the row -1
        first_rows = self._row_by_code[codes]
        if len(repeats := np.flatnonzero(first_rows != np.arange(len(codes)))):
            row, keys = repeats[0], ", ".join(key.table_name for key in self._keys)
            or_exact = ", or give --match exact" if self._fold else ""
            raise InputError(
                f"{table.place(row)} has the same {keys} as {table.row_word} {table.lines[first_rows[row]]}. "
                f"Keep one of them, or name more keys with --on{or_exact}."
            )

    def table_rows(self) -> Iterator[Ints]:
        """Yield an array for each part of the whole store, with the table's row that matches each row, or -1."""
        keys = [self._store_codes(key) for key in self._keys]
        checked = [self._store_codes(column) for column in self._checked]
        for part in range(len(self._view.sizes)):
            codes = np.where(self._view.mask_of(part), 0, -1)
            for key, combinations, ours in zip(self._keys, self._combinations, map(next, keys), strict=True):
                codes = np.where((codes < 0) | (ours < 0), -1, _find(combinations, codes * key.codebook.size + ours))
            table_rows = self._row_by_code[codes]
            for column, ours in zip(self._checked, map(next, checked), strict=True):
                theirs = column.codebook.table_codes[table_rows]
                if len(wrong := np.flatnonzero((table_rows >= 0) & (theirs >= 0) & (theirs != ours))):
                    raise self._disagreement(column, table_rows[wrong[0]], part, wrong[0])
            yield table_rows

    def check_counts_from_zero(self, unmatched_row: int) -> None:
        """Refuse keys that count from 1, given one of the table's rows that matched nothing.

        Such keys would put each label on the next row.
        """
        for key in self._keys:
            is_number = key.store_name in (_ROW, "record", "index")
            if is_number and pc.min(self._table.values(key.table_name)).as_py() == 1:
                raise InputError(
                    f'In {self._table.name}, "{key.table_name}" seems to count from 1, and the store counts from 0. '
                    "Subtract 1, or else remove the rows that match nothing, such as "
                    f"{self._table.place(unmatched_row)}."
                )

    def _store_codes(self, column: _SharedColumn) -> Iterator[Ints]:
        """Yield the codes of the store's values in a `column`, part by part."""
        look_up = column.codebook.look_up
        if column.store_name == _ROW and _ROW not in self._view.row_columns:
            return (look_up(pa.array(rows, mask=rows < 0)) for rows in row_numbers(self._view))
        return self._view.map_column(column.store_name, look_up, of_records=column.of_records)

    def _store_key(self, asked: str) -> tuple[str, bool]:
        """Return the store's name for a key, and whether it is a column of the records."""
        if not find_name(asked, [*self._view.row_columns, *self._view.record_columns]):
            if find_name(asked, [_ROW]):
                return _ROW, False
            if find_name(asked, _WORD_COLUMNS):
                return "text", False
        return self._view.find_column(asked)

    def _table_key(self, asked: str) -> str:
        names = self._table.columns.column_names
        if not (name := find_name(asked, names)):
            raise no_such_column(self._table.name, asked, names, "--on")
        return name

    def _share(self, store_name: str, of_records: bool, table_name: str) -> _SharedColumn:
        """Pair one of the table's columns with one of the store's, converting it to the store's type."""
        view, table = self._view, self._table
        schema = next(view.contents.records([0])).schema if of_records else view.contents.schema
        stored = view.record_columns[store_name] if of_records else store_name
        kind = schema.field(stored).type if stored in schema.names else pa.int64()
        column = table.columns[table_name].combine_chunks() if kind == pa.string() else table.values(table_name)
        try:
            column = column.cast(pa.int64() if pa.types.is_integer(kind) else kind)
            codebook = _Codebook(column, str.casefold if self._fold else None)
        except pa.ArrowException as error:
            raise InputError(
                f'In {view.name}, "{store_name}" holds {kind}, and in {table.name} it does not ({first_line(error)}). '
                "Fix that column, or give it another name."
            ) from error
        return _SharedColumn(store_name, of_records, table_name, codebook)

    def _disagreement(self, column: _SharedColumn, table_row: int, part: int, row: int) -> InputError:
        """Return the error for a `table_row` whose value differs from that of a `row` in one `part` of the store."""
        view, name = self._view, column.store_name
        if name in self._earlier:
            return InputError(f'{view.name} has other labels named "{name}". --overwrite replaces them all.')
        by_part = view.map_column(name, lambda cells: np.array(cells.to_pylist(), object), of_records=column.of_records)
        ours = next(islice(by_part, part, None))[row]
        theirs = self._table.columns[column.table_name][table_row].as_py()
        remedy = "To add the column, give it another name."
        if name == "text" and not column.of_records:
            other_rule = "whitespace" if view.options.word_rule == "punctuation" else "punctuation"
            remedy = f"If the table divides the words otherwise, extract with --word-rule {other_rule}, or --group-by."
        return InputError(
            f'{self._table.place(table_row)} has {theirs!r:.40} for "{column.table_name}", and the matching row of '
            f"{view.name} has {ours!r:.40}. Check that the table is for this store, and that keys count from 0. "
            f"{remedy}"
        )


def _is_frame_index(table: SideTable, name: str) -> bool:
    """Return whether a column is only the index that a data frame brought along."""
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


def _join_subwords(subwords: object) -> str | None:
    """Return a word's subwords as one text.

    Returns None if the word cannot be read back from them, because they hold non-ASCII bytes or an unknown token.
    """
    if subwords is None:
        return None
    text = "".join(map(str, subwords)) if isinstance(subwords, list) else str(subwords)
    text = re.sub("[Ġ▁]|</w>", "", text)
    return text if text and text.isascii() and not re.search(r"(?i)\[UNK\]|<unk>|<0x", text) else None


def _letters(word: str) -> str:
    """Return a word without its case, accents and punctuation, which includes the marks that tokenizers add."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", word))).casefold()


def _find(ordered: Ints, values: Ints) -> Ints:
    """Return each value's index in the sorted array `ordered`, or -1 if it is not there."""
    if not len(ordered):
        return np.full(len(values), -1)
    indices = np.minimum(np.searchsorted(ordered, values), len(ordered) - 1)
    return np.where(ordered[indices] == values, indices, -1)
