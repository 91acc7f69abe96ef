"""The description of a transformer that every model family is read into, and that every back end runs.

A `Network` has `Embeddings`, a `Block` for each layer, and perhaps a `Head`. Those are made of `Linear` layers and
`Norm`s, whose `Tensor`s stay on disk until a back end asks for them.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from layertap_engine.config.layers import SCORE
from layertap_kernels.arrays import Floats, Ints, to_float32
from layertap_kernels.ragged import offsets_of

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]
SCORE_COLUMNS = 3
"""A score has the surprisal of its target token, and of each of the head's `classes` but the first, in bits.
If the head `predicts`, a fourth column has the id of the most probable token."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """A weight that stays on disk until it is needed."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]
    """Returns the values in the type that they are stored in, which may be `BFLOAT16`. Do not change them."""
    is_mapped: bool = False
    """Whether `read` only returns a view of the checkpoint, row by row, and so costs nothing."""
    release: Callable[[], None] = lambda: None
    """Gives the pages of a mapped tensor back to the system. They are mapped again when they are next read."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def load(self) -> Floats:
        """Return a float32 copy of the values."""
        return to_float32(self.read())

    def rows(self, start: int, stop: int) -> "Tensor":
        shape = stop - start, *self.shape[1:]
        return replace(self, name=f"{self.name}[{start}:{stop}]", shape=shape, read=lambda: self.read()[start:stop])

    def transposed(self) -> "Tensor":
        return Tensor(f"{self.name}.T", self.shape[::-1], lambda: self.read().T)


@dataclass(frozen=True, eq=False)
class Linear:
    """A linear layer: y = x @ weight.T + bias."""

    weight: Tensor
    bias: Tensor | None
    uncentred: Tensor | None = None
    """For a slice of the head, the weights as the checkpoint has them. They give the same probabilities, if every slice
    uses them, and reading them needs no copy."""

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    def split(self, parts: int, groups: int = 1) -> list["Linear"]:
        """Split a fused layer into `parts` layers of equal size.

        If the outputs come in `groups`, such as one for each head, then every group holds a share of each part.
        """

        def part(tensor: Tensor, number: int) -> Tensor:
            size = self.outputs // parts
            if groups == 1:
                return tensor.rows(number * size, (number + 1) * size)
            shape = size, *tensor.shape[1:]
            return Tensor(
                f"{tensor.name}[{number}/{parts}]",
                shape,
                lambda: tensor.read().reshape(groups, parts, -1)[:, number].reshape(shape),
            )

        return [Linear(part(self.weight, number), self.bias and part(self.bias, number)) for number in range(parts)]


@dataclass(frozen=True, eq=False)
class Norm:
    """A layer norm or an RMS norm."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float
    centred: bool = True
    """Whether the mean is subtracted first. If not, this is an RMS norm."""

    @property
    def tensors(self) -> list[Tensor]:
        return [self.weight, self.bias] if self.bias else [self.weight]


@dataclass(frozen=True)
class Rotary:
    """Rotary embeddings. In each head, dimensions i and i + len(frequencies) rotate by the position times
    frequency i.
    """

    frequencies: tuple[float, ...]
    gain: float = 1.0
    """A factor on the cosines and the sines, which YaRN uses."""

    def cos_sin(self, positions: Ints) -> Floats:
        """Return the cosines and the sines, (2, positions, frequencies). The angles are float32, as in training."""
        angles = np.multiply.outer(positions, self.frequencies, dtype=np.float32, casting="unsafe").astype(np.float64)
        return np.asarray(self.gain * np.stack([np.cos(angles), np.sin(angles)]), np.float32)


@dataclass(frozen=True, eq=False)
class RelativeBias:
    """A learnt number that each head adds to a score, by the key's distance from the query. Far keys share buckets."""

    weight: Tensor
    """The biases, (buckets, heads). Half of the buckets are for earlier keys, and half for later ones."""
    reach: int
    """Keys at this distance or further all fall in the last bucket."""
    unbiased_heads: tuple[int, ...] = ()
    """The heads whose bias is ablated."""

    def __post_init__(self) -> None:
        if not 0 < self.weight.shape[0] // 4 < self.reach:
            raise ValueError("the buckets and the reach do not go together")

    @cached_property
    def table(self) -> Floats:
        """Each head's bias, (heads, 2 * reach + 1), indexed by the key's position minus the query's, from -reach up."""
        gaps = np.arange(-self.reach, self.reach + 1)
        distances = abs(gaps)
        half = self.weight.shape[0] // 2
        exact = half // 2  # nearer keys have a bucket each, and further ones are spaced logarithmically
        # In float32, as in training: at a power of two, rounding decides the bucket.
        logs = np.log(np.maximum(distances, 1).astype(np.float32) / np.float32(exact), dtype=np.float64)
        steps = logs.astype(np.float32) / np.float32(math.log(self.reach / exact)) * np.float32(half - exact)
        buckets = np.where(distances < exact, distances, np.minimum(exact + steps.astype(np.int64), half - 1))
        table = np.ascontiguousarray(self.weight.load()[buckets + half * (gaps > 0)].T)
        table[list(self.unbiased_heads)] = 0
        return table


@dataclass(frozen=True)
class SelfAttention:
    """How a block's tokens attend to each other. The back ends and the attention study all read this description."""

    heads: int
    key_heads: int
    """The number of key and value heads. If it is less than `heads`, consecutive query heads share one."""
    head_width: int
    scale: float
    """The factor on each dot product of a query and a key."""
    causal: bool
    window: int | None = None
    """How far a key may lie from its query, under sliding-window attention."""
    rotary: Rotary | None = None
    relative_bias: RelativeBias | None = None
    cap: float | None = None
    """If given, each scaled dot product s becomes cap * tanh(s / cap)."""

    def __post_init__(self) -> None:
        turned = 2 * len(self.rotary.frequencies) if self.rotary else 0
        if self.heads % self.key_heads or turned > self.head_width or (self.window or 0) < 0:
            raise ValueError("the sizes do not go together")

    @classmethod
    def plain(cls, width: int, heads: int, *, causal: bool) -> "SelfAttention":
        """Return ordinary multi-head attention, with no window, rotation or bias."""
        if width % heads:
            raise ValueError("the heads do not divide the width")
        return cls(heads, heads, width // heads, (width // heads) ** -0.5, causal)

    @property
    def width(self) -> int:
        return self.heads * self.head_width

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_width

    def reach(self, longest: int) -> tuple[int, int]:
        """Return how many tokens a query sees before it and after it, in inputs of up to `longest` tokens."""
        before = longest if self.window is None else min(self.window, longest)
        return before, 0 if self.causal else before

    def is_biased(self, longest: int) -> bool:
        """Return whether a relative bias, a cap or a window affects the scores, in inputs of up to `longest` tokens."""
        return bool(self.relative_bias or self.cap) or self.reach(longest)[0] < longest - 1

    def bias(self, gaps: Ints) -> Floats:
        """Return what is added to a score for each gap: the key's position minus the query's. A hidden key gets -inf.

        The result has a new first axis for the heads, of length 1 if there is no relative bias.
        """
        before, after = self.reach(int(abs(gaps).max()))
        table, reach = np.zeros((1, 1), np.float32), 0
        if self.relative_bias:
            table, reach = self.relative_bias.table, self.relative_bias.reach
        return np.where((-before <= gaps) & (gaps <= after), table[:, gaps.clip(-reach, reach) + reach], -np.inf)


@dataclass(frozen=True, eq=False)
class Embeddings:
    words: Tensor
    positions: Tensor | None = None
    segments: Tensor | None = None
    scale: float = 1.0
    """A factor on the word embeddings."""
    dropped_id: int | None = None
    """Under ESM's token dropout, this token's embedding is zero, and the others of its input grow to make up for it."""

    @property
    def is_scaled(self) -> bool:
        return self.scale != 1 or self.dropped_id is not None

    def factors(self, ids: Ints, offsets: Ints) -> Floats:
        """Return the factor on each token's word embedding, for inputs that lie end to end."""
        if self.dropped_id is None:
            return np.full(len(ids), self.scale, np.float32)
        is_kept, lengths = ids != self.dropped_id, np.diff(offsets)
        kept = np.diff(offsets_of(is_kept)[offsets])
        return np.asarray(is_kept * np.repeat(self.scale * lengths / np.maximum(kept, 1), lengths), np.float32)


@dataclass(frozen=True, eq=False)
class Edit:
    """A change to every token's hidden state in one layer: x - (x . removed) removed + added."""

    removed: Floats
    """A unit vector, or zeros."""
    added: Floats


@dataclass(frozen=True, eq=False)
class Block:
    """One transformer block: attention, and then an MLP."""

    query: Linear
    key: Linear
    value: Linear
    attention: SelfAttention
    attention_out: Linear
    mlp_in: Linear
    mlp_out: Linear
    attention_norm: Norm | None = None
    mlp_norm: Norm | None = None
    attention_out_norm: Norm | None = None
    """This norm, like `mlp_out_norm`, is applied to a result before that is added to the stream."""
    mlp_out_norm: Norm | None = None
    mlp_gate: Linear | None = None
    """In a gated MLP, the neurons are activation(mlp_gate(x)) * mlp_in(x)."""
    query_norm: Norm | None = None
    """This norm, like `key_norm`, is applied to each head separately, unless it is as wide as all of them."""
    key_norm: Norm | None = None
    # The heads and neurons that --ablate has switched off.
    uniform_heads: tuple[int, ...] = ()
    zero_heads: tuple[int, ...] = ()
    zero_neurons: tuple[int, ...] = ()

    @property
    def products(self) -> dict[str, tuple[Linear, ...]]:
        """The block's matrix products, in the order that they run. Layers that share an input form one product."""
        return {
            "attn_in": (self.query, self.key, self.value),
            "attn_out": (self.attention_out,),
            "mlp_in": (self.mlp_gate, self.mlp_in) if self.mlp_gate else (self.mlp_in,),
            "mlp_out": (self.mlp_out,),
        }

    @property
    def norms(self) -> list[Norm]:
        around = self.attention_norm, self.mlp_norm, self.attention_out_norm, self.mlp_out_norm
        return [norm for norm in (*around, self.query_norm, self.key_norm) if norm]

    @property
    def linears(self) -> list[Linear]:
        return [w for product in self.products.values() for w in product]


@dataclass(frozen=True, eq=False)
class Head:
    """The prediction head, which turns the last layer into logits over the vocabulary."""

    slices: tuple[Linear, ...]
    """The output layer, split by rows. Each slice gives the logits of the next range of token ids."""
    transform: tuple[Linear, Activation, Norm] | None = None
    """The dense layer, activation and norm that a masked model applies before its output layer."""
    classes: Floats | None = None
    """The sets of tokens whose total probability is wanted, as (classes, vocabulary) of 0 and 1. The first has all."""
    cap: float | None = None
    """If given, each logit s becomes cap * tanh(s / cap)."""
    predicts: bool = False
    """Whether a score also names the most probable token."""

    @property
    def columns(self) -> int:
        return SCORE_COLUMNS + self.predicts


@dataclass(frozen=True, eq=False)
class Network:
    """A whole transformer, in the same form for every family."""

    embeddings: Embeddings
    blocks: tuple[Block, ...]
    width: int
    activation: Activation
    max_length: int
    embedding_norm: Norm | None = None
    projection: Linear | None = None
    """Widens the embeddings, if they are narrower than the blocks."""
    final_norm: Norm | None = None
    parallel: bool = False
    """Whether a block's MLP reads the block's input, as in GPT-NeoX, and not the result of its attention."""
    head: Head | None = None
    positioned: bool = True
    """If false, the network runs without its position embeddings, rotary embeddings and relative bias."""
    ablations: tuple[str, ...] = ()
    """The ablations that have been applied to the network."""
    edits: Mapping[int, Edit] = field(default_factory=dict)
    """What `--ablate direction` and `--steer` do to the hidden states, by layer."""

    @property
    def pre_norm(self) -> bool:
        """Whether blocks normalise the input of attention and the MLP, like GPT-2, and not the output, like BERT."""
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
        """The number of neurons in one block's MLP."""
        return self.blocks[0].mlp_in.outputs

    def attention(self, layer: int) -> SelfAttention:
        """Return the attention of a block, counted from 1, with any ablation of positions applied."""
        attention = self.blocks[layer - 1].attention
        return attention if self.positioned else replace(attention, rotary=None, relative_bias=None)

    def width_at(self, site: str) -> int:
        attention = self.blocks[0].attention
        if site == SCORE and self.head:
            return self.head.columns
        widths = {"neurons": self.neurons, "query": attention.width, "key": attention.key_width}
        return widths.get(site, self.width)

    @cached_property
    def products(self) -> dict[str, tuple[Linear, ...]]:
        """Every matrix product by name, in the order that they run. A name ends with its layer, as in `mlp_out_3`."""
        found: dict[str, tuple[Linear, ...]] = {"projection_0": (self.projection,)} if self.projection else {}
        for layer, block in enumerate(self.blocks, 1):
            found |= {f"{name}_{layer}": product for name, product in block.products.items()}
        if self.head:
            if self.head.transform:
                found[f"head_{self.depth}"] = self.head.transform[:1]
            found |= {f"logits{number}_{self.depth}": (w,) for number, w in enumerate(self.head.slices)}
        return found

    @property
    def tables(self) -> list[Tensor]:
        """The tensors that are in no matrix product: the embeddings, and the norms' weights and biases."""
        norms = [self.embedding_norm, self.final_norm, self.head and self.head.transform and self.head.transform[2]]
        norms += [w for one in self.blocks for w in one.norms]
        embeddings = self.embeddings.words, self.embeddings.positions, self.embeddings.segments
        return [*filter(None, embeddings), *(tensor for w in norms if w for tensor in w.tensors)]
