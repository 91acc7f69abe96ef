"""A model's weights as the native kernels take them: padded, quantised and packed once, then cached and mapped."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layertap_engine.backends.cache import cached_file, entry_for
from layertap_engine.config.options import Rung
from layertap_engine.models.model import Model
from layertap_engine.models.network import Network
from layertap_engine.models.weights import Linear, Tensor
from layertap_kernels.arrays import Floats
from layertap_kernels.buffers import pad_columns
from layertap_kernels.operands import FLOAT_BLOCK, Operands, identity, pack_weights
from layertap_kernels.quantise import BLOCK, GROUP
from layertap_kernels.ragged import offsets_of
from .array_file import map_arrays, write_arrays

BLOCKS: dict[Rung | None, int | None] = {None: BLOCK, "fine": 256, "float32": None}
"""How many inputs share a scale on each rung. Fewer leave each more bits."""
_INPUT_FLOOR, _WEIGHT_FLOOR = 0.5, 0.3

ChannelStatistics = Mapping[str, Floats]
"""For each product, the mean and the variance of its input channels."""
Named = Iterator[tuple[str, NDArray[Any]]]


class Packed(NamedTuple):
    """A product's linear layers, each padded, side by side."""

    operands: list[Operands]
    bias: Floats
    affine: Floats
    """Its input is packed as x * affine[0] + affine[1]. The operands and the bias undo that."""


@dataclass(frozen=True)
class NativeWeights:
    network: Network
    tables: Mapping[str, Floats]
    """Embeddings and norms, padded with zeros to a multiple of 64 columns."""
    packed: Mapping[str, Packed]
    """By product."""

    @cached_property
    def names(self) -> dict[Linear, str]:
        """Of each linear layer's product."""
        return {w: name for name, linears in self.network.products.items() for w in linears}

    def floats(self, tensor: Tensor) -> Floats:
        return self.tables[tensor.name]

    def product(self, name: str) -> Packed:
        """One that is not `packed` is read from the checkpoint each time, and multiplied in float32."""
        return self.packed.get(name) or _pack(self.network.products[name], None)


def float_weights(model: Model) -> NativeWeights:
    """For a pass or two in float32, without a second copy of the model."""

    def padded(tensors: Iterable[Tensor]) -> Named:
        return ((tensor.name, pad_columns(tensor.load(), GROUP)) for tensor in tensors)

    network = model.network
    tables = cached_arrays(model, "tables", lambda: padded(replace(network, head=None).tables))
    return NativeWeights(network, tables | dict(padded(one for one in network.tables if one.name not in tables)), {})


def packed_products(
    model: Model, names: Sequence[str], rung: Rung | None, statistics: Callable[[], ChannelStatistics]
) -> dict[str, Packed]:
    """Some products on one rung, from one file of the cache."""
    products, block = model.network.products, BLOCKS[rung]

    def arrays() -> Named:
        for name in names:
            operands, bias, affine = _pack(products[name], block, statistics()[name])
            yield from {f"{name} bias": bias, f"{name} affine": affine}.items()
            for number, one in enumerate(operands):
                yield from ((f"{name} {number} {field}", array) for field, array in one._asdict().items())

    def read(name: str) -> Packed:
        count = -(-products[name][0].weight.shape[1] // (block or FLOAT_BLOCK))
        operands = [Operands(*(found[f"{name} {n} {field}"] for field in Operands._fields)) for n in range(count)]
        return Packed(operands, found[f"{name} bias"], found[f"{name} affine"])

    found = cached_arrays(model, f"{rung or 'weights'}-{names[0]}", arrays)
    return {name: read(name) for name in names}


def cached_arrays(model: Model, name: str, arrays: Callable[[], Named]) -> dict[str, NDArray[Any]]:
    file = cached_file(f"{entry_for(model, 'native')}/{name}.bin", lambda path: write_arrays(path, arrays()))
    return map_arrays(file)


def _pack(linears: Sequence[Linear], block: int | None, statistics: Floats | None = None) -> Packed:
    """Rounding costs in proportion to the lengths of an input and of a row of weights, so in int16 both are made short.

    Each channel's mean moves into the bias. Each channel is then scaled, and its weights the other way, until the two
    are equally large. The floors keep a channel that was quiet in the sample from being blown up.
    """
    inputs, bounds = linears[0].weight.shape[1], offsets_of([w.outputs + -w.outputs % GROUP for w in linears])
    weight, bias = np.zeros((bounds[-1], inputs + -inputs % GROUP), np.float32), np.zeros(bounds[-1], np.float32)
    for w, first in zip(linears, bounds, strict=False):
        weight[first : first + w.outputs, :inputs] = w.weight.load()
        bias[first : first + w.outputs] = w.bias.load() if w.bias else 0
    if not block or statistics is None:
        return Packed(pack_weights(weight, block), bias, identity(weight.shape[1]))
    mean, variance = statistics
    ratio = _floored(np.square(weight).sum(axis=0), _WEIGHT_FLOOR, inputs) / _floored(variance, _INPUT_FLOOR, inputs)
    scale, moved = np.sqrt(np.sqrt(ratio)), (weight * mean).sum(axis=1, dtype=np.float64)
    weight /= scale
    return Packed(pack_weights(weight, block), (bias + moved).astype(np.float32), np.stack([scale, -mean * scale]))


def _floored(squares: Floats, floor: float, count: int) -> Floats:
    """Relative to the median of the first `count`. The others are padding."""
    usual = np.median(squares[:count])
    return np.asarray(squares / usual + np.float32(floor**2)) if usual > 0 else np.ones_like(squares)
