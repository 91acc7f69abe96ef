"""Write the forward pass as an ONNX graph that has no padding.

Tokens lie end to end, and every operation but attention treats them alike. For attention they are gathered into
a grid of one input a row, and gathered back.
"""

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from layertap_engine.config.taps import Tap
from layertap_engine.models.forward import Forward
from layertap_engine.models.network import Activation, Embeddings, Linear, Network, Norm, Tensor
from layertap_engine.system.publish import publishing
from layertap_kernels.arrays import Floats

_ALIGNMENT = 1 << 16  # the coarsest offset that any system needs to map a file
_FLOAT32 = np.dtype("<f4")


class OnnxOps:
    """`Ops` that record nodes. A value is the name of a node's output.

    Weights get their place in the data file when they are first used. So a graph that stops early uses the
    beginning of the whole model's file, and one file serves every choice of layers.
    """

    def __init__(self, width: int, data_file: str) -> None:
        self._width, self._data_file = width, data_file
        self._nodes: list[NodeProto] = []
        self._initializers: list[TensorProto] = []
        self._outputs: list[ValueInfoProto] = []
        self._grid: tuple[str, str, str] | None = None
        self._weights: list[tuple[int, Tensor, np.dtype[Any]]] = []
        self._product_type: np.dtype[Any] = _FLOAT32
        self._size = 0

    def embed(self, embeddings: Embeddings) -> str:
        x = self._node("Gather", self._weight(embeddings.words), "input_ids")
        if embeddings.segments:
            types = self._node("Min", "token_type_ids", self._constant(embeddings.segments.shape[0] - 1))
            x = self._node("Add", x, self._node("Gather", self._weight(embeddings.segments), types))
        positions = self._weight(embeddings.positions)  # it keeps its place in the file, also if it is not used
        return self._node("Add", x, self._node("Gather", positions, "position_ids")) if embeddings.positioned else x

    def linear(self, x: str, w: Linear, activation: Activation | None = None, residual: str | None = None) -> str:
        weight, bias = (self._weight(tensor, self._product_type) for tensor in (w.weight, w.bias))
        y = self._node("Gemm", x, weight, bias, transB=1)
        if activation == "relu":
            y = self._node("Relu", y)
        elif activation:
            y = self._node("Gelu", y, approximate="tanh" if activation == "gelu_tanh" else "none")
        return self.add(y, residual) if residual else y

    def linears(self, x: str, product: Sequence[Linear]) -> Sequence[str]:
        return [self.linear(x, w) for w in product]

    def add(self, x: str, y: str) -> str:
        return self._node("Add", x, y)

    def scale(self, x: str, factors: Floats) -> str:
        return self._node("Mul", x, self._constant(factors.astype(self._product_type)))

    def norm(self, x: str, w: Norm) -> str:
        return self._node("LayerNormalization", x, self._weight(w.weight), self._weight(w.bias), epsilon=w.epsilon)

    def attention(self, query: str, key: str, value: str, heads: int, causal: bool) -> str:
        to_grid, lengths, from_grid = self._grid = self._grid or self._lay_out_grid()
        grid = self._node(
            "MultiHeadAttention",
            *(self._node("Gather", x, to_grid) for x in (query, key, value)),
            "",  # no bias
            lengths,
            domain="com.microsoft",
            num_heads=heads,
            unidirectional=int(causal),
            mask_filter_value=-1e30,  # the default, -10,000, lets padding leak into very large scores
        )
        return self._node("Gather", self._node("Reshape", grid, self._constant([-1, self._width])), from_grid)

    def prune(self, *matrices: str) -> tuple[str, ...]:
        return matrices  # the graph does not know which tokens will be pooled

    def tap(self, name: str, x: str, width: int) -> None:
        self._output(name, x, TensorProto.FLOAT, ["tokens", width])

    def write_graph(self, path: Path) -> None:
        with publishing(path) as draft:
            draft.write_bytes(self.serialise())

    def write_weights(self, path: Path) -> None:
        with publishing(path) as draft, draft.open("wb") as file, np.errstate(over="ignore"):
            for offset, tensor, dtype in self._weights:
                file.seek(offset)
                file.write(np.ascontiguousarray(tensor.load(), dtype).data)

    def serialise(self) -> bytes:
        model = helper.make_model(
            helper.make_graph(self._nodes, "layertap", self._inputs(), self._outputs, self._initializers),
            opset_imports=[helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)],
            ir_version=9,
            producer_name="layertap",
        )
        return bytes(model.SerializeToString())

    def _inputs(self) -> list[ValueInfoProto]:
        shapes = {"input_ids": "tokens", "position_ids": "tokens", "token_type_ids": "tokens", "offsets": "bounds"}
        return [helper.make_tensor_value_info(name, TensorProto.INT64, [size]) for name, size in shapes.items()]

    def _output(self, name: str, x: str, kind: int, shape: list[str | int] | None) -> None:
        self._nodes.append(helper.make_node("Identity", [x], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, kind, shape))

    def _lay_out_grid(self) -> tuple[str, str, str]:
        """From the offsets: the token in each cell of the grid, each input's length, and each token's cell."""
        node, constant = self._node, self._constant
        starts = node("Slice", "offsets", constant([0]), constant([-1]))
        lengths = node("Sub", node("Slice", "offsets", constant([1]), constant([2**62])), starts)
        columns = node("Range", constant(0), node("ReduceMax", lengths, keepdims=0), constant(1))
        filled = node("Less", columns, node("Unsqueeze", lengths, constant([1])))
        # Padding repeats its own input's first token, so that no value can cross from one input to another.
        to_grid = node("Add", node("Unsqueeze", starts, constant([1])), node("Where", filled, columns, constant(0)))
        from_grid = node("Reshape", node("NonZero", node("Reshape", filled, constant([-1]))), constant([-1]))
        return to_grid, node("Cast", lengths, to=TensorProto.INT32), from_grid

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [name], name=name, **attributes))
        return name

    def _constant(self, value: float | list[int] | NDArray[Any]) -> str:
        name = f"constant_{len(self._initializers)}"
        array = np.array(value, getattr(value, "dtype", np.float32 if isinstance(value, float) else np.int64))
        self._initializers.append(numpy_helper.from_array(array, name))
        return name

    def _weight(self, tensor: Tensor, dtype: np.dtype[Any] = _FLOAT32) -> str:
        length = dtype.itemsize * math.prod(tensor.shape)
        alignment = _ALIGNMENT if length >= _ALIGNMENT else 64
        offset = -(-self._size // alignment) * alignment
        kind = helper.np_dtype_to_tensor_dtype(dtype)
        proto = TensorProto(name=tensor.name, dims=tensor.shape, data_type=kind, data_location=TensorProto.EXTERNAL)
        for key, value in (("location", self._data_file), ("offset", offset), ("length", length)):
            proto.external_data.add(key=key, value=str(value))
        self._initializers.append(proto)
        self._weights.append((offset, tensor, dtype))
        self._size = offset + length
        return tensor.name


def trace(network: Network, taps: Collection[Tap], data_file: str) -> OnnxOps:
    """The graph whose outputs are the `taps`, and whose weights lie beside it in `data_file`."""
    ops = OnnxOps(network.width, data_file)
    Forward(ops, network, taps).run()
    return ops
