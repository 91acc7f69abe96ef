"""Attention in the graph. Tokens are gathered into a grid of one input a row, and gathered back."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from layertap_engine.models.attention import SelfAttention
from .builder import GraphBuilder

WHOLE = 1024
"""Up to this length, all of an input's scores may be held at once."""
_BLOCK, _HIDDEN = 128, -1e30  # ONNX Runtime's own -10,000 lets padding leak into very large scores


class Cells(NamedTuple):
    columns: str
    filled: str
    tokens: str
    """The one in each cell."""
    places: str
    """Each token's cell."""


class Grid:
    def __init__(self, graph: GraphBuilder, max_length: int) -> None:
        self._graph, self._max_length = graph, max_length

    def attend(self, query: str, key: str, value: str, attention: SelfAttention) -> str:
        """Keys and values have as many heads as the queries."""
        node, constant = self._graph.node, self._graph.constant
        whole = self._max_length <= WHOLE and not attention.is_biased(self._max_length)
        cells = self._whole if whole else self._blocked
        grids = [node("Gather", x, cells.tokens) for x in (query, key, value)]
        if whole:
            lengths = node("Cast", self._lengths, to=TensorProto.INT32)
            mixed = self._heads(attention, *grids, "", lengths, unidirectional=int(attention.causal))
        else:
            mixed = self._in_blocks(attention, *grids)
        return node("Gather", node("Reshape", mixed, constant([-1, attention.width])), cells.places)

    def _in_blocks(self, attention: SelfAttention, query: str, key: str, value: str) -> str:
        """A block of queries at a time, with only the keys that they can see."""
        node, constant, cells, (blocks, size) = self._graph.node, self._graph.constant, self._blocked, self._blocks
        before, after = attention.reach(self._max_length)
        # Past this distance the bias no longer changes.
        far = 1 + max(attention.window or 0, attention.relative_bias.reach if attention.relative_bias else 0)
        table = constant(np.maximum(attention.bias(np.arange(-far, far + 1)), np.float32(_HIDDEN))[None])
        filled = node("Cast", cells.filled, to=TensorProto.INT32)

        def block(step: str) -> str:
            first = node("Unsqueeze", node("Mul", step, size), constant([0]))
            own = first, node("Add", first, size)
            seen = node("Max", node("Sub", first, constant(before)), constant(0)), node("Add", own[1], constant(after))
            asking = node("Unsqueeze", node("Slice", cells.columns, *own), constant([1]))
            gaps = node("Clip", node("Sub", node("Slice", cells.columns, *seen), asking), constant(-far), constant(far))
            bias = node("Gather", table, node("Add", gaps, constant(far)), axis=2)
            *inputs, mask = (node("Slice", x, *seen, constant([1])) for x in (key, value, filled))
            return self._heads(attention, node("Slice", query, *own, constant([1])), *inputs, "", mask, bias)

        return node("Transpose", self._graph.loop(blocks, block), perm=[1, 0, 2, 3])

    def _heads(self, attention: SelfAttention, *inputs: str, **more: int) -> str:
        settings = {"num_heads": attention.heads, "scale": attention.scale, "mask_filter_value": _HIDDEN, **more}
        return self._graph.node("MultiHeadAttention", *inputs, domain="com.microsoft", **settings)

    @cached_property
    def _starts(self) -> str:
        return self._graph.node("Slice", "offsets", self._graph.constant([0]), self._graph.constant([-1]))

    @cached_property
    def _lengths(self) -> str:
        node, constant = self._graph.node, self._graph.constant
        return node("Sub", node("Slice", "offsets", constant([1]), constant([2**62])), self._starts)

    @cached_property
    def _blocks(self) -> tuple[str, str]:
        """How many there are, and their size. They are all alike, and as little as may be is padding."""
        node, constant = self._graph.node, self._graph.constant
        last = node("Sub", node("ReduceMax", self._lengths, keepdims=0), constant(1))
        blocks = node("Add", node("Div", last, constant(_BLOCK)), constant(1))
        return blocks, node("Add", node("Div", last, blocks), constant(1))

    @cached_property
    def _whole(self) -> Cells:
        return self._cells(self._graph.node("ReduceMax", self._lengths, keepdims=0))

    @cached_property
    def _blocked(self) -> Cells:
        return self._cells(self._graph.node("Mul", *self._blocks))

    def _cells(self, length: str) -> Cells:
        node, constant = self._graph.node, self._graph.constant
        columns = node("Range", constant(0), length, constant(1))
        filled = node("Less", columns, node("Unsqueeze", self._lengths, constant([1])))
        # Padding repeats its own input's first token, so that no value can cross from one input to another.
        tokens = node(
            "Add", node("Unsqueeze", self._starts, constant([1])), node("Where", filled, columns, constant(0))
        )
        places = node("Reshape", node("NonZero", node("Reshape", filled, constant([-1]))), constant([-1]))
        return Cells(columns, filled, tokens, places)
