"""The float32 back end: the padding-free graph under ONNX Runtime."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from layertap_engine.backends.cache import cached_file, entry_for, key_of
from layertap_engine.backends.protocol import Abilities, batch_tokens_for
from layertap_engine.config.choices import BackendName
from layertap_engine.config.taps import SCORE, Tap
from layertap_engine.models.model import Model
from layertap_engine.system.errors import log
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Floats
from layertap_kernels.pooling import pool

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


def import_runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, on import; without it, use is reported
    import onnxruntime

    return onnxruntime


def open_session(graph: bytes, weights_folder: Path | None = None) -> Any:
    """A CPU session whose runs stay on the thread that calls them."""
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
    """The folder that holds the weights, and the graph. They differ if the cache has become read-only."""

    # The writers import onnx themselves: that takes over a second, and a warm cache does not need it.
    def write_weights(path: Path) -> None:
        from .graph import trace

        log.info("Exporting %s to ONNX. This happens once.", model.card.name)
        trace(model.network, [last], WEIGHTS).write_weights(path)

    def write_graph(path: Path) -> None:
        from .graph import trace

        trace(model.network, taps, WEIGHTS).write_graph(path)

    last = Tap(SCORE if model.network.head else "layer", model.network.depth)
    key = entry_for(model, "onnx-score" if model.network.head else "onnx")
    graph = f"graph-{key_of(model.network.ablations, list(taps))}.onnx"
    weights = cached_file(f"{key}/{WEIGHTS}", write_weights)
    return weights.parent, cached_file(f"{key}/{graph}", write_graph)
