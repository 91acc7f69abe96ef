"""The graph for ONNX Runtime on CUDA: packed attention, and pooling, statistics and the cast inside it.

Every index comes in as an input. A node that worked one out would be placed on the CPU, and stall the device.
"""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto, helper

from layertap_engine.config.options import Options
from layertap_engine.config.taps import Tap, by_width
from layertap_engine.models.attention import Rotary, SelfAttention
from layertap_engine.models.forward import Forward
from layertap_engine.models.network import Activation, Network
from layertap_engine.models.weights import Linear, Norm
from layertap_kernels.arrays import Floats
from .builder import GraphBuilder
from .graph import OnnxOps

_INPUTS: dict[str, tuple[int, list[str | int]]] = {
    "input_ids": (TensorProto.INT64, ["tokens"]),
    "position_ids": (TensorProto.INT64, ["tokens"]),
    "token_type_ids": (TensorProto.INT64, ["tokens"]),
    "token_offset": (TensorProto.INT32, ["inputs", "longest"]),
    "offsets": (TensorProto.INT32, ["bounds"]),
    "to_grid": (TensorProto.INT64, ["inputs", "longest"]),
    "from_grid": (TensorProto.INT64, ["tokens"]),
    "firsts": (TensorProto.INT64, ["spans"]),
    "others": (TensorProto.INT64, ["others"]),
    "owners": (TensorProto.INT64, ["others", 1]),
    "counts": (TensorProto.FLOAT, ["spans", 1]),
    "whole": (TensorProto.INT64, ["whole"]),
    "pieces": (TensorProto.INT64, ["pieces"]),
}


class CudaOps(OnnxOps):
    """With `half`, products and attention are float16. The residual stream and its norms stay float32."""

    def __init__(self, network: Network, data_file: str, *, half: bool, maximum: bool) -> None:
        super().__init__(network, data_file)
        self._half, self._maximum = half, maximum
        self._product_type = np.dtype("<f2" if half else "<f4")
        self._halves: set[str] = set()
        self._casts: dict[str, str] = {}
        self._pooled: dict[str, str] = {}

    def linear(self, x: str, w: Linear, activation: Activation | None = None, residual: str | None = None) -> str:
        y = self._as_product(super().linear(self._cast(x, half=self._half), w, activation))
        return self.add(y, residual) if residual else y

    def add(self, x: str, y: str) -> str:
        return super().add(self._cast(x, half=False), self._cast(y, half=False))

    def scale(self, x: str, factors: Floats) -> str:
        return self._as_product(super().scale(self._cast(x, half=self._half), factors))

    def norm(self, x: str, w: Norm) -> str:
        return super().norm(self._cast(x, half=False), w)

    def gate(self, gates: str, x: str, activation: Activation) -> str:
        return self._as_product(super().gate(gates, x, activation))

    def norm_heads(self, x: str, w: Norm, heads: int) -> str:
        return self._narrowed(super().norm_heads(self._cast(x, half=False), w, heads))

    def rotate(self, x: str, rotary: Rotary, heads: int, head_width: int) -> str:
        return self._narrowed(super().rotate(self._cast(x, half=False), rotary, heads, head_width))

    def attention(self, query: str, key: str, value: str, attention: SelfAttention) -> str:
        key, value = (self._for_every_head(x, attention) for x in (key, value))
        settings = {"domain": "com.microsoft", "num_heads": attention.heads, "scale": attention.scale}
        if not attention.causal:
            inputs = query, key, value, "", "token_offset", "offsets"
            return self._as_product(self._node("PackedMultiHeadAttention", *inputs, **settings))
        # The packed operator cannot be causal. The grid's padding is on the right, where a causal model does not look.
        grids = (self._node("Gather", x, "to_grid") for x in (query, key, value))
        grid = self._node("MultiHeadAttention", *grids, unidirectional=1, **settings)
        flat = self._node("Reshape", grid, self._constant([-1, attention.width]))
        return self._as_product(self._node("Gather", flat, "from_grid"))

    def tap(self, name: str, x: str, width: int) -> None:
        """Start from each span's first token, and fold in its others."""
        node, x = self._node, self._cast(x, half=False)
        firsts, others = node("Gather", x, "firsts"), node("Gather", x, "others")
        total = node("ScatterND", firsts, "owners", others, reduction="add")
        if self._maximum:  # it would pass over NaN and minus infinity, which make the sum minus itself NaN
            pooled = node(
                "Add", node("ScatterND", firsts, "owners", others, reduction="max"), node("Sub", total, total)
            )
        else:
            pooled = node("Div", total, "counts")
        self._pooled[name] = node("Unsqueeze", pooled, self._constant([0]))

    def finish(self, taps: Sequence[Tap], options: Options) -> None:
        """Emit the fields of the `Results` of some taps of one width."""
        node, constant = self._node, self._constant

        def total(x: str, axis: int) -> str:
            return node("ReduceSum", x, constant([axis]))

        pooled = node("Concat", *(self._pooled[tap.name] for tap in taps), axis=0)
        first = taps[0].name
        rows = node("Gather", pooled, "whole", axis=1)
        norms = node("Sqrt", total(node("Mul", rows, rows), 2))
        sums = [shift := node("Gather", rows, constant([0]), axis=1)]
        for values in (node("Sub", rows, shift), node("Div", rows, node("Max", norms, constant(1e-30)))):
            sums += [total(values, 1), total(node("Mul", values, values), 1)]
        self.graph.output(f"sums from {first}", node("Concat", *sums, axis=1), TensorProto.FLOAT, None)
        self.graph.output(f"norms from {first}", node("Squeeze", norms, constant([2])), TensorProto.FLOAT, None)
        self.graph.output(f"pieces from {first}", node("Gather", pooled, "pieces", axis=1), TensorProto.FLOAT, None)
        if not options.no_vectors:
            half = options.dtype == "float16"
            kind = TensorProto.FLOAT16 if half else TensorProto.FLOAT
            self.graph.output(f"vectors from {first}", self._cast(rows, half=half), kind, None)

    def _narrowed(self, x: str) -> str:
        return self._as_product(self._cast(x, half=self._half))

    def _as_product(self, x: str) -> str:
        if self._half:
            self._halves.add(x)
        return x

    def _cast(self, x: str, *, half: bool) -> str:
        if half == (x in self._halves):
            return x
        if x not in self._casts:
            self._casts[x] = self._node("Cast", x, to=TensorProto.FLOAT16 if half else TensorProto.FLOAT)
        return self._casts[x]


def trace_for_cuda(
    network: Network, taps: Sequence[Tap], options: Options, data_file: str, *, half: bool
) -> GraphBuilder:
    ops = CudaOps(network, data_file, half=half, maximum=options.pool == "max")
    Forward(ops, network, taps).run()
    for alike in by_width(taps):
        ops.finish(alike, options)
    used = ops.graph.used
    ops.graph.inputs = [helper.make_tensor_value_info(name, *kind) for name, kind in _INPUTS.items() if name in used]
    return ops.graph
