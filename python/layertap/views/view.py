"""Read chosen rows of a store. `Store` is the public face of this."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from layertap_engine.config.layers import Layers, format_layers, parse_layers
from layertap_engine.config.names import find_name
from layertap_engine.config.taps import Site, Sites, Tap, parse_sites, taps_of
from layertap_engine.corpus.block import LISTS, beside_scores
from layertap_engine.corpus.features import features_of, split_feature
from layertap_engine.store.contents import Contents, Piece
from layertap_engine.store.conventions import Conventions
from layertap_engine.store.tables import Rows, to_matrix
from layertap_engine.system.errors import InputError
from layertap_kernels.affine import Affine
from layertap_kernels.arrays import Bools, Floats, Ints
from layertap_kernels.half import widen
from layertap_kernels.moments import Moments
from layertap_kernels.ragged import offsets_of
from .command import extract_command
from .row_mask import RowMask
from .selection import feature_values, matches

_BATCH_VALUES = 1 << 23

Scaling = Mapping[int, Affine]
"""Each layer's fitted transform. Empty for raw vectors."""


class View:
    """The `chosen` rows of `contents`, or all of them, and their vectors at one site.

    Selecting, scanning and measuring go part by part. What is as long as the store is made only when it is asked for.
    """

    def __init__(self, contents: Contents, chosen: RowMask | None = None, whole: "View | None" = None) -> None:
        self.contents, self.chosen = contents, chosen
        self.sizes = [part.rows for part in contents.manifest.parts]
        """Of the whole store's parts."""
        self.counts = self.sizes if chosen is None else chosen.counts
        """Of its own rows in each part."""
        self.whole = self if whole is None else whole
        self.model, self.options = contents.manifest.model, contents.manifest.options
        self.name = contents.name
        self.site: Site = self.options.sites[0] if whole is None else whole.site
        self.fits: dict[tuple[str, int], Affine] = {}
        """The transforms fitted on these rows so far, by name and layer."""
        self._by_site = {self.site: self}

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(tap.layer for tap in taps_of(self.options.layers, [self.site]))

    @cached_property
    def width(self) -> int:
        return self.contents.manifest.columns[self.column(self.layers[0])]

    def column(self, layer: int) -> str:
        return Tap(self.site, layer).name

    def at(self, site: Site) -> "View":
        """The same rows. What is known of them so far is shared."""
        if not taps_of(self.options.layers, {site} & {*self.options.sites}):
            wanted = {"sites": ",".join(parse_sites([*self.options.sites, site]))}
            wanted |= {"layers": "all"} if self.options.layers == (0,) else {}  # layer 0 has no block
            raise InputError(
                f"{self.name} has no {site}. Choose --sites from {','.join(self.options.sites)}, "
                f"or make a store that has it with: {self.command(**wanted)}"
            )
        if site not in self._by_site:
            other = copy.copy(self)
            other.site, other.fits, other.whole = site, {}, other if self.whole is self else self.whole.at(site)
            for cached in ("width", "moments"):
                vars(other).pop(cached, None)
            self._by_site[site] = other  # last, since other threads may look
        return self._by_site[site]

    def by_site(self, sites: Sites | None, layers: Layers) -> list[tuple["View", tuple[int, ...]]]:
        """A view for each of the `sites`, by default this one's, and those of the `layers` that it has, in their order.

        Layer 0 has no block, and is passed over at the sites inside one.
        """
        asked = [self.site] if sites is None else parse_sites(sites, self.options.sites)
        if not (isinstance(layers, str) and layers.strip().lower() == "all"):
            layers = self._in_order(layers, lambda item: parse_layers(item, self.model.depth))
            taps = {site: taps_of(layers, [site]) for site in asked}
            found = [(self.at(site), [tap.layer for tap in chosen]) for site, chosen in taps.items() if chosen]
            return [(view, view.resolve_in_order(chosen)) for view, chosen in found or [(self.at(asked[0]), [0])]]
        return [(view, view.layers) for view in map(self.at, asked)]

    def __len__(self) -> int:
        return sum(self.counts)

    def mask_of(self, part: int) -> Bools:
        return np.ones(self.sizes[part], bool) if self.chosen is None else self.chosen[part]

    @cached_property
    def mask(self) -> Bools | None:
        """Over the whole store. None if it has every row."""
        return None if self.chosen is None else np.concatenate(list(map(self.mask_of, range(len(self.sizes)))))

    @cached_property
    def row_columns(self) -> list[str]:
        vectors = self.contents.manifest.columns
        return [name for name in self.contents.schema.names if name not in vectors]

    @cached_property
    def records(self) -> pa.Table:
        stored = list(self.record_columns.values())
        table = pa.Table.from_batches(block.select(stored) for block in self.contents.records())
        return table.rename_columns(list(self.record_columns))

    @cached_property
    def record_columns(self) -> dict[str, str]:
        """The names in `records`, each with the name under which it is stored."""
        stored = [name for name in next(self.contents.records([0])).schema.names if name not in LISTS]
        return dict(zip(beside_scores(stored) if self.options.score else stored, stored, strict=True))

    @cached_property
    def moments(self) -> dict[int, Moments]:
        if self.chosen is not None:
            return self.measure(self.layers, {})
        gathered = self.contents.moments()
        return {layer: gathered[self.column(layer)] for layer in self.layers}

    @cached_property
    def conventions(self) -> Conventions:
        return Conventions.of(self.contents)

    @property
    def numbers(self) -> Ints:
        """Each row's number in the whole store."""
        return np.arange(len(self)) if self.mask is None else np.flatnonzero(self.mask)

    @cached_property
    def valid(self) -> Bools:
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

    @cached_property
    def pieces(self) -> list[Piece]:
        return list(self.contents.pieces())

    def find_rows(self, records: Ints, indices: Ints) -> Ints:
        """The number of the row with each `record` and `index`, or -1."""
        row_records, row_indices = self.places
        if not len(row_records):
            return np.full_like(records, -1)
        longest = int(row_indices.max()) + 1
        keys = np.minimum(records, row_records[-1]) * longest + np.minimum(indices, longest)
        rows = np.minimum(np.searchsorted(row_records * longest + row_indices, keys), len(row_records) - 1)
        return np.where((row_records[rows] == records) & (row_indices[rows] == indices), rows, -1)

    def command(self, **changes: object) -> str:
        """The command line that makes a store like this one, but for the `changes`."""
        return extract_command(self.contents.manifest, changes)

    def table(self, columns: Sequence[str]) -> pa.Table:
        return pa.Table.from_batches(self.scan(columns))

    def select(self, conditions: Mapping[str, object]) -> "View":
        tests = []
        for asked, wanted in conditions.items():
            name, of_records = self.find_column(asked)
            tests.append(self.for_each_row(name, partial(matches, name=name, wanted=wanted), of_records=of_records))
        masks = (np.logical_and.reduce([self.mask_of(part), *map(next, tests)]) for part in range(len(self.sizes)))
        return View(self.contents, RowMask(masks), self.whole)

    def find_column(self, asked: str) -> tuple[str, bool]:
        """Its name, and whether it is the records' and not the rows'. A feature, as in `feats.Number`, is a column."""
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
        """Reads only up to the first row that has it."""
        known: set[str] = set()
        for batch in self.contents.rows([column], mapped=True):
            known.update(*map(features_of, batch[column].unique().to_pylist()))
            if find_name(feature, known):
                return
        listed = f"Choose from: {', '.join(sorted(known)):.400}." if known else "It has none."
        raise InputError(f'No row of {self.name} has the feature "{feature}" in {column}. {listed}')

    def for_each_row(
        self, name: str, function: Callable[[pa.Array], NDArray[Any]], *, of_records: bool
    ) -> Iterator[NDArray[Any]]:
        """A `function` of a column's values, for each part of the whole store. Rows share their record's."""
        if not of_records and (feature := split_feature(name, self.row_columns)):
            yield from self.for_each_row(
                feature[0], lambda cells: function(feature_values(cells, feature[1])), of_records=False
            )
            return
        rows = Rows(self.contents.rows(["record" if of_records else name], mapped=True))
        if not of_records:
            yield from (function(rows.take(size)[name]) for size in self.sizes)
            return
        stored = self.record_columns[name]
        records = Rows(block.select(["record", stored]) for block in self.contents.records())
        for part in self.contents.manifest.parts:
            numbers, values = records.take(part.records).columns
            yield function(values)[np.searchsorted(numbers, rows.take(part.rows)["record"])]

    def only(self, rows: Ints) -> "View":
        """Those rows of the whole store."""
        mask = np.zeros(len(self.whole), bool)
        mask[rows] = True
        return View(self.contents, RowMask.of(mask, self.sizes), self.whole)

    def over(self, contents: Contents) -> "View":
        """The same rows and site, of contents that have other columns."""
        whole = View(contents).at(self.site)
        return whole if self.chosen is None else View(contents, self.chosen, whole)

    def resolve(self, layers: Layers) -> tuple[int, ...]:
        stored = self.layers
        if isinstance(layers, str) and layers.strip().lower() == "all":
            return stored
        chosen = parse_layers(layers, self.model.depth)
        if missing := sorted(set(chosen) - set(stored)):
            raise InputError(f"{self.name} has no {self.site} {missing[0]}. Choose from: {format_layers(stored)}.")
        return chosen

    def resolve_in_order(self, layers: Layers) -> tuple[int, ...]:
        """In the order given, for where that matters: a weight or a place goes with each."""
        return self._in_order(layers, self.resolve)

    @staticmethod
    def _in_order(layers: Layers, resolve: Callable[[Layers], tuple[int, ...]]) -> tuple[int, ...]:
        items = layers.split(",") if isinstance(layers, str) else list(layers) if isinstance(layers, Iterable) else []
        return tuple(dict.fromkeys([layer for item in items for layer in resolve(item)] if items else resolve(layers)))

    def require_vectors(self) -> None:
        if self.options.no_vectors:
            raise InputError(f"{self.name} was made with --no-vectors, and this needs them. Extract again without it.")

    def read(self, layers: Sequence[int], size: int, scaling: Scaling) -> Iterator[tuple[dict[int, Floats], Bools]]:
        """The vectors by layer, and which rows are valid, `size` rows at a time."""
        left, filled = len(self), 0
        for stored in self.scan(["n_tokens", *map(self.column, layers)], mapped=True):
            while len(stored):
                if not filled:
                    valid = np.empty(min(size, left), bool)
                    vectors = {layer: np.empty((len(valid), self.width), np.float32) for layer in layers}
                piece, stored = stored[: len(valid) - filled], stored[len(valid) - filled :]
                place = slice(filled, filled + len(piece))
                valid[place] = np.asarray(piece["n_tokens"]) > 0
                for layer in layers:
                    values, out = to_matrix(piece[self.column(layer)]), vectors[layer][place]
                    if scaling:
                        scaling[layer].apply(values, out)
                        out[~valid[place]] = 0
                    else:
                        widen(values, out)
                left, filled = left - len(piece), place.stop % len(valid)
                if not filled:
                    yield vectors, valid

    def measure(self, layers: Sequence[int], scaling: Scaling) -> dict[int, Moments]:
        """The moments of the valid rows. Those gathered during extraction serve where they can."""
        if self.chosen is None and not scaling:
            return {layer: self.moments[layer] for layer in layers}
        return self.measure_stored(layers, scaling)

    def measure_stored(self, layers: Sequence[int], scaling: Scaling) -> dict[int, Moments]:
        self.require_vectors()
        moments = dict.fromkeys(layers, Moments.empty(self.width))
        for vectors, valid in self.read(layers, max(1, _BATCH_VALUES // (self.width * len(layers))), scaling):
            for layer, values in vectors.items():
                moments[layer] += Moments.of(values if valid.all() else values[valid])
        return moments

    def scan(self, columns: Sequence[str], *, mapped: bool = False) -> Iterator[pa.RecordBatch]:
        if self.chosen is None:
            return self.contents.rows(columns, mapped=mapped)
        return (batch.filter(kept) for _, kept, batch in self.masked(columns, mapped=mapped))

    def walk(self, columns: Sequence[str], size: int) -> Iterator[tuple[Ints, pa.RecordBatch]]:
        """The valid rows' numbers in the whole store, and their `columns`, at most `size` at a time."""
        for start, chosen, batch in self.masked(list(dict.fromkeys(["n_tokens", *columns]))):
            kept = chosen & (np.asarray(batch["n_tokens"]) > 0)
            rows, batch = start + np.flatnonzero(kept), batch if kept.all() else batch.filter(kept)
            for first in range(0, len(rows), size):
                yield rows[first : first + size], batch[first : first + size]

    def masked(self, columns: Sequence[str], *, mapped: bool = False) -> Iterator[tuple[int, Bools, pa.RecordBatch]]:
        """Each batch of the parts where it has rows, after its first row's number and which rows are chosen."""
        parts, starts = [part for part, count in enumerate(self.counts) if count] or [0], offsets_of(self.sizes)
        waiting, left, start = iter(parts), np.empty(0, bool), 0
        for batch in self.contents.rows(columns, mapped=mapped, parts=parts):
            if len(batch) > len(left):
                left, start = self.mask_of(part := next(waiting)), int(starts[part])
            yield start, left[: len(batch)], batch
            left, start = left[len(batch) :], start + len(batch)
