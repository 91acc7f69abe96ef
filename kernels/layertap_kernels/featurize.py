"""Probe features in one pass over stored vectors: gather, widen, z-score, combine layers, and join pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from .affine import Affine
from .arrays import Floats, Ints, Stored
from .half import as_float32, kernel_view
from .jit import kernel
from .moments import Moments
from .stack import pointer_to

Join = Literal["concat", "difference", "product"]
_CONCAT, _DIFFERENCE, _PRODUCT = range(3)


@dataclass(frozen=True, eq=False)
class Recipe:
    """A row's vector is made from the terms (layer - shift) * scale, one for each layer."""

    shift: Floats
    """(layers, width), as is `scale`."""
    scale: Floats
    summed: bool = False
    """Whether the terms are added up, or laid side by side."""
    join: Join = "concat"
    """What becomes of the two vectors of a pair."""
    last: Floats = field(default_factory=lambda: np.empty((2, 0), np.float32))
    """A shift and a scale for each finished feature, or for none."""
    before: tuple[Affine, ...] = ()
    """For each layer, or for none: a transform that mixes dimensions. The caller applies it, ahead of `featurize`."""

    def standardising(self, moments: Moments) -> "Recipe":
        """Given the finished features' statistics."""
        return replace(self, last=np.array([moments.mean, moments.inverse_std], np.float32))

    def width(self, sides: int) -> int:
        one = self.scale.shape[1] if self.summed else self.scale.size
        return int(one * (sides if self.join == "concat" else 1))


def featurize(sources: Sequence[Sequence[Stored]], rows: Ints, recipe: Recipe, out: Floats, places: Ints) -> None:
    """out[places[i]] = the features of example i, whose side s is the row rows[i, s] of each layer in sources[s].

    There is one side, or two for a pair.
    """
    like = sources[0][0]
    fits = (
        rows.shape == (len(places), len(sources))
        and recipe.shift.shape == recipe.scale.shape
        and out.shape[1] == recipe.width(len(sources))
        and recipe.last.shape in ((2, 0), (2, out.shape[1]))
        and _within(places, len(out))
        and all(len(layers) == len(recipe.scale) for layers in sources)
        and all(_within(rows[:, side], min(map(len, layers))) for side, layers in enumerate(sources))
        and all(
            layer.dtype == like.dtype and layer.flags.c_contiguous and layer.shape[1] == recipe.scale.shape[1]
            for layers in sources
            for layer in layers
        )
    )
    if not fits:
        raise ValueError("the layers, the rows, the recipe and the output do not fit together")
    # A tuple of arrays would be compiled anew for each number of layers, so the kernel gets their addresses.
    addresses = np.array([[layer.ctypes.data for layer in layers] for layers in sources], np.int64)
    element, spare = kernel_view(np.empty(0, like.dtype)), np.empty(recipe.width(1), np.float32)
    join = get_args(Join).index(recipe.join)
    _featurize(
        addresses, element, rows, recipe.shift, recipe.scale, recipe.summed, join, recipe.last, out, places, spare
    )


def _within(indices: Ints, length: int) -> bool:
    return not len(indices) or bool(indices.min() >= 0 and indices.max() < length)


@kernel
def _combine(
    addresses: Ints, like: NDArray[Any], row: int, shifts: Floats, scales: Floats, summed: bool, out: Floats
) -> None:
    width = scales.shape[1]
    for layer in range(len(addresses)):
        source = pointer_to(addresses[layer] + row * width * like.itemsize, like)
        shift, scale, target = shifts[layer], scales[layer], out if summed else out[layer * width :]
        if summed and layer:
            for j in range(width):
                target[j] += (as_float32(source[j]) - shift[j]) * scale[j]
        else:
            for j in range(width):
                target[j] = (as_float32(source[j]) - shift[j]) * scale[j]


@kernel
def _featurize(
    addresses: Ints,
    like: NDArray[Any],
    rows: Ints,
    shifts: Floats,
    scales: Floats,
    summed: bool,
    join: int,
    last: Floats,
    out: Floats,
    places: Ints,
    spare: Floats,
) -> None:
    for i in range(len(rows)):
        first = out[places[i]]
        _combine(addresses[0], like, rows[i, 0], shifts, scales, summed, first)
        if len(addresses) == 2:
            second = first[len(spare) :] if join == _CONCAT else spare
            _combine(addresses[1], like, rows[i, 1], shifts, scales, summed, second)
            if join == _DIFFERENCE:
                for j in range(len(second)):
                    first[j] -= second[j]
            elif join == _PRODUCT:
                for j in range(len(second)):
                    first[j] *= second[j]
        for j in range(last.shape[1]):
            first[j] = (first[j] - last[0, j]) * last[1, j]
