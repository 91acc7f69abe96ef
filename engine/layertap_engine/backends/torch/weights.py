"""A network's weights as torch tensors on a device. Importing this needs torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from layertap_engine.models.network import Network
from layertap_engine.models.weights import Linear, Tensor
from layertap_kernels.arrays import Floats


class TorchWeights:
    """Those that the first `depth` blocks need. Linear layers take `dtype`, and the rest stay float32."""

    def __init__(self, network: Network, depth: int, device: Any, dtype: Any) -> None:
        def stacked(tensors: Sequence[Tensor], kind: Any) -> Any:
            return torch.cat([torch.tensor(tensor.load()).to(device, kind) for tensor in tensors]).contiguous()

        def stacked_product(product: Sequence[Linear]) -> tuple[Any, Any]:
            biases = [w.bias for w in product if w.bias]
            return stacked([w.weight for w in product], dtype), stacked(biases, dtype) if biases else None

        unused = {w for block in network.blocks[depth:] for w in block.linears}
        self.network, self.dtype, self._device = network, dtype, device
        self._derived: dict[object, Any] = {}
        self.tables = {tensor: stacked([tensor], torch.float32) for tensor in network.tables}
        self.products = {own[0]: stacked_product(own) for own in network.products.values() if own[0] not in unused}
        """The weight and the bias of each, by its first layer."""

    def derived(self, key: object, make: Callable[[], Floats]) -> Any:
        """A table that is made and sent once."""
        if key not in self._derived:
            self._derived[key] = torch.tensor(make(), device=self._device).contiguous()
        return self._derived[key]
