"""Pick the back end for a run."""

import logging
from dataclasses import dataclass

from layertap_engine.backends.backend import Backend
from layertap_engine.backends.guard import native_errors
from layertap_engine.backends.native import NativeBackend
from layertap_engine.backends.native_weights import NativeWeights
from layertap_engine.backends.onnx_runtime import OnnxBackend
from layertap_engine.backends.transformers import TransformersBackend
from layertap_engine.errors import InputError
from layertap_engine.models.model import Model
from layertap_engine.models.torch_module import TorchModule
from layertap_engine.options import BackendName, Options
from layertap_kernels.tiles import best_variant

FAST_LIMIT = 2e-3
SAMPLE_LIMIT = FAST_LIMIT / 2
"""A corpus can be harder on a model than the built-in sample is."""

log = logging.getLogger("layertap")


@dataclass(frozen=True)
class Choice:
    backend: Backend
    error: tuple[float, ...] | None
    """For each requested layer, or None if the back end computes in float32."""


def check_backend(name: BackendName, model: Model, options: Options) -> None:
    """Refuse at once what could never run."""
    if name in ("onnx", "native") and isinstance(model.body, TorchModule):
        raise InputError(f"{model.card.name} runs only on the transformers back end. Leave out --backend {name}.")
    if name == "native" and options.precision == "exact":
        raise InputError("--backend native multiplies in int16, and --precision exact needs float32. Drop one of them.")
    if name == "native" and best_variant() is None:
        raise InputError(
            "The native back end needs an x86 processor with AVX2, and this one has none. "
            "Use another machine, or start a new store with --backend onnx."
        )


def choose_backend(model: Model, options: Options, name: BackendName, threads: int) -> Choice:
    maximum = options.pool == "max"
    if isinstance(model.body, TorchModule):
        if name == "auto":
            log.warning("%s runs on the transformers back end, which is slower than layertap's own.", model.card.name)
        return Choice(TransformersBackend(model.body, options.layers, maximum=maximum), None)
    if name != "onnx" and options.precision == "fast" and (variant := best_variant()):
        weights = NativeWeights(model)
        measured = native_errors(model, weights, variant, threads)
        worst = max(options.layers, key=measured.__getitem__)
        if measured[worst] <= SAMPLE_LIMIT:
            errors = tuple(measured[layer] for layer in options.layers)
            return Choice(NativeBackend(weights, options.layers, variant, maximum=maximum), errors)
        log.warning(
            "On a sample, the native back end is off by %.1e in layer %d of %s, so it cannot promise %.0e. "
            "Computing in float32 instead, which is slower.",
            *(measured[worst], worst, model.card.name, FAST_LIMIT),
        )
    return Choice(OnnxBackend(model, options.layers, maximum=maximum), None)
