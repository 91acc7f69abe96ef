"""Read `--transform`, and fit it by streaming over a store."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from layertap_engine.config.choices import DType
from layertap_engine.system.errors import InputError, log
from layertap_kernels.affine import Affine
from layertap_kernels.arrays import Doubles
from layertap_kernels.moments import Covariance, Moments
from .choices import Matrix, transform_or_none
from .compatibility import feeding_differences, pooling_differences, random_seed, warn_of_ablations
from .erasure import fit_erasure
from .view import Scaling, View

_DEFAULT_ROGUES = 3
_BLOCK_VALUES = 1 << 21
_PRODUCT_ERROR = 1e-6
"""The relative error of a covariance whose products were taken in float32."""
_FINE_STEP = 1 / 64
"""Rounding to steps of this fraction of a standard deviation changes the variance by only 2e-5 of itself."""


@dataclass(frozen=True)
class TransformSpec:
    """A transform that has been asked for, and not yet fitted."""

    kind: str
    count: int | None = None
    """The K of `abtt:K`, `whiten:K` or `drop-rogue:K`."""
    argument: str | None = None
    """The column to erase, or the matrix."""

    @classmethod
    def parse(cls, transform: object) -> Self:
        transform = transform_or_none(transform)
        if isinstance(transform, Matrix):
            return cls("matrix", argument=transform)
        if isinstance(transform, str):
            name = transform.strip().lower()
            if name == "zscore":
                return cls("zscore")
            if name in ("center", "centre"):
                return cls("center")
            if found := re.fullmatch(r"(abtt|whiten|drop-rogue)(?::([1-9]\d{0,8}))?", name):
                return cls(found[1], int(found[2]) if found[2] else None)
            if found := re.fullmatch(r"(?is)erase:\s*(.+)", transform.strip()):
                return cls("erase", argument=found[1])
        raise InputError(
            f"--transform cannot be {transform!r}. Choose from: none, zscore, center, abtt[:K], whiten[:K], "
            "drop-rogue[:K], where K is 1 or more, and erase:COLUMN."
        )

    @property
    def name(self) -> str:
        """The standard spelling of the transform, which `parse` accepts."""
        if isinstance(self.argument, Matrix):
            return self.argument
        detail = self.count or self.argument
        return f"{self.kind}:{detail}" if detail else self.kind

    def check(self, view: View, source: View, layers: Sequence[int]) -> None:
        """Raise an error unless a fit on `source` would suit `view`. This reads no vectors."""
        if not source.model.matches(view.model) or random_seed(source) != random_seed(view):
            raise InputError(
                f"{source.name} comes from another model ({source.model.name}) than this one ({view.model.name}), "
                "so their dimensions are unrelated. Fit on a store of the same model."
            )
        if source.width != view.width:
            raise InputError(
                f"{source.name} has vectors of width {source.width}, and {view.name} of {view.width}. "
                "Fit on a store with the same --pool."
            )
        source.resolve(layers)
        if self.kind == "erase":
            source.find_column(str(self.argument))
        most = view.width if self.kind == "whiten" else view.width - 1
        if self.count and self.count > most:
            raise InputError(
                f"--transform {self.name} is too much for vectors of width {view.width}. Give at most {most}."
            )
        if found := pooling_differences(source, view) or feeding_differences(source, view):
            raise InputError(
                f"{source.name} and {view.name} differ in {', and in '.join(found)}, so the statistics of one do not "
                "fit the other. Give --fit-on a store that was extracted alike."
            )
        warn_of_ablations(source, view)

    def fit(self, source: View, layers: Sequence[int], view: View) -> Scaling:
        """Fit the transform on some `layers` of `source`, to be applied to the vectors that `view` stores.

        The source keeps its fits, so asking again costs nothing.
        """
        if isinstance(matrix := self.argument, Matrix):
            width = source.width
            if matrix.values.shape != (width, width):
                raise InputError(
                    f"The transform has the shape {matrix.values.shape}, and vectors keep their width. Give one of "
                    f"({width}, {width}): to project onto the orthonormal columns of U, that is U @ U.T."
                )
            return dict.fromkeys(layers, Affine(np.zeros(width), np.ones(width), matrix=matrix.values))
        dtype = view.options.dtype
        key = f"{self.name} {dtype}"
        missing = [layer for layer in layers if (key, layer) not in source.fits]
        if self.kind == "erase":
            source.fits |= {(key, layer): fit_erasure(source, layer, str(self.argument)) for layer in missing}
        elif missing:
            moments = _moments_for(source, missing, dtype)
            rows = moments[missing[0]].count
            if rows < (1 if self.kind in ("zscore", "center") else 2):
                raise InputError(f"{source.name} has {rows} valid rows to take statistics from. Fit on another store.")
            kept = self.count or source.width
            if self.kind == "whiten" and rows < 2 * kept:
                remedy = "Keep fewer with whiten:K, or use --fit-on."
                log.warning("Whitening %d dimensions on %d rows fits their noise. %s", kept, rows, remedy)
            for layer in missing:
                source.fits[key, layer] = self._fit_layer(source, layer, moments[layer], dtype)
        return {layer: source.fits[key, layer] for layer in layers}

    def _fit_layer(self, source: View, layer: int, moments: Moments, dtype: DType) -> Affine:
        ones = np.ones(source.width)
        if self.kind == "zscore":
            if _stored_as(source) == dtype or (dtype == "float32" and source.chosen is None):
                return Affine(moments.mean, moments.inverse_std)
            # Only one side has been rounded to float16, so a dimension that is mostly rounding cannot be scaled.
            can_scale = _rounding_step(moments, "float16") < moments.std / 4
            return Affine(moments.mean, np.where(can_scale, moments.inverse_std, 0))
        if self.kind == "center":
            return Affine(moments.mean, ones)
        if self.kind == "drop-rogue":
            scale = np.ones(source.width)
            scale[moments.rogues(self.count or min(_DEFAULT_ROGUES, source.width - 1))] = 0
            return Affine(np.zeros(source.width), scale)
        variances, directions = _principal_axes(source, layer, moments, dtype)
        if self.kind == "abtt":
            top = directions[: self.count or max(1, source.width // 100)]
            # If every direction is removed, only rounding error would be left, so the result is set to zero.
            scale = ones if len(top) < len(directions) else np.zeros(source.width)
            return Affine(moments.mean, scale, removed=top.astype(np.float32))
        variances, directions = variances[: self.count], directions[: self.count]
        return Affine(moments.mean, ones, matrix=(directions.T / np.sqrt(variances) @ directions).astype(np.float32))


def _stored_as(view: View) -> DType | None:
    """Return the type of a view's stored vectors, or None if it stores none."""
    return None if view.options.no_vectors else view.options.dtype


def _rounding_step(moments: Moments, dtype: DType) -> Doubles:
    """Return the gap between neighbouring numbers of this type, at the size of each dimension's values."""
    kind = np.finfo(dtype)
    return np.asarray(np.maximum(float(kind.eps) * np.hypot(moments.mean, moments.std), float(kind.smallest_subnormal)))


def _moments_for(source: View, layers: Sequence[int], dtype: DType) -> dict[int, Moments]:
    """Return the statistics to fit a transform on, for vectors that are stored as `dtype`.

    Extraction gathered its statistics before rounding. Where rounding to float16 changes them, the stored values are
    measured instead.
    """
    moments = source.measure(layers, {})
    if source.chosen is None and _stored_as(source) == dtype == "float16":
        coarse = [layer for layer in layers if _is_coarse_in_float16(moments[layer])]
        if coarse:
            moments |= source.measure_stored(coarse, {})
    return moments


def _is_coarse_in_float16(moments: Moments) -> bool:
    """Return whether rounding to float16 would noticeably change the variance of any dimension."""
    is_not_all_zero = (moments.mean != 0) | (moments.std != 0)
    return bool(np.any(is_not_all_zero & (_rounding_step(moments, "float16") > _FINE_STEP * moments.std)))


def _principal_axes(source: View, layer: int, moments: Moments, dtype: DType) -> tuple[Doubles, Doubles]:
    """Return the variances along a layer's principal axes, largest first, and the axes as rows.

    Axes that hold nothing but rounding error are left out. Layer norm always makes one, which whitening would blow up.
    """
    source.require_vectors()
    covariance = Covariance()
    for vectors, valid in source.read([layer], max(1, _BLOCK_VALUES // source.width), {}):
        covariance.add(vectors[layer] if valid.all() else vectors[layer][valid])
    variances, columns = np.linalg.eigh(covariance.matrix())
    variances, directions = variances[::-1], columns.T[::-1]
    rounding = np.maximum(_rounding_step(moments, dtype), _rounding_step(moments, source.options.dtype)) ** 2
    real = variances > directions**2 @ (rounding + _PRODUCT_ERROR * (moments.std**2 + np.median(moments.std**2)))
    return variances[real], directions[real]
