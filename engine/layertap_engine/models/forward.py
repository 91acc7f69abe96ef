"""The one forward pass. A back end supplies the operations: it may run them, or write them down as a graph."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from layertap_engine.config.taps import Tap
from layertap_kernels.arrays import Floats
from .network import Activation, Block, Embeddings, Linear, Network, Norm

X = TypeVar("X")


class Ops(Protocol[X]):
    """Operations on one packed batch. An `X` stands for a matrix with one row for each token."""

    def embed(self, embeddings: Embeddings) -> X:
        """The sum of each token's word, segment and position embeddings. Segments past the table get its last."""

    def linear(self, x: X, w: Linear, activation: Activation | None = None, residual: X | None = None) -> X:
        """activation(x @ weight.T + bias) + residual."""

    def linears(self, x: X, product: Sequence[Linear]) -> Sequence[X]:
        """Each of the layers of one of `Network.products`. A back end may multiply by all at once."""

    def add(self, x: X, y: X) -> X: ...

    def scale(self, x: X, factors: Floats) -> X:
        """Each column times its factor."""

    def norm(self, x: X, w: Norm) -> X: ...

    def attention(self, query: X, key: X, value: X, heads: int, causal: bool) -> X:
        """Scaled dot-product attention within each input of the batch."""

    def prune(self, *matrices: X) -> tuple[X, ...]:
        """Called after the last attention. From here on, a back end may leave out the tokens that no row pools."""

    def tap(self, name: str, x: X, width: int) -> None:
        """Emit `x`, which has so many columns."""


@dataclass(frozen=True)
class Forward(Generic[X]):
    ops: Ops[X]
    network: Network
    taps: Collection[Tap]

    def run(self) -> None:
        """Emit the taps, and stop after the last block that has one."""
        depth = max(tap.layer for tap in self.taps)
        x = self._tap("layer", 0, self.embed())
        for layer, block in enumerate(self.network.blocks[:depth], 1):
            x = self.attention_block(x, block, layer, last=layer == depth)
            x = self.mlp_block(x, block, layer)
            if self.network.final_norm and layer == self.network.depth:
                x = self.ops.norm(x, self.network.final_norm)
            self._tap("layer", layer, x)

    def embed(self) -> X:
        x = self.ops.embed(self.network.embeddings)
        if self.network.embedding_norm:
            x = self.ops.norm(x, self.network.embedding_norm)
        return self.ops.linear(x, self.network.projection) if self.network.projection else x

    def attention_block(self, x: X, block: Block, layer: int, *, last: bool) -> X:
        ops, network = self.ops, self.network
        source = ops.norm(x, block.attention_norm) if network.pre_norm else x
        query, key, value = ops.linears(source, (block.query, block.key, block.value))
        query = self._tap("query", layer, self._zero(block.uniform_heads, query))  # then every key scores alike
        mixed = ops.attention(query, self._tap("key", layer, key), value, network.heads, network.causal)
        if last:
            x, mixed = ops.prune(x, mixed)
        x = self._add_to(x, self._zero(block.zero_heads, mixed), block.attention_out, Tap("attn_out", layer))
        return x if network.pre_norm else ops.norm(x, block.attention_norm)

    def mlp_block(self, x: X, block: Block, layer: int) -> X:
        ops, network = self.ops, self.network
        source = ops.norm(x, block.mlp_norm) if network.pre_norm else x
        neurons = self._tap("neurons", layer, ops.linear(source, block.mlp_in, activation=network.activation))
        x = self._add_to(x, neurons, block.mlp_out, Tap("mlp_out", layer))
        return x if network.pre_norm else ops.norm(x, block.mlp_norm)

    def _add_to(self, stream: X, x: X, w: Linear, tap: Tap) -> X:
        """stream + linear(x). The sum is folded into the product, unless that is tapped by itself."""
        if tap not in self.taps:
            return self.ops.linear(x, w, residual=stream)
        return self.ops.add(self._tap(*tap, self.ops.linear(x, w)), stream)

    def _zero(self, heads: Collection[int], x: X) -> X:
        if not heads:
            return x
        kept = ~np.isin(np.arange(self.network.heads), list(heads))
        return self.ops.scale(x, np.repeat(kept, self.network.width // self.network.heads).astype(np.float32))

    def _tap(self, site: str, layer: int, x: X) -> X:
        if (tap := Tap(site, layer)) in self.taps:
            self.ops.tap(tap.name, x, self.network.width_at(site))
        return x
