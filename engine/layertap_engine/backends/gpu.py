"""Open a back end on a GPU. It is used only after it has matched the CPU on the built-in sample."""

from layertap_engine.config.choices import BackendName
from layertap_engine.config.options import Options
from layertap_engine.models.model import Model
from layertap_engine.system.errors import LayertapError, first_line, log, require
from layertap_engine.system.gpus import require_cuda_torch
from .accuracy import EXACT_LIMIT, FAST_LIMIT, ROW_LIMIT, Sample, device_errors
from .cache import cached_as, entry_for, key_of
from .device import GRID_TOKENS, PACKED_TOKENS, DeviceBackend, Runner
from .device_repair import RepairingRunner
from .onnx.backend import OnnxBackend
from .protocol import Backend, Choice
from .risk import FLOAT16_RISK_LIMIT, RepairRule, SavedWatch, Watch, candidates, from_saved, narrowed, to_saved
from .transformers import TransformersBackend

FLOAT16_LIMIT = 0.75 * FAST_LIMIT
"""The limit on the sample. It leaves less room than int16 gets, since float16's error depends less on the text."""


def open_checked(model: Model, options: Options, name: BackendName, gpu: int) -> Choice:
    """Open a back end on a GPU and check its accuracy. With `--precision fast`, float16 is tried before float32."""
    if name == "transformers":
        return Choice(TransformersBackend(model, options, gpu))
    if options.precision == "fast":
        backend = _in_float16(model, options, name, gpu)
        errors, rare_row, recomputed = device_errors(model, options, backend)
        if max(errors) <= FLOAT16_LIMIT and (rare_row <= ROW_LIMIT or not options.keeps_single_rows):
            return Choice(backend, errors, recomputed=recomputed)
        del backend  # frees the GPU's memory for the next attempt
        log.warning(
            "On a sample, float16 is off by %.1e in a layer of %s, and a rare row would be off by about %.0e. That is "
            "too near the limits of %.0e and %.0e. Computing in float32 instead, which is slower.",
            *(max(errors), model.card.name, rare_row, FAST_LIMIT, ROW_LIMIT),
        )
    return Choice(_in_float32(model, options, name, gpu))


def _in_float32(model: Model, options: Options, name: BackendName, gpu: int) -> DeviceBackend:
    backend = _backend_of(_gpu_runner(model, options, name, gpu, half=False), model)
    worst = max(device_errors(model, options, backend).layers)
    if worst <= (FLOAT16_LIMIT if options.precision == "fast" else EXACT_LIMIT):
        return backend
    raise LayertapError(
        f"On a sample, the {name} back end on GPU {gpu} differs from the CPU by {worst:.1e}, even in float32. "
        "Try the other --backend, or --device cpu."
    )


def _in_float16(model: Model, options: Options, name: BackendName, gpu: int) -> DeviceBackend:
    """Open a back end in float16. If the model has tokens at risk, it is loaded in float32 as well, to repair them."""
    sample, depth = Sample(model, options), max(options.layers)

    def find_watch() -> SavedWatch:
        watch = {layer: block for layer, block in candidates(model, 1).items() if layer <= depth}
        backend = _backend_of(_gpu_runner(model, options, name, gpu, half=True, watch=watch), model)
        readings = [reading for batch in sample.batches for reading in backend.read_neurons(batch)]
        return to_saved(narrowed(watch, readings)[0])

    watch: Watch = {}
    if options.keeps_single_rows:
        path = f"{entry_for(model, 'reference')}/watched-{key_of(sample.key, depth)}"
        watch = from_saved(model.network, cached_as(SavedWatch, path, find_watch))
    runner = _gpu_runner(model, options, name, gpu, half=True, watch=watch)
    if watch:
        repair = RepairRule(watch, FLOAT16_RISK_LIMIT, sample.specials)
        runner = RepairingRunner(runner, _for_repairs(model, options, name, gpu), repair, causal=model.causal)
    return _backend_of(runner, model)


def _for_repairs(model: Model, options: Options, name: BackendName, gpu: int) -> Backend:
    try:
        return _in_float32(model, options, name, gpu)
    except LayertapError as error:
        log.warning("Inputs with a token at risk will run again on the CPU, which is slow. %s", error)
        return OnnxBackend(model, options.taps, maximum=options.pool == "max")


def _backend_of(runner: Runner, model: Model) -> DeviceBackend:
    return DeviceBackend(runner, PACKED_TOKENS if runner.packed else GRID_TOKENS, model.network)


def _gpu_runner(
    model: Model, options: Options, name: BackendName, gpu: int, half: bool, watch: Watch | None = None
) -> Runner:
    if name == "torch":
        return torch_runner(model, options, gpu, half=half, watch=watch)
    from .onnx.cuda import OnnxRunner  # it imports onnx, which takes over a second

    return OnnxRunner(model, options, gpu, half=half, watch=watch or {})


def torch_runner(model: Model, options: Options, gpu: int | None, *, half: bool, watch: Watch | None = None) -> Runner:
    if gpu is None:
        require("torch.nn.attention.varlen", "--backend torch runs on torch 2.11 or later")
    else:
        require_cuda_torch("--backend torch runs on the GPU")
    try:
        from .torch.runner import TorchRunner  # it imports torch, which may be missing

        return TorchRunner(model.network, options, gpu, half=half, watch=watch)
    except (ImportError, RuntimeError) as error:
        where = "the CPU" if gpu is None else f"GPU {gpu}"
        raise LayertapError(
            f"Cannot load the model on {where}: {first_line(error)}. It needs free memory, and torch 2.11 or later."
        ) from error
