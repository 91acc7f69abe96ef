"""A model's weights in the form that the native kernels take.

For int16 they are padded, quantised and packed once, and written to the cache. Runs then memory-map the files, so that
processes share them. Embeddings, and weights for float32, are read from the checkpoint itself.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layertap_engine.backends.cache import cached_file, entry_for
from layertap_engine.models.model import Model
from layertap_engine.models.network import Linear, Network, Tensor
from layertap_engine.system.files import publishing
from layertap_engine.system.progress import SlowStep
from layertap_kernels.arrays import CACHE_LINE, Floats, pad_columns, to_float32
from layertap_kernels.float_product import readable
from layertap_kernels.product import Operands, pack_weights
from layertap_kernels.quantise import GROUP

_INPUT_FLOOR, _WEIGHT_FLOOR = 0.5, 0.3
_ROWS_AT_ONCE = 256
"""So few rows of a matrix stay in the processor's cache while they are converted and summed."""

ChannelStatistics = Mapping[str, Floats]
"""The mean and the variance of each input channel, by the name of the product."""
NamedArrays = Iterator[tuple[str, NDArray[Any]]]


class Packed(NamedTuple):
    """The linear layers of one product in int16, each padded to a multiple of 64 outputs, side by side."""

    operands: list[Operands]
    bias: Floats
    affine: Floats
    """The product's input is quantised as x * affine[0] + affine[1]. The operands and the bias undo that."""


@dataclass(frozen=True)
class NativeWeights:
    network: Network
    packed: Mapping[str, Packed] = field(default_factory=dict)
    """The products that run in int16, by name. The others are read from the checkpoint, and run in float32."""
    copies: dict[Tensor, NDArray[Any]] = field(default_factory=dict)
    """The tensors that had to be converted for the kernels. Each is converted when it is first needed."""

    @cached_property
    def names(self) -> dict[Linear, str]:
        """The name of the product that each linear layer belongs to."""
        return {w: name for name, linears in self.network.products.items() for w in linears}

    def floats(self, tensor: Tensor) -> Floats:
        """Return a small tensor, padded with zeros to a multiple of 64 columns."""
        if tensor not in self.copies:
            self.copies[tensor] = pad_columns(tensor.load(), GROUP)
        return self.copies[tensor]

    def matrix(self, tensor: Tensor) -> NDArray[Any]:
        """Return a table of embeddings, or weights for float32, in the type that the checkpoint has them in."""
        if tensor.is_mapped:
            return tensor.read()
        if tensor not in self.copies:
            self.copies[tensor] = readable(tensor.read())
        return self.copies[tensor]


def padded_width(width: int) -> int:
    """Return the number of columns that the kernels give a matrix of this width."""
    return width + -width % GROUP


def padded_bounds(linears: Sequence[Linear]) -> list[int]:
    """Return the columns of a product's result at which each of its linear layers starts, and the last one ends."""
    return [0, *accumulate(padded_width(w.outputs) for w in linears)]


def packed_products(
    model: Model, names: Sequence[str], statistics: ChannelStatistics, step: SlowStep, *, fine: bool
) -> dict[str, Packed]:
    """Return the named products in int16. They share one cached file, which is named after the first."""

    def arrays() -> NamedArrays:
        for name in names:
            operands, bias, affine = _pack(model.network.products[name], statistics[name], fine=fine)
            step.advance()
            yield f"{name} bias", bias
            yield f"{name} affine", affine
            for number, one in enumerate(operands):
                yield from ((f"{name} {number} {part}", array) for part, array in one._asdict().items())

    def read(name: str) -> Packed:
        operands: list[Operands] = []
        while f"{name} {len(operands)} values" in found:
            operands.append(Operands(*(found[f"{name} {len(operands)} {part}"] for part in Operands._fields)))
        return Packed(operands, found[f"{name} bias"], found[f"{name} affine"])

    found = cached_arrays(model, f"{'fine' if fine else 'weights'}-{names[0]}", arrays)
    return {name: read(name) for name in names}


def cached_arrays(model: Model, name: str, arrays: Callable[[], NamedArrays]) -> dict[str, NDArray[Any]]:
    """Return memory-mapped arrays from the cached file `name`. If it is missing, `arrays` is called to fill it."""
    file = cached_file(f"{entry_for(model, 'native')}/{name}.bin", lambda path: _write_arrays(path, arrays()))
    return _map_arrays(file)


def _pack(linears: Sequence[Linear], statistics: Floats, *, fine: bool) -> Packed:
    """Pack the linear layers of one product.

    The rounding error of int16 grows with the norms of an input and of a row of weights, so both are made small. Each
    channel's mean moves into the bias. Each channel is then scaled, and its weights inversely, until the two are
    equally large. The floors keep a channel that was nearly constant in the calibration texts from being blown up.
    """
    inputs, bounds = linears[0].weight.shape[1], padded_bounds(linears)
    mean, variance = statistics
    weight = np.zeros((bounds[-1], len(mean)), np.float32)
    bias, squares = np.zeros(bounds[-1]), np.zeros(len(mean), np.float32)
    for w, left in zip(linears, bounds, strict=False):
        stored = w.weight.read()
        for first in range(0, w.outputs, _ROWS_AT_ONCE):
            own = slice(left + first, left + min(first + _ROWS_AT_ONCE, w.outputs))
            weight[own, :inputs] = to_float32(stored[first : first + _ROWS_AT_ONCE])
            squares += np.square(weight[own]).sum(axis=0)
            bias[own] = (weight[own] * mean).sum(axis=1, dtype=np.float64)
        bias[left : left + w.outputs] += w.bias.load() if w.bias else 0
    scale = np.sqrt(np.sqrt(_floored(squares, _WEIGHT_FLOOR, inputs) / _floored(variance, _INPUT_FLOOR, inputs)))
    operands = pack_weights(weight, fine=fine, affine=np.stack([1 / scale, 0 * scale]))
    return Packed(operands, bias.astype(np.float32), np.stack([scale, -mean * scale]))


def _floored(squares: Floats, floor: float, count: int) -> Floats:
    """Return `squares` relative to their median, plus floor². Those after the first `count` are padding."""
    usual = np.median(squares[:count])
    return np.asarray(squares / usual + np.float32(floor**2)) if usual > 0 else np.ones_like(squares)


def _write_arrays(path: Path, arrays: Iterable[tuple[str, NDArray[Any]]]) -> None:
    """Write named arrays to one file, holding only one in memory at a time.

    Each array starts on a cache line. A JSON index follows the last, and the file ends with the index's length.
    """
    index = {}
    with publishing(path) as draft, draft.open("wb") as file:
        for name, array in arrays:
            file.write(bytes(-file.tell() % CACHE_LINE))
            index[name] = array.shape, array.dtype.str, file.tell()
            file.write(np.ascontiguousarray(array).data)
        length = file.write(json.dumps(index).encode())
        file.write(length.to_bytes(8))


def _map_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Return read-only views of the arrays in a file that `_write_arrays` wrote."""
    memory = np.memmap(path, np.uint8, "r")
    length = int.from_bytes(memory[-8:].tobytes())
    index = json.loads(memory[-8 - length : -8].tobytes())
    return {name: np.ndarray(shape, dtype, memory, offset) for name, (shape, dtype, offset) in index.items()}
