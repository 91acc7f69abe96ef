"""The operations of the forward pass, which the native back end records as programs of its kernels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layertap_engine.models.network import (
    Activation,
    Edit,
    Embeddings,
    Head,
    Linear,
    Norm,
    Rotary,
    SelfAttention,
    Tensor,
)
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels import activations
from layertap_kernels.arrays import Floats, Ints, pad_columns
from layertap_kernels.attention import Heads, attend, rotate
from layertap_kernels.float_product import multiply_floats
from layertap_kernels.norm import normalise, normalise_heads
from layertap_kernels.product import Variant, multiply
from layertap_kernels.program import Placeholder, Program, Rows
from layertap_kernels.quantise import GROUP
from layertap_kernels.rows import copy_rows, edit_rows, embed, scale_and_add, scale_rows
from layertap_kernels.team import Run
from .outputs import Outputs
from .weights import NativeWeights, padded_bounds, padded_width

Matrix = Placeholder
Report = Callable[[int], None]
"""Is told how many weights have been multiplied since its last call."""

_ACTIVATIONS = {
    None: activations.IDENTITY,
    "relu": activations.RELU,
    "gelu": activations.GELU,
    "gelu_tanh": activations.GELU_TANH,
    "silu": activations.SILU,
}
_ALL = slice(None)


@dataclass
class Section:
    """A program that runs some of the forward pass."""

    program: Program = field(default_factory=Program)
    mapped: list[Tensor] = field(default_factory=list)
    """The tensors that it reads from the checkpoint itself."""
    weights: int = 0


def execute(sections: Sequence[Section], run: Run, report: Report | None = None, *, release: bool = False) -> None:
    """Run the sections. With `release`, the checkpoint's pages are given back after each, however small it is."""
    for section in sections:
        # Reading a tensor checks that its file is unchanged. Dropping the view gives a large checkpoint's pages back.
        views = [tensor.read() for tensor in section.mapped]
        run.execute(section.program)
        del views
        for tensor in section.mapped if release else ():
            tensor.release()
        if report:
            report(section.weights)


class Inputs:
    """Placeholders for the tokens of a batch."""

    def __init__(self, embeddings: Embeddings) -> None:
        self.rows, self._embeddings = Rows(), embeddings
        self.ids, self.positions, self.segments = (self.rows.given(np.int64) for _ in range(3))
        self.factors = self.rows.given(np.float32)
        self.offsets = Rows().given(np.int64)

    def bind(self, run: Run, batch: PackedBatch, tokens: Ints | slice = _ALL, offsets: Ints | None = None) -> None:
        """Feed only these `tokens`. Attention sees the `offsets`, which by default are those of the whole inputs."""
        run.bind(self.ids, batch.ids[tokens])
        run.bind(self.positions, batch.positions[tokens])
        run.bind(self.segments, batch.segments[tokens])
        run.bind(self.offsets, batch.offsets if offsets is None else offsets)
        if self._embeddings.is_scaled:
            run.bind(self.factors, self._embeddings.factors(batch.ids, batch.offsets)[tokens])


def length_bound(batch: PackedBatch) -> int:
    """Return a length that no input passes. It is rounded up, so that few recordings serve all batches."""
    return max(512, 1 << int((batch.offsets[1:] - batch.offsets[:-1]).max() - 1).bit_length())


class NativeOps:
    """`Ops` that record steps, for inputs of up to `longest` tokens. Matrices are padded to multiples of 64 columns."""

    section_weights = 150_000_000
    """A larger model returns to Python after every so many weights, to report progress and to give pages back."""

    def __init__(self, weights: NativeWeights, variant: Variant, longest: int, outputs: Outputs) -> None:
        self.inputs, self.outputs = Inputs(weights.network.embeddings), outputs
        self._weights, self._variant, self._longest = weights, variant, longest
        self._sections = [Section()]

    @property
    def _program(self) -> Program:
        return self._sections[-1].program

    def take_sections(self) -> list[Section]:
        """Return what has been recorded since the last call."""
        sections, self._sections = self._sections, [Section()]
        return sections

    def embed(self, embeddings: Embeddings, positioned: bool) -> Matrix:
        out = self.inputs.rows.buffer(padded_width(embeddings.words.shape[1]))
        embed(self._program, self._read(embeddings.words), self.inputs.ids, out, added=False)
        if embeddings.is_scaled:
            scale_rows(self._program, out, self.inputs.factors)
        if embeddings.segments:
            embed(self._program, self._read(embeddings.segments), self.inputs.segments, out, added=True, clip=True)
        if embeddings.positions and positioned:
            embed(self._program, self._read(embeddings.positions), self.inputs.positions, out, added=True)
        return out

    def _read(self, tensor: Tensor) -> NDArray[Any]:
        if tensor.is_mapped:
            self._sections[-1].mapped.append(tensor)
        return self._weights.matrix(tensor)

    def linear(
        self, x: Matrix, w: Linear, activation: Activation | None = None, residual: Matrix | None = None
    ) -> Matrix:
        if self._sections[-1].weights >= self.section_weights:
            self._sections.append(Section())
        name = self._weights.names[w]
        linears, kind = self._weights.network.products[name], _ACTIVATIONS[activation]
        bounds = padded_bounds(linears)
        out = _rows_of(x).buffer(bounds[-1])
        if packed := self._weights.packed.get(name):
            multiply(self._program, self._variant, x, packed.operands, packed.bias, out, kind, residual, packed.affine)
        else:
            for one, (left, right) in zip(linears, pairwise(bounds), strict=True):
                bias = self._weights.floats(one.bias) if one.bias else np.zeros(right - left, np.float32)
                weight = self._read(one.uncentred or one.weight)
                multiply_floats(self._program, self._variant.tile, x, weight, bias, out, left, kind, residual)
        self._sections[-1].weights += sum(one.weight.size for one in linears)
        return out

    def linears(self, x: Matrix, product: Sequence[Linear]) -> Sequence[Matrix]:
        out = self.linear(x, product[0])
        return [out.columns(left, right) for left, right in pairwise(padded_bounds(product))]

    def add(self, x: Matrix, y: Matrix) -> Matrix:
        scale_and_add(self._program, x, np.ones(x.shape[1], np.float32), y, out := _like(x))
        return out

    def scale(self, x: Matrix, factors: Floats) -> Matrix:
        scale_and_add(self._program, x, np.pad(factors, (0, x.shape[1] - len(factors))), None, out := _like(x))
        return out

    def cap(self, x: Matrix, limit: float) -> Matrix:
        activations.cap(self._program, x, limit)
        return x

    def edit(self, x: Matrix, edit: Edit) -> Matrix:
        edit_rows(self._program, x, pad_columns(edit.removed, GROUP), pad_columns(edit.added, GROUP), out := _like(x))
        return out

    def norm(self, x: Matrix, w: Norm) -> Matrix:
        weight = self._weights.floats(w.weight)
        bias = self._weights.floats(w.bias) if w.bias else np.zeros_like(weight)
        normalise(self._program, x, weight, bias, w.weight.shape[0], w.epsilon, out := _like(x), w.centred)
        return out

    def gate(self, gates: Matrix, x: Matrix, activation: Activation) -> Matrix:
        activations.gate(self._program, gates, x, _ACTIVATIONS[activation], out := _like(x))
        return out

    def norm_heads(self, x: Matrix, w: Norm, heads: int) -> Matrix:
        normalise_heads(self._program, x, self._weights.floats(w.weight)[: w.weight.shape[0]], heads, w.epsilon)
        return x

    def rotate(self, x: Matrix, rotary: Rotary, heads: int, head_width: int) -> Matrix:
        rotate(self._program, x, self.inputs.positions, _cos_sin(rotary, self._longest), heads, head_width)
        return x

    def attention(self, query: Matrix, key: Matrix, value: Matrix, attention: SelfAttention) -> Matrix:
        return self._attend(query, key, value, attention)

    def _attend(
        self, query: Matrix, key: Matrix, value: Matrix, attention: SelfAttention, wanted: Placeholder | None = None
    ) -> Matrix:
        """Attend for all the queries, or for those that `wanted` marks."""
        out = _like(query)
        longest, group = self._longest, attention.heads // attention.key_heads
        reach, cap = attention.reach(longest), float(attention.cap or 0)
        heads = Heads(attention.heads, group, attention.head_width, attention.scale, *reach, cap)
        bias = _bias(attention, longest) if attention.relative_bias else None
        attend(self._program, query, key, value, self.inputs.offsets, longest, heads, bias, out, wanted)
        return out

    def _take(self, x: Matrix, rows: Placeholder | None = None) -> Matrix:
        """Return x[rows], or a copy of all of `x`."""
        copy_rows(self._program, x, out := _rows_of(rows or x).buffer(x.shape[1]), sources=rows)
        return out

    def prune(self, *matrices: Matrix) -> tuple[Matrix, ...]:
        kept = self.outputs.prune()
        return tuple(self._take(x, kept) for x in matrices)

    def tap(self, name: str, x: Matrix, width: int) -> None:
        self.outputs.tap(self._program, name, x, width)

    def score(self, name: str, logits: Iterable[Matrix], head: Head) -> None:
        for place, values in enumerate(logits):
            self.outputs.score(self._program, name, values, head, place)


def _rows_of(x: Placeholder) -> Rows:
    rows: Rows = x.shape[0]
    return rows


def _like(x: Matrix) -> Matrix:
    return _rows_of(x).buffer(x.shape[1])


@lru_cache(maxsize=16)
def _cos_sin(rotary: Rotary, length: int) -> Floats:
    return rotary.cos_sin(np.arange(length))


@lru_cache(maxsize=16)
def _bias(attention: SelfAttention, length: int) -> Floats:
    return attention.bias(np.arange(-length, length + 1))
