"""A model's weights as the native kernels take them: padded, quantised and packed once, then cached and mapped."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from layertap_engine.backends.cache import cached_file, model_key
from layertap_engine.models.model import Model
from layertap_engine.models.network import Linear, Network, Tensor
from layertap_engine.system.errors import log
from layertap_kernels.arrays import Floats
from layertap_kernels.buffers import pad_columns
from layertap_kernels.operands import Operands, pack_weights
from layertap_kernels.quantise import BLOCK, GROUP
from .array_file import map_arrays, write_arrays

_PACKED = ("values", "scales", "cross")


class NativeWeights:
    def __init__(self, model: Model) -> None:
        def write(path: Path) -> None:
            log.info("Packing the weights of %s. This happens once.", model.card.name)
            write_arrays(path, _arrays(model.network))

        self.network = model.network
        self._arrays = map_arrays(cached_file(f"native/{model_key(model)}/weights.bin", write))
        self._matrices = {w: self._blocks(w.weight) for w in model.network.linears}

    def floats(self, tensor: Tensor) -> Floats:
        """Padded with zeros to a multiple of 64 columns."""
        return self._arrays[tensor.name]

    def matrix(self, linear: Linear) -> list[Operands]:
        return self._matrices[linear]

    def _blocks(self, weight: Tensor) -> list[Operands]:
        blocks = []
        for number, first in enumerate(range(0, weight.shape[1], BLOCK)):
            values, scales, cross = (self._arrays[f"{weight.name}/{number}/{name}"] for name in _PACKED)
            blocks.append(Operands(values, scales, cross, min(BLOCK, -(-(weight.shape[1] - first) // GROUP) * GROUP)))
        return blocks


def _arrays(network: Network) -> Iterator[tuple[str, NDArray[Any]]]:
    embeddings = network.embeddings
    tables = filter(None, [embeddings.words, embeddings.positions, embeddings.segments])
    for tensor in (*tables, *(w.bias for w in network.linears + network.norms), *(w.weight for w in network.norms)):
        yield tensor.name, pad_columns(tensor.load(), GROUP)
    for w in network.linears:
        for number, block in enumerate(pack_weights(w.weight.load())):
            for name in _PACKED:
                yield f"{w.weight.name}/{number}/{name}", getattr(block, name)
