"""Run graphs in float32 with ONNX Runtime on the CPU. The graphs and their weights are cached."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from layertap_engine.backends.cache import cached_file, entry_for, key_of
from layertap_engine.backends.protocol import Abilities, batch_tokens_for
from layertap_engine.config.choices import BackendName
from layertap_engine.config.layers import SCORE, Tap
from layertap_engine.models.model import Model
from layertap_engine.models.network import Head
from layertap_engine.system.errors import log
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Floats
from layertap_kernels.pooling import pool

if TYPE_CHECKING:
    from .builder import GraphBuilder

ONNX = Abilities("network")
WEIGHTS = "weights.bin"


class OnnxBackend:
    name: BackendName = "onnx"

    def __init__(self, model: Model, taps: Sequence[Tap], *, maximum: bool) -> None:
        folder, graph = _cached_graph(model, taps)
        self._session = open_session(graph.read_bytes(), folder)
        self._names, self._maximum = [tap.name for tap in taps], maximum
        self.batch_tokens = self.least_tokens = batch_tokens_for(model.network)

    def run(self, batch: PackedBatch) -> list[Floats]:
        inputs = {
            "input_ids": batch.ids,
            "position_ids": batch.positions,
            "token_type_ids": batch.segments,
            "offsets": batch.offsets,
        }
        if batch.targets is not None:
            return list(self._session.run(self._names, inputs | {"scored": batch.starts, "targets": batch.targets}))
        states = self._session.run(self._names, inputs)
        return [pool(layer, batch.starts, batch.stops, maximum=self._maximum) for layer in states]


class OnnxHead:
    """Runs a model's prediction head by itself, on vectors from the last layer."""

    def __init__(self, model: Model, head: Head) -> None:
        def build() -> "GraphBuilder":
            from .graph import trace_head  # it imports onnx, which takes over a second

            return trace_head(model.network, head, weights_file)

        entry = entry_for(model, "onnx-head")
        key = key_of([(w.outputs, w.bias is not None) for w in head.slices])
        weights_file = f"weights-{key}.bin"
        weights = cached_file(f"{entry}/{weights_file}", lambda path: build().write_weights(path))
        graph = cached_file(f"{entry}/graph-{key}.onnx", lambda path: build().write_graph(path))
        self._session = open_session(graph.read_bytes(), weights.parent)

    def logits(self, states: Floats) -> Floats:
        """Return the logits, (rows, vocabulary), up to a constant in each row. Threads may call this at once."""
        return cast(Floats, self._session.run(None, {"states": states})[0])


def import_runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # unless this is set at import, it reports usage to Microsoft
    import onnxruntime

    return onnxruntime


def open_session(graph: bytes, weights_folder: Path | None = None) -> Any:
    """Open a session on the CPU. Each of its runs uses only the thread that calls it."""
    return import_runtime().InferenceSession(graph, session_options(weights_folder), providers=["CPUExecutionProvider"])


def session_options(weights_folder: Path | None) -> Any:
    options = import_runtime().SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_mem_pattern = False  # it keeps a plan for every input shape, and shapes seldom repeat
    options.log_severity_level = 3
    if weights_folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights_folder))
    return options


def _cached_graph(model: Model, taps: Sequence[Tap]) -> tuple[Path, Path]:
    """Return the folder that holds the weights, and the graph's file.

    The graph lies in another folder if the cache has become read-only since the weights were written.
    """

    # The writers import onnx themselves: that takes over a second, and a warm cache does not need it.
    def write_weights(path: Path) -> None:
        from .graph import trace

        log.info("Exporting %s to ONNX. This happens once.", model.card.name)
        trace(model.network, [last], WEIGHTS).write_weights(path)

    def write_graph(path: Path) -> None:
        from .graph import trace

        trace(model.network, taps, WEIGHTS).write_graph(path)

    last = Tap(SCORE if model.network.head else "layer", model.network.depth)
    entry = entry_for(model, "onnx-score" if model.network.head else "onnx")
    graph = f"graph-{key_of(model.network.ablations, list(taps))}.onnx"
    weights = cached_file(f"{entry}/{WEIGHTS}", write_weights)
    return weights.parent, cached_file(f"{entry}/{graph}", write_graph)
