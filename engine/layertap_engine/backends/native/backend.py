"""The native back end: int16 matrix products and float32 for the rest, all in Numba.

Nothing here mixes one input's tokens with another's, and integer sums are exact. So an input's vectors are the same,
bit for bit, in any batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from layertap_engine.backends.protocol import Abilities, batch_tokens_for
from layertap_engine.config.taps import Tap
from layertap_engine.models.forward import Forward
from layertap_engine.models.network import Activation, Embeddings, Linear, Norm
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels import activations
from layertap_kernels.arrays import Floats
from layertap_kernels.attention import attend
from layertap_kernels.buffers import aligned
from layertap_kernels.norm import normalise
from layertap_kernels.operands import Operands, pack_tokens
from layertap_kernels.pooling import pool
from layertap_kernels.product import multiply
from layertap_kernels.ragged import covered, offsets_of
from layertap_kernels.tiles import Variant, best_variant
from .weights import NativeWeights

NATIVE = Abilities(
    "network", gpu=False, exact=False, lacks=lambda: None if best_variant() else "an x86 processor with AVX2"
)

_ACTIVATIONS = {
    None: activations.IDENTITY,
    "relu": activations.RELU,
    "gelu": activations.GELU,
    "gelu_tanh": activations.GELU_TANH,
}


class NativeBackend:
    name = "native"

    def __init__(self, weights: NativeWeights, taps: Sequence[Tap], *, maximum: bool) -> None:
        self._network, self._weights = weights.network, weights
        self._taps, self._variant, self._maximum = taps, cast(Variant, best_variant()), maximum
        self.batch_tokens = batch_tokens_for(weights.network)

    def run(self, batch: PackedBatch) -> list[Floats]:
        ops = _NativeOps(self._weights, self._network.width, self._variant, batch, self._maximum)
        Forward(ops, self._network, self._taps).run()
        return [ops.pooled[tap.name] for tap in self._taps]


@dataclass
class _Matrix:
    """One row for each token, padded with zeros to a multiple of 64 columns."""

    values: Floats
    operands: list[Operands] | None = None
    """Kept, because queries, keys and values all multiply the same matrix."""


class _NativeOps:
    """`Ops` that compute at once, on one batch."""

    def __init__(self, weights: NativeWeights, width: int, variant: Variant, batch: PackedBatch, maximum: bool) -> None:
        self._weights, self._width, self._variant, self._batch, self._maximum = weights, width, variant, batch, maximum
        self._starts, self._stops = batch.starts, batch.stops
        self.pooled: dict[str, Floats] = {}

    def embed(self, embeddings: Embeddings) -> _Matrix:
        x = self._weights.floats(embeddings.words)[self._batch.ids]
        if embeddings.segments:
            x += self._weights.floats(embeddings.segments).take(self._batch.segments, axis=0, mode="clip")
        if embeddings.positioned:
            x += self._weights.floats(embeddings.positions)[self._batch.positions]
        return _Matrix(x)

    def linear(
        self, x: _Matrix, w: Linear, activation: Activation | None = None, residual: _Matrix | None = None
    ) -> _Matrix:
        x.operands = x.operands or pack_tokens(x.values)
        matrix, bias = self._weights.matrix(w), self._weights.floats(w.bias)
        out = aligned((len(x.values), len(bias)), np.float32)
        addend = None if residual is None else residual.values
        multiply(self._variant, x.operands, matrix, bias, out, _ACTIVATIONS[activation], addend)
        return _Matrix(out)

    def add(self, x: _Matrix, y: _Matrix) -> _Matrix:
        return _Matrix(np.add(x.values, y.values, out=aligned(x.values.shape, np.float32)))

    def scale(self, x: _Matrix, factors: Floats) -> _Matrix:
        padded = np.pad(factors, (0, x.values.shape[1] - len(factors)))
        return _Matrix(np.multiply(x.values, padded, out=aligned(x.values.shape, np.float32)))

    def norm(self, x: _Matrix, w: Norm) -> _Matrix:
        out = aligned(x.values.shape, np.float32)
        weight, bias = self._weights.floats(w.weight), self._weights.floats(w.bias)
        normalise(x.values, weight, bias, w.weight.shape[0], w.epsilon, out)
        return _Matrix(out)

    def attention(self, query: _Matrix, key: _Matrix, value: _Matrix, heads: int, causal: bool) -> _Matrix:
        out = aligned(query.values.shape, np.float32)
        attend(query.values, key.values, value.values, self._batch.offsets, heads, self._width // heads, causal, out)
        return _Matrix(out)

    def prune(self, *matrices: _Matrix) -> tuple[_Matrix, ...]:
        kept = covered(self._starts, self._stops, len(self._batch.ids))
        before = offsets_of(kept)
        self._starts, self._stops = before[self._starts], before[self._stops]
        return tuple(_Matrix(x.values[kept]) for x in matrices)

    def tap(self, name: str, x: _Matrix, width: int) -> None:
        pooled = pool(x.values, self._starts, self._stops, maximum=self._maximum)
        self.pooled[name] = np.ascontiguousarray(pooled[:, :width])
