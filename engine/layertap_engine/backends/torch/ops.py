"""The weights and the operations of the forward pass as torch tensors, on any device.

Products and attention run in the weights' type, which may be float16. The residual stream and its norms stay float32.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import varlen

from layertap_engine.backends.device import grid_of
from layertap_engine.backends.risk import Watch
from layertap_engine.config.layers import group_by_width
from layertap_engine.config.options import Options
from layertap_engine.models.forward import Forward
from layertap_engine.models.network import (
    Activation,
    Edit,
    Embeddings,
    Head,
    Linear,
    Network,
    Norm,
    Rotary,
    SelfAttention,
    Tensor,
)
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.ragged import offsets_of, ranges

_ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}
_QUERY_BLOCK = 512
"""Under a window or a relative bias, this many queries attend at once."""


class TorchWeights:
    """The weights of the first `depth` blocks, on a device. Linear layers take `dtype`, and the rest stay float32."""

    def __init__(self, network: Network, depth: int, device: Any, dtype: Any, watch: Watch) -> None:
        def stacked(tensors: Sequence[Tensor], kind: Any) -> Any:
            return torch.cat([torch.tensor(tensor.load()).to(device, kind) for tensor in tensors]).contiguous()

        def stacked_product(product: Sequence[Linear]) -> tuple[Any, Any]:
            biases = [w.bias for w in product if w.bias]
            return stacked([w.weight for w in product], dtype), stacked(biases, dtype) if biases else None

        unused = {w for block in network.blocks[depth:] for w in block.linears}
        self.network, self.dtype, self._device = network, dtype, device
        self._derived: dict[object, Any] = {}
        self.tables = {tensor: stacked([tensor], torch.float32) for tensor in network.tables}
        self.products = {own[0]: stacked_product(own) for own in network.products.values() if own[0] not in unused}
        """The stacked weight and bias of each product, keyed by the product's first linear layer."""
        self.watched = {
            layer: [torch.tensor(values, device=device) for values in (block.weight, block.bias)]
            for layer, block in watch.items()
        }
        """The input weights and the biases of each block's watched neurons, in float32."""

    def derived(self, key: object, make: Callable[[], Floats]) -> Any:
        """Return the table for `key` on the device. It is made and copied there only once."""
        if key not in self._derived:
            self._derived[key] = torch.tensor(make(), device=self._device).contiguous()
        return self._derived[key]


def indices_of(
    embeddings: Embeddings, batch: PackedBatch, whole: Ints, partials: Ints, *, packed: bool
) -> dict[str, Ints]:
    """Return the index arrays that `TorchOps` needs.

    They are computed on the host, so that the host never waits for the device. `members` lists the tokens of every
    span, end to end, and `bags` has the offset at which each span starts there. The embeddings' `factors`
    travel as their bits.
    """
    spans = np.append(whole, partials)
    starts, lengths = batch.starts[spans], (batch.stops - batch.starts)[spans]
    indices = {"ids": batch.ids, "positions": batch.positions, "segments": batch.segments, "offsets": batch.offsets}
    indices |= {"members": ranges(starts, lengths), "bags": offsets_of(lengths)}
    if batch.targets is not None:
        indices["targets"] = batch.targets[spans]
    if embeddings.is_scaled:
        indices["factors"] = embeddings.factors(batch.ids, batch.offsets).view(np.int32).astype(np.int64)
    if not packed:
        tokens, filled = grid_of(batch.offsets)
        indices |= {"to_grid": tokens.ravel(), "from_grid": np.flatnonzero(filled)}
    return {name: values.astype(np.int32) for name, values in indices.items()}


@dataclass(frozen=True)
class DeviceBatch:
    indices: Mapping[str, Any]
    """The arrays from `indices_of`, as tensors on the device."""
    longest: int
    """The length of the longest input."""
    whole: int
    """How many of the spans are whole rows. They come before the partial ones."""


class Matrix:
    """A tensor with one row for each token."""

    def __init__(self, values: Any, narrow: Any = None) -> None:
        self.values = values
        self.narrow = narrow
        """The same values in the type that products take, if a kernel has already cast them."""


class TorchOps:
    """`Ops` that compute one batch eagerly. Attention is packed, unless the batch's indices describe a grid."""

    def __init__(self, weights: TorchWeights, batch: DeviceBatch, options: Options) -> None:
        self._weights, self._batch, self._options = weights, batch, options
        self._tables, self._indices = weights.tables, batch.indices
        self._length_bound = 1 << (batch.longest - 1).bit_length()
        """A power of two that no input is longer than. Rounding up lets batches share their rotary and bias tables."""
        self._outputs: dict[str, list[Any]] = {}
        self._readings: list[Any] = []

    def run(self) -> list[Any]:
        """Run the forward pass. Returns the flat list that `outputs_of` takes."""
        network, options, whole = self._weights.network, self._options, self._batch.whole
        empty = partial(torch.empty, device=self._indices["ids"].device)
        stacks = []
        for same_width in group_by_width(options.taps):
            width = network.width_at(same_width[0].site)
            partials = len(self._indices["bags"]) - 1 - whole
            shapes = [(self._pooling_programs(), 5, width), (whole,), (partials, width)]
            fields = [empty(len(same_width), *shape, dtype=torch.float32) for shape in shapes]
            if not options.no_vectors:
                fields.append(empty(len(same_width), whole, width, dtype=getattr(torch, options.dtype)))
            self._outputs |= {tap.name: own for tap, *own in zip(same_width, *fields, strict=True)}
            stacks.append(fields)
        Forward(self, network, options.taps, self._observe).run()
        return self._readings + [field for sums, *others in stacks for field in (sums.sum(dim=1), *others)]

    def _observe(self, layer: int, source: Matrix, stream: Matrix) -> None:
        """Take a watched block's `NeuronReading`. A token that has been pruned reads NaN, which counts as no risk."""
        if layer not in self._weights.watched:
            return
        inputs = functional.linear(source.values.float(), *self._weights.watched[layer])
        for values in (inputs, torch.linalg.vector_norm(stream.values.float(), dim=1)):
            if "targets" in self._indices and layer == max(self._options.layers):
                every_token = values.new_full((len(self._indices["ids"]), *values.shape[1:]), torch.nan)
                self._readings.append(every_token.index_copy_(0, self._indices["members"].long(), values))
            else:
                self._readings.append(values)

    def _pooling_programs(self) -> int:
        """Return how many GPU programs pool a tap. Each leaves its own sums, which `run` adds up."""
        return 1

    def embed(self, embeddings: Embeddings, positioned: bool) -> Matrix:
        x = functional.embedding(self._indices["ids"], self._tables[embeddings.words])
        if embeddings.is_scaled:
            x *= self._indices["factors"].view(torch.float32)[:, None]
        if embeddings.segments:
            segments = self._indices["segments"].clamp(max=embeddings.segments.shape[0] - 1)
            x += functional.embedding(segments, self._tables[embeddings.segments])
        if embeddings.positions and positioned:
            x += functional.embedding(self._indices["positions"], self._tables[embeddings.positions])
        return Matrix(x)

    def linear(
        self, x: Matrix, w: Linear, activation: Activation | None = None, residual: Matrix | None = None
    ) -> Matrix:
        y = functional.linear(self._in_product_type(x), *self._weights.products[w])
        y = _ACTIVATIONS[activation](y) if activation else y
        return Matrix(y) if residual is None else self.add(Matrix(y), residual)

    def linears(self, x: Matrix, product: Sequence[Linear]) -> Sequence[Matrix]:
        return list(map(Matrix, self.linear(x, product[0]).values.split([w.outputs for w in product], dim=1)))

    def _in_product_type(self, x: Matrix) -> Any:
        return x.values.to(self._weights.dtype) if x.narrow is None else x.narrow

    def add(self, x: Matrix, y: Matrix) -> Matrix:
        return Matrix(y.values.float() + x.values)

    def scale(self, x: Matrix, factors: Floats) -> Matrix:
        return Matrix(x.values * self._weights.derived(factors.tobytes(), lambda: factors).to(x.values.dtype))

    def cap(self, x: Matrix, limit: float) -> Matrix:
        return Matrix(_capped(x.values.float(), limit))

    def edit(self, x: Matrix, edit: Edit) -> Matrix:
        removed, added = self._weights.derived(edit, lambda: np.stack([edit.removed, edit.added]))
        values = x.values.float()
        return Matrix(values - (values * removed).sum(dim=1, keepdim=True) * removed + added)

    def norm(self, x: Matrix, w: Norm) -> Matrix:
        normalise = functional.layer_norm if w.centred else functional.rms_norm
        return Matrix(normalise(x.values.float(), w.weight.shape, *map(self._tables.get, w.tensors), eps=w.epsilon))

    def gate(self, gates: Matrix, x: Matrix, activation: Activation) -> Matrix:
        return Matrix(_ACTIVATIONS[activation](gates.values).mul_(x.values))

    def norm_heads(self, x: Matrix, w: Norm, heads: int) -> Matrix:
        by_head = Matrix(x.values.unflatten(1, (heads, -1)))
        return Matrix(TorchOps.norm(self, by_head, w).values.flatten(1).to(x.values.dtype))

    def rotate(self, x: Matrix, rotary: Rotary, heads: int, head_width: int) -> Matrix:
        cos, sin = self._cos_sin(rotary)[:, self._indices["positions"], None]
        half = len(rotary.frequencies)
        by_head = x.values.unflatten(1, (heads, head_width))
        a, b = by_head[:, :, :half], by_head[:, :, half : 2 * half]
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
        return x

    def _cos_sin(self, rotary: Rotary) -> Any:
        return self._weights.derived(
            (rotary, self._length_bound), lambda: rotary.cos_sin(np.arange(self._length_bound))
        )

    def _bias(self, attention: SelfAttention) -> Any:
        """Return each head's bias, indexed by the key's position minus the query's, from -`_length_bound` up."""
        return self._weights.derived(
            (attention, self._length_bound),
            lambda: attention.bias(np.arange(-self._length_bound, self._length_bound + 1)),
        )

    def attention(self, query: Matrix, key: Matrix, value: Matrix, attention: SelfAttention) -> Matrix:
        split = [x.values.unflatten(1, (-1, attention.head_width)) for x in (query, key, value)]
        if (group := attention.heads // attention.key_heads) > 1:
            split[1:] = (x.repeat_interleave(group, dim=1) for x in split[1:])
        offsets, longest = self._indices["offsets"], self._batch.longest
        if "to_grid" not in self._indices:
            window = tuple(-1 if far >= longest else far for far in attention.reach(longest))
            context = varlen.varlen_attn(
                *split, offsets, offsets, longest, longest, scale=attention.scale, window_size=window
            )
            return Matrix(context.flatten(1))
        grids = [x[self._indices["to_grid"]].unflatten(0, (-1, longest)).transpose(1, 2) for x in split]
        context = self._attend_on_grid(attention, *grids)
        return Matrix(context.transpose(1, 2).flatten(0, 1).flatten(1)[self._indices["from_grid"]])

    def _attend_on_grid(self, attention: SelfAttention, query: Any, key: Any, value: Any) -> Any:
        """Attend on tensors of (inputs, heads, longest, head width).

        Padding is on the right, where a causal model does not look.
        """
        attend: Any = partial(functional.scaled_dot_product_attention, scale=attention.scale)
        if attention.cap:
            attend = partial(_attend_with_cap, scale=attention.scale, cap=attention.cap)
        longest = self._batch.longest
        columns = torch.arange(longest, device=query.device)
        filled = columns < self._indices["offsets"].diff()[:, None, None, None]
        if not attention.is_biased(longest):
            return attend(query, key, value, None if attention.causal else filled, is_causal=attention.causal)
        before, after = attention.reach(longest)
        blocks = []
        for first in range(0, longest, _QUERY_BLOCK):
            own, seen = slice(first, first + _QUERY_BLOCK), slice(max(0, first - before), first + _QUERY_BLOCK + after)
            gaps = columns[seen] - columns[own, None]
            # A cell of padding sees itself, so that no row is empty.
            bias = torch.where(
                filled[..., seen] | (gaps == 0), self._bias(attention)[:, gaps + self._length_bound], -torch.inf
            )
            blocks.append(attend(query[:, :, own], key[:, :, seen], value[:, :, seen], bias.to(query.dtype)))
        return torch.cat(blocks, dim=2)

    def prune(self, *matrices: Matrix) -> tuple[Matrix, ...]:
        """Keep only the scored tokens, which may be few. Without scores, all tokens are kept."""
        if "targets" not in self._indices:
            return matrices
        return tuple(Matrix(x.values[self._indices["members"]]) for x in matrices)

    def tap(self, name: str, x: Matrix, width: int) -> None:
        pool = partial(functional.embedding_bag, self._indices["members"], x.values.float(), self._indices["bags"][:-1])
        mean = pool(mode="mean")
        # A maximum would hide NaN and minus infinity. The mean does not, and zero times either of them is NaN.
        self._emit(name, pool(mode="max").add_(mean.mul_(0)) if self._options.pool == "max" else mean)

    def score(self, name: str, logits: Iterable[Matrix], head: Head) -> None:
        targets = self._indices["targets"].long()[:, None]
        first, target_logits, sums, best = 0, 0, [], []
        classes = self._weights.derived(head, lambda: cast(Floats, head.classes))
        for values in (x.values.float() for x in logits):
            clipped = (targets - first).clamp(0, values.shape[1] - 1)
            peaks, columns = values.max(dim=1, keepdim=True)
            best.append(torch.cat([peaks, (columns + first).float()], dim=1))
            target_logits += torch.where(clipped == targets - first, values.gather(1, clipped), 0)
            sums.append(peaks + (values.sub_(peaks).exp_() @ classes[:, first : first + values.shape[1]].T).log())
            first += values.shape[1]
        totals = torch.stack(sums).logsumexp(dim=0)
        scores = (totals[:, :1] - torch.cat([target_logits, totals[:, 1:]], dim=1)) / math.log(2)
        if head.predicts:
            slice_peaks, tokens = torch.stack(best, dim=2).unbind(dim=1)
            scores = torch.cat([scores, tokens.gather(1, slice_peaks.argmax(dim=1, keepdim=True))], dim=1)
        self._emit(name, scores)

    def _emit(self, name: str, pooled: Any) -> None:
        """Copy a tap's statistics and pooled vectors into its outputs."""
        rows, partials = pooled[: self._batch.whole], pooled[self._batch.whole :]
        for output, values in zip(self._outputs[name], (*measure(rows), partials, rows), strict=False):
            output.copy_(values)


def _capped(x: Any, limit: float) -> Any:
    return (x / limit).tanh_().mul_(limit)


def _attend_with_cap(query: Any, key: Any, value: Any, bias: Any, *, scale: float, cap: float) -> Any:
    """Spell attention out, since torch's fused function has no cap."""
    scores = _capped(query.float() @ key.float().mT * scale, cap) + bias
    return scores.softmax(dim=-1).to(value.dtype) @ value


def measure(rows: Any) -> tuple[Any, Any]:
    """Return one tap's `sums` and `norms` for `Results`. No matrix product is used, so TF32 cannot coarsen them."""
    norms = torch.linalg.vector_norm(rows, dim=1)
    sums = [rows[0]]
    for values in (rows - rows[0], rows * torch.where(norms > 0, 1 / norms, 0)[:, None]):
        sums += [values.sum(dim=0), values.square_().sum(dim=0)]
    return torch.stack(sums), norms
