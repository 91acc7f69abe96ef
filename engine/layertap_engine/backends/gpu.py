"""Open a back end on a GPU, and let it run only once it has matched the CPU on a sample."""

import logging
from importlib import metadata

from layertap_engine.backends.device import GPU_BATCH_TOKENS, DeviceBackend, Runner
from layertap_engine.backends.guard import EXACT_LIMIT, FAST_LIMIT, device_errors
from layertap_engine.errors import InputError, LayertapError, first_line
from layertap_engine.extras import require
from layertap_engine.models.model import Model
from layertap_engine.options import BackendName, Options

PREFERENCE: tuple[BackendName, ...] = ("torch", "onnx")
"""One that has been measured on a GPU goes first. Neither has, and more of torch's path runs in the CPU tests."""
HALF_LIMIT = 0.75 * FAST_LIMIT
"""Rounding to float16 depends less on the text than rounding to int16 does, so it needs less room."""

log = logging.getLogger("layertap")


def open_on_gpu(
    model: Model, options: Options, name: BackendName, gpu: int
) -> tuple[DeviceBackend, tuple[float, ...] | None]:
    """The back end, and each layer's error if it computes in float16."""
    for half in (True, False) if options.precision == "fast" else (False,):
        backend = DeviceBackend(_runner(model, options, name, gpu, half), GPU_BATCH_TOKENS)
        errors = device_errors(model, options, backend)
        worst = max(errors)
        if worst <= (HALF_LIMIT if options.precision == "fast" else EXACT_LIMIT):
            return backend, errors if half else None
        del backend
        if half:
            log.warning(
                "On a sample, float16 is off by %.1e for %s, so it cannot promise %.0e. Computing in float32 instead, "
                "which is slower.",
                *(worst, model.card.name, FAST_LIMIT),
            )
    raise LayertapError(
        f"On a sample, the {name} back end on GPU {gpu} differs from the CPU by {worst:.1e}, even in float32. "
        "Try the other --backend, or --device cpu."
    )


def likely_backend() -> BackendName:
    """For a plan that is made where there is no GPU to try them on."""
    cuda_build = any(metadata.distributions(name="torch")) and require("torch", "Planning for a GPU").version.cuda
    return next(name for name in PREFERENCE if name != "torch" or cuda_build)


def require_cuda_torch(reason: str) -> None:
    torch = require("torch", reason)
    if not torch.cuda.is_available():
        fault = "cannot reach the driver, which may be too old" if torch.version.cuda else "was built without CUDA"
        raise InputError(
            f"{reason}, and torch {torch.__version__} {fault}. Install a build that fits, from pytorch.org."
        )


def _runner(model: Model, options: Options, name: BackendName, gpu: int, half: bool) -> Runner:
    if name == "onnx":
        from layertap_engine.backends.onnx_cuda import OnnxRunner

        return OnnxRunner(model, options, gpu, half=half)
    require_cuda_torch("--backend torch runs on the GPU")
    try:
        from layertap_engine.backends.torch_runner import TorchRunner

        return TorchRunner(model.network, options, gpu, half=half)
    except (ImportError, RuntimeError) as error:
        raise LayertapError(
            f"Cannot load the model on GPU {gpu}: {first_line(error)}. It needs free memory, and torch 2.11 or later."
        ) from error
