"""The forward pass on the native kernels."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import cast

import numpy as np

from layertap_engine.config.taps import Tap
from layertap_engine.models.attention import Rotary, SelfAttention
from layertap_engine.models.forward import Forward
from layertap_engine.models.network import Activation, Embeddings, Head
from layertap_engine.models.weights import Linear, Norm
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels import activations
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.attention import Heads, attend
from layertap_kernels.buffers import aligned
from layertap_kernels.heads import normalise_heads, rotate
from layertap_kernels.logits import log_sums
from layertap_kernels.norm import normalise
from layertap_kernels.pooling import pool
from layertap_kernels.product import Variant, multiply
from layertap_kernels.quantise import GROUP
from layertap_kernels.ragged import covered, offsets_of
from .weights import NativeWeights

_ACTIVATIONS = {
    None: activations.IDENTITY,
    "relu": activations.RELU,
    "gelu": activations.GELU,
    "gelu_tanh": activations.GELU_TANH,
    "silu": activations.SILU,
}


class NativeOps:
    """`Ops` that compute at once, on one batch. Matrices are padded with zeros to a multiple of 64 columns."""

    def __init__(self, weights: NativeWeights, variant: Variant, batch: PackedBatch, maximum: bool = False) -> None:
        self._weights, self._variant, self._batch, self._maximum = weights, variant, batch, maximum
        self._starts, self._stops = batch.starts, batch.stops
        self._span = 1 << int(batch.positions.max()).bit_length()
        """No input is longer. Rounding it up lets batches share their tables."""
        self.pooled: dict[str, Floats] = {}

    def run(self, taps: Sequence[Tap]) -> list[Floats]:
        Forward(self, self._weights.network, taps).run()
        return [self.pooled[tap.name] for tap in taps]

    def embed(self, embeddings: Embeddings, positioned: bool) -> Floats:
        x = self._weights.floats(embeddings.words)[self._batch.ids]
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
        bounds = offsets_of([w.outputs + -w.outputs % GROUP for w in product])
        return np.split(self.linear(x, product[0]), bounds[1:-1], axis=1)

    def _multiply(self, name: str, x: Floats, activation: int, residual: Floats | None) -> Floats:
        operands, bias, affine = self._weights.product(name)
        out = aligned((len(x), len(bias)), np.float32)
        multiply(self._variant, x, operands, bias, out, activation, residual, affine)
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
        activations.gate(gates, x, _ACTIVATIONS[activation], out := aligned(x.shape, np.float32))
        return out

    def norm_heads(self, x: Floats, w: Norm, heads: int) -> Floats:
        normalise_heads(x, self._weights.floats(w.weight)[: w.weight.shape[0]], heads, w.epsilon)
        return x

    def rotate(self, x: Floats, rotary: Rotary, heads: int, head_width: int) -> Floats:
        rotate(x, self._batch.positions, _turns(rotary, self._span), heads, head_width)
        return x

    def attention(self, query: Floats, key: Floats, value: Floats, attention: SelfAttention) -> Floats:
        out, span, group = aligned(query.shape, np.float32), self._span, attention.heads // attention.key_heads
        heads = Heads(attention.heads, group, attention.head_width, attention.scale, *attention.reach(span))
        bias = _bias(attention, span) if attention.relative_bias else None
        attend(query, key, value, self._batch.offsets, heads, bias, out)
        return out

    def prune(self, *matrices: Floats) -> tuple[Floats, ...]:
        kept = covered(self._starts, self._stops, len(self._batch.ids))
        before = offsets_of(kept)
        self._starts, self._stops = before[self._starts], before[self._stops]
        return tuple(x[kept] for x in matrices)

    def tap(self, name: str, x: Floats, width: int) -> None:
        pooled = pool(x, self._starts, self._stops, maximum=self._maximum)
        self.pooled[name] = np.ascontiguousarray(pooled[:, :width])

    def score(self, name: str, logits: Iterable[Floats], head: Head) -> None:
        targets, first = cast(Ints, self._batch.targets), 0
        chosen, sums = np.zeros(len(targets)), []
        for values, w in zip(logits, head.slices, strict=True):
            here = (first <= targets) & (targets < first + w.outputs)
            chosen[here] = values[self._starts[here], targets[here] - first]
            sums.append(log_sums(values, cast(Floats, head.classes)[:, first : first + w.outputs]))
            first += w.outputs
        everything, *classes = np.logaddexp.reduce(sums)[self._starts].T
        self.pooled[name] = np.stack(
            [(everything - own) / np.log(2) for own in (chosen, *classes)], 1, dtype=np.float32
        )


@lru_cache(maxsize=16)
def _turns(rotary: Rotary, length: int) -> Floats:
    return rotary.turns(np.arange(length))


@lru_cache(maxsize=16)
def _bias(attention: SelfAttention, length: int) -> Floats:
    return attention.bias(np.arange(-length, length + 1))
