"""A view: some or all of a store's rows, with their vectors at one site. The public `Store` wraps one."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from layertap_engine.config.choices import find_name
from layertap_engine.config.layers import Layers, Site, Sites, Tap, format_layers, parse_layers, parse_sites, taps_of
from layertap_engine.corpus.block import LISTS, beside_scores
from layertap_engine.corpus.cells import features_of, split_feature
from layertap_engine.store.contents import Contents
from layertap_engine.store.conventions import Conventions
from layertap_engine.store.tables import RowReader
from layertap_engine.system.errors import InputError
from layertap_kernels.affine import Affine
from layertap_kernels.arrays import Bools, Floats, Ints
from layertap_kernels.half import widen
from layertap_kernels.moments import Moments
from layertap_kernels.ragged import offsets_of
from .command import extract_command
from .reader import StoredRows, VectorReader
from .selection import feature_values, matches

_BATCH_VALUES = 1 << 23

Scaling = Mapping[int, Affine]
"""Each layer's fitted transform. It is empty for raw vectors."""


class RowMask:
    """Which of a store's rows a view has. It is kept part by part, and takes one bit for each row."""

    def __init__(self, by_part: Iterable[Bools]) -> None:
        self._parts: list[tuple[NDArray[np.uint8], int]] = []
        self.counts: list[int] = []
        """The number of chosen rows in each part."""
        for mask in by_part:
            self._parts.append((np.packbits(mask), len(mask)))
            self.counts.append(int(np.count_nonzero(mask)))

    def __getitem__(self, part: int) -> Bools:
        bits, size = self._parts[part]
        return np.unpackbits(bits, count=size).view(bool)


class View:
    """The `chosen` rows of a store's `contents`, or all of them, and their vectors at one site.

    Selecting, scanning and measuring go part by part. An array as long as the store is made only when it is asked for.
    """

    def __init__(self, contents: Contents, chosen: RowMask | None = None, whole: "View | None" = None) -> None:
        self.contents, self.chosen = contents, chosen
        self.sizes = [part.rows for part in contents.manifest.parts]
        """The number of rows in each part of the whole store."""
        self.counts = self.sizes if chosen is None else chosen.counts
        """The number of this view's rows in each part."""
        self.whole = self if whole is None else whole
        """The view of all the store's rows, at the same site."""
        self.model, self.options = contents.manifest.model, contents.manifest.options
        self.name = contents.name
        self.site: Site = self.options.sites[0] if whole is None else whole.site
        self.fits: dict[tuple[str, int], Affine] = {}
        """The transforms that have been fitted on these rows, by name and layer."""
        self._by_site = {self.site: self}

    def __len__(self) -> int:
        return sum(self.counts)

    @cached_property
    def conventions(self) -> Conventions:
        return Conventions.of(self.contents)

    def command(self, **changes: object) -> str:
        """Return the command line that makes a store like this one, except for the `changes` to its flags."""
        return extract_command(self.contents.manifest, changes)

    # Sites and layers

    @cached_property
    def layers(self) -> tuple[int, ...]:
        return tuple(tap.layer for tap in taps_of(self.options.layers, [self.site]))

    @cached_property
    def width(self) -> int:
        return self.contents.manifest.columns[self.column(self.layers[0])]

    def column(self, layer: int) -> str:
        """Return the name of the column that holds a layer's vectors at this site."""
        return Tap(self.site, layer).name

    def at(self, site: Site) -> "View":
        """Return the same rows at another `site`. The two views share what has been read about the rows so far."""
        if site not in self.options.sites or not taps_of(self.options.layers, [site]):
            changes = {"sites": ",".join(parse_sites([*self.options.sites, site]))}
            if self.options.layers == (0,):  # layer 0 has no block, and so no sites inside one
                changes["layers"] = "all"
            raise InputError(
                f"{self.name} has no {site}. Choose --sites from {','.join(self.options.sites)}, "
                f"or make a store that has it with: {self.command(**changes)}"
            )
        if site not in self._by_site:
            other = copy.copy(self)
            other.site = site
            other.fits = {}
            other.whole = other if self.whole is self else self.whole.at(site)
            for cached in ("layers", "width", "moments"):
                vars(other).pop(cached, None)
            self._by_site[site] = other  # this comes last, since other threads may look
        return self._by_site[site]

    def by_site(self, sites: Sites | None, layers: Layers) -> list[tuple["View", tuple[int, ...]]]:
        """Return a view for each of the `sites`, with those of the `layers` that the site has, in the order given.

        The default is this view's site. Layer 0 has no block, so it is left out at the sites inside a block.
        """
        asked = [self.site] if sites is None else parse_sites(sites, self.options.sites)
        if means_all(layers):
            return [(view, view.layers) for view in map(self.at, asked)]
        numbers = _in_order_given(layers, lambda item: parse_layers(item, self.model.depth))
        found = []
        for site in asked:
            if at_site := [tap.layer for tap in taps_of(numbers, [site])]:
                found.append((self.at(site), at_site))
        if not found:  # only layer 0 was asked for, and resolving it gives the right error
            found.append((self.at(asked[0]), [0]))
        return [(view, view.resolve_in_order(chosen)) for view, chosen in found]

    def resolve(self, layers: Layers) -> tuple[int, ...]:
        """Turn a value of --layers into sorted layer numbers, and check that the store has them."""
        stored = self.layers
        if means_all(layers):
            return stored
        chosen = parse_layers(layers, self.model.depth)
        if missing := sorted(set(chosen) - set(stored)):
            raise InputError(f"{self.name} has no {self.site} {missing[0]}. Choose from: {format_layers(stored)}.")
        return chosen

    def resolve_in_order(self, layers: Layers) -> tuple[int, ...]:
        """Do as `resolve` does, but keep the order given. That matters where each layer has a weight or a position."""
        return _in_order_given(layers, self.resolve)

    # Which rows the view has

    def mask_of(self, part: int) -> Bools:
        """Return whether the view has each row of one part."""
        return np.ones(self.sizes[part], bool) if self.chosen is None else self.chosen[part]

    @cached_property
    def mask(self) -> Bools | None:
        """Whether the view has each row of the whole store. It is None if the view has every row."""
        return None if self.chosen is None else np.concatenate([self.mask_of(part) for part in range(len(self.sizes))])

    @property
    def numbers(self) -> Ints:
        """Each row's number in the whole store."""
        return np.arange(len(self)) if self.mask is None else np.flatnonzero(self.mask)

    def numbers_of(self, rows: Ints) -> Ints:
        """Return `numbers[rows]` for some sorted `rows`, without making an array as long as the store."""
        if self.chosen is None:
            return rows
        starts = offsets_of(self.counts)
        bounds, numbers = np.searchsorted(rows, starts), np.empty_like(rows)
        for part in np.flatnonzero(np.diff(bounds)).tolist():
            in_part = slice(bounds[part], bounds[part + 1])
            numbers[in_part] = self._numbers_in(part)[rows[in_part] - starts[part]]
        return numbers

    def _numbers_in(self, part: int) -> Ints:
        """Return the numbers, in the whole store, of the view's rows in one part."""
        start = int(self._part_starts[part])
        if self.chosen is None:
            return np.arange(start, start + self.sizes[part])
        return start + np.flatnonzero(self.chosen[part])

    @cached_property
    def _part_starts(self) -> Ints:
        return offsets_of(self.sizes)

    @property
    def parts_to_read(self) -> list[int]:
        """The parts that hold some of the view's rows. An empty view reads the first, to learn the columns' types."""
        return [part for part, count in enumerate(self.counts) if count] or [0]

    def select(self, conditions: Mapping[str, object]) -> "View":
        """Return a view of the rows that meet all the `conditions`, which are as for `Store.select`."""
        tests = []
        for asked, wanted in conditions.items():
            name, of_records = self.find_column(asked)
            tests.append(self.map_column(name, partial(matches, name=name, wanted=wanted), of_records=of_records))
        masks = (np.logical_and.reduce([self.mask_of(part), *map(next, tests)]) for part in range(len(self.sizes)))
        return View(self.contents, RowMask(masks), self.whole)

    def only(self, rows: Ints) -> "View":
        """Return a view of just these `rows`, which are numbered as in the whole store."""
        mask = np.zeros(len(self.whole), bool)
        mask[rows] = True
        return View(self.contents, RowMask(np.split(mask, self._part_starts[1:-1])), self.whole)

    def over(self, contents: Contents) -> "View":
        """Return a view of the same rows and site, over `contents` that differ only in their columns of labels."""
        whole = View(contents).at(self.site)
        return whole if self.chosen is None else View(contents, self.chosen, whole)

    # Columns other than the vectors

    @cached_property
    def row_columns(self) -> list[str]:
        vectors = self.contents.manifest.columns
        return [name for name in self.contents.schema.names if name not in vectors]

    @cached_property
    def record_columns(self) -> dict[str, str]:
        """A map from each column's name in `records` to the name under which it is stored."""
        stored = [name for name in next(self.contents.records([0])).schema.names if name not in LISTS]
        names = beside_scores(stored, lens=self.options.lens) if self.options.score else stored
        return dict(zip(names, stored, strict=True))

    @cached_property
    def records(self) -> pa.Table:
        stored = list(self.record_columns.values())
        table = pa.Table.from_batches(block.select(stored) for block in self.contents.records())
        return table.rename_columns(list(self.record_columns))

    @cached_property
    def valid(self) -> Bools:
        """Whether each row has any tokens. A row without tokens has a vector of zeros."""
        valid = np.asarray(self.table(["n_tokens"])["n_tokens"]) > 0
        valid.flags.writeable = False
        return valid

    @cached_property
    def special(self) -> Bools:
        """Whether each word or token row stands for a special token."""
        table = self.table(["start", "end"])
        return np.asarray(self.valid & np.equal(table["start"], table["end"]) & (self.options.special == "keep"))

    @cached_property
    def places(self) -> tuple[Ints, Ints]:
        """Each row's `record` and `index`."""
        table = self.table(["record", "index"])
        return np.asarray(table["record"], np.int64), np.asarray(table["index"], np.int64)

    def find_rows(self, records: Ints, indices: Ints) -> Ints:
        """Return the number of the row that has each `record` and `index`, or -1 if there is none."""
        row_records, row_indices = self.places
        if not len(row_records):
            return np.full_like(records, -1)
        # A record and an index make one key, by which the rows are already sorted. The minimums prevent overflow.
        longest = int(row_indices.max()) + 1
        keys = np.minimum(records, row_records[-1]) * longest + np.minimum(indices, longest)
        rows = np.minimum(np.searchsorted(row_records * longest + row_indices, keys), len(row_records) - 1)
        return np.where((row_records[rows] == records) & (row_indices[rows] == indices), rows, -1)

    def find_column(self, asked: str) -> tuple[str, bool]:
        """Return a column's exact name, and whether it is a column of the records rather than of the rows.

        A feature, such as `feats.Number`, counts as a column of the rows.
        """
        if name := find_name(asked, self.row_columns):
            return name, False
        if name := find_name(asked, self.record_columns):
            return name, True
        if feature := split_feature(asked, self.row_columns):
            self._require_feature(*feature)
            return ".".join(feature), False
        known = ", ".join(dict.fromkeys([*self.row_columns, *self.record_columns]))
        raise InputError(f'{self.name} has no column named "{asked}". Choose from: {known}.')

    def _require_feature(self, column: str, feature: str) -> None:
        """Raise an error if no row has the `feature`. Reading stops at the first row that has it."""
        known: set[str] = set()
        for batch in self.contents.rows([column], mapped=True):
            known.update(*map(features_of, batch[column].unique().to_pylist()))
            if find_name(feature, known):
                return
        listed = f"Choose from: {', '.join(sorted(known)):.400}." if known else "It has none."
        raise InputError(f'No row of {self.name} has the feature "{feature}" in {column}. {listed}')

    def map_column(
        self, name: str, function: Callable[[pa.Array], NDArray[Any]], *, of_records: bool
    ) -> Iterator[NDArray[Any]]:
        """Apply a `function` to a column, and yield an array for each part of the whole store, with a value per row.

        For a column of the records, each row gets the value of its record.
        """
        if of_records:
            stored = self.record_columns[name]
            rows = RowReader(self.contents.rows(["record"], mapped=True))
            records = RowReader(block.select(["record", stored]) for block in self.contents.records())
            for part in self.contents.manifest.parts:
                numbers, values = records.take(part.records).columns
                yield function(values)[np.searchsorted(numbers, rows.take(part.rows)["record"])]
            return
        column, feature = split_feature(name, self.row_columns) or (name, None)
        rows = RowReader(self.contents.rows([column], mapped=True))
        for size in self.sizes:
            cells = rows.take(size)[column]
            yield function(cells if feature is None else feature_values(cells, feature))

    def table(self, columns: Sequence[str]) -> pa.Table:
        """Read some `columns` of all the view's rows into memory."""
        return pa.Table.from_batches(self.scan(columns))

    def scan(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield some `columns` of the view's rows, one chunk at a time."""
        if self.chosen is None:
            return self.contents.rows(columns)
        return (batch.filter(chosen) for _, chosen, batch in self._masked(columns))

    def walk(self, columns: Sequence[str], size: int) -> Iterator[tuple[Ints, pa.RecordBatch]]:
        """Yield the valid rows' numbers in the whole store, with their `columns`, at most `size` rows at a time."""
        for start, chosen, batch in self._masked(list(dict.fromkeys(["n_tokens", *columns]))):
            kept = chosen & (np.asarray(batch["n_tokens"]) > 0)
            rows = start + np.flatnonzero(kept)
            if not kept.all():
                batch = batch.filter(kept)
            for first in range(0, len(rows), size):
                yield rows[first : first + size], batch[first : first + size]

    def _masked(self, columns: Sequence[str]) -> Iterator[tuple[int, Bools, pa.RecordBatch]]:
        """Yield each chunk of `parts_to_read`: its first row's number, which rows the view has, and its columns."""
        parts = iter(self.parts_to_read)
        mask, start = np.empty(0, bool), 0  # the mask covers what is left of the current part
        for batch in self.contents.rows(columns, parts=self.parts_to_read):
            if len(batch) > len(mask):
                part = next(parts)
                mask, start = self.mask_of(part), int(self._part_starts[part])
            yield start, mask[: len(batch)], batch
            mask, start = mask[len(batch) :], start + len(batch)

    # Vectors

    def require_vectors(self) -> None:
        if self.options.no_vectors:
            raise InputError(f"{self.name} was made with --no-vectors, and this needs them. Extract again without it.")

    def scan_vectors(self, layers: Sequence[int]) -> Iterator[StoredRows]:
        """Yield the view's rows one chunk at a time, with an array for each layer and then one of `n_tokens`."""
        reader = VectorReader(self.contents, [*map(self.column, layers), "n_tokens"])
        return reader.scan(self.parts_to_read, self._numbers_in)

    def read(self, layers: Sequence[int], size: int, scaling: Scaling) -> Iterator[tuple[dict[int, Floats], Bools]]:
        """Yield float32 vectors by layer, and which rows are valid, in order and `size` rows at a time."""
        remaining, filled = len(self), 0
        for chunk in self.scan_vectors(layers):
            *stored, n_tokens = chunk.arrays
            used = 0
            while used < len(n_tokens):  # a chunk may fill several batches, or only some of one
                if not filled:
                    valid = np.empty(min(size, remaining), bool)
                    vectors = {layer: np.empty((len(valid), self.width), np.float32) for layer in layers}
                count = min(len(n_tokens) - used, len(valid) - filled)
                source, target = slice(used, used + count), slice(filled, filled + count)
                valid[target] = n_tokens[source] > 0
                for layer, values in zip(layers, stored, strict=True):
                    out = vectors[layer][target]
                    if scaling:
                        scaling[layer].apply(values[source], out)
                        out[~valid[target]] = 0
                    else:
                        widen(values[source], out)
                used += count
                filled += count
                if filled == len(valid):
                    yield vectors, valid
                    remaining -= filled
                    filled = 0

    @cached_property
    def moments(self) -> dict[int, Moments]:
        """The statistics of each layer's raw vectors, over the valid rows."""
        if self.chosen is not None:
            return self.measure(self.layers, {})
        gathered = self.contents.moments()
        return {layer: gathered[self.column(layer)] for layer in self.layers}

    def measure(self, layers: Sequence[int], scaling: Scaling) -> dict[int, Moments]:
        """Return the statistics of the valid rows. For a whole store's raw vectors, extraction has gathered them."""
        if self.chosen is None and not scaling:
            return {layer: self.moments[layer] for layer in layers}
        return self.measure_stored(layers, scaling)

    def measure_stored(self, layers: Sequence[int], scaling: Scaling) -> dict[int, Moments]:
        """Compute the statistics of the valid rows, in one pass over their stored vectors."""
        self.require_vectors()
        moments = dict.fromkeys(layers, Moments.empty(self.width))
        for vectors, valid in self.read(layers, max(1, _BATCH_VALUES // (self.width * len(layers))), scaling):
            for layer, values in vectors.items():
                moments[layer] += Moments.of(values if valid.all() else values[valid])
        return moments


def means_all(layers: Layers) -> bool:
    """Return whether a value of --layers is the word `all`."""
    return isinstance(layers, str) and layers.strip().lower() == "all"


def _in_order_given(layers: Layers, resolve: Callable[[Layers], tuple[int, ...]]) -> tuple[int, ...]:
    """Resolve each item of a value of --layers by itself, since `resolve` sorts. Repeated layers are dropped."""
    items: Sequence[Layers] = []
    if isinstance(layers, str):
        items = layers.split(",")
    elif isinstance(layers, Iterable):
        items = list(layers)
    if not items:
        return resolve(layers)
    return tuple(dict.fromkeys(layer for item in items for layer in resolve(item)))
