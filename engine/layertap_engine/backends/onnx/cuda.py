"""The ONNX back end on CUDA: its session, and its graph, which also pools, computes statistics and casts.

ONNX Runtime silently falls back to the CPU by default, and here it never may. So every index is an input of the graph.
A node that computed one would be placed on the CPU, and would stall the GPU.
"""

import contextlib
import io
import re
import threading
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from layertap_engine.backends.cache import cached_file, entry_for
from layertap_engine.backends.device import NO_MEMORY, OutOfMemory, Outputs, grid_of, outputs_of
from layertap_engine.backends.risk import Watch, WatchedBlock
from layertap_engine.config.choices import BackendName
from layertap_engine.config.layers import Tap, group_by_width, taps_of
from layertap_engine.config.options import Options
from layertap_engine.models.forward import Forward
from layertap_engine.models.model import Model
from layertap_engine.models.network import Activation, Edit, Linear, Network, Norm, Rotary, SelfAttention
from layertap_engine.system.errors import InputError, LayertapError, first_line
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.ragged import owners, ranges
from .backend import WEIGHTS, import_runtime, session_options
from .builder import GraphBuilder
from .graph import OnnxOps

PROVIDER = "CUDAExecutionProvider"
_ATTENTION_KERNELS = 1 | 2 | 16
"""Allows flash, memory-efficient and plain attention. TensorRT's kernels are left out, since they sum in float16."""
_REINSTALL = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
_INPUT_TYPES: dict[str, tuple[int, list[str | int]]] = {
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
    "partials": (TensorProto.INT64, ["partials"]),
}
"""The type and the shape of each input that a graph may have. `_inputs` computes them from a batch."""


class OnnxRunner:
    """The `Runner` for ONNX Runtime on a GPU."""

    name: BackendName = "onnx"
    packed = False

    def __init__(self, model: Model, options: Options, gpu: int, *, half: bool, watch: Watch) -> None:
        def write_weights(path: Path) -> None:
            whole = trace_for_cuda(model.network, taps_of([model.network.depth]), options, WEIGHTS, half=half)
            whole.write_weights(path)

        network = model.network
        is_biased = any(block.attention.is_biased(options.max_length) for block in network.blocks)
        lacking = {
            "--score": network.head,
            f"the window, the cap or the relative bias of {model.card.name}": is_biased,
            f"the token dropout of {model.card.name}": network.embeddings.dropped_id is not None,
        }
        if what := next((name for name, is_needed in lacking.items() if is_needed), None):
            raise InputError(f"On a GPU, --backend onnx cannot compute {what}. Use --backend torch, or --device cpu.")
        check_runtime()
        entry = entry_for(model, "onnx-cuda16" if half else "onnx-cuda32")
        folder = cached_file(f"{entry}/{WEIGHTS}", write_weights).parent
        graph = trace_for_cuda(model.network, options.taps, options, WEIGHTS, half=half, watch=watch).serialise()
        self._session, self._device = open_cuda_session(graph, folder, gpu)
        self._options, self._watch, self._lock = options, watch, threading.Lock()

    def __call__(self, batch: PackedBatch, whole: Ints, partials: Ints) -> Outputs:
        inputs = _inputs(batch) | {"whole": whole, "partials": partials}
        binding = self._session.io_binding()
        try:
            for wanted in self._session.get_inputs():
                binding.bind_cpu_input(wanted.name, inputs[wanted.name])
            for output in self._session.get_outputs():
                binding.bind_output(output.name, *self._device)
            with self._lock:  # one batch computes, while others are copied
                self._session.run_with_iobinding(binding)
            outputs = binding.copy_outputs_to_cpu()
        except Exception as error:  # ONNX Runtime's errors share no base class
            if NO_MEMORY.search(str(error)):
                raise OutOfMemory from None
            raise LayertapError(
                f"ONNX Runtime failed on the GPU: {first_line(error)}. Try --backend torch, in a new store."
            ) from error
        return outputs_of(outputs, self._options, self._watch)


def check_runtime() -> None:
    """Load NVIDIA's libraries, from their pip packages if those are installed. Raises an error if any is missing."""
    runtime = import_runtime()
    if PROVIDER not in runtime.get_available_providers():
        both = all(any(metadata.distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu"))
        cause = "onnxruntime has overwritten onnxruntime-gpu" if both else "this build of ONNX Runtime has no CUDA"
        raise InputError(f"--backend onnx cannot use the GPU, because {cause}. Run: {_REINSTALL}")
    with contextlib.redirect_stdout(io.StringIO()) as complaints:  # it prints its failures, and raises nothing
        runtime.preload_dlls()
    if missing := re.findall(r"Failed to load (\S+):", complaints.getvalue()):
        raise InputError(
            f"--backend onnx needs {', '.join(Path(name).name for name in missing)} to use the GPU. "
            "Install layertap's cuda extra."
        )


def open_cuda_session(graph: bytes, weights_folder: Path, gpu: int) -> tuple[Any, tuple[str, int]]:
    """Open a session that cannot fall back to the CPU. Also returns the device to bind its outputs to."""
    options = session_options(weights_folder)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")  # for single nodes
    settings = {"device_id": gpu, "use_tf32": 0, "sdpa_kernel": _ATTENTION_KERNELS}
    remedy = f"Install layertap's cuda extra, and check that the driver is new enough. If that fails: {_REINSTALL}"
    try:
        session = import_runtime().InferenceSession(graph, options, providers=[(PROVIDER, settings)], enable_fallback=0)
    except Exception as error:
        raise InputError(f"ONNX Runtime cannot start on GPU {gpu}: {first_line(error)}. {remedy}") from error
    if PROVIDER not in session.get_providers():
        raise InputError(f"ONNX Runtime has chosen the CPU in place of GPU {gpu}. {remedy}")
    session.disable_fallback()
    return session, ("cuda", gpu)


def _inputs(batch: PackedBatch) -> dict[str, NDArray[Any]]:
    """Compute the graph's inputs for a batch.

    For pooling, `firsts` has each span's first token, `others` has the remaining tokens of all spans, and `owners` has
    the span that each of those belongs to.
    """
    to_grid, filled = grid_of(batch.offsets)
    # One more span, of the first token twice, keeps `others` from being empty. Nothing reads it.
    firsts, counts = np.append(batch.starts, 0), np.append(batch.stops - batch.starts, 2)
    others = ranges(firsts + 1, counts - 1)
    others[-1] = 0
    return {
        "input_ids": batch.ids,
        "position_ids": batch.positions,
        "token_type_ids": batch.segments,
        "offsets": batch.offsets.astype(np.int32),
        # The grid's filled cells in order, and then its padding.
        "token_offset": np.argsort(~filled.ravel(), kind="stable").astype(np.int32).reshape(filled.shape),
        "to_grid": to_grid,
        "from_grid": np.flatnonzero(filled),
        "firsts": firsts,
        "others": others,
        "owners": owners(counts - 1)[:, None],
        "counts": counts.astype(np.float32)[:, None],
    }


class CudaOps(OnnxOps):
    """`OnnxOps` for CUDA. With `half`, products and attention are float16, and the residual stream stays float32."""

    def __init__(self, network: Network, data_file: str, *, half: bool, maximum: bool) -> None:
        super().__init__(network, data_file)
        self._half, self._maximum = half, maximum
        self._product_type = np.dtype("<f2" if half else "<f4")
        self._float16_values: set[str] = set()
        self._casts: dict[str, str] = {}
        self._pooled: dict[str, str] = {}

    def linear(self, x: str, w: Linear, activation: Activation | None = None, residual: str | None = None) -> str:
        y = self._mark_product_type(super().linear(self._cast(x, half=self._half), w, activation))
        return self.add(y, residual) if residual else y

    def add(self, x: str, y: str) -> str:
        return super().add(self._cast(x, half=False), self._cast(y, half=False))

    def scale(self, x: str, factors: Floats) -> str:
        return self._mark_product_type(super().scale(self._cast(x, half=self._half), factors))

    def edit(self, x: str, edit: Edit) -> str:
        return super().edit(self._cast(x, half=False), edit)

    def norm(self, x: str, w: Norm) -> str:
        return super().norm(self._cast(x, half=False), w)

    def gate(self, gates: str, x: str, activation: Activation) -> str:
        return self._mark_product_type(super().gate(gates, x, activation))

    def norm_heads(self, x: str, w: Norm, heads: int) -> str:
        return self._to_product_type(super().norm_heads(self._cast(x, half=False), w, heads))

    def rotate(self, x: str, rotary: Rotary, heads: int, head_width: int) -> str:
        return self._to_product_type(super().rotate(self._cast(x, half=False), rotary, heads, head_width))

    def attention(self, query: str, key: str, value: str, attention: SelfAttention) -> str:
        key, value = (self._repeat_for_query_heads(x, attention) for x in (key, value))
        settings = {"domain": "com.microsoft", "num_heads": attention.heads, "scale": attention.scale}
        if not attention.causal:
            inputs = query, key, value, "", "token_offset", "offsets"
            return self._mark_product_type(self._node("PackedMultiHeadAttention", *inputs, **settings))
        # The packed operator cannot be causal. The grid's padding is on the right, where a causal model does not look.
        grids = (self._node("Gather", x, "to_grid") for x in (query, key, value))
        grid = self._node("MultiHeadAttention", *grids, unidirectional=1, **settings)
        flat = self._node("Reshape", grid, self._constant([-1, attention.width]))
        return self._mark_product_type(self._node("Gather", flat, "from_grid"))

    def tap(self, name: str, x: str, width: int) -> None:
        """Pool each span, by starting from its first token and scattering its other tokens onto that."""
        node, x = self._node, self._cast(x, half=False)
        firsts, others = node("Gather", x, "firsts"), node("Gather", x, "others")
        total = node("ScatterND", firsts, "owners", others, reduction="add")
        if self._maximum:
            largest = node("ScatterND", firsts, "owners", others, reduction="max")
            # A maximum would hide NaN and minus infinity. With either, total - total is NaN, and otherwise it is 0.
            pooled = node("Add", largest, node("Sub", total, total))
        else:
            pooled = node("Div", total, "counts")
        self._pooled[name] = node("Unsqueeze", pooled, self._constant([0]))

    def read(self, block: WatchedBlock, source: str, stream: str) -> None:
        """Add the outputs that make up a watched block's `NeuronReading`."""
        node, constant = self._node, self._constant
        source, stream = self._cast(source, half=False), self._cast(stream, half=False)
        inputs = node("Gemm", source, constant(block.weight), constant(block.bias), transB=1)
        lengths = node("Sqrt", node("ReduceSum", node("Mul", stream, stream), constant([1]), keepdims=0))
        self.graph.output(f"inputs in {block.layer}", inputs, TensorProto.FLOAT, None)
        self.graph.output(f"lengths in {block.layer}", lengths, TensorProto.FLOAT, None)

    def finish(self, taps: Sequence[Tap], options: Options) -> None:
        """Add the outputs that make up the `Results` of these taps, which all have one width."""
        node, constant = self._node, self._constant

        def total(x: str, axis: int) -> str:
            return node("ReduceSum", x, constant([axis]))

        pooled = node("Concat", *(self._pooled[tap.name] for tap in taps), axis=0)
        first = taps[0].name
        rows = node("Gather", pooled, "whole", axis=1)
        norms = node("Sqrt", total(node("Mul", rows, rows), 2))
        shift = node("Gather", rows, constant([0]), axis=1)
        sums = [shift]
        for values in (node("Sub", rows, shift), node("Div", rows, node("Max", norms, constant(1e-30)))):
            sums += [total(values, 1), total(node("Mul", values, values), 1)]
        self.graph.output(f"sums from {first}", node("Concat", *sums, axis=1), TensorProto.FLOAT, None)
        self.graph.output(f"norms from {first}", node("Squeeze", norms, constant([2])), TensorProto.FLOAT, None)
        self.graph.output(f"partials from {first}", node("Gather", pooled, "partials", axis=1), TensorProto.FLOAT, None)
        if not options.no_vectors:
            half = options.dtype == "float16"
            kind = TensorProto.FLOAT16 if half else TensorProto.FLOAT
            self.graph.output(f"vectors from {first}", self._cast(rows, half=half), kind, None)

    def _to_product_type(self, x: str) -> str:
        return self._mark_product_type(self._cast(x, half=self._half))

    def _mark_product_type(self, x: str) -> str:
        """Note that `x` has the type that products have, so that `_cast` knows it."""
        if self._half:
            self._float16_values.add(x)
        return x

    def _cast(self, x: str, *, half: bool) -> str:
        if half == (x in self._float16_values):
            return x
        if x not in self._casts:
            self._casts[x] = self._node("Cast", x, to=TensorProto.FLOAT16 if half else TensorProto.FLOAT)
        return self._casts[x]


def trace_for_cuda(
    network: Network, taps: Sequence[Tap], options: Options, data_file: str, *, half: bool, watch: Watch | None = None
) -> GraphBuilder:
    """Build the graph for a GPU. It declares only the inputs that it uses."""
    ops = CudaOps(network, data_file, half=half, maximum=options.pool == "max")

    def observe(layer: int, source: str, stream: str) -> None:
        if watch and layer in watch:
            ops.read(watch[layer], source, stream)

    Forward(ops, network, taps, observe).run()
    for same_width in group_by_width(taps):
        ops.finish(same_width, options)
    used = ops.graph.used
    ops.graph.inputs = [
        helper.make_tensor_value_info(name, *kind) for name, kind in _INPUT_TYPES.items() if name in used
    ]
    return ops.graph
