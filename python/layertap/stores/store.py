"""`layertap.open` and `layertap.Store`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from layertap.features.examples import find_examples, settle_kind
from layertap.features.features import Features
from layertap.features.gather import Gatherer, recipe_for
from layertap.features.pairs import Pairs
from layertap.views.choices import Combine, Exclude, Join, Kind, Transform, unless_none
from layertap.views.selection import parse_where
from layertap.views.transforms import TransformSpec
from layertap.views.view import Scaling, View
from layertap_engine.config.choices import Inputs, PathLike, Where, check_choice, check_whole
from layertap_engine.config.layers import Layers, format_layers
from layertap_engine.config.taps import Site
from layertap_engine.storage.choose import storage_at
from layertap_engine.store.folder import StoreFolder
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Bools, Doubles, Floats, Ints
from layertap_kernels.moments import Moments

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Batch:
    row_numbers: Ints
    """Indices into the store's `rows` and `valid`."""
    vectors: Mapping[int, Floats]
    """By layer."""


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
    """Each dimension's part of `anisotropy`. They sum to it."""


class Store:
    """Rows in corpus order, with a vector for each layer. Get one from `open`, `extract` or `Encoder.encode`."""

    def __init__(self, view: View) -> None:
        self._view = view

    def __len__(self) -> int:
        return len(self._view)

    def __repr__(self) -> str:
        rows, layers = f"{len(self):,} {self._view.options.unit} rows", format_layers(self.layers)
        site = "layers" if self._view.site == "layer" else self._view.site
        return f"<Store {self.path or 'in memory'}: {rows}, {site} {layers} of {self._view.model.name}>"

    @property
    def path(self) -> Path | str | None:
        """Its folder or its URL. None for a store in memory, or for several."""
        return self._view.contents.path

    @property
    def layers(self) -> tuple[int, ...]:
        return self._view.layers

    @property
    def sites(self) -> tuple[Site, ...]:
        """Those that are stored. The vectors, layers, width and statistics are the first one's: see `at`."""
        return self._view.options.sites

    def at(self, site: Site) -> "Store":
        """A view of the same rows, with the vectors of another `site`."""
        check_choice("sites", site, Site)
        return Store(self._view.at(site))

    @property
    def width(self) -> int:
        return self._view.width

    @cached_property
    def rows(self) -> pa.Table:
        """Every column but the vectors."""
        return self._view.table(self._view.row_columns)

    @property
    def records(self) -> pa.Table:
        """The records that were run, in order. Join them to `rows` on `record`. A view has them all too."""
        return self._view.whole.records

    @cached_property
    def skipped(self) -> pa.Table:
        """The bad records that `on_error="skip"` passed over, and why."""
        schema = pa.schema({"record": pa.int64(), "source": pa.string(), "line": pa.int64(), "reason": pa.string()})
        return pa.Table.from_pylist(msgspec.to_builtins(self._view.contents.skipped()), schema)

    @property
    def valid(self) -> Bools:
        """False for the rows that have no tokens. Their vectors are zero, and statistics leave them out."""
        return self._view.valid

    @cached_property
    def stats(self) -> Mapping[int, Statistics]:
        """By layer. They were gathered in float32 during extraction; a view measures its stored vectors."""
        return self._by_layer({layer: describe(moments) for layer, moments in self._view.moments.items()})

    def select(self, /, **columns: object) -> "Store":
        """A view of the rows that match all the `columns`, each a column of `rows` or else of `records`.

        Give a value, a list of values, None for a missing value, or `...` for any value.
        """
        return Store(self._view.select(columns))

    def vectors(
        self, layer: int, *, transform: Transform | None = None, fit_on: "Store | PathLike | None" = None
    ) -> Floats:
        """One `layer`, as a new float32 array of shape (rows, width). -1 is the model's last layer.

        `transform` is "zscore", "center", "abtt[:K]", "whiten[:K]" or "drop-rogue[:K]". It is fitted on `fit_on`,
        by default the whole store, also for a view.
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
        transform: Transform | None = None,
        fit_on: "Store | PathLike | None" = None,
    ) -> Iterator[Batch]:
        """Some `layers`, `size` rows at a time, in order. For `transform` and `fit_on`, see `vectors`."""
        check_whole("size", size)
        chosen = self._view.resolve(layers)
        self._view.require_vectors()
        batches = self._view.read(chosen, size, scaling_for(self._view, chosen, transform, fit_on))
        return (
            Batch(number * size + np.arange(len(valid)), self._by_layer(vectors))
            for number, (vectors, valid) in enumerate(batches)
        )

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
        """Examples for a probe: `X, y = store.features(8, target="upos")`.

        Args:
            layers: One or several, in the order given.
            target: The column to predict. Rows with no tokens or no label are left out.
            kind: A row ("word"), a word and its head ("arc", the default for deprel), or two rows ("pair").
            pairs: A file or a table of record, first, second and labels.
            join: How the two vectors of an arc or a pair become one.
            combine: How the layers become one. By default they are concatenated, or summed if there are weights.
            weights: A factor for each layer.
            exclude: Labels whose examples are left out.
            transform: As for `vectors`, on each layer before anything else.
            fit_on: As for `vectors`.
        """
        view, chosen = self._view, self._view.resolve_in_order(layers)
        kind = settle_kind(kind, target, has_pairs=pairs is not None)
        scaling = scaling_for(view, chosen, transform, fit_on)
        recipe = recipe_for(view, chosen, scaling, combine or ("concat" if weights is None else "sum"), join, weights)
        examples = find_examples(view, kind, target, None if pairs is None else Pairs.read(pairs), exclude)
        return Features(Gatherer(view, chosen, recipe), examples)

    def _by_layer(self, values: dict[int, Value]) -> Mapping[int, Value]:
        by_layer = _ByLayer(values)
        by_layer.depth = self._view.model.depth
        return by_layer


class _ByLayer(dict[int, Value]):
    """Also answers to layer numbers that count back from the model's last."""

    depth: int

    def __missing__(self, layer: int) -> Value:
        if isinstance(layer, int | np.integer) and layer < 0 and layer + self.depth + 1 in self:
            return self[layer + self.depth + 1]
        raise KeyError(layer)


def open(path: PathLike) -> Store:
    """Open the finished store at `path`. Vectors stay on disk until they are asked for."""
    folder = StoreFolder.open(storage_at(path))
    folder.require_complete()
    return Store(View(folder))


def view_of(store: Store | PathLike, where: Where = ()) -> View:
    view = (store if isinstance(store, Store) else open(store))._view
    return view.select(conditions) if (conditions := parse_where(where)) else view


def settle_transform(
    view: View, layers: Sequence[int], transform: Transform | None, fit_on: Store | PathLike | None
) -> tuple[TransformSpec, View] | None:
    """The transform, checked, and the rows that it is to be fitted on. None for raw vectors."""
    if unless_none(transform) is None:
        if fit_on is not None:
            raise InputError("--fit-on names the statistics for a transform. Add --transform zscore.")
        return None
    spec, source = TransformSpec.parse(transform), view.whole if fit_on is None else view_of(fit_on).at(view.site)
    spec.check(view, source, layers)
    return spec, source


def scaling_for(
    view: View, layers: Sequence[int], transform: Transform | None, fit_on: Store | PathLike | None
) -> Scaling:
    if not (settled := settle_transform(view, layers, transform, fit_on)):
        return {}
    spec, source = settled
    reading = source.contents.manifest.reading
    if fit_on is None and (reading.words or reading.where or reading.max_per_word):
        done = "z-scored" if spec.kind == "zscore" else "transformed"
        log.warning("%s is filtered, so it is %s on the kept rows alone. See --fit-on.", view.name, done)
    return spec.fit(source, layers)


def describe(moments: Moments) -> Statistics:
    mean_norm, contributions = moments.norm_sum / (moments.count or np.nan), moments.contributions
    return Statistics(
        moments.count, moments.mean.copy(), moments.std, mean_norm, float(contributions.sum()), contributions
    )
