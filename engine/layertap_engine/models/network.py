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
    segments: Tensor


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

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.query, self.key, self.value, self.attention_out, self.mlp_in, self.mlp_out


@dataclass(frozen=True, eq=False)
class Network:
    embeddings: Embeddings
    embedding_norm: Norm
    blocks: tuple[Block, ...]
    heads: int
    activation: Activation
    causal: bool

    @property
    def depth(self) -> int:
        return len(self.blocks)

    @property
    def width(self) -> int:
        return self.embedding_norm.weight.shape[0]

    @property
    def max_length(self) -> int:
        return self.embeddings.positions.shape[0]
