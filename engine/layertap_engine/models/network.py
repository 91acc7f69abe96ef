"""A transformer's weights, in one shape for every family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from layertap_kernels.arrays import Floats

Activation = Literal["gelu", "gelu_tanh", "relu"]
ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
"""By their names in a config.json."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """A weight that stays on disk until it is needed."""

    name: str
    shape: tuple[int, ...]
    load: Callable[[], Floats]

    def rows(self, start: int, stop: int) -> "Tensor":
        return Tensor(f"{self.name}[{start}:{stop}]", (stop - start, *self.shape[1:]), lambda: self.load()[start:stop])

    def transposed(self) -> "Tensor":
        return Tensor(f"{self.name}.T", self.shape[::-1], lambda: np.ascontiguousarray(self.load().T))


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
    ablations: tuple[str, ...] = ()
    """Those that have been applied to it."""

    @property
    def pre_norm(self) -> bool:
        """Whether blocks normalise what they read, and not what they write."""
        return self.final_norm is not None

    @property
    def depth(self) -> int:
        return len(self.blocks)

    @property
    def neurons(self) -> int:
        """Of one block's MLP."""
        return self.blocks[0].mlp_in.weight.shape[0]

    def width_at(self, site: str) -> int:
        return self.neurons if site == "neurons" else self.width

    @property
    def linears(self) -> list[Linear]:
        return [w for product in self.products.values() for w in product]

    @property
    def products(self) -> dict[str, tuple[Linear, ...]]:
        """Its linear layers by name, in the order that they run. Those that read the same matrix go together."""
        found: dict[str, tuple[Linear, ...]] = {"projection_0": (self.projection,)} if self.projection else {}
        for layer, block in enumerate(self.blocks, 1):
            found[f"attn_in_{layer}"] = block.query, block.key, block.value
            found |= {f"attn_out_{layer}": (block.attention_out,), f"mlp_in_{layer}": (block.mlp_in,)}
            found[f"mlp_out_{layer}"] = (block.mlp_out,)
        return found

    @property
    def norms(self) -> list[Norm]:
        inner = (w for block in self.blocks for w in (block.attention_norm, block.mlp_norm))
        return list(filter(None, [self.embedding_norm, *inner, self.final_norm]))

    @property
    def max_length(self) -> int:
        return self.embeddings.positions.shape[0]
