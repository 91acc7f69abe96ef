"""Write the forward pass as an ONNX graph that has no padding. Tokens lie end to end."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, cast

import numpy as np
from onnx import TensorProto, helper

from layertap_engine.config.taps import Tap
from layertap_engine.models.attention import Rotary, SelfAttention
from layertap_engine.models.forward import Forward
from layertap_engine.models.network import SCORE_COLUMNS, Activation, Embeddings, Head, Network
from layertap_engine.models.weights import Linear, Norm
from layertap_kernels.arrays import Floats
from .builder import FLOAT32, GraphBuilder
from .grid import Grid


class OnnxOps:
    """`Ops` that record nodes. Only learnt matrices and norms go into the data file, so ablations share it."""

    def __init__(self, network: Network, data_file: str) -> None:
        self.graph = GraphBuilder(data_file)
        self._node, self._constant, self._weight = self.graph.node, self.graph.constant, self.graph.weight
        self._grid, self._scoring = Grid(self.graph, network.max_length), network.head is not None
        self._product_type: np.dtype[Any] = FLOAT32
        self._turns: dict[Rotary, list[str]] = {}

    def embed(self, embeddings: Embeddings, positioned: bool) -> str:
        x = self._node("Gather", self._weight(embeddings.words), "input_ids")
        if embeddings.segments:
            types = self._node("Min", "token_type_ids", self._constant(embeddings.segments.shape[0] - 1))
            x = self._node("Add", x, self._node("Gather", self._weight(embeddings.segments), types))
        positions = embeddings.positions and self._weight(embeddings.positions)  # unused, it still keeps its place
        return self._node("Add", x, self._node("Gather", positions, "position_ids")) if positions and positioned else x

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
        if rotary not in self._turns:
            positions = node("Unsqueeze", node("Cast", "position_ids", to=TensorProto.FLOAT), self._constant([1, 2]))
            angles = node("Mul", positions, self._constant(np.array(rotary.frequencies, np.float32)))
            self._turns[rotary] = [
                node("Mul", node(one, angles), self._constant(rotary.gain)) for one in ("Cos", "Sin")
            ]
        (cos, sin), sizes = self._turns[rotary], [size for size in (half, half, head_width - 2 * half) if size]
        a, b, *rest = self.graph.nodes(len(sizes), "Split", self._by_head(x, heads), self._constant(sizes), axis=2)
        first = node("Sub", node("Mul", a, cos), node("Mul", b, sin))
        return self._flat(node("Concat", first, node("Add", node("Mul", b, cos), node("Mul", a, sin)), *rest, axis=2))

    def attention(self, query: str, key: str, value: str, attention: SelfAttention) -> str:
        return self._grid.attend(
            query, self._for_every_head(key, attention), self._for_every_head(value, attention), attention
        )

    def _for_every_head(self, x: str, attention: SelfAttention) -> str:
        if attention.key_heads == attention.heads:
            return x
        owners = self._constant(np.arange(attention.heads) // (attention.heads // attention.key_heads))
        return self._flat(self._node("Gather", self._by_head(x, attention.key_heads), owners, axis=1))

    def _by_head(self, x: str, heads: int) -> str:
        return self._node("Reshape", x, self._constant([0, heads, -1]))

    def _flat(self, x: str) -> str:
        return self._node("Reshape", x, self._constant([0, -1]))

    def prune(self, *matrices: str) -> tuple[str, ...]:
        """Only a graph that scores is told which tokens matter."""
        return tuple(self._node("Gather", x, "scored") for x in matrices) if self._scoring else matrices

    def tap(self, name: str, x: str, width: int) -> None:
        self.graph.output(name, x, TensorProto.FLOAT, ["tokens", width])

    def score(self, name: str, logits: Iterable[str], head: Head) -> None:
        node, constant, first = self._node, self._constant, 0
        targets, chosen, sums = node("Unsqueeze", "targets", constant([1])), [], []
        for values, w in zip(logits, head.slices, strict=True):
            places = node("Sub", targets, constant(first))
            inside = node("Clip", places, constant(0), constant(w.outputs - 1))
            chosen.append(
                node(
                    "Where",
                    node("Equal", places, inside),
                    node("GatherElements", values, inside, axis=1),
                    constant(0.0),
                )
            )
            peaks, classes = (
                node("ReduceMax", values, constant([1])),
                cast(Floats, head.classes)[:, first : first + w.outputs],
            )
            shares = node(
                "MatMul", node("Exp", node("Max", node("Sub", values, peaks), constant(-60.0))), constant(classes.T)
            )
            sums.append(
                node("Unsqueeze", node("Add", peaks, node("Log", node("Max", shares, constant(1e-37)))), constant([0]))
            )
            first += w.outputs
        totals = node("ReduceLogSumExp", node("Concat", *sums, axis=0), constant([0]), keepdims=0)
        everything, others = self.graph.nodes(2, "Split", totals, constant([1, SCORE_COLUMNS - 1]), axis=1)
        nats = node("Sub", everything, node("Concat", node("Sum", *chosen), others, axis=1))
        self.graph.output(name, node("Div", nats, constant(math.log(2))), TensorProto.FLOAT, ["spans", SCORE_COLUMNS])


def trace(network: Network, taps: Collection[Tap], data_file: str) -> GraphBuilder:
    """The graph whose outputs are the `taps`, and whose weights lie beside it in `data_file`."""
    ops = OnnxOps(network, data_file)
    Forward(ops, network, taps).run()
    shapes = {"input_ids": "tokens", "position_ids": "tokens", "token_type_ids": "tokens", "offsets": "bounds"}
    shapes |= {"scored": "spans", "targets": "spans"} if network.head else {}
    ops.graph.inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, [size]) for name, size in shapes.items()]
    return ops.graph
