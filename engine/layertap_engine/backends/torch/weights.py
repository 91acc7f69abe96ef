"""A network's weights as torch tensors on a device. Importing this needs torch."""

from collections.abc import Sequence
from typing import Any

import torch

from layertap_engine.models.network import Network, Tensor


class TorchWeights:
    """Those that the first `depth` blocks need. Linear layers take `dtype`, and the rest stay float32."""

    def __init__(self, network: Network, depth: int, device: Any, dtype: Any) -> None:
        def stacked(tensors: Sequence[Tensor], kind: Any) -> Any:
            return torch.cat([torch.tensor(tensor.load()).to(device, kind) for tensor in tensors]).contiguous()

        embeddings, unused = network.embeddings, {w for block in network.blocks[depth:] for w in block.linears}
        tables = [embeddings.words, embeddings.positions, embeddings.segments]
        tables += [tensor for w in network.norms for tensor in (w.weight, w.bias)]
        self.network, self.dtype = network, dtype
        self.tables = {tensor: stacked([tensor], torch.float32) for tensor in tables if tensor}
        self.products = {
            product[0]: (stacked([w.weight for w in product], dtype), stacked([w.bias for w in product], dtype))
            for product in network.products.values()
            if product[0] not in unused
        }
        """The weight and the bias of each, by its first layer."""
