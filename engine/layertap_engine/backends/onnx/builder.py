"""Collect an ONNX graph's nodes, and lay its weights out in a file beside it."""

import math
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from layertap_engine.models.network import Tensor
from layertap_engine.system.files import publishing

_ALIGNMENT = 1 << 16  # the coarsest offset that any system needs to map a file
FLOAT32 = np.dtype("<f4")


class GraphBuilder:
    """Builds a graph node by node. Its methods take and return the names of values in the graph.

    A weight gets its place in the data file when it is first used. So a graph that stops early uses the beginning of
    the whole model's file, and one file serves every choice of layers.
    """

    def __init__(self, data_file: str) -> None:
        self._data_file, self._numbers = data_file, count()
        self._nodes: list[NodeProto] = []
        self._initializers: list[TensorProto] = []
        self._outputs: list[ValueInfoProto] = []
        self._weights: dict[str, tuple[int, Tensor, np.dtype[Any]]] = {}
        self._size = 0
        self.inputs: list[ValueInfoProto] = []

    @property
    def used(self) -> set[str]:
        """The names of the values that some node reads."""
        return {name for node in self._nodes for name in node.input}

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.nodes(1, operator, *inputs, **attributes)[0]

    def nodes(self, outputs: int, operator: str, *inputs: str, **attributes: Any) -> list[str]:
        """Add one node that has several outputs, and return their names."""
        names = [f"{operator}_{next(self._numbers)}" for _ in range(outputs)]
        self._nodes.append(helper.make_node(operator, inputs, names, name=names[0], **attributes))
        return names

    def constant(self, value: float | Sequence[int] | NDArray[Any]) -> str:
        name = f"constant_{next(self._numbers)}"
        array = np.array(value, getattr(value, "dtype", np.float32 if isinstance(value, float) else np.int64))
        self._initializers.append(numpy_helper.from_array(array, name))
        return name

    def weight(self, tensor: Tensor, dtype: np.dtype[Any] = FLOAT32) -> str:
        """Give a tensor the next place in the data file. Its values are not read until `write_weights`."""
        if tensor.name in self._weights:  # several blocks share it
            return tensor.name
        length = dtype.itemsize * math.prod(tensor.shape)
        alignment = _ALIGNMENT if length >= _ALIGNMENT else 64
        offset = -(-self._size // alignment) * alignment
        kind = helper.np_dtype_to_tensor_dtype(dtype)
        proto = TensorProto(name=tensor.name, dims=tensor.shape, data_type=kind, data_location=TensorProto.EXTERNAL)
        for key, value in (("location", self._data_file), ("offset", offset), ("length", length)):
            proto.external_data.add(key=key, value=str(value))
        self._initializers.append(proto)
        self._weights[tensor.name] = offset, tensor, dtype
        self._size = offset + length
        return tensor.name

    def loop(self, times: str, body: Callable[[str], str]) -> str:
        """Add a loop that runs `body` with each step's number. Its float results are stacked along a new first axis."""
        outer, self._nodes = self._nodes, []
        step = f"step_{next(self._numbers)}"
        condition = f"going_{next(self._numbers)}"  # ONNX's Loop passes a condition along, which stays true here
        result = body(step)
        next_condition = self.node("Identity", condition)
        value = helper.make_tensor_value_info
        inputs = [value(step, TensorProto.INT64, []), value(condition, TensorProto.BOOL, [])]
        outputs = [value(next_condition, TensorProto.BOOL, []), value(result, TensorProto.FLOAT, None)]
        graph = helper.make_graph(self._nodes, step, inputs, outputs)
        self._nodes = outer
        return self.node("Loop", times, self.constant(np.array(True)), body=graph)

    def output(self, name: str, x: str, kind: int, shape: list[str | int] | None) -> None:
        self._nodes.append(helper.make_node("Identity", [x], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, kind, shape))

    def write_graph(self, path: Path) -> None:
        with publishing(path) as draft:
            draft.write_bytes(self.serialise())

    def write_weights(self, path: Path) -> None:
        with publishing(path) as draft, draft.open("wb") as file, np.errstate(over="ignore"):
            for offset, tensor, dtype in self._weights.values():
                file.seek(offset)
                file.write(np.ascontiguousarray(tensor.load(), dtype).data)

    def serialise(self) -> bytes:
        model = helper.make_model(
            helper.make_graph(self._nodes, "layertap", self.inputs, self._outputs, self._initializers),
            opset_imports=[helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)],
            ir_version=9,
            producer_name="layertap",
        )
        return bytes(model.SerializeToString())
