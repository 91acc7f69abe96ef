"""Score with a causal model, and run a beginning that several inputs share only once. No bit changes."""

from dataclasses import replace

import numpy as np

from layertap_engine.models.attention import SelfAttention
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.product import Variant
from .ops import NativeOps
from .weights import NativeWeights


class SharingOps(NativeOps):
    """A matrix has a row for each distinct prefix. Only attention, which costs little, sees the inputs whole."""

    def __init__(self, weights: NativeWeights, variant: Variant, batch: PackedBatch) -> None:
        kept, self._rows = np.unique(first_alike(batch), return_inverse=True)
        own = {name: getattr(batch, name)[kept] for name in ("ids", "positions", "segments")}
        super().__init__(
            weights, variant, replace(batch, **own, starts=self._rows[batch.starts], stops=self._rows[batch.starts] + 1)
        )
        self._kept = kept

    def attention(self, query: Floats, key: Floats, value: Floats, attention: SelfAttention) -> Floats:
        return super().attention(query[self._rows], key[self._rows], value[self._rows], attention)[self._kept]


def first_alike(batch: PackedBatch) -> Ints:
    """For each token, the first in the batch that ends the same prefix."""
    firsts, ends = np.arange(len(batch.ids)), batch.offsets[1:]
    tokens, before = batch.offsets[:-1], np.zeros(len(ends), np.int64)
    while len(tokens) > 1:
        keys = before << 34 | batch.segments[tokens] << 32 | batch.ids[tokens]
        _, leaders, groups, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        firsts[tokens] = tokens[leaders[groups]]
        going = (sizes[groups] > 1) & (tokens + 1 < ends)
        tokens, ends, before = tokens[going] + 1, ends[going], groups[going]
    return firsts
