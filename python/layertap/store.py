"""`layertap.open` and `layertap.Store`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from layertap.selection import matches
from layertap_engine.corpus.files import PathLike
from layertap_engine.errors import InputError
from layertap_engine.options import (
    Layers,
    Transform,
    check_choice,
    check_positive,
    format_layers,
    layer_name,
    parse_layers,
)
from layertap_engine.store.contents import Contents
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.tables import to_matrix
from layertap_kernels.arrays import Bools, Doubles, Floats, Ints
from layertap_kernels.half import widen
from layertap_kernels.moments import Moments
from layertap_kernels.zscore import zscore

_BATCH_VALUES = 1 << 23


class Batch(NamedTuple):
    rows: Ints
    """Row numbers: indices into the store's `rows` and `valid`."""
    vectors: dict[int, Floats]
    """By layer."""


@dataclass(frozen=True, eq=False)
class LayerStatistics:
    """One layer's statistics over the valid rows. Arrays have one entry for each dimension."""

    count: int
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

    def __init__(self, contents: Contents, mask: Bools | None = None) -> None:
        self._contents, self._mask = contents, mask
        self._model, self._options = contents.manifest.request.model, contents.manifest.request.options

    def __len__(self) -> int:
        return self._contents.manifest.rows if self._mask is None else int(self._mask.sum())

    def __repr__(self) -> str:
        rows = f"{len(self):,} {self._options.unit} rows"
        return f"<Store {self.path or 'in memory'}: {rows}, layers {format_layers(self.layers)} of {self._model.name}>"

    @property
    def path(self) -> Path | None:
        """None for a store in memory."""
        return self._contents.path

    @property
    def layers(self) -> tuple[int, ...]:
        return self._options.layers

    @property
    def width(self) -> int:
        return self._model.width

    @cached_property
    def rows(self) -> pa.Table:
        """Every column but the vectors."""
        return self._table(self._row_columns)

    @cached_property
    def records(self) -> pa.Table:
        """One row for each record of the corpus, so that `record` indexes it. A view has them all too."""
        return pa.Table.from_batches(block.drop_columns("words") for block in self._contents.records())

    @cached_property
    def valid(self) -> Bools:
        """False for the rows that have no tokens. Their vectors are zero, and statistics leave them out."""
        valid = np.asarray(self._table(["n_tokens"])["n_tokens"]) > 0
        valid.flags.writeable = False
        return valid

    @cached_property
    def stats(self) -> Mapping[int, LayerStatistics]:
        """By layer. They were gathered in float32 during extraction; a view measures its stored vectors."""
        return MappingProxyType(self._statistics(self.layers))

    def select(self, /, **columns: object) -> "Store":
        """A view of the rows that match every keyword, each a column of `rows` or else of `records`.

        Give a value, a list of values, None for a missing value, or `...` for any value.
        """
        whole = self._whole
        mask = np.ones(len(whole), bool) if self._mask is None else self._mask.copy()
        for name, wanted in columns.items():
            if name in self._row_columns:
                mask &= matches(whole._table([name])[name], name, wanted)
            elif name in self.records.column_names:
                mask &= matches(self.records[name], name, wanted)[np.asarray(whole._table(["record"])["record"])]
            else:
                known = ", ".join(dict.fromkeys(self._row_columns + self.records.column_names))
                raise InputError(f'{self._name} has no column named "{name}". Choose from: {known}.')
        view = Store(self._contents, mask)
        view._whole = whole
        return view

    def vectors(
        self, layer: int, *, transform: Transform | None = None, fit_on: "Store | PathLike | None" = None
    ) -> Floats:
        """One layer, as a new float32 array of shape (rows, width). -1 is the model's last layer.

        `transform="zscore"` standardises each dimension with the statistics of `fit_on`. By default those are the
        whole store's, also for a view.
        """
        layers = self._resolve(layer)
        if len(layers) != 1:
            raise InputError(f"vectors() reads one layer, not {layer!r}. Use batches() for several.")
        for batch in self.batches(layers, size=max(1, len(self)), transform=transform, fit_on=fit_on):
            return batch.vectors[layers[0]]
        return np.empty((0, self.width), np.float32)

    def batches(
        self,
        layers: Layers = "all",
        size: int = 4096,
        *,
        transform: Transform | None = None,
        fit_on: "Store | PathLike | None" = None,
    ) -> Iterator[Batch]:
        """The vectors in order, `size` rows at a time, in bounded memory. The keywords are those of `vectors`."""
        check_positive("size", size)
        chosen = self._resolve(layers)
        self._require_vectors()
        return (batch for batch, _ in self._read(chosen, size, self._fit(chosen, transform, fit_on)))

    @property
    def _name(self) -> str:
        return str(self.path or "The store")

    @cached_property
    def _whole(self) -> "Store":
        """The store that a view looks into."""
        return self

    @cached_property
    def _row_columns(self) -> list[str]:
        vectors = set(map(layer_name, self.layers))
        return [name for name in self._contents.columns() if name not in vectors]

    def _resolve(self, layers: Layers) -> tuple[int, ...]:
        if isinstance(layers, str) and layers.strip().lower() == "all":
            return self.layers
        chosen = parse_layers(layers, self._model.depth)
        if missing := sorted(set(chosen) - set(self.layers)):
            raise InputError(f"{self._name} has no layer {missing[0]}. Choose from: {format_layers(self.layers)}.")
        return chosen

    def _scan(self, columns: Sequence[str], *, mapped: bool = False) -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in self._contents.rows(columns, mapped=mapped):
            yield batch if self._mask is None else batch.filter(self._mask[start : start + len(batch)])
            start += len(batch)

    def _table(self, columns: Sequence[str]) -> pa.Table:
        return pa.Table.from_batches(self._scan(columns))

    def _fit(
        self, layers: Sequence[int], transform: Transform | None, fit_on: "Store | PathLike | None"
    ) -> Mapping[int, LayerStatistics]:
        """The statistics to z-score each layer with: none, if there is no transform."""
        if transform is None:
            if fit_on is not None:
                raise InputError("--fit-on names the statistics for a transform. Add --transform zscore.")
            return {}
        check_choice("transform", transform, Transform)
        source = self._whole if fit_on is None else as_store(fit_on)
        if source._model.hash != self._model.hash:
            raise InputError(
                f"{source._name} comes from another model ({source._model.name}) than this one ({self._model.name}), "
                "so their dimensions are unrelated. Fit on a store of the same model."
            )
        if not all(source.stats[layer].count for layer in source._resolve(layers)):
            raise InputError(f"{source._name} has no valid rows to take statistics from. Fit on another store.")
        return source.stats

    def _read(
        self, layers: Sequence[int], size: int, fit: Mapping[int, LayerStatistics]
    ) -> Iterator[tuple[Batch, Bools]]:
        """Regroup the stored batches by `size`, converting as they are copied. Each comes with its valid rows."""
        start = filled = 0
        total = len(self)
        for stored in self._scan(["n_tokens", *map(layer_name, layers)], mapped=True):
            while len(stored):
                if not filled:
                    valid = np.empty(min(size, total - start), bool)
                    vectors = {layer: np.empty((len(valid), self.width), np.float32) for layer in layers}
                piece, stored = stored[: len(valid) - filled], stored[len(valid) - filled :]
                place = slice(filled, filled := filled + len(piece))
                valid[place] = np.asarray(piece["n_tokens"]) > 0
                for layer in layers:
                    values, out = to_matrix(piece[layer_name(layer)]), vectors[layer][place]
                    if fit:
                        zscore(values, fit[layer].mean, fit[layer].std, out)
                        out[~valid[place]] = 0
                    else:
                        widen(values, out)
                if filled == len(valid):
                    yield Batch(np.arange(start, start + filled), vectors), valid
                    start, filled = start + filled, 0

    def _statistics(
        self, layers: Sequence[int], transform: Transform | None = None, fit_on: "Store | PathLike | None" = None
    ) -> dict[int, LayerStatistics]:
        fit = self._fit(layers, transform, fit_on)
        if self._mask is None and not fit:
            gathered = self._contents.moments()
            return {layer: _describe(gathered[layer_name(layer)]) for layer in layers}
        self._require_vectors()
        moments = dict.fromkeys(layers, Moments.empty(self.width))
        for batch, valid in self._read(layers, max(1, _BATCH_VALUES // (self.width * len(layers))), fit):
            for layer, vectors in batch.vectors.items():
                moments[layer] += Moments.of(vectors if valid.all() else vectors[valid])
        return {layer: _describe(moments[layer]) for layer in layers}

    def _require_vectors(self) -> None:
        if self._options.no_vectors:
            raise InputError(f"{self._name} was made with --no-vectors, and this needs them. Extract again without it.")


def open(path: PathLike) -> Store:
    """Open a finished store. Vectors stay on disk until they are asked for."""
    folder = StoreFolder.open(Path(path))
    if missing := folder.missing_parts():
        raise InputError(
            f"{path} is unfinished: {len(missing)} of its {len(folder.manifest.parts)} parts are missing. "
            "Run the same `layertap extract` again to finish it."
        )
    return Store(folder)


def as_store(store: Store | PathLike) -> Store:
    return store if isinstance(store, Store) else open(store)


def _describe(moments: Moments) -> LayerStatistics:
    arrays = moments.mean.copy(), moments.std, moments.contributions
    for array in arrays:
        array.flags.writeable = False  # they are cached, and z-scoring reads them
    mean, std, contributions = arrays
    mean_norm = moments.norm_sum / moments.count if moments.count else np.nan
    return LayerStatistics(moments.count, mean, std, mean_norm, float(contributions.sum()), contributions)
