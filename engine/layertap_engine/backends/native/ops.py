"""The operations of the forward pass, on the native kernels."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import cast

import numpy as np

from layertap_engine.models.network import Activation, Embeddings, Head, Linear, Norm, Rotary, SelfAttention
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels import activations
from layertap_kernels.activations import log_sum_exp
from layertap_kernels.arrays import Floats, Ints, aligned
from layertap_kernels.attention import Heads, attend, rotate
from layertap_kernels.float_product import multiply_floats
from layertap_kernels.norm import normalise, normalise_heads
from layertap_kernels.pooling import pool
from layertap_kernels.product import Variant, multiply
from layertap_kernels.ragged import covered, offsets_of
from .weights import NativeWeights, padded_bounds

_ACTIVATIONS = {
    None: activations.IDENTITY,
    "relu": activations.RELU,
    "gelu": activations.GELU,
    "gelu_tanh": activations.GELU_TANH,
    "silu": activations.SILU,
}


class NativeOps:
    """`Ops` that compute one batch eagerly. Matrices are padded with zeros to a multiple of 64 columns."""

    def __init__(self, weights: NativeWeights, variant: Variant, batch: PackedBatch, maximum: bool = False) -> None:
        self._weights, self._variant, self._batch, self._maximum = weights, variant, batch, maximum
        self._starts, self._stops = batch.starts, batch.stops
        self._length_bound = 1 << int(np.diff(batch.offsets).max() - 1).bit_length()
        """A power of two that no input is longer than. Rounding up lets batches share their rotary and bias tables."""
        self.pooled: dict[str, Floats] = {}
        """The result of each tap that has been emitted, by its name."""

    def embed(self, embeddings: Embeddings, positioned: bool) -> Floats:
        x = self._weights.word_embeddings(self._batch.ids)
        if embeddings.segments:
            x += self._weights.floats(embeddings.segments).take(self._batch.segments, axis=0, mode="clip")
        if embeddings.positions and positioned:
            x += self._weights.floats(embeddings.positions)[self._batch.positions]
        return x

    def linear(
        self, x: Floats, w: Linear, activation: Activation | None = None, residual: Floats | None = None
    ) -> Floats:
        return self._multiply(self._weights.names[w], x, _ACTIVATIONS[activation], residual)

    def linears(self, x: Floats, product: Sequence[Linear]) -> Sequence[Floats]:
        return np.split(self.linear(x, product[0]), padded_bounds(product)[1:-1], axis=1)

    def _multiply(self, name: str, x: Floats, activation: int, residual: Floats | None) -> Floats:
        out = aligned((len(x), padded_bounds(self._weights.network.products[name])[-1]), np.float32)
        if packed := self._weights.packed.get(name):
            multiply(self._variant, x, packed.operands, packed.bias, out, activation, residual, packed.affine)
        else:
            for weight, bias, left in self._weights.in_float32(name):
                multiply_floats(self._variant.tile, x, weight, bias, out, left, activation, residual)
        return out

    def add(self, x: Floats, y: Floats) -> Floats:
        return np.asarray(np.add(x, y, out=aligned(x.shape, np.float32)))

    def scale(self, x: Floats, factors: Floats) -> Floats:
        padded = np.pad(factors, (0, x.shape[1] - len(factors)))
        return np.asarray(np.multiply(x, padded, out=aligned(x.shape, np.float32)))

    def norm(self, x: Floats, w: Norm) -> Floats:
        out, weight = aligned(x.shape, np.float32), self._weights.floats(w.weight)
        bias = self._weights.floats(w.bias) if w.bias else np.zeros_like(weight)
        normalise(x, weight, bias, w.weight.shape[0], w.epsilon, out, w.centred)
        return out

    def gate(self, gates: Floats, x: Floats, activation: Activation) -> Floats:
        out = aligned(x.shape, np.float32)
        activations.gate(gates, x, _ACTIVATIONS[activation], out)
        return out

    def norm_heads(self, x: Floats, w: Norm, heads: int) -> Floats:
        normalise_heads(x, self._weights.floats(w.weight)[: w.weight.shape[0]], heads, w.epsilon)
        return x

    def rotate(self, x: Floats, rotary: Rotary, heads: int, head_width: int) -> Floats:
        rotate(x, self._batch.positions, _cos_sin(rotary, self._length_bound), heads, head_width)
        return x

    def attention(self, query: Floats, key: Floats, value: Floats, attention: SelfAttention) -> Floats:
        return self._attend(query, key, value, attention)

    def _attend(
        self, query: Floats, key: Floats, value: Floats, attention: SelfAttention, wanted: Ints | None = None
    ) -> Floats:
        out = aligned(query.shape, np.float32)
        group = attention.heads // attention.key_heads
        before, after = attention.reach(self._length_bound)
        heads = Heads(attention.heads, group, attention.head_width, attention.scale, before, after)
        bias = _bias(attention, self._length_bound) if attention.relative_bias else None
        attend(query, key, value, self._batch.offsets, heads, bias, out, wanted)
        return out

    def prune(self, *matrices: Floats) -> tuple[Floats, ...]:
        kept = covered(self._starts, self._stops, len(self._batch.ids))
        new_index = offsets_of(kept)
        self._starts, self._stops = new_index[self._starts], new_index[self._stops]
        return tuple(x[kept] for x in matrices)

    def tap(self, name: str, x: Floats, width: int) -> None:
        pooled = pool(x, self._starts, self._stops, maximum=self._maximum)
        self.pooled[name] = np.ascontiguousarray(pooled[:, :width])

    def score(self, name: str, logits: Iterable[Floats], head: Head) -> None:
        targets, classes = cast(Ints, self._batch.targets), cast(Floats, head.classes)
        target_logits = np.zeros(len(targets))
        log_sums = []
        first = 0
        for values, w in zip(logits, head.slices, strict=True):
            here = (first <= targets) & (targets < first + w.outputs)
            target_logits[here] = values[self._starts[here], targets[here] - first]
            log_sums.append(log_sum_exp(values, classes[:, first : first + w.outputs]))
            first += w.outputs
        everything, *by_class = np.logaddexp.reduce(log_sums)[self._starts].T
        bits = [(everything - logit) / np.log(2) for logit in (target_logits, *by_class)]
        self.pooled[name] = np.stack(bits, 1, dtype=np.float32)


@lru_cache(maxsize=16)
def _cos_sin(rotary: Rotary, length: int) -> Floats:
    return rotary.cos_sin(np.arange(length))


@lru_cache(maxsize=16)
def _bias(attention: SelfAttention, length: int) -> Floats:
    return attention.bias(np.arange(-length, length + 1))


def without_shared_prefixes(batch: PackedBatch) -> tuple[PackedBatch, Ints, Ints]:
    """For scoring with a causal model, keep one token for each distinct prefix among the batch's inputs.

    Returns that batch, the token that each of its rows stands for, and the row of each token. Its offsets are still
    those of the whole inputs, which only attention sees.
    """
    kept, rows = np.unique(_first_with_same_prefix(batch), return_inverse=True)
    return replace(tokens_of(batch, kept), starts=rows[batch.starts], stops=rows[batch.starts] + 1), kept, rows


def tokens_of(batch: PackedBatch, tokens: Ints) -> PackedBatch:
    """Return the batch with only these tokens' ids, positions and segments. Its other fields stay as they are."""
    return replace(batch, ids=batch.ids[tokens], positions=batch.positions[tokens], segments=batch.segments[tokens])


def _first_with_same_prefix(batch: PackedBatch) -> Ints:
    """For each token, return the first token in the batch whose input is identical up to and including it."""
    firsts = np.arange(len(batch.ids))
    # Step along all inputs at once. An input drops out when it ends, or when no other shares its prefix.
    tokens, ends = batch.offsets[:-1], batch.offsets[1:]
    prefixes = np.zeros(len(ends), np.int64)
    while len(tokens) > 1:
        keys = prefixes << 34 | batch.segments[tokens] << 32 | batch.ids[tokens]
        _, leaders, groups, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        firsts[tokens] = tokens[leaders[groups]]
        shared = (sizes[groups] > 1) & (tokens + 1 < ends)
        tokens, ends, prefixes = tokens[shared] + 1, ends[shared], groups[shared]
    return firsts
