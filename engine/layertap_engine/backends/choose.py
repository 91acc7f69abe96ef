"""Pick the device and the back end for a run."""

import logging
from dataclasses import dataclass

from layertap_engine.backends.backend import Backend, batch_tokens_for
from layertap_engine.backends.device import DeviceBackend
from layertap_engine.backends.gpu import PREFERENCE, open_on_gpu, require_cuda_torch
from layertap_engine.backends.guard import FAST_LIMIT, by_layer, native_errors
from layertap_engine.backends.native import NativeBackend
from layertap_engine.backends.native_weights import NativeWeights
from layertap_engine.backends.onnx_runtime import OnnxBackend
from layertap_engine.backends.transformers import TransformersBackend
from layertap_engine.devices import device_kind, parse_device
from layertap_engine.errors import InputError, LayertapError
from layertap_engine.extras import require
from layertap_engine.models.families import FAMILIES
from layertap_engine.models.model import Model
from layertap_engine.models.torch_module import TorchModule
from layertap_engine.options import BackendName, Options
from layertap_kernels.tiles import best_variant

SAMPLE_LIMIT = FAST_LIMIT / 2
"""A corpus can be harder on a model than the built-in sample is."""
SPECIAL_LIMIT = FAST_LIMIT / 3
"""For stores with rows for special tokens. In BERT's last blocks, an occasional [SEP] magnifies any error."""

log = logging.getLogger("layertap")


@dataclass(frozen=True)
class Choice:
    backend: Backend
    error: tuple[float, ...] | None
    """For each requested layer, or None if the back end computes in float32."""
    gpus: tuple[int, ...] = ()
    """The back end runs on the first. The others are for more processes."""


def check_backend(name: BackendName, device: str, model: Model, options: Options) -> None:
    """Refuse at once what could never run."""
    if name in ("onnx", "native", "torch") and isinstance(model.body, TorchModule):
        raise InputError(f"{model.card.name} runs only on the transformers back end. Leave out --backend {name}.")
    if options.sites != ("layer",) and isinstance(model.body, TorchModule):
        raise InputError(
            f"--sites {options.sites[-1]} lies inside a block, and {model.card.name} runs on the transformers back "
            f"end, which gives only layers. Use {FAMILIES}, on another --backend."
        )
    if (
        isinstance(model.body, TorchModule)
        and model.body.lent
        and device_kind(device) not in ("auto", model.body.device.type)
    ):
        raise InputError(f"A live module runs where it is, on {model.body.device}. Move it, or leave out the device.")
    if name == "native" and device_kind(device) == "cuda":
        raise InputError(f"--backend native runs on the CPU. Leave it out, or leave out --device {device}.")
    if name == "native" and options.precision == "exact":
        raise InputError("--backend native multiplies in int16, and --precision exact needs float32. Drop one of them.")
    if name == "native" and best_variant() is None:
        raise InputError(
            "The native back end needs an x86 processor with AVX2, and this one has none. "
            "Use another machine, or start a new store with --backend onnx."
        )


def choose_backend(model: Model, options: Options, name: BackendName, device: str, threads: int) -> Choice:
    """Only `--device auto` may end up on the CPU when there is a GPU, and it says so."""
    lent = isinstance(model.body, TorchModule) and model.body.lent
    if isinstance(model.body, TorchModule) and name == "auto":
        log.warning("%s runs on the transformers back end, which is slower than layertap's own.", model.card.name)
    if name != "native" and not lent and (gpus := parse_device(device)):
        try:
            return _on_gpu(model, options, name, gpus)
        except LayertapError as error:
            if device_kind(device) != "auto":
                raise
            log.warning("There is a GPU, but this runs on the CPU. %s", error)
    return _on_cpu(model, options, name, threads)


def _on_gpu(model: Model, options: Options, name: BackendName, gpus: tuple[int, ...]) -> Choice:
    if isinstance(model.body, TorchModule):
        require_cuda_torch(f"{model.card.name} runs through transformers")
        model.body.move(f"cuda:{gpus[0]}")
        return Choice(TransformersBackend(model.body, options.layers, maximum=options.pool == "max"), None, gpus)
    refusals = []
    for candidate in PREFERENCE if name == "auto" else (name,):
        try:
            backend, errors = open_on_gpu(model, options, candidate, gpus[0])
        except LayertapError as error:
            refusals.append(error)
        else:
            log.info("Using the %s back end on GPU %d, in %s.", candidate, gpus[0], "float16" if errors else "float32")
            return Choice(backend, errors, gpus)
    raise type(refusals[-1])(" Or: ".join(map(str, refusals))) from refusals[-1]


def _on_cpu(model: Model, options: Options, name: BackendName, threads: int) -> Choice:
    maximum = options.pool == "max"
    if isinstance(model.body, TorchModule):
        return Choice(TransformersBackend(model.body, options.layers, maximum=maximum), None)
    if name == "torch":
        require("torch.nn.attention.varlen", "--backend torch runs on torch 2.11 or later")
        from layertap_engine.backends.torch_runner import TorchRunner

        return Choice(
            DeviceBackend(TorchRunner(model.body, options, None, half=False), batch_tokens_for(model.body)), None
        )
    if name != "onnx" and options.precision == "fast" and (variant := best_variant()):
        weights = NativeWeights(model)
        errors = native_errors(model, options, weights, variant, threads)
        if (worst := max(errors)) <= (SPECIAL_LIMIT if options.special == "keep" else SAMPLE_LIMIT):
            return Choice(NativeBackend(weights, options.taps, variant, maximum=maximum), by_layer(errors, options))
        log.warning(
            "On a sample, the native back end is off by %.1e in %s %d of %s, so it cannot promise %.0e. "
            "Computing in float32 instead, which is slower.",
            *(worst, *options.taps[errors.index(worst)], model.card.name, FAST_LIMIT),
        )
    return Choice(OnnxBackend(model, options.taps, maximum=maximum), None)
