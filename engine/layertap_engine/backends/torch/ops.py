"""The forward pass on torch tensors, on any device. Importing this needs torch.

Products and attention take the weights' type, which may be float16. The residual stream and its norms stay float32.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import varlen

from layertap_engine.backends.device import grid_of
from layertap_engine.config.options import Options
from layertap_engine.config.taps import by_width
from layertap_engine.models.forward import Forward
from layertap_engine.models.network import Activation, Embeddings, Linear, Norm
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.ragged import offsets_of, ranges
from .weights import TorchWeights


def indices_of(batch: PackedBatch, whole: Ints, pieces: Ints, *, packed: bool) -> dict[str, Ints]:
    """All that `TorchOps` needs to know of a batch. Worked out here, so that the host never waits for the device."""
    spans = np.append(whole, pieces)
    starts, lengths = batch.starts[spans], (batch.stops - batch.starts)[spans]
    indices = {"ids": batch.ids, "positions": batch.positions, "segments": batch.segments, "offsets": batch.offsets}
    indices |= {"members": ranges(starts, lengths), "bags": offsets_of(lengths)}
    if not packed:
        tokens, filled = grid_of(batch.offsets)
        indices |= {"to_grid": tokens.ravel(), "from_grid": np.flatnonzero(filled)}
    return {name: values.astype(np.int32) for name, values in indices.items()}


@dataclass(frozen=True)
class DeviceBatch:
    indices: Mapping[str, Any]
    """From `indices_of`."""
    longest: int
    whole: int
    """How many of the spans are whole rows. They come first."""


class Matrix:
    def __init__(self, values: Any, narrow: Any = None) -> None:
        self.values, self.narrow = values, narrow
        """The same values in the products' type, if they are at hand."""


class TorchOps:
    """`Ops` that compute at once, on one batch. Attention is packed, unless the batch has a grid."""

    def __init__(self, weights: TorchWeights, batch: DeviceBatch, options: Options) -> None:
        self._weights, self._batch, self._options = weights, batch, options
        self._tables, self._indices = weights.tables, batch.indices
        self._outputs: dict[str, list[Any]] = {}

    def run(self) -> list[Any]:
        """The fields of the `Results` of each width, end to end."""
        network, options, whole = self._weights.network, self._options, self._batch.whole
        empty, stacks = partial(torch.empty, device=self._indices["ids"].device), []
        for alike in by_width(options.taps):
            width, pieces = network.width_at(alike[0].site), len(self._indices["bags"]) - 1 - whole
            shapes = [(self._partial_sums(), 5, width), (whole,), (pieces, width)]
            fields = [empty(len(alike), *shape, dtype=torch.float32) for shape in shapes]
            if not options.no_vectors:
                fields.append(empty(len(alike), whole, width, dtype=getattr(torch, options.dtype)))
            self._outputs |= {tap.name: own for tap, *own in zip(alike, *fields, strict=True)}
            stacks.append(fields)
        Forward(self, network, options.taps).run()
        return [field for sums, *others in stacks for field in (sums.sum(dim=1), *others)]

    def _partial_sums(self) -> int:
        return 1

    def embed(self, embeddings: Embeddings) -> Matrix:
        x = functional.embedding(self._indices["ids"], self._tables[embeddings.words])
        if embeddings.segments:
            segments = self._indices["segments"].clamp(max=embeddings.segments.shape[0] - 1)
            x += functional.embedding(segments, self._tables[embeddings.segments])
        if embeddings.positioned:
            x += functional.embedding(self._indices["positions"], self._tables[embeddings.positions])
        return Matrix(x)

    def linear(
        self, x: Matrix, w: Linear, activation: Activation | None = None, residual: Matrix | None = None
    ) -> Matrix:
        y = functional.linear(self._narrow(x), *self._weights.products[w])
        if activation == "relu":
            y = y.relu_()
        elif activation:
            y = functional.gelu(y, approximate="tanh" if activation == "gelu_tanh" else "none")
        return Matrix(y) if residual is None else self.add(Matrix(y), residual)

    def linears(self, x: Matrix, product: Sequence[Linear]) -> Sequence[Matrix]:
        return list(map(Matrix, self.linear(x, product[0]).values.split([w.weight.shape[0] for w in product], dim=1)))

    def _narrow(self, x: Matrix) -> Any:
        return x.values.to(self._weights.dtype) if x.narrow is None else x.narrow

    def add(self, x: Matrix, y: Matrix) -> Matrix:
        return Matrix(y.values.float() + x.values)

    def scale(self, x: Matrix, factors: Floats) -> Matrix:
        return Matrix(x.values * torch.from_numpy(factors).to(x.values))

    def norm(self, x: Matrix, w: Norm) -> Matrix:
        weight, bias = self._tables[w.weight], self._tables[w.bias]
        return Matrix(functional.layer_norm(x.values.float(), weight.shape, weight, bias, w.epsilon))

    def attention(self, query: Matrix, key: Matrix, value: Matrix, heads: int, causal: bool) -> Matrix:
        split = [x.values.unflatten(1, (heads, -1)) for x in (query, key, value)]  # (tokens, heads, head width)
        offsets, longest = self._indices["offsets"], self._batch.longest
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
        members, bags, mode = (
            self._indices["members"],
            self._indices["bags"],
            "max" if self._options.pool == "max" else "mean",
        )
        pooled = functional.embedding_bag(members, x.values.float(), bags[:-1], mode=mode)
        rows, pieces = pooled[: self._batch.whole], pooled[self._batch.whole :]
        for output, values in zip(self._outputs[name], (*measure(rows), pieces, rows), strict=False):
            output.copy_(values)


def measure(rows: Any) -> tuple[Any, Any]:
    """One tap's `sums` and `norms`, as `Results` has them. No matrix product, so no TF32."""
    norms = torch.linalg.vector_norm(rows, dim=1)
    sums = [rows[0]]
    for values in (rows - rows[0], rows * torch.where(norms > 0, 1 / norms, 0)[:, None]):
        sums += [values.sum(dim=0), values.square_().sum(dim=0)]
    return torch.stack(sums), norms
