"""The one forward pass. A back end supplies the operations: it may run them, or write them down as a graph."""

from collections.abc import Collection
from typing import Protocol, TypeVar

import numpy as np

from layertap_engine.models.network import Activation, Embeddings, Linear, Network, Norm
from layertap_engine.taps import Tap
from layertap_kernels.arrays import Floats

X = TypeVar("X")


class Ops(Protocol[X]):
    """Operations on one packed batch. An `X` stands for a matrix with one row for each token."""

    def embed(self, embeddings: Embeddings) -> X:
        """The sum of each token's word, segment and position embeddings. Segments past the table get its last."""

    def linear(self, x: X, w: Linear, activation: Activation | None = None, residual: X | None = None) -> X:
        """activation(x @ weight.T + bias) + residual."""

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


def forward(ops: Ops[X], network: Network, taps: Collection[Tap]) -> None:
    """Emit the taps, and stop after the last block that has one."""
    pre_norm, depth = network.final_norm is not None, max(tap.layer for tap in taps)

    def reading(x: X, norm: Norm) -> X:
        return ops.norm(x, norm) if pre_norm else x

    def tapped(site: str, x: X, width: int = network.width) -> X:
        if Tap(site, layer) in taps:
            ops.tap(Tap(site, layer).name, x, width)
        return x

    def writing(site: str, x: X, w: Linear, stream: X, norm: Norm) -> X:
        """The residual is folded into the product, unless that is wanted by itself."""
        apart = Tap(site, layer) in taps
        x = ops.add(tapped(site, ops.linear(x, w)), stream) if apart else ops.linear(x, w, residual=stream)
        return x if pre_norm else ops.norm(x, norm)

    def without(heads: Collection[int], x: X) -> X:
        if not heads:
            return x
        kept = ~np.isin(np.arange(network.heads), list(heads))
        return ops.scale(x, np.repeat(kept, network.width // network.heads).astype(np.float32))

    layer, x = 0, ops.embed(network.embeddings)
    if network.embedding_norm:
        x = ops.norm(x, network.embedding_norm)
    if network.projection:
        x = ops.linear(x, network.projection)
    tapped("layer", x)
    for layer, block in enumerate(network.blocks[:depth], 1):
        source = reading(x, block.attention_norm)
        query, key, value = (ops.linear(source, w) for w in (block.query, block.key, block.value))
        query = without(block.uniform_heads, query)  # with no query, every key scores alike
        mixed = ops.attention(tapped("query", query), tapped("key", key), value, network.heads, network.causal)
        if layer == depth:
            x, mixed = ops.prune(x, mixed)
        x = writing("attn_out", without(block.zero_heads, mixed), block.attention_out, x, block.attention_norm)
        neurons = ops.linear(reading(x, block.mlp_norm), block.mlp_in, activation=network.activation)
        x = writing("mlp_out", tapped("neurons", neurons, network.neurons), block.mlp_out, x, block.mlp_norm)
        if network.final_norm and layer == network.depth:
            x = ops.norm(x, network.final_norm)
        tapped("layer", x)
