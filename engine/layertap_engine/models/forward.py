"""The one forward pass. A back end supplies the operations: it may run them, or write them down as a graph."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import numpy as np

from layertap_engine.config.layers import SCORE, Tap
from layertap_kernels.arrays import Floats
from .network import Activation, Block, Edit, Embeddings, Head, Linear, Network, Norm, Rotary, SelfAttention

X = TypeVar("X")


class Ops(Protocol[X]):
    """Operations on one packed batch. An `X` stands for a matrix with one row for each token."""

    def embed(self, embeddings: Embeddings, positioned: bool) -> X:
        """Sum each token's word, segment and position embeddings. A segment id past the table gets the last row.

        The word embedding is first multiplied by its one of the `Embeddings.factors`.
        """

    def linear(self, x: X, w: Linear, activation: Activation | None = None, residual: X | None = None) -> X:
        """Compute activation(x @ weight.T + bias) + residual."""

    def linears(self, x: X, product: Sequence[Linear]) -> Sequence[X]:
        """Apply each linear layer of one of `Network.products` to `x`. A back end may do so in one multiplication."""

    def add(self, x: X, y: X) -> X: ...

    def scale(self, x: X, factors: Floats) -> X:
        """Multiply each column by its factor."""

    def cap(self, x: X, limit: float) -> X:
        """Compute limit * tanh(x / limit). This may overwrite `x`."""

    def edit(self, x: X, edit: Edit) -> X: ...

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
        """Emit the `Head.columns` of each span, which is one token. The `logits` come one slice at a time."""


@dataclass(frozen=True)
class Forward(Generic[X]):
    """One run of a network on `ops`. A tap is a site in a layer whose values the caller wants."""

    ops: Ops[X]
    network: Network
    taps: Collection[Tap]
    observe: Callable[[int, X, X], None] | None = None
    """Is called in each block with its number, the MLP's input, and the stream that the MLP has been added to.
    If the MLP's result is normalised before it is added, that result takes the place of the stream."""
    lensed: dict[int, X] = field(default_factory=dict)
    """The earlier layers that are to be scored, as the logit lens does. The head is applied to them at the end."""

    @property
    def depth(self) -> int:
        """The last block that has a tap."""
        return max(tap.layer for tap in self.taps)

    def run(self) -> None:
        """Emit the taps, and stop after the last block that has one."""
        self.run_from(0, self.run_to(0))

    def run_to(self, layer: int) -> X:
        """Run the first blocks, and return this layer."""
        return self._blocks(self._layer(0, self.embed()), 1, layer)

    def run_from(self, layer: int, x: X) -> None:
        """Given this layer, run what is left."""
        x = self._blocks(x, layer + 1, self.depth)
        if (head := self.network.head) and (tap := Tap(SCORE, self.depth)) in self.taps:
            for earlier, states in self.lensed.items():
                normalised = self._norm(self.ops.prune(states)[0], self.network.final_norm)
                self.ops.score(Tap(SCORE, earlier).name, self.logits(normalised, head), head)
            self.ops.score(tap.name, self.logits(x, head), head)

    def _blocks(self, x: X, first: int, last: int) -> X:
        for layer in range(first, last + 1):
            x = self.block(x, self.network.blocks[layer - 1], layer, last=layer == self.depth)
            if self.network.final_norm and layer == self.network.depth:
                x = self.ops.norm(x, self.network.final_norm)
            x = self._layer(layer, x)
        return x

    def _layer(self, layer: int, x: X) -> X:
        """Apply any edit to a layer's hidden state, and emit the result."""
        if edit := self.network.edits.get(layer):
            x = self.ops.edit(x, edit)
        if layer < self.depth and Tap(SCORE, layer) in self.taps:
            self.lensed[layer] = x
        return self._tap("layer", layer, x)

    def logits(self, x: X, head: Head) -> Iterator[X]:
        """Apply the head to the last layer. Each slice of the vocabulary is computed only when it is asked for."""
        if head.transform:
            dense, activation, norm = head.transform
            x = self.ops.norm(self.ops.linear(x, dense, activation), norm)
        slices = (self.ops.linear(x, w) for w in head.slices)
        return (self.ops.cap(values, head.cap) if head.cap else values for values in slices)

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
        stream, _ = self._add_to_stream(
            x, context, block.attention_out, block.attention_out_norm, Tap("attn_out", layer)
        )
        if pre_norm:
            source = self._norm(x if self.network.parallel else stream, block.mlp_norm)
        else:
            source = stream = self._norm(stream, block.attention_norm)
        neurons = self._tap("neurons", layer, self.neurons(source, block))
        stream, unscaled = self._add_to_stream(
            stream, neurons, block.mlp_out, block.mlp_out_norm, Tap("mlp_out", layer)
        )
        if self.observe:
            self.observe(layer, source, unscaled)
        return stream if pre_norm else self._norm(stream, block.mlp_norm)

    def attend(self, x: X, block: Block, layer: int) -> X:
        attention = self.network.attention(layer)

        def prepared(x: X, norm: Norm | None, heads: int) -> X:
            x = self.ops.norm_heads(x, norm, heads * attention.head_width // norm.weight.size) if norm else x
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

    def _add_to_stream(self, stream: X, x: X, w: Linear, norm: Norm | None, tap: Tap) -> tuple[X, X]:
        """Return stream + norm(linear(x)), and the last matrix on the way in which linear(x) has its own scale.

        The addition is folded into the product, unless the product itself is needed.
        """
        if tap not in self.taps and not norm:
            return (self.ops.linear(x, w, residual=stream),) * 2
        product = self.ops.linear(x, w)
        stream = self.ops.add(self._tap(*tap, self._norm(product, norm)), stream)
        return stream, product if norm else stream

    def _zero(self, chosen: Collection[int], x: X, count: int, width: int = 1) -> X:
        """Zero the `chosen` ones of the `count` heads or neurons in `x`, each of which has `width` columns."""
        if not chosen:
            return x
        return self.ops.scale(x, np.repeat(~np.isin(np.arange(count), list(chosen)), width).astype(np.float32))

    def _tap(self, site: str, layer: int, x: X) -> X:
        if (tap := Tap(site, layer)) in self.taps:
            self.ops.tap(tap.name, x, self.network.width_at(site))
        return x
