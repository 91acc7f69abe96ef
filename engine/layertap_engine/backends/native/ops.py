"""The forward pass on the native kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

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


@dataclass
class Matrix:
    """One row for each token, padded with zeros to a multiple of 64 columns."""

    values: Floats
    product: Floats | None = None
    """Queries, keys and values come from one product, which the first of them computes."""


class NativeOps:
    """`Ops` that compute at once, on one batch."""

    def __init__(self, weights: NativeWeights, variant: Variant, batch: PackedBatch, maximum: bool = False) -> None:
        self._weights, self._variant, self._batch, self._maximum = weights, variant, batch, maximum
        self._starts, self._stops = batch.starts, batch.stops
        self.pooled: dict[str, Floats] = {}

    def run(self, taps: Sequence[Tap]) -> list[Floats]:
        Forward(self, self._weights.network, taps).run()
        return [self.pooled[tap.name] for tap in taps]

    def embed(self, embeddings: Embeddings) -> Matrix:
        x = self._weights.floats(embeddings.words)[self._batch.ids]
        if embeddings.segments:
            x += self._weights.floats(embeddings.segments).take(self._batch.segments, axis=0, mode="clip")
        if embeddings.positioned:
            x += self._weights.floats(embeddings.positions)[self._batch.positions]
        return Matrix(x)

    def linear(
        self, x: Matrix, w: Linear, activation: Activation | None = None, residual: Matrix | None = None
    ) -> Matrix:
        name, place = self._weights.places[w]
        if not place:
            addend = None if residual is None else residual.values
            x.product = self._multiply(name, x.values, _ACTIVATIONS[activation], addend)
        width = w.weight.shape[0] + -w.weight.shape[0] % GROUP
        return Matrix(cast(Floats, x.product)[:, place * width : (place + 1) * width])

    def _multiply(self, name: str, x: Floats, activation: int, residual: Floats | None) -> Floats:
        operands, bias, affine = self._weights.product(name)
        out = aligned((len(x), len(bias)), np.float32)
        multiply(self._variant, x, operands, bias, out, activation, residual, affine)
        return out

    def add(self, x: Matrix, y: Matrix) -> Matrix:
        return Matrix(np.add(x.values, y.values, out=aligned(x.values.shape, np.float32)))

    def scale(self, x: Matrix, factors: Floats) -> Matrix:
        padded = np.pad(factors, (0, x.values.shape[1] - len(factors)))
        return Matrix(np.multiply(x.values, padded, out=aligned(x.values.shape, np.float32)))

    def norm(self, x: Matrix, w: Norm) -> Matrix:
        out = aligned(x.values.shape, np.float32)
        weight, bias = self._weights.floats(w.weight), self._weights.floats(w.bias)
        normalise(x.values, weight, bias, w.weight.shape[0], w.epsilon, out)
        return Matrix(out)

    def attention(self, query: Matrix, key: Matrix, value: Matrix, heads: int, causal: bool) -> Matrix:
        out = aligned(query.values.shape, np.float32)
        attend(
            query.values,
            key.values,
            value.values,
            self._batch.offsets,
            heads,
            self._weights.network.width // heads,
            causal,
            out,
        )
        return Matrix(out)

    def prune(self, *matrices: Matrix) -> tuple[Matrix, ...]:
        kept = covered(self._starts, self._stops, len(self._batch.ids))
        before = offsets_of(kept)
        self._starts, self._stops = before[self._starts], before[self._stops]
        return tuple(Matrix(x.values[kept]) for x in matrices)

    def tap(self, name: str, x: Matrix, width: int) -> None:
        pooled = pool(x.values, self._starts, self._stops, maximum=self._maximum)
        self.pooled[name] = np.ascontiguousarray(pooled[:, :width])
