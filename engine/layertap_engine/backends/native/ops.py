"""The forward pass on the native kernels."""

from collections.abc import Sequence

import numpy as np

from layertap_engine.config.taps import Tap
from layertap_engine.models.forward import Forward
from layertap_engine.models.network import Activation, Embeddings, Linear, Norm
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels import activations
from layertap_kernels.arrays import Floats
from layertap_kernels.attention import attend
from layertap_kernels.buffers import aligned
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
}


class NativeOps:
    """`Ops` that compute at once, on one batch. Matrices are padded with zeros to a multiple of 64 columns."""

    def __init__(self, weights: NativeWeights, variant: Variant, batch: PackedBatch, maximum: bool = False) -> None:
        self._weights, self._variant, self._batch, self._maximum = weights, variant, batch, maximum
        self._starts, self._stops = batch.starts, batch.stops
        self.pooled: dict[str, Floats] = {}

    def run(self, taps: Sequence[Tap]) -> list[Floats]:
        Forward(self, self._weights.network, taps).run()
        return [self.pooled[tap.name] for tap in taps]

    def embed(self, embeddings: Embeddings) -> Floats:
        x = self._weights.floats(embeddings.words)[self._batch.ids]
        if embeddings.segments:
            x += self._weights.floats(embeddings.segments).take(self._batch.segments, axis=0, mode="clip")
        if embeddings.positioned:
            x += self._weights.floats(embeddings.positions)[self._batch.positions]
        return x

    def linear(
        self, x: Floats, w: Linear, activation: Activation | None = None, residual: Floats | None = None
    ) -> Floats:
        return self._multiply(self._weights.names[w], x, _ACTIVATIONS[activation], residual)

    def linears(self, x: Floats, product: Sequence[Linear]) -> Sequence[Floats]:
        bounds = offsets_of([w.weight.shape[0] + -w.weight.shape[0] % GROUP for w in product])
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
        out = aligned(x.shape, np.float32)
        weight, bias = self._weights.floats(w.weight), self._weights.floats(w.bias)
        normalise(x, weight, bias, w.weight.shape[0], w.epsilon, out)
        return out

    def attention(self, query: Floats, key: Floats, value: Floats, heads: int, causal: bool) -> Floats:
        out = aligned(query.shape, np.float32)
        attend(query, key, value, self._batch.offsets, heads, self._weights.network.width // heads, causal, out)
        return out

    def prune(self, *matrices: Floats) -> tuple[Floats, ...]:
        kept = covered(self._starts, self._stops, len(self._batch.ids))
        before = offsets_of(kept)
        self._starts, self._stops = before[self._starts], before[self._stops]
        return tuple(x[kept] for x in matrices)

    def tap(self, name: str, x: Floats, width: int) -> None:
        pooled = pool(x, self._starts, self._stops, maximum=self._maximum)
        self.pooled[name] = np.ascontiguousarray(pooled[:, :width])
