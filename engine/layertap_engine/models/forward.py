"""The one forward pass. A back end supplies the operations: it may run them, or write them down as a graph."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from layertap_engine.config.layers import SCORE, Tap
from layertap_kernels.arrays import Floats
from .network import Activation, Block, Embeddings, Head, Linear, Network, Norm, Rotary, SelfAttention

X = TypeVar("X")


class Ops(Protocol[X]):
    """Operations on one packed batch. An `X` stands for a matrix with one row for each token."""

    def embed(self, embeddings: Embeddings, positioned: bool) -> X:
        """Sum each token's word, segment and position embeddings. A segment id past the table gets the last row."""

    def linear(self, x: X, w: Linear, activation: Activation | None = None, residual: X | None = None) -> X:
        """Compute activation(x @ weight.T + bias) + residual."""

    def linears(self, x: X, product: Sequence[Linear]) -> Sequence[X]:
        """Apply each linear layer of one of `Network.products` to `x`. A back end may do so in one multiplication."""

    def add(self, x: X, y: X) -> X: ...

    def scale(self, x: X, factors: Floats) -> X:
        """Multiply each column by its factor."""

    def norm(self, x: X, w: Norm) -> X: ...

    def gate(self, gates: X, x: X, activation: Activation) -> X:
        """Compute activation(gates) * x."""

    def norm_heads(self, x: X, w: Norm, heads: int) -> X:
        """Normalise each head separately. Like `rotate`, this may overwrite `x`."""

    def rotate(self, x: X, rotary: Rotary, heads: int, head_width: int) -> X: ...

    def attention(self, query: X, key: X, value: X, attention: SelfAttention) -> X:
        """Attend within each input of the batch. The queries and the keys have been rotated already."""

    def prune(self, *matrices: X) -> tuple[X, ...]:
        """Drop the rows of the tokens that no span pools, or keep them all. It is called after the last attention."""

    def tap(self, name: str, x: X, width: int) -> None:
        """Emit `x`, which has `width` columns, as the tap called `name`."""

    def score(self, name: str, logits: Iterable[X], head: Head) -> None:
        """Emit the `SCORE_COLUMNS` of each span, which is one token. The `logits` come one slice at a time."""


@dataclass(frozen=True)
class Forward(Generic[X]):
    """One run of a network on `ops`. A tap is a site in a layer whose values the caller wants."""

    ops: Ops[X]
    network: Network
    taps: Collection[Tap]
    observe: Callable[[int, X, X], None] | None = None
    """Is called in each block with its number, the MLP's input, and the stream that the MLP has been added to."""

    @property
    def depth(self) -> int:
        """The last block that has a tap."""
        return max(tap.layer for tap in self.taps)

    def run(self) -> None:
        """Emit the taps, and stop after the last block that has one."""
        self.run_from(0, self.run_to(0))

    def run_to(self, layer: int) -> X:
        """Run the first blocks, and return this layer."""
        return self._blocks(self._tap("layer", 0, self.embed()), 1, layer)

    def run_from(self, layer: int, x: X) -> None:
        """Given this layer, run what is left."""
        x = self._blocks(x, layer + 1, self.depth)
        if (head := self.network.head) and (tap := Tap(SCORE, self.depth)) in self.taps:
            self.ops.score(tap.name, self.logits(x, head), head)

    def _blocks(self, x: X, first: int, last: int) -> X:
        for layer in range(first, last + 1):
            x = self.block(x, self.network.blocks[layer - 1], layer, last=layer == self.depth)
            if self.network.final_norm and layer == self.network.depth:
                x = self.ops.norm(x, self.network.final_norm)
            self._tap("layer", layer, x)
        return x

    def logits(self, x: X, head: Head) -> Iterator[X]:
        """Apply the head to the last layer. Each slice of the vocabulary is computed only when it is asked for."""
        if head.transform:
            dense, activation, norm = head.transform
            x = self.ops.norm(self.ops.linear(x, dense, activation), norm)
        return (self.ops.linear(x, w) for w in head.slices)

    def embed(self) -> X:
        x = self._norm(self.ops.embed(self.network.embeddings, self.network.positioned), self.network.embedding_norm)
        return self.ops.linear(x, self.network.projection) if self.network.projection else x

    def block(self, x: X, block: Block, layer: int, *, last: bool) -> X:
        ops, pre_norm = self.ops, self.network.pre_norm
        context = self.attend(self._norm(x, block.attention_norm) if pre_norm else x, block, layer)
        if last and all(tap.site in ("query", "key") for tap in self.taps):
            return x  # nothing reads the rest of this block
        if last:
            x, context = ops.prune(x, context)
        stream = self._add_to_stream(x, context, block.attention_out, Tap("attn_out", layer))
        if pre_norm:
            source = ops.norm(x if self.network.parallel else stream, block.mlp_norm)
        else:
            source = stream = self._norm(stream, block.attention_norm)
        neurons = self._tap("neurons", layer, self.neurons(source, block))
        stream = self._add_to_stream(stream, neurons, block.mlp_out, Tap("mlp_out", layer))
        if self.observe:
            self.observe(layer, source, stream)
        return stream if pre_norm else ops.norm(stream, block.mlp_norm)

    def attend(self, x: X, block: Block, layer: int) -> X:
        attention = self.network.attention(layer)

        def prepared(x: X, norm: Norm | None, heads: int) -> X:
            x = self.ops.norm_heads(x, norm, heads) if norm else x
            return self.ops.rotate(x, attention.rotary, heads, attention.head_width) if attention.rotary else x

        query, key, value = self.ops.linears(x, block.products["attn_in"])
        query = prepared(query, block.query_norm, attention.heads)
        query = self._zero(block.uniform_heads, query, attention.heads, attention.head_width)
        key = prepared(key, block.key_norm, attention.key_heads)
        context = self.ops.attention(self._tap("query", layer, query), self._tap("key", layer, key), value, attention)
        return self._zero(block.zero_heads, context, attention.heads, attention.head_width)

    def neurons(self, x: X, block: Block) -> X:
        if block.mlp_gate:
            gates, values = self.ops.linears(x, block.products["mlp_in"])
            x = self.ops.gate(gates, values, self.network.activation)
        else:
            x = self.ops.linear(x, block.mlp_in, self.network.activation)
        return self._zero(block.zero_neurons, x, block.mlp_in.outputs)

    def _norm(self, x: X, w: Norm | None) -> X:
        return self.ops.norm(x, w) if w else x

    def _add_to_stream(self, stream: X, x: X, w: Linear, tap: Tap) -> X:
        """Return stream + linear(x). The addition is folded into the product, unless the product itself is tapped."""
        if tap not in self.taps:
            return self.ops.linear(x, w, residual=stream)
        return self.ops.add(self._tap(*tap, self.ops.linear(x, w)), stream)

    def _zero(self, chosen: Collection[int], x: X, count: int, width: int = 1) -> X:
        """Zero the `chosen` ones of the `count` heads or neurons in `x`, each of which has `width` columns."""
        if not chosen:
            return x
        return self.ops.scale(x, np.repeat(~np.isin(np.arange(count), list(chosen)), width).astype(np.float32))

    def _tap(self, site: str, layer: int, x: X) -> X:
        if (tap := Tap(site, layer)) in self.taps:
            self.ops.tap(tap.name, x, self.network.width_at(site))
        return x
