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
from layertap_kernels.covariance import Covariance
from layertap_kernels.moments import Moments
from .choices import Matrix, unless_none
from .compatibility import conflicts, random_seed, warn_of_ablations
from .erasure import fit_erasure
from .view import Scaling, View

_ALIASES = {"centre": "center"}
_ROGUES = 3
_BLOCK_VALUES = 1 << 21
_PRODUCT_ERROR = 1e-6
_FINE_STEP = 1 / 64
"""Rounding to this share of a deviation changes a variance by 2e-5 of itself."""


@dataclass(frozen=True)
class TransformSpec:
    kind: str
    count: int | None = None
    """The K of `abtt:K`, `whiten:K` or `drop-rogue:K`."""
    argument: str | None = None
    """The column to erase, or the matrix."""

    @classmethod
    def parse(cls, transform: object) -> Self:
        if isinstance(transform := unless_none(transform), Matrix):
            return cls("matrix", argument=transform)
        if erased := isinstance(transform, str) and re.fullmatch(r"(?is)\s*erase:\s*(.*\S)\s*", transform):
            return cls("erase", argument=erased[1])
        pattern = r"(zscore|center|centre)|(abtt|whiten|drop-rogue)(?::([1-9]\d{0,8}))?"
        if not (found := isinstance(transform, str) and re.fullmatch(pattern, transform.strip().lower())):
            raise InputError(
                f"--transform cannot be {transform!r}. Choose from: none, zscore, center, abtt[:K], whiten[:K], "
                "drop-rogue[:K], where K is 1 or more, and erase:COLUMN."
            )
        kind = found[1] or found[2]
        return cls(_ALIASES.get(kind, kind), int(found[3]) if found[3] else None)

    @property
    def name(self) -> str:
        """From which `parse` gives it again."""
        if isinstance(self.argument, Matrix):
            return self.argument
        return self.kind + (f":{detail}" if (detail := self.count or self.argument) else "")

    def check(self, view: View, source: View, layers: Sequence[int]) -> None:
        """Whether a fit on `source` would suit `view`. This reads no vector."""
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
        if self.count and self.count > (most := view.width - (self.kind != "whiten")):
            raise InputError(
                f"--transform {self.name} is too much for vectors of width {view.width}. Give at most {most}."
            )
        found = [
            f"--{option} ({theirs} and {ours})"
            for option in ("unit", "pool", "special", "recipe")
            if (theirs := getattr(source.options, option)) != (ours := getattr(view.options, option))
        ]
        if found := found or conflicts(source, view):
            raise InputError(
                f"{source.name} and {view.name} differ in {', and in '.join(found)}, so the statistics of one do not "
                "fit the other. Give --fit-on a store that was extracted alike."
            )
        warn_of_ablations(source, view)

    def fit(self, source: View, layers: Sequence[int], view: View) -> Scaling:
        """On `source`, for the values that `view` stores. A source keeps its fits, so that asking again is free."""
        if isinstance(matrix := self.argument, Matrix):
            if matrix.values.shape != (width := source.width, width):
                raise InputError(
                    f"The transform has the shape {matrix.values.shape}, and vectors keep their width. Give one of "
                    f"({width}, {width}): to project onto the orthonormal columns of U, that is U @ U.T."
                )
            return dict.fromkeys(layers, Affine(np.zeros(width), np.ones(width), matrix=matrix.values))
        key = f"{self.name} {(dtype := view.options.dtype)}"
        missing = [layer for layer in layers if (key, layer) not in source.fits]
        if self.kind == "erase":
            source.fits |= {(key, layer): fit_erasure(source, layer, str(self.argument)) for layer in missing}
        elif missing:
            moments = _moments_for(source, missing, dtype)
            if (rows := moments[missing[0]].count) < (1 if self.kind in ("zscore", "center") else 2):
                raise InputError(f"{source.name} has {rows} valid rows to take statistics from. Fit on another store.")
            if self.kind == "whiten" and rows < 2 * (kept := self.count or source.width):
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
            return Affine(moments.mean, np.where(_step(moments, "float16") < moments.std / 4, moments.inverse_std, 0))
        if self.kind == "center":
            return Affine(moments.mean, ones)
        if self.kind == "drop-rogue":
            ones[moments.rogues(self.count or min(_ROGUES, source.width - 1))] = 0
            return Affine(np.zeros(source.width), ones)
        variances, directions = _principal_axes(source, layer, moments, dtype)
        if self.kind == "abtt":
            top = directions[: self.count or max(1, source.width // 100)]
            rest = len(top) < len(directions)  # otherwise only rounding error would be left
            return Affine(moments.mean, ones * rest, removed=top.astype(np.float32))
        variances, directions = variances[: self.count], directions[: self.count]
        return Affine(moments.mean, ones, matrix=(directions.T / np.sqrt(variances) @ directions).astype(np.float32))


def _stored_as(view: View) -> DType | None:
    return None if view.options.no_vectors else view.options.dtype


def _step(moments: Moments, dtype: DType) -> Doubles:
    """The gap between neighbouring numbers of this type, around each dimension's values."""
    kind = np.finfo(dtype)
    return np.asarray(np.maximum(float(kind.eps) * np.hypot(moments.mean, moments.std), float(kind.smallest_subnormal)))


def _moments_for(source: View, layers: Sequence[int], dtype: DType) -> dict[int, Moments]:
    """Extraction gathered them before rounding. Where float16 changes them, the stored values are measured."""
    moments = source.measure(layers, {})
    if source.chosen is None and _stored_as(source) == dtype == "float16":
        coarse = [
            layer
            for layer, own in moments.items()
            if np.any((_step(own, dtype) > _FINE_STEP * own.std) & ((own.mean != 0) | (own.std != 0)))
        ]
        moments |= source.measure_stored(coarse, {}) if coarse else {}
    return moments


def _principal_axes(source: View, layer: int, moments: Moments, dtype: DType) -> tuple[Doubles, Doubles]:
    """Variances, largest first, and their directions as rows.

    Those that hold nothing but rounding error are left out. Layer norm always makes one, which whitening would blow up.
    """
    source.require_vectors()
    covariance = Covariance()
    for vectors, valid in source.read([layer], max(1, _BLOCK_VALUES // source.width), {}):
        covariance.add(vectors[layer] if valid.all() else vectors[layer][valid])
    variances, columns = np.linalg.eigh(covariance.matrix())
    variances, directions = variances[::-1], columns.T[::-1]
    rounding = np.maximum(_step(moments, dtype), _step(moments, source.options.dtype)) ** 2
    real = variances > directions**2 @ (rounding + _PRODUCT_ERROR * (moments.std**2 + np.median(moments.std**2)))
    return variances[real], directions[real]
