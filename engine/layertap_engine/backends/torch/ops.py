"""The forward pass on torch tensors, on any device. Importing this needs torch.

Products and attention take the weights' type, which may be float16. The residual stream and its norms stay float32.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import varlen

from layertap_engine.backends.device import grid_of
from layertap_engine.models.network import Activation, Embeddings, Linear, Network, Norm, Tensor
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.ragged import offsets_of, ranges


def load_weights(network: Network, depth: int, device: Any, dtype: Any) -> dict[Tensor, Any]:
    """Those that the first `depth` blocks need."""
    embeddings, unused = network.embeddings, {w for block in network.blocks[depth:] for w in block.linears}
    kinds = dict.fromkeys(filter(None, [embeddings.words, embeddings.positions, embeddings.segments]), torch.float32)
    kinds |= {tensor: torch.float32 for w in network.norms for tensor in (w.weight, w.bias)}
    kinds |= {tensor: dtype for w in network.linears if w not in unused for tensor in (w.weight, w.bias)}
    return {tensor: torch.tensor(tensor.load()).to(device, kind).contiguous() for tensor, kind in kinds.items()}


def indices_of(batch: PackedBatch, *, packed: bool) -> dict[str, Ints]:
    """All that `TorchOps` needs to know of a batch. Worked out here, so that the host never waits for the device."""
    lengths = batch.stops - batch.starts
    indices = {"ids": batch.ids, "positions": batch.positions, "segments": batch.segments, "offsets": batch.offsets}
    indices |= {"members": ranges(batch.starts, lengths), "bags": offsets_of(lengths)[:-1]}
    if not packed:
        tokens, filled = grid_of(batch.offsets)
        indices |= {"to_grid": tokens.ravel(), "from_grid": np.flatnonzero(filled)}
    return indices


@dataclass
class Matrix:
    values: Any
    narrow: Any = None
    """Kept, because queries, keys and values all multiply the same matrix."""


class TorchOps:
    """`Ops` that compute at once, on one batch. Attention is packed, unless `indices` holds a grid."""

    def __init__(self, weights: Mapping[Tensor, Any], indices: Mapping[str, Any], longest: int, maximum: bool) -> None:
        self._weights, self._indices, self._longest, self._maximum = weights, indices, longest, maximum
        self._offsets = indices["offsets"].int()
        self.pooled: dict[str, Any] = {}

    def embed(self, embeddings: Embeddings) -> Matrix:
        x = functional.embedding(self._indices["ids"], self._weights[embeddings.words])
        if embeddings.segments:
            segments = self._indices["segments"].clamp(max=embeddings.segments.shape[0] - 1)
            x += functional.embedding(segments, self._weights[embeddings.segments])
        if embeddings.positioned:
            x += functional.embedding(self._indices["positions"], self._weights[embeddings.positions])
        return Matrix(x)

    def linear(
        self, x: Matrix, w: Linear, activation: Activation | None = None, residual: Matrix | None = None
    ) -> Matrix:
        weight = self._weights[w.weight]
        if x.narrow is None:
            x.narrow = x.values.to(weight.dtype)
        y = functional.linear(x.narrow, weight, self._weights[w.bias])
        if activation == "relu":
            y = y.relu_()
        elif activation:
            y = functional.gelu(y, approximate="tanh" if activation == "gelu_tanh" else "none")
        return Matrix(y) if residual is None else self.add(Matrix(y), residual)

    def add(self, x: Matrix, y: Matrix) -> Matrix:
        return Matrix(y.values.float() + x.values)

    def scale(self, x: Matrix, factors: Floats) -> Matrix:
        return Matrix(x.values * torch.from_numpy(factors).to(x.values))

    def norm(self, x: Matrix, w: Norm) -> Matrix:
        weight, bias = self._weights[w.weight], self._weights[w.bias]
        return Matrix(functional.layer_norm(x.values.float(), weight.shape, weight, bias, w.epsilon))

    def attention(self, query: Matrix, key: Matrix, value: Matrix, heads: int, causal: bool) -> Matrix:
        split = [x.values.unflatten(1, (heads, -1)) for x in (query, key, value)]  # (tokens, heads, head width)
        offsets, longest = self._offsets, self._longest
        if "to_grid" not in self._indices:
            window = (-1, 0) if causal else (-1, -1)
            return Matrix(varlen.varlen_attn(*split, offsets, offsets, longest, longest, window_size=window).flatten(1))
        grids = (x[self._indices["to_grid"]].unflatten(0, (-1, longest)).transpose(1, 2) for x in split)
        filled = torch.arange(longest, device=offsets.device) < offsets.diff()[:, None, None, None]
        # Padding is on the right, where a causal model does not look.
        mixed = functional.scaled_dot_product_attention(*grids, None if causal else filled, is_causal=causal)
        return Matrix(mixed.transpose(1, 2).flatten(0, 1).flatten(1)[self._indices["from_grid"]])

    def prune(self, *matrices: Matrix) -> tuple[Matrix, ...]:
        return matrices

    def tap(self, name: str, x: Matrix, width: int) -> None:
        members, bags, mode = self._indices["members"], self._indices["bags"], "max" if self._maximum else "mean"
        self.pooled[name] = functional.embedding_bag(members, x.values.float(), bags, mode=mode)


def measure(rows: Any) -> tuple[Any, Any]:
    """The `sums` and `norms` of `Results`, for (layers, rows, width). No matrix product, so no TF32."""
    norms = torch.linalg.vector_norm(rows, dim=2)
    sums = [rows[:, 0]]
    for values in (rows - rows[:, :1], rows * torch.where(norms > 0, 1 / norms, 0)[:, :, None]):
        sums += [values.sum(dim=1), values.square_().sum(dim=1)]
    return torch.stack(sums, dim=1), norms
