"""The ONNX back end on CUDA. ONNX Runtime likes to fall back to the CPU in silence, and here it never may."""

import contextlib
import io
import re
import threading
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layertap_engine.backends.cache import cached_file, entry_for
from layertap_engine.backends.device import NO_MEMORY, OutOfMemory, Results, grid_of, results_of
from layertap_engine.config.choices import BackendName
from layertap_engine.config.options import Options
from layertap_engine.config.taps import taps_of
from layertap_engine.models.model import Model
from layertap_engine.system.errors import InputError, LayertapError, first_line
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Ints
from layertap_kernels.ragged import owners, ranges
from .backend import WEIGHTS, import_runtime, session_options
from .cuda_graph import trace_for_cuda

PROVIDER = "CUDAExecutionProvider"
_ATTENTION_KERNELS = 1 | 2 | 16  # flash, memory-efficient and plain. Those from TensorRT sum in float16
_REINSTALL = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"


class OnnxRunner:
    name: BackendName = "onnx"
    packed = False

    def __init__(self, model: Model, options: Options, gpu: int, *, half: bool) -> None:
        def write_weights(path: Path) -> None:
            whole = trace_for_cuda(model.network, taps_of([model.network.depth]), options, WEIGHTS, half=half)
            whole.write_weights(path)

        network = model.network
        if network.head or any(block.attention.is_biased(options.max_length) for block in network.blocks):
            what = "--score" if network.head else f"the window or the relative bias of {model.card.name}"
            raise InputError(f"On a GPU, --backend onnx cannot compute {what}. Use --backend torch, or --device cpu.")
        check_runtime()
        folder = cached_file(
            f"{entry_for(model, 'onnx-cuda16' if half else 'onnx-cuda32')}/{WEIGHTS}", write_weights
        ).parent
        graph = trace_for_cuda(model.network, options.taps, options, WEIGHTS, half=half).serialise()
        self._session, self._device = open_cuda_session(graph, folder, gpu)
        self._options, self._lock = options, threading.Lock()

    def __call__(self, batch: PackedBatch, whole: Ints, pieces: Ints) -> list[Results]:
        inputs, binding = _inputs(batch) | {"whole": whole, "pieces": pieces}, self._session.io_binding()
        try:
            for wanted in self._session.get_inputs():
                binding.bind_cpu_input(wanted.name, inputs[wanted.name])
            for output in self._session.get_outputs():
                binding.bind_output(output.name, *self._device)
            with self._lock:  # one batch computes, while others are copied
                self._session.run_with_iobinding(binding)
            outputs = binding.copy_outputs_to_cpu()
        except Exception as error:  # its errors share no base class
            if NO_MEMORY.search(str(error)):
                raise OutOfMemory from None
            raise LayertapError(
                f"ONNX Runtime failed on the GPU: {first_line(error)}. Try --backend torch, in a new store."
            ) from error
        return results_of(outputs, self._options)


def check_runtime() -> None:
    """Load NVIDIA's libraries, from their pip packages if they are there, or say what is missing."""
    runtime = import_runtime()
    if PROVIDER not in runtime.get_available_providers():
        both = all(any(metadata.distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu"))
        cause = "onnxruntime has overwritten onnxruntime-gpu" if both else "this build of ONNX Runtime has no CUDA"
        raise InputError(f"--backend onnx cannot use the GPU, because {cause}. Run: {_REINSTALL}")
    with contextlib.redirect_stdout(io.StringIO()) as complaints:  # it prints them, and raises nothing
        runtime.preload_dlls()
    if missing := re.findall(r"Failed to load (\S+):", complaints.getvalue()):
        raise InputError(
            f"--backend onnx needs {', '.join(Path(name).name for name in missing)} to use the GPU. "
            "Install layertap's cuda extra."
        )


def open_cuda_session(graph: bytes, weights_folder: Path, gpu: int) -> tuple[Any, tuple[str, int]]:
    """The session, and where its outputs go."""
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
