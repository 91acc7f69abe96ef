"""Open a back end on a GPU, and let it run only once it has matched the CPU on a sample."""

from collections.abc import Collection
from importlib import metadata

from layertap_engine.config.choices import BackendName
from layertap_engine.config.options import Options
from layertap_engine.models.model import Model
from layertap_engine.system.errors import LayertapError, log
from layertap_engine.system.extras import require
from .device import GRID_TOKENS, PACKED_TOKENS, DeviceBackend, Runner
from .guard import EXACT_LIMIT, FAST_LIMIT, device_errors
from .protocol import Backend
from .torch.backend import open_torch_runner
from .transformers import TransformersBackend

PREFERENCE: tuple[BackendName, ...] = ("torch", "onnx", "transformers")
"""One that has been measured on a GPU goes first. Neither has, and more of torch's path runs in the CPU tests."""
HALF_LIMIT = 0.75 * FAST_LIMIT
"""Rounding to float16 depends less on the text than rounding to int16 does, so it needs less room."""


def open_on_gpu(
    model: Model, options: Options, name: BackendName, gpu: int
) -> tuple[Backend, tuple[float, ...] | None]:
    """The back end, and each layer's error if it computes in float16."""
    if name == "transformers":
        return TransformersBackend(model, options, gpu), None
    for half in (True, False) if options.precision == "fast" else (False,):
        runner = _runner(model, options, name, gpu, half)
        backend = DeviceBackend(runner, PACKED_TOKENS if runner.packed else GRID_TOKENS, model.network)
        errors = device_errors(model, options, backend)
        worst = max(errors)
        if worst <= (HALF_LIMIT if options.precision == "fast" else EXACT_LIMIT):
            return backend, errors if half else None
        del backend, runner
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


def likely_backend(able: Collection[BackendName]) -> BackendName:
    """For a plan that is made where there is no GPU to try them on."""
    cuda_build = any(metadata.distributions(name="torch")) and require("torch", "Planning for a GPU").version.cuda
    return next(name for name in PREFERENCE if name in able and (name != "torch" or cuda_build or len(able) == 1))


def _runner(model: Model, options: Options, name: BackendName, gpu: int, half: bool) -> Runner:
    if name == "torch":
        return open_torch_runner(model, options, gpu, half=half)
    from .onnx.cuda import OnnxRunner  # it imports onnx, which takes over a second

    return OnnxRunner(model, options, gpu, half=half)
