"""A transformer's weights, in one shape for every family."""

from dataclasses import dataclass
from typing import Literal

from layertap_engine.models.checkpoint import Tensor

Activation = Literal["gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True, eq=False)
class Linear:
    """y = x @ weight.T + bias."""

    weight: Tensor
    bias: Tensor


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Tensor
    bias: Tensor
    epsilon: float


@dataclass(frozen=True, eq=False)
class Embeddings:
    words: Tensor
    positions: Tensor
    segments: Tensor | None
    positioned: bool = True
    """Whether the positions are added."""


@dataclass(frozen=True, eq=False)
class Block:
    query: Linear
    key: Linear
    value: Linear
    attention_out: Linear
    attention_norm: Norm
    mlp_in: Linear
    mlp_out: Linear
    mlp_norm: Norm
    uniform_heads: tuple[int, ...] = ()
    zero_heads: tuple[int, ...] = ()

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.query, self.key, self.value, self.attention_out, self.mlp_in, self.mlp_out


@dataclass(frozen=True, eq=False)
class Network:
    embeddings: Embeddings
    blocks: tuple[Block, ...]
    width: int
    heads: int
    activation: Activation
    causal: bool
    embedding_norm: Norm | None = None
    projection: Linear | None = None
    """From narrower embeddings to the width of the blocks."""
    final_norm: Norm | None = None
    """If there is one, blocks normalise what they read. Otherwise they normalise what they write."""
    ablations: tuple[str, ...] = ()
    """Those that have been applied to it."""

    @property
    def depth(self) -> int:
        return len(self.blocks)

    @property
    def neurons(self) -> int:
        """Of one block's MLP."""
        return self.blocks[0].mlp_in.weight.shape[0]

    @property
    def linears(self) -> list[Linear]:
        return [*filter(None, [self.projection]), *(w for block in self.blocks for w in block.linears)]

    @property
    def norms(self) -> list[Norm]:
        inner = (w for block in self.blocks for w in (block.attention_norm, block.mlp_norm))
        return list(filter(None, [self.embedding_norm, *inner, self.final_norm]))

    @property
    def max_length(self) -> int:
        return self.embeddings.positions.shape[0]
