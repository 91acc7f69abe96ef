"""Build the forward pass as an ONNX graph. The tokens of a batch lie end to end, with padding only inside attention."""

import math
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from onnx import TensorProto, helper

from layertap_engine.config.layers import Tap
from layertap_engine.models.forward import Forward
from layertap_engine.models.network import (
    SCORE_COLUMNS,
    Activation,
    Edit,
    Embeddings,
    Head,
    Linear,
    Network,
    Norm,
    Rotary,
    SelfAttention,
)
from layertap_kernels.arrays import Floats
from .builder import FLOAT32, GraphBuilder

_MAX_UNBLOCKED = 1024
"""If a model takes no more tokens than this, all of an input's attention scores may be held at once."""
_QUERY_BLOCK = 128
"""In longer models, and under a window or a relative bias, at most this many queries attend at once."""
_MASKED = -1e30
"""The score of a hidden key. ONNX Runtime's default of -10,000 lets padding leak in beside very large scores."""


class OnnxOps:
    """`Ops` that add nodes to a graph. Only learnt weights go into the data file, so ablated models share that file."""

    def __init__(self, network: Network, data_file: str) -> None:
        self.graph = GraphBuilder(data_file)
        self._node, self._constant, self._weight = self.graph.node, self.graph.constant, self.graph.weight
        self._grid = _GridAttention(self.graph, network.max_length)
        self._scoring = network.head is not None
        self._product_type: np.dtype[Any] = FLOAT32
        self._cos_sin: dict[Rotary, list[str]] = {}

    def embed(self, embeddings: Embeddings, positioned: bool) -> str:
        x = self._node("Gather", self._weight(embeddings.words), "input_ids")
        if embeddings.is_scaled:
            x = self._node("Mul", x, self._factors(embeddings))
        if embeddings.segments:
            types = self._node("Min", "token_type_ids", self._constant(embeddings.segments.shape[0] - 1))
            x = self._node("Add", x, self._node("Gather", self._weight(embeddings.segments), types))
        if embeddings.positions:
            positions = self._weight(embeddings.positions)  # it keeps its place in the data file even when ablated
            if positioned:
                x = self._node("Add", x, self._node("Gather", positions, "position_ids"))
        return x

    def _factors(self, embeddings: Embeddings) -> str:
        """Add the nodes that compute `Embeddings.factors`, as a column or as one number."""
        node, scale = self._node, self._constant(float(embeddings.scale))
        if embeddings.dropped_id is None:
            return scale
        is_dropped = node("Equal", "input_ids", self._constant(embeddings.dropped_id))
        is_kept = node("Cast", node("Not", is_dropped), to=TensorProto.FLOAT)
        shares = node("Max", self._grid.mean_by_input(is_kept), self._constant(1e-9))
        return node("Unsqueeze", node("Div", node("Mul", is_kept, scale), shares), self._constant([1]))

    def linear(self, x: str, w: Linear, activation: Activation | None = None, residual: str | None = None) -> str:
        tensors = (self._weight(tensor, self._product_type) for tensor in (w.weight, w.bias) if tensor)
        y = self._node("Gemm", x, *tensors, transB=1)
        y = self._activate(y, activation) if activation else y
        return self.add(y, residual) if residual else y

    def _activate(self, x: str, activation: Activation) -> str:
        if activation == "relu":
            return self._node("Relu", x)
        if activation == "silu":
            return self._node("Mul", x, self._node("Sigmoid", x))
        return self._node("Gelu", x, approximate="tanh" if activation == "gelu_tanh" else "none")

    def linears(self, x: str, product: Sequence[Linear]) -> Sequence[str]:
        return [self.linear(x, w) for w in product]

    def add(self, x: str, y: str) -> str:
        return self._node("Add", x, y)

    def scale(self, x: str, factors: Floats) -> str:
        return self._node("Mul", x, self._constant(factors.astype(self._product_type)))

    def cap(self, x: str, limit: float) -> str:
        return _capped(self.graph, x, limit)

    def edit(self, x: str, edit: Edit) -> str:
        node, constant = self._node, self._constant
        along = node("ReduceSum", node("Mul", x, constant(edit.removed)), constant([1]))
        return node("Add", node("Sub", x, node("Mul", along, constant(edit.removed))), constant(edit.added))

    def norm(self, x: str, w: Norm) -> str:
        node, tensors = self._node, list(map(self._weight, w.tensors))
        if w.centred:
            return node("LayerNormalization", x, *tensors, epsilon=w.epsilon)
        squares = node("ReduceMean", node("Mul", x, x), self._constant([-1]))
        return node("Mul", node("Div", x, node("Sqrt", node("Add", squares, self._constant(w.epsilon)))), *tensors)

    def gate(self, gates: str, x: str, activation: Activation) -> str:
        return self._node("Mul", self._activate(gates, activation), x)

    def norm_heads(self, x: str, w: Norm, heads: int) -> str:
        return self._flat(self.norm(self._by_head(x, heads), w))

    def rotate(self, x: str, rotary: Rotary, heads: int, head_width: int) -> str:
        node, half = self._node, len(rotary.frequencies)
        if rotary not in self._cos_sin:
            positions = node("Unsqueeze", node("Cast", "position_ids", to=TensorProto.FLOAT), self._constant([1, 2]))
            angles = node("Mul", positions, self._constant(np.array(rotary.frequencies, np.float32)))
            self._cos_sin[rotary] = [
                node("Mul", node(one, angles), self._constant(rotary.gain)) for one in ("Cos", "Sin")
            ]
        cos, sin = self._cos_sin[rotary]
        sizes = [size for size in (half, half, head_width - 2 * half) if size]
        a, b, *rest = self.graph.nodes(len(sizes), "Split", self._by_head(x, heads), self._constant(sizes), axis=2)
        first = node("Sub", node("Mul", a, cos), node("Mul", b, sin))
        second = node("Add", node("Mul", b, cos), node("Mul", a, sin))
        return self._flat(node("Concat", first, second, *rest, axis=2))

    def attention(self, query: str, key: str, value: str, attention: SelfAttention) -> str:
        key = self._repeat_for_query_heads(key, attention)
        value = self._repeat_for_query_heads(value, attention)
        return self._grid.attend(query, key, value, attention)

    def _repeat_for_query_heads(self, x: str, attention: SelfAttention) -> str:
        """Repeat each key or value head for the query heads that share it."""
        if attention.key_heads == attention.heads:
            return x
        owners = self._constant(np.arange(attention.heads) // (attention.heads // attention.key_heads))
        return self._flat(self._node("Gather", self._by_head(x, attention.key_heads), owners, axis=1))

    def _by_head(self, x: str, heads: int) -> str:
        return self._node("Reshape", x, self._constant([0, heads, -1]))

    def _flat(self, x: str) -> str:
        return self._node("Reshape", x, self._constant([0, -1]))

    def prune(self, *matrices: str) -> tuple[str, ...]:
        """Keep only the scored tokens. A graph that does not score is not told which tokens matter, and keeps all."""
        return tuple(self._node("Gather", x, "scored") for x in matrices) if self._scoring else matrices

    def tap(self, name: str, x: str, width: int) -> None:
        self.graph.output(name, x, TensorProto.FLOAT, ["tokens", width])

    def score(self, name: str, logits: Iterable[str], head: Head) -> None:
        node, constant = self._node, self._constant
        targets = node("Unsqueeze", "targets", constant([1]))
        target_logits, log_sums, all_peaks, best = [], [], [], []
        first = 0
        for values, w in zip(logits, head.slices, strict=True):
            # Each slice contributes the target's logit if it holds the target, and zero otherwise.
            places = node("Sub", targets, constant(first))
            clipped = node("Clip", places, constant(0), constant(w.outputs - 1))
            is_here = node("Equal", places, clipped)
            target_logits.append(node("Where", is_here, node("GatherElements", values, clipped, axis=1), constant(0.0)))
            # The logarithm of the sum of exp(logit), over each class of tokens.
            classes = cast(Floats, head.classes)[:, first : first + w.outputs]
            peaks = node("ReduceMax", values, constant([1]))
            exponentials = node("Exp", node("Max", node("Sub", values, peaks), constant(-60.0)))
            sums = node("MatMul", exponentials, constant(classes.T))
            logs = node("Add", peaks, node("Log", node("Max", sums, constant(1e-37))))
            log_sums.append(node("Unsqueeze", logs, constant([0])))
            if head.predicts:
                all_peaks.append(peaks)
                best.append(node("Add", node("ArgMax", values, axis=1), constant(first)))
            first += w.outputs
        totals = node("ReduceLogSumExp", node("Concat", *log_sums, axis=0), constant([0]), keepdims=0)
        everything, others = self.graph.nodes(2, "Split", totals, constant([1, SCORE_COLUMNS - 1]), axis=1)
        nats = node("Sub", everything, node("Concat", node("Sum", *target_logits), others, axis=1))
        columns = [node("Div", nats, constant(math.log(2)))]
        if head.predicts:
            best_slice = node("ArgMax", node("Concat", *all_peaks, axis=1), axis=1)
            token = node("GatherElements", node("Concat", *best, axis=1), best_slice, axis=1)
            columns.append(node("Cast", token, to=TensorProto.FLOAT))
        self.graph.output(name, node("Concat", *columns, axis=1), TensorProto.FLOAT, ["spans", head.columns])


def _capped(graph: GraphBuilder, x: str, limit: float) -> str:
    constant = graph.constant(float(limit))
    return graph.node("Mul", graph.node("Tanh", graph.node("Div", x, constant)), constant)


def trace(network: Network, taps: Collection[Tap], data_file: str) -> GraphBuilder:
    """Build the graph whose outputs are the `taps`, and whose weights lie beside it in `data_file`."""
    ops = OnnxOps(network, data_file)
    Forward(ops, network, taps).run()
    shapes = {"input_ids": "tokens", "position_ids": "tokens", "token_type_ids": "tokens", "offsets": "bounds"}
    if network.head:
        shapes |= {"scored": "spans", "targets": "spans"}
    ops.graph.inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, [size]) for name, size in shapes.items()]
    return ops.graph


def trace_head(network: Network, head: Head, data_file: str) -> GraphBuilder:
    """Build the graph that takes `states` from the last layer, and gives the `logits` of the whole vocabulary."""
    ops = OnnxOps(network, data_file)
    logits = ops.graph.node("Concat", *Forward(ops, network, taps=()).logits("states", head), axis=1)
    ops.graph.output("logits", logits, TensorProto.FLOAT, ["rows", "vocabulary"])
    ops.graph.inputs = [helper.make_tensor_value_info("states", TensorProto.FLOAT, ["rows", network.width])]
    return ops.graph


class _Cells(NamedTuple):
    """The values in the graph that describe a grid."""

    columns: str
    """The column numbers: 0, 1, 2 and so on."""
    filled: str
    """Whether each cell holds a token, and not padding."""
    tokens: str
    """The token in each cell."""
    places: str
    """The cell of each token."""


class _GridAttention:
    """Adds attention to a graph. Tokens are gathered into a grid with one padded input in each row, and back again."""

    def __init__(self, graph: GraphBuilder, max_length: int) -> None:
        self._graph, self._max_length = graph, max_length

    def attend(self, query: str, key: str, value: str, attention: SelfAttention) -> str:
        """Add one block's attention. The keys and the values must have as many heads as the queries."""
        node, constant = self._graph.node, self._graph.constant
        at_once = self._max_length <= _MAX_UNBLOCKED and not attention.is_biased(self._max_length)
        cells = self._plain_cells if at_once else self._blocked_cells
        grids = [node("Gather", x, cells.tokens) for x in (query, key, value)]
        if at_once:
            lengths = node("Cast", self._lengths, to=TensorProto.INT32)
            context = self._multi_head_attention(attention, *grids, "", lengths, unidirectional=int(attention.causal))
        else:
            context = self._in_blocks(attention, *grids)
        return node("Gather", node("Reshape", context, constant([-1, attention.width])), cells.places)

    def mean_by_input(self, values: str) -> str:
        """Given a number for each token, add the nodes that give each token the mean over its input."""
        node, constant, cells = self._graph.node, self._graph.constant, self._plain_cells
        filled = node("Cast", cells.filled, to=TensorProto.FLOAT)
        sums, counts = (
            node("ReduceSum", x, constant([1]))
            for x in (node("Mul", node("Gather", values, cells.tokens), filled), filled)
        )
        means = node("Mul", node("Div", sums, counts), filled)
        return node("Gather", node("Reshape", means, constant([-1])), cells.places)

    def _in_blocks(self, attention: SelfAttention, query: str, key: str, value: str) -> str:
        """Attend for one block of queries at a time, with only the keys that those can see."""
        node, constant = self._graph.node, self._graph.constant
        cells = self._blocked_cells
        blocks, size = self._blocks
        before, after = attention.reach(self._max_length)
        # Past this distance the bias no longer changes.
        far = 1 + max(attention.window or 0, attention.relative_bias.reach if attention.relative_bias else 0)
        table = constant(np.maximum(attention.bias(np.arange(-far, far + 1)), np.float32(_MASKED))[None])
        filled = node("Cast", cells.filled, to=TensorProto.INT32)

        def block(step: str) -> str:
            first = node("Unsqueeze", node("Mul", step, size), constant([0]))
            # The starts and the ends of the block's queries, and of the keys that they see.
            own = first, node("Add", first, size)
            seen = node("Max", node("Sub", first, constant(before)), constant(0)), node("Add", own[1], constant(after))
            query_columns = node("Unsqueeze", node("Slice", cells.columns, *own), constant([1]))
            gaps = node("Sub", node("Slice", cells.columns, *seen), query_columns)
            gaps = node("Clip", gaps, constant(-far), constant(far))
            bias = node("Gather", table, node("Add", gaps, constant(far)), axis=2)
            keys, values, mask = (node("Slice", x, *seen, constant([1])) for x in (key, value, filled))
            queries = node("Slice", query, *own, constant([1]))
            if attention.cap:
                return self._capped_attention(attention, attention.cap, (queries, keys, values), mask, bias)
            return self._multi_head_attention(attention, queries, keys, values, "", mask, bias)

        return node("Transpose", self._graph.loop(blocks, block), perm=[1, 0, 2, 3])

    def _capped_attention(
        self, attention: SelfAttention, cap: float, grids: Sequence[str], mask: str, bias: str
    ) -> str:
        """Spell attention out, since the fused operator has no cap."""
        node, constant = self._graph.node, self._graph.constant
        query, key, value = (
            node("Transpose", node("Reshape", x, constant([0, 0, attention.heads, -1])), perm=order)
            for x, order in zip(grids, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
        )
        scores = _capped(self._graph, node("Mul", node("MatMul", query, key), constant(attention.scale)), cap)
        is_filled = node("Unsqueeze", node("Cast", mask, to=TensorProto.BOOL), constant([1, 2]))
        weights = node("Softmax", node("Where", is_filled, node("Add", scores, bias), constant(_MASKED)), axis=-1)
        return node(
            "Reshape", node("Transpose", node("MatMul", weights, value), perm=[0, 2, 1, 3]), constant([0, 0, -1])
        )

    def _multi_head_attention(self, attention: SelfAttention, *inputs: str, **more: int) -> str:
        settings = {"num_heads": attention.heads, "scale": attention.scale, "mask_filter_value": _MASKED, **more}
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
        """The number of query blocks, and their size. All have one size, which is chosen to leave the least padding."""
        node, constant = self._graph.node, self._graph.constant
        last = node("Sub", node("ReduceMax", self._lengths, keepdims=0), constant(1))
        blocks = node("Add", node("Div", last, constant(_QUERY_BLOCK)), constant(1))
        return blocks, node("Add", node("Div", last, blocks), constant(1))

    @cached_property
    def _plain_cells(self) -> _Cells:
        return self._cells(self._graph.node("ReduceMax", self._lengths, keepdims=0))

    @cached_property
    def _blocked_cells(self) -> _Cells:
        return self._cells(self._graph.node("Mul", *self._blocks))

    def _cells(self, length: str) -> _Cells:
        node, constant = self._graph.node, self._graph.constant
        columns = node("Range", constant(0), length, constant(1))
        filled = node("Less", columns, node("Unsqueeze", self._lengths, constant([1])))
        # Padding repeats its own input's first token, so that no value can cross from one input to another.
        starts = node("Unsqueeze", self._starts, constant([1]))
        tokens = node("Add", starts, node("Where", filled, columns, constant(0)))
        places = node("Reshape", node("NonZero", node("Reshape", filled, constant([-1]))), constant([-1]))
        return _Cells(columns, filled, tokens, places)
