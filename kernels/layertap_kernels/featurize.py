"""Gather scattered rows of stored vectors as float32, in one pass and without joining the matrices that hold them.

`featurize` makes a probe's features on the way: it z-scores, combines layers and joins pairs. `Stack` only gathers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from .affine import Affine
from .arrays import Floats, Ints, Stored
from .half import as_float32, kernel_view
from .jit import kernel
from .moments import Moments
from .simd import prefetch

Join = Literal["concat", "difference", "product"]
_CONCAT, _DIFFERENCE, _PRODUCT = range(3)
_PREFETCH_ROWS = 2


@dataclass(frozen=True, eq=False)
class FeatureRecipe:
    """How to make a row's features from its layers. Each layer gives one term, (layer - shift) * scale."""

    shift: Floats
    """Like `scale`, this is (layers, width)."""
    scale: Floats
    summed: bool = False
    """Whether the terms are added up. Otherwise they are concatenated."""
    join: Join = "concat"
    """How the two vectors of a pair are combined."""
    last: Floats = field(default_factory=lambda: np.empty((2, 0), np.float32))
    """A final shift and scale for each feature, (2, features). It has no columns if there is no such step."""
    before: tuple[Affine, ...] = ()
    """A transform for each layer that mixes dimensions, or none. The caller applies these before `featurize`."""

    def standardising(self, moments: Moments) -> "FeatureRecipe":
        """Return a recipe that also z-scores the finished features, given their `moments`."""
        return replace(self, last=np.array([moments.mean, moments.inverse_std], np.float32))

    def width(self, sides: int) -> int:
        """Return the number of features of an example that has one side, or two if it is a pair."""
        one = self.scale.shape[1] if self.summed else self.scale.size
        return int(one * (sides if self.join == "concat" else 1))


def featurize(
    sources: Sequence[Sequence[Stored]], rows: Ints, recipe: FeatureRecipe, out: Floats, places: Ints
) -> None:
    """Write the features of example i to out[places[i]].

    An example has one side, or two if it is a pair. Side s is the row rows[i, s] of each layer in sources[s].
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
    element = kernel_view(np.empty(0, like.dtype))
    scratch = np.empty(recipe.width(1), np.float32)
    join = get_args(Join).index(recipe.join)
    _featurize(
        addresses, element, rows, recipe.shift, recipe.scale, recipe.summed, join, recipe.last, out, places, scratch
    )


def _within(indices: Ints, length: int) -> bool:
    return not len(indices) or bool(indices.min() >= 0 and indices.max() < length)


@kernel
def _combine(
    addresses: Ints, like: NDArray[Any], row: int, shifts: Floats, scales: Floats, summed: bool, out: Floats
) -> None:
    """Write one row's terms to `out`, summed or concatenated. `like` gives the layers' element type."""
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
    scratch: Floats,
) -> None:
    for i in range(len(rows)):
        first = out[places[i]]
        _combine(addresses[0], like, rows[i, 0], shifts, scales, summed, first)
        if len(addresses) == 2:
            second = first[len(scratch) :] if join == _CONCAT else scratch
            _combine(addresses[1], like, rows[i, 1], shifts, scales, summed, second)
            if join == _DIFFERENCE:
                for j in range(len(second)):
                    first[j] -= second[j]
            elif join == _PRODUCT:
                for j in range(len(second)):
                    first[j] *= second[j]
        for j in range(last.shape[1]):
            first[j] = (first[j] - last[0, j]) * last[1, j]


class Stack:
    """Reads any rows of several matrices as if those were concatenated."""

    def __init__(self, matrices: Sequence[Stored]) -> None:
        self._matrices, like = list(matrices), matrices[0]  # keeps the matrices alive while their addresses are in use
        if not all(
            one.dtype == like.dtype and one.shape[1] == like.shape[1] and one.flags.c_contiguous for one in matrices
        ):
            raise ValueError("the matrices do not fit together")
        step = like.shape[1] * like.itemsize
        self._addresses = np.concatenate([one.ctypes.data + step * np.arange(len(one)) for one in matrices])

    def take(self, rows: Ints) -> Floats:
        like = self._matrices[0]
        out = np.empty((len(rows), like.shape[1]), np.float32)
        _widen_at(self._addresses[rows], kernel_view(np.empty(0, like.dtype)), out)
        return out


def _type_pointer(typing_context: Any, address: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(like.dtype)(types.int64, like), generate


pointer_to = intrinsic(_type_pointer)
"""Inside a kernel, pointer_to(address, like) is a pointer to elements of the type that the array `like` has."""


@kernel
def _widen_at(addresses: Ints, like: NDArray[Any], out: Floats) -> None:
    """Copy the row at each address to `out`, as float32.

    The hardware cannot guess which row comes next, so it is prefetched. `prefetch` takes an array and an index, so the
    row's address is given as an offset from `out`.
    """
    size, origin = out.shape[1] * like.itemsize, np.int64(out.ctypes.data)
    for i in range(len(addresses)):
        coming = addresses[min(i + _PREFETCH_ROWS, len(addresses) - 1)] - origin
        for offset in range(0, size, 64):
            prefetch(out, (0, (coming + offset) // 4))
        source, row = pointer_to(addresses[i], like), out[i]
        for j in range(len(row)):
            row[j] = as_float32(source[j])
