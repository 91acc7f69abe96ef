"""`layertap.open` and `layertap.Store`: the public way to read a store."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from layertap.features.examples import find_examples, settle_kind
from layertap.features.features import Features
from layertap.features.gather import Gatherer, recipe_for
from layertap.features.pairs import Pairs
from layertap.features.stream import BatchStream
from layertap.flags.tools import KeyMatch
from layertap.output.notebook import preview_table, to_html
from layertap.output.sheet import Sheet
from layertap.views.choices import Combine, Exclude, Join, Kind, Transform, transform_or_none
from layertap.views.compatibility import joined
from layertap.views.labelling import TableLabels, read_labels, with_arrays, with_table
from layertap.views.selection import parse_where
from layertap.views.transforms import TransformSpec
from layertap.views.view import Scaling, View
from layertap_engine.config.choices import Inputs, Names, PathLike, Where, check_choice, check_whole
from layertap_engine.config.layers import Layers, Site, format_layers
from layertap_engine.storage.storage import storage_at
from layertap_engine.store.contents import Contents, MemoryContents
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.labels import split_labels, with_stored_labels
from layertap_engine.system.errors import InputError, counted, log, require
from layertap_kernels.arrays import Bools, Doubles, Floats, Ints
from layertap_kernels.moments import Moments

Value = TypeVar("Value")
_SHOWN_ROWS = 5


@dataclass(frozen=True, eq=False)
class Batch:
    """Some rows of a store, as `Store.batches` yields them."""

    row_numbers: Ints
    """Indices into the store's `rows` and `valid`."""
    vectors: Mapping[int, Floats]
    """A float32 array of shape (rows, width) for each layer."""


@dataclass(frozen=True, eq=False)
class Statistics:
    """One layer's statistics over the valid rows. Arrays have one entry for each dimension."""

    rows: int
    mean: Doubles
    std: Doubles
    """The population standard deviation."""
    mean_norm: float
    anisotropy: float
    """The mean cosine over all pairs of rows, or NaN if there are fewer than two."""
    contributions: Doubles
    """Each dimension's part of `anisotropy`. The parts sum to it."""


class Store:
    """Rows in corpus order, with a vector for each layer. Get one from `open`, `extract` or `Encoder.encode`."""

    def __init__(self, view: View) -> None:
        self._view = view

    def __len__(self) -> int:
        return len(self._view)

    def __repr__(self) -> str:
        rows, layers = counted(len(self), f"{self._view.options.unit} row"), format_layers(self.layers)
        site = "layers" if self._view.site == "layer" else self._view.site
        name = "in memory" if isinstance(split_labels(self._view.contents)[0], MemoryContents) else self._view.name
        return f"<Store {name}: {rows}, {site} {layers} of {self._view.model.name}>"

    def _repr_html_(self) -> str:
        try:
            first = next(filter(len, self._view.scan(self._view.row_columns)), None)
        except InputError:  # the store is unfinished
            first = None
        tables = [preview_table(first[:_SHOWN_ROWS].to_pylist(), len(self))] if first else []
        return to_html(Sheet(repr(self).strip("<>"), tables=tables))

    @property
    def path(self) -> Path | str | None:
        """The store's folder or URL. It is None for a store in memory, or for several stores opened as one."""
        return self._view.contents.path

    @property
    def layers(self) -> tuple[int, ...]:
        """The numbers of the stored layers. Layer 0 is the embedding output."""
        return self._view.layers

    @property
    def sites(self) -> tuple[Site, ...]:
        """The stored sites. The vectors, layers, width and statistics are those of the first, unless you use `at`."""
        return self._view.options.sites

    def at(self, site: Site) -> "Store":
        """Return a view of the same rows, with the vectors of another `site`."""
        check_choice("sites", site, Site)
        return Store(self._view.at(site))

    @property
    def width(self) -> int:
        """The number of dimensions in a vector."""
        return self._view.width

    @cached_property
    def rows(self) -> pa.Table:
        """A table of the rows, with every column but the vectors."""
        return self._view.table(self._view.row_columns)

    @property
    def records(self) -> pa.Table:
        """The records that were run, in order. Join them to `rows` on `record`. A view keeps all the records."""
        return self._view.whole.records

    @cached_property
    def skipped(self) -> pa.Table:
        """The bad records that `on_error="skip"` passed over, and why."""
        schema = pa.schema({"record": pa.int64(), "source": pa.string(), "line": pa.int64(), "reason": pa.string()})
        return pa.Table.from_pylist(msgspec.to_builtins(self._view.contents.skipped()), schema)

    @property
    def valid(self) -> Bools:
        """Whether each row has any tokens. A row without tokens has zero vectors, and statistics leave it out."""
        return self._view.valid

    @cached_property
    def stats(self) -> Mapping[int, Statistics]:
        """Each layer's statistics, as extraction gathered them in float32. A view measures its stored vectors."""
        return self._by_layer({layer: describe(moments) for layer, moments in self._view.moments.items()})

    def select(self, /, **columns: object) -> "Store":
        """Return a view of the rows that match all the `columns`. Each is a column of `rows` or else of `records`.

        Give a value, a list of values, None for a missing value, or `...` for any value.
        """
        return Store(self._view.select(columns))

    def with_labels(
        self,
        table: Inputs | None = None,
        /,
        *,
        on: Names | None = None,
        match: KeyMatch = "exact",
        as_text: Names = (),
        **arrays: Any,
    ) -> "Store":
        """Return a view with more columns, without writing anything. `label` writes them into the store.

        Give a `table` to join, or `arrays` that have a value for each row. They replace earlier labels of the same
        names. For `on`, `match` and `as_text`, see `label`.
        """
        view = self._view
        if table is None and (on or not arrays):
            raise InputError("Give with_labels a table and its keys, or arrays by name, as in frequency=values.")
        if table is not None:
            check_choice("match", match, KeyMatch)
            given = read_labels(table, on, as_text=as_text)
            view = with_table(view, TableLabels(view, given, on, fold=match == "casefold", overwrite=True))
        return Store(with_arrays(view, arrays) if arrays else view)

    def vectors(
        self, layer: int, *, transform: Transform | None = None, fit_on: "Store | PathLike | None" = None
    ) -> Floats:
        """Return one `layer` as a new float32 array of shape (rows, width). -1 is the model's last layer.

        `transform` is "zscore", "center", "abtt[:K]", "whiten[:K]", "drop-rogue[:K]", "erase:COLUMN", or a square
        matrix to multiply by. It is fitted on `fit_on`, by default the whole store, also for a view.
        """
        layers = self._view.resolve(layer)
        if len(layers) != 1:
            raise InputError(f"vectors() reads one layer, not {layer!r}. Use batches() for several.")
        batches = list(self.batches(layers, size=max(1, len(self)), transform=transform, fit_on=fit_on))
        return batches[0].vectors[layers[0]] if batches else np.empty((0, self.width), np.float32)

    def batches(
        self,
        layers: Layers = "all",
        size: int = 4096,
        *,
        shuffle: bool = False,
        seed: int = 0,
        transform: Transform | None = None,
        fit_on: "Store | PathLike | None" = None,
    ) -> Iterator[Batch]:
        """Yield the vectors of some `layers`, `size` rows at a time, in bounded memory.

        Every row comes once: in order, or with `shuffle` in an order that follows from `seed`. For `transform` and
        `fit_on`, see `vectors`.
        """
        chosen, scaling = self._prepare_batches(layers, size, seed, transform, fit_on)
        if shuffle:
            shuffled = BatchStream(self._view, chosen, scaling, size).batches(seed)
            return (Batch(numbers, self._by_layer(vectors)) for numbers, vectors in shuffled)
        return (
            Batch(number * size + np.arange(len(valid)), self._by_layer(vectors))
            for number, (vectors, valid) in enumerate(self._view.read(chosen, size, scaling))
        )

    def dataset(
        self,
        layers: Layers = "all",
        size: int = 4096,
        *,
        shuffle: bool = True,
        seed: int = 0,
        transform: Transform | None = None,
        fit_on: "Store | PathLike | None" = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> Any:
        """Return `batches` as a torch `IterableDataset` of dictionaries, keyed by `row_numbers`, `layer_8` and so on.

        The rows are shared out among a loader's workers, and among ranks: those of `torch.distributed`, unless
        `rank` and `world_size` are given. Call its `set_epoch` for a new order. For `layers`, `size`, `shuffle`,
        `seed`, `transform` and `fit_on`, see `batches`.
        """
        require("torch", "A Dataset is a part of torch")
        from layertap.features.torch_dataset import BatchDataset

        chosen, scaling = self._prepare_batches(layers, size, seed, transform, fit_on)
        return BatchDataset(BatchStream(self._view, chosen, scaling, size), seed if shuffle else None, rank, world_size)

    def to_pandas(
        self,
        layers: Layers | None = None,
        *,
        transform: Transform | None = None,
        fit_on: "Store | PathLike | None" = None,
    ) -> Any:
        """Return `rows` as a data frame. Each of the `layers` adds a column of float32 arrays.

        For `transform` and `fit_on`, see `vectors`.
        """
        pandas = require("pandas", "to_pandas makes a data frame", "pandas")
        frame = self.rows.to_pandas()
        for layer in () if layers is None else self._view.resolve_in_order(layers):
            vectors = self.vectors(layer, transform=transform, fit_on=fit_on)
            frame[self._view.column(layer)] = pandas.Series(list(vectors), dtype=object)
        return frame

    def features(
        self,
        layers: Layers,
        target: str | None = None,
        *,
        kind: Kind | None = None,
        pairs: Inputs | None = None,
        join: Join = "concat",
        combine: Combine | None = None,
        weights: Sequence[float] | None = None,
        exclude: Exclude = (),
        transform: Transform | None = None,
        fit_on: "Store | PathLike | None" = None,
    ) -> Features:
        """Return examples for a probe, as in `X, y = store.features(8, target="upos")`.

        Args:
            layers: One layer or several, in the order given.
            target: The column to predict. Rows with no tokens or no label are left out.
            kind: A row ("word"), a word and its head ("arc", the default for deprel), or two rows ("pair").
            pairs: A file or a table of record, first, second and labels.
            join: How the two vectors of an arc or a pair become one.
            combine: How the layers become one. By default they are concatenated, or summed if there are weights.
            weights: A factor for each layer.
            exclude: Labels whose examples are left out.
            transform: As for `vectors`. It is applied to each layer before anything else.
            fit_on: As for `vectors`.
        """
        view, chosen = self._view, self._view.resolve_in_order(layers)
        kind = settle_kind(kind, target, has_pairs=pairs is not None)
        scaling = scaling_for(view, chosen, transform, fit_on)
        recipe = recipe_for(view, chosen, scaling, combine or ("concat" if weights is None else "sum"), join, weights)
        examples = find_examples(view, kind, target, None if pairs is None else Pairs.read(pairs), exclude)
        return Features(Gatherer(view, chosen, recipe), examples)

    def _prepare_batches(
        self, layers: Layers, size: int, seed: int, transform: Transform | None, fit_on: "Store | PathLike | None"
    ) -> tuple[tuple[int, ...], Scaling]:
        """Check the arguments of `batches` or `dataset`, and return the layers and their fitted transform."""
        check_whole("size", size)
        check_whole("seed", seed, 0)
        chosen = self._view.resolve(layers)
        self._view.require_vectors()
        return chosen, scaling_for(self._view, chosen, transform, fit_on)

    def _by_layer(self, values: dict[int, Value]) -> Mapping[int, Value]:
        by_layer = _ByLayer(values)
        by_layer.depth = self._view.model.depth
        return by_layer


class _ByLayer(dict[int, Value]):
    """A dictionary by layer that also takes negative keys, which count back from the model's last layer."""

    depth: int

    def __missing__(self, layer: int) -> Value:
        if isinstance(layer, int | np.integer) and layer < 0 and layer + self.depth + 1 in self:
            return self[layer + self.depth + 1]
        raise KeyError(layer)


def open(path: "PathLike | Sequence[Store | PathLike]") -> Store:
    """Open the finished store at a `path` or URL. Vectors stay there until they are asked for.

    A list of stores that were extracted alike is read as one. Record numbers continue from store to store.
    """
    return Store(view_of(path))


def view_of(store: Store | PathLike | Sequence[Store | PathLike], where: Where = ()) -> View:
    """Return the view behind a `Store`, a path or a list of them, narrowed to the rows that match `where`."""
    if isinstance(store, Store):
        view = store._view
    elif isinstance(store, str | os.PathLike):
        view = View(_open_finished(store))
    elif views := list(map(view_of, store)):
        view = joined(views) if len(views) > 1 else views[0]
    else:
        raise InputError("The list of stores is empty. Name at least one.")
    return view.select(conditions) if (conditions := parse_where(where)) else view


def _open_finished(path: PathLike) -> Contents:
    """Open a finished store with its labels. Warns if an append is unfinished, or the labels miss newer rows."""
    folder = StoreFolder.open(storage_at(path))
    folder.require_complete()
    if folder.pending:
        log.warning("%s has an unfinished append, which is left out.", folder.path)
    contents = with_stored_labels(folder)
    if stale := [one.columns[0] for one in split_labels(contents)[1] if one.parts < len(folder.parts)]:
        log.warning(
            "%s has grown since it was labelled with %s. `layertap label --overwrite` covers it all.",
            folder.path,
            stale[0],
        )
    return contents


def settle_transform(
    view: View, layers: Sequence[int], transform: Transform | None, fit_on: Store | PathLike | None
) -> tuple[TransformSpec, View] | None:
    """Check a transform, and return it with the view to fit it on. Returns None for raw vectors."""
    if transform_or_none(transform) is None:
        if fit_on is not None:
            raise InputError("--fit-on names the statistics for a transform. Add --transform zscore.")
        return None
    spec = TransformSpec.parse(transform)
    source = view.whole if fit_on is None else view_of(fit_on).at(view.site)
    spec.check(view, source, layers)
    return spec, source


def scaling_for(
    view: View, layers: Sequence[int], transform: Transform | None, fit_on: Store | PathLike | None
) -> Scaling:
    """Check and fit a transform for some `layers` of a view. The result is empty for raw vectors."""
    if not (settled := settle_transform(view, layers, transform, fit_on)):
        return {}
    spec, source = settled
    reading = source.contents.manifest.reading
    if fit_on is None and (reading.words or reading.where or reading.max_per_word):
        done = "z-scored" if spec.kind == "zscore" else "transformed"
        log.warning("%s is filtered, so it is %s on the kept rows alone. See --fit-on.", view.name, done)
    return spec.fit(source, layers, view)


def describe(moments: Moments) -> Statistics:
    """Turn a layer's running sums into its public statistics."""
    mean_norm = moments.norm_sum / moments.count if moments.count else np.nan
    contributions = moments.contributions
    return Statistics(
        moments.count, moments.mean.copy(), moments.std, mean_norm, float(contributions.sum()), contributions
    )
