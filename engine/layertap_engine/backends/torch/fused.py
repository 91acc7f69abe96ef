"""`TorchOps` that use Triton kernels for the steps between the matrix products. Importing this needs Triton."""

from functools import cached_property
from typing import Any

import torch
from triton import next_power_of_2

from layertap_engine.models.network import Norm, Rotary, SelfAttention
from .ops import Matrix, TorchOps
from .triton_kernels import add_and_normalise, attend, pool_and_measure, rotate

_SHORT_INPUT = 64
"""Up to this mean length, FlashAttention's tiles are mostly padding, so our own kernel is used."""
_TILE, _POOLING_PROGRAMS = 32, 512


class _LazySum(Matrix):
    """The sum of two matrices, which is not computed until it is read. A norm computes it as part of its own kernel."""

    def __init__(self, x: Any, addend: Any) -> None:
        self.x, self.addend, self.narrow = x, addend, None

    @cached_property
    def values(self) -> Any:
        return self.x.float() + self.addend


class FusedOps(TorchOps):
    def add(self, x: Matrix, y: Matrix) -> Matrix:
        return _LazySum(y.values, x.values)

    def norm(self, x: Matrix, w: Norm) -> Matrix:
        total = None
        if isinstance(x, _LazySum) and "values" not in vars(x):  # the sum has not been computed yet
            terms = x.x, x.addend
            if self._weights.network.pre_norm:  # the residual stream continues from the sum, so keep it
                total = x.values = torch.empty_like(x.x, dtype=torch.float32)
        else:
            terms = x.values, None
        out = torch.empty_like(terms[0], dtype=torch.float32)
        narrow = None if self._weights.dtype == out.dtype else torch.empty_like(out, dtype=self._weights.dtype)
        tokens, width = out.shape
        tables = self._tables[w.weight], w.bias and self._tables[w.bias]
        add_and_normalise[tokens,](
            *terms, *tables, w.epsilon, total, out, narrow, width, next_power_of_2(width), w.centred
        )
        return Matrix(out, narrow)

    def rotate(self, x: Matrix, rotary: Rotary, heads: int, head_width: int) -> Matrix:
        values, half = x.values, len(rotary.frequencies)
        shape = heads, head_width, half, next_power_of_2(heads), next_power_of_2(half)
        rotate[len(values),](
            values, values.stride(0), self._indices["positions"], self._cos_sin(rotary), self._length_bound, *shape
        )
        return x

    def attention(self, query: Matrix, key: Matrix, value: Matrix, attention: SelfAttention) -> Matrix:
        offsets, bound = self._indices["offsets"], self._length_bound
        matrices = [x.values for x in (query, key, value)]
        inputs, tokens = len(offsets) - 1, len(query.values)
        heads, width = attention.heads, attention.head_width
        short = tokens <= _SHORT_INPUT * inputs and self._batch.longest <= 8 * _SHORT_INPUT
        if "to_grid" in self._indices or not (short or attention.relative_bias):  # FlashAttention takes no bias
            return super().attention(query, key, value, attention)
        out = query.values.new_empty(tokens, attention.width)
        strides = (x.stride(0) for x in matrices)
        bias = self._bias(attention) if attention.relative_bias else None
        scoring = bias, bound, *attention.reach(bound), attention.scale
        shape = heads, heads // attention.key_heads, width, max(16, next_power_of_2(width)), _TILE
        attend[inputs * heads,](*matrices, *strides, out, offsets, *scoring, *shape, num_warps=2)
        return Matrix(out)

    def tap(self, name: str, x: Matrix, width: int) -> None:
        members, bags, columns = self._indices["members"], self._indices["bags"], next_power_of_2(width)
        outputs = [*self._outputs[name], None][:4]  # sums, norms, partials, and vectors or None
        shape = width, columns, max(1, 4096 // columns), self._options.pool == "max"
        pool_and_measure[self._pooling_programs(),](
            x.values, members, bags, self._batch.whole, len(bags) - 1, *outputs, *shape, num_warps=8
        )

    def _pooling_programs(self) -> int:
        return min(_POOLING_PROGRAMS, -(-len(self._indices["bags"]) // 16))
