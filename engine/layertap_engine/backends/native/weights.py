"""A model's weights in the form that the native kernels take.

They are padded, quantised and packed once, and written to the cache. Runs then memory-map the files, so that processes
share them.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layertap_engine.backends.cache import cached_file, entry_for
from layertap_engine.config.options import ProductPrecision
from layertap_engine.models.model import Model
from layertap_engine.models.network import Linear, Network, Tensor
from layertap_engine.system.files import publishing
from layertap_kernels.arrays import CACHE_LINE, Floats, pad_columns
from layertap_kernels.product import FLOAT_BLOCK, Operands, identity_affine, pack_weights
from layertap_kernels.quantise import BLOCK, GROUP
from layertap_kernels.ragged import offsets_of

_BLOCK_SIZES: dict[ProductPrecision | None, int | None] = {None: BLOCK, "fine": 256, "float32": None}
"""How many inputs share one int16 scale in each precision. A smaller block leaves each value more bits."""
_INPUT_FLOOR, _WEIGHT_FLOOR = 0.5, 0.3

ChannelStatistics = Mapping[str, Floats]
"""The mean and the variance of each input channel, by the name of the product."""
NamedArrays = Iterator[tuple[str, NDArray[Any]]]


class Packed(NamedTuple):
    """The linear layers of one product, each padded to a multiple of 64 outputs, side by side."""

    operands: list[Operands]
    bias: Floats
    affine: Floats
    """The product's input is quantised as x * affine[0] + affine[1]. The operands and the bias undo that."""


@dataclass(frozen=True)
class NativeWeights:
    network: Network
    tables: Mapping[str, Floats]
    """The embeddings and the norms' weights by name, padded with zeros to a multiple of 64 columns."""
    packed: Mapping[str, Packed]
    """The products that have been packed, by name."""

    @cached_property
    def names(self) -> dict[Linear, str]:
        """The name of the product that each linear layer belongs to."""
        return {w: name for name, linears in self.network.products.items() for w in linears}

    def floats(self, tensor: Tensor) -> Floats:
        return self.tables[tensor.name]

    def product(self, name: str) -> Packed:
        """Return a product's weights. Unless it is in `packed`, they are read from the checkpoint, as float32."""
        return self.packed.get(name) or _pack(self.network.products[name], None)


def float_weights(model: Model) -> NativeWeights:
    """Return weights that multiply in float32. They are slow, but need no second copy of the model in memory."""

    def padded(tensors: Iterable[Tensor]) -> NamedArrays:
        return ((tensor.name, pad_columns(tensor.load(), GROUP)) for tensor in tensors)

    network = model.network
    tables = cached_arrays(model, "tables", lambda: padded(replace(network, head=None).tables))
    head_tables = dict(padded(tensor for tensor in network.tables if tensor.name not in tables))
    return NativeWeights(network, tables | head_tables, packed={})


def packed_products(
    model: Model, names: Sequence[str], precision: ProductPrecision | None, statistics: Callable[[], ChannelStatistics]
) -> dict[str, Packed]:
    """Return the named products packed in one precision, where None is the fastest. They share one cached file."""
    products, block = model.network.products, _BLOCK_SIZES[precision]

    def arrays() -> NamedArrays:
        for name in names:
            operands, bias, affine = _pack(products[name], block, statistics()[name])
            yield f"{name} bias", bias
            yield f"{name} affine", affine
            for number, one in enumerate(operands):
                yield from ((f"{name} {number} {field}", array) for field, array in one._asdict().items())

    def read(name: str) -> Packed:
        count = -(-products[name][0].weight.shape[1] // (block or FLOAT_BLOCK))
        operands = [Operands(*(found[f"{name} {n} {field}"] for field in Operands._fields)) for n in range(count)]
        return Packed(operands, found[f"{name} bias"], found[f"{name} affine"])

    found = cached_arrays(model, f"{precision or 'weights'}-{names[0]}", arrays)
    return {name: read(name) for name in names}


def cached_arrays(model: Model, name: str, arrays: Callable[[], NamedArrays]) -> dict[str, NDArray[Any]]:
    """Return memory-mapped arrays from the cached file `name`. If it is missing, `arrays` is called to fill it."""
    file = cached_file(f"{entry_for(model, 'native')}/{name}.bin", lambda path: _write_arrays(path, arrays()))
    return _map_arrays(file)


def _pack(linears: Sequence[Linear], block: int | None, statistics: Floats | None = None) -> Packed:
    """Pack the linear layers of one product, in int16 blocks of this size or else in float32.

    The rounding error of int16 grows with the norms of an input and of a row of weights, so both are made small. Each
    channel's mean moves into the bias. Each channel is then scaled, and its weights inversely, until the two are
    equally large. The floors keep a channel that was nearly constant in the calibration texts from being blown up.
    """
    inputs = linears[0].weight.shape[1]
    bounds = offsets_of([w.outputs + -w.outputs % GROUP for w in linears])
    weight = np.zeros((bounds[-1], inputs + -inputs % GROUP), np.float32)
    bias = np.zeros(bounds[-1], np.float32)
    for w, first in zip(linears, bounds, strict=False):
        weight[first : first + w.outputs, :inputs] = w.weight.load()
        bias[first : first + w.outputs] = w.bias.load() if w.bias else 0
    if not block or statistics is None:
        return Packed(pack_weights(weight, block), bias, identity_affine(weight.shape[1]))
    mean, variance = statistics
    ratio = _floored(np.square(weight).sum(axis=0), _WEIGHT_FLOOR, inputs) / _floored(variance, _INPUT_FLOOR, inputs)
    scale = np.sqrt(np.sqrt(ratio))
    moved = (weight * mean).sum(axis=1, dtype=np.float64)
    weight /= scale
    return Packed(pack_weights(weight, block), (bias + moved).astype(np.float32), np.stack([scale, -mean * scale]))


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
