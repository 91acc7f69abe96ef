"""A transformer's weights, in one shape for every family."""

from dataclasses import dataclass, replace
from typing import Literal

from layertap_engine.config.taps import SCORE
from layertap_kernels.arrays import Floats
from .attention import SelfAttention
from .weights import Linear, Norm, Tensor

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]
SCORE_COLUMNS = 3
"""In bits: the surprisal of a span's target, and of each of the head's classes after the first."""


@dataclass(frozen=True, eq=False)
class Embeddings:
    words: Tensor
    positions: Tensor | None = None
    segments: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Block:
    query: Linear
    key: Linear
    value: Linear
    attention: SelfAttention
    attention_out: Linear
    attention_norm: Norm | None
    mlp_in: Linear
    mlp_out: Linear
    mlp_norm: Norm
    mlp_gate: Linear | None = None
    """If there is one, the activation is applied to it, and then multiplied by `mlp_in`."""
    query_norm: Norm | None = None
    """Of each head by itself, like the next."""
    key_norm: Norm | None = None
    uniform_heads: tuple[int, ...] = ()
    zero_heads: tuple[int, ...] = ()
    zero_neurons: tuple[int, ...] = ()

    @property
    def products(self) -> dict[str, tuple[Linear, ...]]:
        """Its linear layers, in the order that they run. Those that read the same matrix go together."""
        return {
            "attn_in": (self.query, self.key, self.value),
            "attn_out": (self.attention_out,),
            "mlp_in": (self.mlp_gate, self.mlp_in) if self.mlp_gate else (self.mlp_in,),
            "mlp_out": (self.mlp_out,),
        }

    @property
    def linears(self) -> list[Linear]:
        return [w for product in self.products.values() for w in product]


@dataclass(frozen=True, eq=False)
class Head:
    """Predicts tokens from the last layer."""

    slices: tuple[Linear, ...]
    """They give the logits of the vocabulary, a stretch at a time."""
    transform: tuple[Linear, Activation, Norm] | None = None
    """What a masked model does first."""
    classes: Floats | None = None
    """(classes, vocabulary), of ones and zeros: the sets of tokens whose probability is wanted. The first is all."""


@dataclass(frozen=True, eq=False)
class Network:
    embeddings: Embeddings
    blocks: tuple[Block, ...]
    width: int
    activation: Activation
    max_length: int
    embedding_norm: Norm | None = None
    projection: Linear | None = None
    """From narrower embeddings to the width of the blocks."""
    final_norm: Norm | None = None
    parallel: bool = False
    """Whether a block's MLP reads the block's input, and not what its attention has made of it."""
    head: Head | None = None
    positioned: bool = True
    """If not, it runs without its position embeddings, rotations and relative bias."""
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
    def heads(self) -> int:
        return self.blocks[0].attention.heads

    @property
    def causal(self) -> bool:
        return self.blocks[0].attention.causal

    @property
    def neurons(self) -> int:
        """Of one block's MLP."""
        return self.blocks[0].mlp_in.outputs

    def attention(self, layer: int) -> SelfAttention:
        """Of a block, counted from 1, as it runs."""
        attention = self.blocks[layer - 1].attention
        return attention if self.positioned else replace(attention, rotary=None, relative_bias=None)

    def width_at(self, site: str) -> int:
        attention = self.blocks[0].attention
        widths = {"neurons": self.neurons, "query": attention.width, "key": attention.key_width, SCORE: SCORE_COLUMNS}
        return widths.get(site, self.width)

    @property
    def products(self) -> dict[str, tuple[Linear, ...]]:
        """Those of its blocks and its other layers, in the order that they run. A name ends with its layer."""
        found: dict[str, tuple[Linear, ...]] = {"projection_0": (self.projection,)} if self.projection else {}
        for layer, block in enumerate(self.blocks, 1):
            found |= {f"{name}_{layer}": product for name, product in block.products.items()}
        if self.head:
            found |= {f"head_{self.depth}": self.head.transform[:1]} if self.head.transform else {}
            found |= {f"logits{number}_{self.depth}": (w,) for number, w in enumerate(self.head.slices)}
        return found

    @property
    def tables(self) -> list[Tensor]:
        """Its embeddings and its norms."""
        norms = [self.embedding_norm, self.final_norm, self.head and self.head.transform and self.head.transform[2]]
        norms += [w for one in self.blocks for w in (one.attention_norm, one.mlp_norm, one.query_norm, one.key_norm)]
        embeddings = self.embeddings.words, self.embeddings.positions, self.embeddings.segments
        return [*filter(None, embeddings), *(tensor for w in norms if w for tensor in w.tensors)]
