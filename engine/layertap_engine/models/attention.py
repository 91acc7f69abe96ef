"""How a block's tokens attend to each other. The back ends and the study of attention read this one description."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from layertap_kernels.arrays import Floats, Ints
from .weights import Tensor


@dataclass(frozen=True)
class Rotary:
    """In each head, dimensions i and i + len(frequencies) turn together, by the position times frequency i."""

    frequencies: tuple[float, ...]
    gain: float = 1.0

    def turns(self, positions: Ints) -> Floats:
        """The cosines and the sines: (2, positions, frequencies). Angles are float32, as they were in training."""
        angles = np.multiply.outer(positions, self.frequencies, dtype=np.float32, casting="unsafe").astype(np.float64)
        return np.asarray(self.gain * np.stack([np.cos(angles), np.sin(angles)]), np.float32)


@dataclass(frozen=True, eq=False)
class RelativeBias:
    """Each head adds a number to a score by how far the key lies from the query. Far ones share buckets."""

    weight: Tensor
    """(buckets, heads): half for earlier keys, and half for later ones."""
    reach: int
    """From this distance on, the bucket is the last."""
    without: tuple[int, ...] = ()
    """The heads that get none."""

    def __post_init__(self) -> None:
        if not 0 < self.weight.shape[0] // 4 < self.reach:
            raise ValueError("the buckets and the reach do not go together")

    @cached_property
    def table(self) -> Floats:
        """(heads, 2 * reach + 1), by the key's position minus the query's, from -reach."""
        gaps, half = np.arange(-self.reach, self.reach + 1), self.weight.shape[0] // 2
        distances, exact = abs(gaps), half // 2
        # In float32, as in training: at a power of two, rounding decides the bucket.
        logs = np.log(np.maximum(distances, 1).astype(np.float32) / np.float32(exact), dtype=np.float64)
        steps = logs.astype(np.float32) / np.float32(math.log(self.reach / exact)) * np.float32(half - exact)
        buckets = np.where(distances < exact, distances, np.minimum(exact + steps.astype(np.int64), half - 1))
        table = np.ascontiguousarray(self.weight.load()[buckets + half * (gaps > 0)].T)
        table[list(self.without)] = 0
        return table


@dataclass(frozen=True)
class SelfAttention:
    heads: int
    key_heads: int
    """Runs of query heads share a key and a value."""
    head_width: int
    scale: float
    """Of the products of queries and keys."""
    causal: bool
    window: int | None = None
    """How far a key may lie from its query."""
    rotary: Rotary | None = None
    relative_bias: RelativeBias | None = None

    def __post_init__(self) -> None:
        turned = 2 * len(self.rotary.frequencies) if self.rotary else 0
        if self.heads % self.key_heads or turned > self.head_width or (self.window or 0) < 0:
            raise ValueError("the sizes do not go together")

    @classmethod
    def plain(cls, width: int, heads: int, *, causal: bool) -> "SelfAttention":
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
        """How far a query sees before it and after it, in inputs of up to this length."""
        before = longest if self.window is None else min(self.window, longest)
        return before, 0 if self.causal else before

    def is_biased(self, longest: int) -> bool:
        """Whether more than causality tells the keys apart."""
        return bool(self.relative_bias) or self.reach(longest)[0] < longest - 1

    def bias(self, gaps: Ints) -> Floats:
        """What is added to a score, by the key's position minus the query's. It is -inf where the key is hidden.

        The first axis is new: the heads, or one for all.
        """
        before, after = self.reach(int(abs(gaps).max()))
        table, reach = np.zeros((1, 1), np.float32), 0
        if self.relative_bias:
            table, reach = self.relative_bias.table, self.relative_bias.reach
        return np.where((-before <= gaps) & (gaps <= after), table[:, gaps.clip(-reach, reach) + reach], -np.inf)
