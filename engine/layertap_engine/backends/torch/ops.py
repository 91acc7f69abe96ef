"""The forward pass on torch tensors, on any device. Importing this needs torch.

Products and attention take the weights' type, which may be float16. The residual stream and its norms stay float32.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import varlen

from layertap_engine.backends.device import grid_of
from layertap_engine.config.options import Options
from layertap_engine.config.taps import by_width
from layertap_engine.models.attention import Rotary, SelfAttention
from layertap_engine.models.forward import Forward
from layertap_engine.models.network import Activation, Embeddings, Head
from layertap_engine.models.weights import Linear, Norm
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.ragged import offsets_of, ranges
from .weights import TorchWeights

_ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}
_BLOCK = 512
"""Under a window or a bias, so many queries attend at once."""


def indices_of(batch: PackedBatch, whole: Ints, pieces: Ints, *, packed: bool) -> dict[str, Ints]:
    """All that `TorchOps` needs to know of a batch. Worked out here, so that the host never waits for the device."""
    spans = np.append(whole, pieces)
    starts, lengths = batch.starts[spans], (batch.stops - batch.starts)[spans]
    indices = {"ids": batch.ids, "positions": batch.positions, "segments": batch.segments, "offsets": batch.offsets}
    indices |= {"members": ranges(starts, lengths), "bags": offsets_of(lengths)}
    if batch.targets is not None:
        indices["targets"] = batch.targets[spans]
    if not packed:
        tokens, filled = grid_of(batch.offsets)
        indices |= {"to_grid": tokens.ravel(), "from_grid": np.flatnonzero(filled)}
    return {name: values.astype(np.int32) for name, values in indices.items()}


@dataclass(frozen=True)
class DeviceBatch:
    indices: Mapping[str, Any]
    """From `indices_of`."""
    longest: int
    whole: int
    """How many of the spans are whole rows. They come first."""


class Matrix:
    def __init__(self, values: Any, narrow: Any = None) -> None:
        self.values, self.narrow = values, narrow
        """The same values in the products' type, if they are at hand."""


class TorchOps:
    """`Ops` that compute at once, on one batch. Attention is packed, unless the batch has a grid."""

    def __init__(self, weights: TorchWeights, batch: DeviceBatch, options: Options) -> None:
        self._weights, self._batch, self._options = weights, batch, options
        self._tables, self._indices = weights.tables, batch.indices
        self._span = 1 << (batch.longest - 1).bit_length()
        """No input is longer. Rounding it up lets batches share their tables."""
        self._outputs: dict[str, list[Any]] = {}

    def run(self) -> list[Any]:
        """The fields of the `Results` of each width, end to end."""
        network, options, whole = self._weights.network, self._options, self._batch.whole
        empty, stacks = partial(torch.empty, device=self._indices["ids"].device), []
        for alike in by_width(options.taps):
            width, pieces = network.width_at(alike[0].site), len(self._indices["bags"]) - 1 - whole
            shapes = [(self._partial_sums(), 5, width), (whole,), (pieces, width)]
            fields = [empty(len(alike), *shape, dtype=torch.float32) for shape in shapes]
            if not options.no_vectors:
                fields.append(empty(len(alike), whole, width, dtype=getattr(torch, options.dtype)))
            self._outputs |= {tap.name: own for tap, *own in zip(alike, *fields, strict=True)}
            stacks.append(fields)
        Forward(self, network, options.taps).run()
        return [field for sums, *others in stacks for field in (sums.sum(dim=1), *others)]

    def _partial_sums(self) -> int:
        return 1

    def embed(self, embeddings: Embeddings, positioned: bool) -> Matrix:
        x = functional.embedding(self._indices["ids"], self._tables[embeddings.words])
        if embeddings.segments:
            segments = self._indices["segments"].clamp(max=embeddings.segments.shape[0] - 1)
            x += functional.embedding(segments, self._tables[embeddings.segments])
        if embeddings.positions and positioned:
            x += functional.embedding(self._indices["positions"], self._tables[embeddings.positions])
        return Matrix(x)

    def linear(
        self, x: Matrix, w: Linear, activation: Activation | None = None, residual: Matrix | None = None
    ) -> Matrix:
        y = functional.linear(self._narrow(x), *self._weights.products[w])
        y = _ACTIVATIONS[activation](y) if activation else y
        return Matrix(y) if residual is None else self.add(Matrix(y), residual)

    def linears(self, x: Matrix, product: Sequence[Linear]) -> Sequence[Matrix]:
        return list(map(Matrix, self.linear(x, product[0]).values.split([w.outputs for w in product], dim=1)))

    def _narrow(self, x: Matrix) -> Any:
        return x.values.to(self._weights.dtype) if x.narrow is None else x.narrow

    def add(self, x: Matrix, y: Matrix) -> Matrix:
        return Matrix(y.values.float() + x.values)

    def scale(self, x: Matrix, factors: Floats) -> Matrix:
        return Matrix(x.values * self._weights.derived(factors.tobytes(), lambda: factors).to(x.values.dtype))

    def norm(self, x: Matrix, w: Norm) -> Matrix:
        normalise = functional.layer_norm if w.centred else functional.rms_norm
        return Matrix(normalise(x.values.float(), w.weight.shape, *map(self._tables.get, w.tensors), eps=w.epsilon))

    def gate(self, gates: Matrix, x: Matrix, activation: Activation) -> Matrix:
        return Matrix(_ACTIVATIONS[activation](gates.values).mul_(x.values))

    def norm_heads(self, x: Matrix, w: Norm, heads: int) -> Matrix:
        by_head = Matrix(x.values.unflatten(1, (heads, -1)))
        return Matrix(TorchOps.norm(self, by_head, w).values.flatten(1).to(x.values.dtype))

    def rotate(self, x: Matrix, rotary: Rotary, heads: int, head_width: int) -> Matrix:
        (cos, sin), half = self._turns(rotary)[:, self._indices["positions"], None], len(rotary.frequencies)
        by_head = x.values.unflatten(1, (heads, head_width))
        a, b = by_head[:, :, :half], by_head[:, :, half : 2 * half]
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
        return x

    def _turns(self, rotary: Rotary) -> Any:
        return self._weights.derived((rotary, self._span), lambda: rotary.turns(np.arange(self._span)))

    def _bias(self, attention: SelfAttention) -> Any:
        """By the key's position minus the query's, from -`_span`."""
        return self._weights.derived(
            (attention, self._span), lambda: attention.bias(np.arange(-self._span, self._span + 1))
        )

    def attention(self, query: Matrix, key: Matrix, value: Matrix, attention: SelfAttention) -> Matrix:
        split = [x.values.unflatten(1, (-1, attention.head_width)) for x in (query, key, value)]
        if (group := attention.heads // attention.key_heads) > 1:
            split[1:] = (x.repeat_interleave(group, dim=1) for x in split[1:])
        offsets, longest = self._indices["offsets"], self._batch.longest
        if "to_grid" not in self._indices:
            window = tuple(-1 if far >= longest else far for far in attention.reach(longest))
            mixed = varlen.varlen_attn(
                *split, offsets, offsets, longest, longest, scale=attention.scale, window_size=window
            )
            return Matrix(mixed.flatten(1))
        grids = [x[self._indices["to_grid"]].unflatten(0, (-1, longest)).transpose(1, 2) for x in split]
        return Matrix(
            self._on_a_grid(attention, *grids).transpose(1, 2).flatten(0, 1).flatten(1)[self._indices["from_grid"]]
        )

    def _on_a_grid(self, attention: SelfAttention, query: Any, key: Any, value: Any) -> Any:
        """Each is (inputs, heads, longest, head width). Padding is on the right, where a causal model does not look."""
        attend, longest = partial(functional.scaled_dot_product_attention, scale=attention.scale), self._batch.longest
        columns = torch.arange(longest, device=query.device)
        filled = columns < self._indices["offsets"].diff()[:, None, None, None]
        if not attention.is_biased(longest):
            return attend(query, key, value, None if attention.causal else filled, is_causal=attention.causal)
        (before, after), blocks = attention.reach(longest), []
        for first in range(0, longest, _BLOCK):
            own, seen = slice(first, first + _BLOCK), slice(max(0, first - before), first + _BLOCK + after)
            gaps = columns[seen] - columns[own, None]
            # A cell of padding sees itself, so that no row is empty.
            bias = torch.where(filled[..., seen] | (gaps == 0), self._bias(attention)[:, gaps + self._span], -torch.inf)
            blocks.append(attend(query[:, :, own], key[:, :, seen], value[:, :, seen], bias.to(query.dtype)))
        return torch.cat(blocks, dim=2)

    def prune(self, *matrices: Matrix) -> tuple[Matrix, ...]:
        """Only in scoring, where few tokens may be left."""
        if "targets" not in self._indices:
            return matrices
        return tuple(Matrix(x.values[self._indices["members"]]) for x in matrices)

    def tap(self, name: str, x: Matrix, width: int) -> None:
        pool = partial(functional.embedding_bag, self._indices["members"], x.values.float(), self._indices["bags"][:-1])
        mean = pool(mode="mean")
        # A maximum passes over NaN and minus infinity. The mean does not, and zero times either is NaN.
        self._emit(name, pool(mode="max").add_(mean.mul_(0)) if self._options.pool == "max" else mean)

    def score(self, name: str, logits: Iterable[Matrix], head: Head) -> None:
        targets, first, chosen, sums = self._indices["targets"].long()[:, None], 0, 0, []
        classes = self._weights.derived(head, lambda: cast(Floats, head.classes))
        for values in (x.values.float() for x in logits):
            inside, peaks = (targets - first).clamp(0, values.shape[1] - 1), values.amax(dim=1, keepdim=True)
            chosen += torch.where(inside == targets - first, values.gather(1, inside), 0)
            sums.append(peaks + (values.sub_(peaks).exp_() @ classes[:, first : first + values.shape[1]].T).log())
            first += values.shape[1]
        totals = torch.stack(sums).logsumexp(dim=0)
        self._emit(name, (totals[:, :1] - torch.cat([chosen, totals[:, 1:]], dim=1)) / math.log(2))

    def _emit(self, name: str, pooled: Any) -> None:
        rows, pieces = pooled[: self._batch.whole], pooled[self._batch.whole :]
        for output, values in zip(self._outputs[name], (*measure(rows), pieces, rows), strict=False):
            output.copy_(values)


def measure(rows: Any) -> tuple[Any, Any]:
    """One tap's `sums` and `norms`, as `Results` has them. No matrix product, so no TF32."""
    norms = torch.linalg.vector_norm(rows, dim=1)
    sums = [rows[0]]
    for values in (rows - rows[0], rows * torch.where(norms > 0, 1 / norms, 0)[:, None]):
        sums += [values.sum(dim=0), values.square_().sum(dim=0)]
    return torch.stack(sums), norms
