"""The one forward pass. A back end supplies the operations: it may run them, or write them down as a graph."""

from collections.abc import Collection
from typing import Protocol, TypeVar

from layertap_engine.models.network import Activation, Embeddings, Linear, Network, Norm
from layertap_engine.options import layer_name

X = TypeVar("X")


class Ops(Protocol[X]):
    """Operations on one packed batch. An `X` stands for a matrix with one row for each token."""

    def embed(self, embeddings: Embeddings) -> X:
        """The sum of each token's word, segment and position embeddings. Segments past the table get its last."""

    def linear(self, x: X, w: Linear, activation: Activation | None = None, residual: X | None = None) -> X:
        """activation(x @ weight.T + bias) + residual."""

    def norm(self, x: X, w: Norm) -> X: ...

    def attention(self, query: X, key: X, value: X, heads: int, causal: bool) -> X:
        """Scaled dot-product attention within each input of the batch."""

    def prune(self, *matrices: X) -> tuple[X, ...]:
        """Called after the last attention. From here on, a back end may leave out the tokens that no row pools."""

    def tap(self, name: str, x: X) -> None:
        """Emit `x`."""


def forward(ops: Ops[X], network: Network, layers: Collection[int]) -> None:
    """Tap the given layers, in order, and stop after the last."""
    pre_norm = network.final_norm is not None

    def reading(x: X, norm: Norm) -> X:
        return ops.norm(x, norm) if pre_norm else x

    def writing(x: X, norm: Norm) -> X:
        return x if pre_norm else ops.norm(x, norm)

    x = ops.embed(network.embeddings)
    if network.embedding_norm:
        x = ops.norm(x, network.embedding_norm)
    if network.projection:
        x = ops.linear(x, network.projection)
    if 0 in layers:
        ops.tap(layer_name(0), x)
    for layer, block in enumerate(network.blocks[: max(layers)], 1):
        source = reading(x, block.attention_norm)
        query, key, value = (ops.linear(source, w) for w in (block.query, block.key, block.value))
        mixed = ops.attention(query, key, value, network.heads, network.causal)
        if layer == max(layers):
            x, mixed = ops.prune(x, mixed)
        x = writing(ops.linear(mixed, block.attention_out, residual=x), block.attention_norm)
        neurons = ops.linear(reading(x, block.mlp_norm), block.mlp_in, activation=network.activation)
        x = writing(ops.linear(neurons, block.mlp_out, residual=x), block.mlp_norm)
        if network.final_norm and layer == network.depth:
            x = ops.norm(x, network.final_norm)
        if layer in layers:
            ops.tap(layer_name(layer), x)
