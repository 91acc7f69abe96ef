"""Choose the device and the back end for a run, and open that back end."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from importlib import metadata

from layertap_engine.config.choices import BackendName, Device
from layertap_engine.config.options import Options
from layertap_engine.models.families.registry import FAMILIES
from layertap_engine.models.model import Model
from layertap_engine.system.errors import InputError, LayertapError, log, require
from layertap_engine.system.gpus import device_kind, parse_device
from .device import DeviceBackend
from .gpu import open_checked, torch_runner
from .native.backend import NATIVE
from .native.mixed_precision import PrecisionSearch
from .onnx.backend import ONNX, OnnxBackend
from .protocol import Abilities, Choice, batch_tokens_for
from .transformers import TRANSFORMERS, TransformersBackend

BACKENDS: dict[BackendName, Abilities] = {
    "native": NATIVE,
    "onnx": ONNX,
    "torch": Abilities("network", uses_torch=True),
    "transformers": TRANSFORMERS,
}
"""Every back end, in order of preference on a CPU."""
GPU_ORDER: tuple[BackendName, ...] = ("torch", "onnx", "transformers")
"""The order of preference on a GPU. None has been timed on one, and the CPU tests cover more of torch's code."""


@dataclass(frozen=True)
class Placement:
    """Where a model is asked to run."""

    backend: BackendName = "auto"
    device: Device = "cpu"
    threads: int = 1
    remote: bool = False
    """Whether other machines will run the model, so that this one needs no GPU."""


def able_backends(model: Model, options: Options, placement: Placement) -> list[BackendName]:
    """Return the requested back ends that can run this model with these options. Raises an error if none can."""
    kind = device_kind(placement.device)
    if model.live_device and kind not in ("auto", model.live_device):
        raise InputError(f"A live module runs where it is, on {model.live_device}. Move it, or leave out the device.")
    if placement.backend == "auto":
        names = [name for name, abilities in BACKENDS.items() if abilities.form == model.form]
    else:
        names = [placement.backend]
    refusals = {name: _refusal(name, model, options, kind) for name in names}
    if all(refusals.values()):
        raise InputError(refusals[names[-1]])
    return [name for name in names if not refusals[name]]


def _refusal(name: BackendName, model: Model, options: Options, device: str) -> str | None:
    """Return a message that says why this back end cannot serve the run, or None if it can."""
    abilities = BACKENDS[name]
    if abilities.form != model.form:
        if model.form == "network":
            return f"The store was begun on the {name} back end. Give --backend {name}, or --overwrite."
        return f"{model.card.name} runs only on the transformers back end. Leave out --backend {name}."
    if inner := [site for site in options.sites if site not in abilities.sites]:
        return (
            f"--sites {inner[-1]} lies inside a block, and {model.card.name} runs on the {name} back end, which "
            f"gives only layers. Use {FAMILIES}, on another --backend."
        )
    if device == "cuda" and not abilities.gpu:
        return f"--backend {name} runs on the CPU. Leave it out, or leave out --device cuda."
    if options.precision == "exact" and not abilities.exact:
        return f"--backend {name} multiplies in int16, and --precision exact needs float32. Drop one of them."
    if lacking := abilities.lacks():
        return f"The {name} back end needs {lacking}. Use another machine, or start a new store with --backend onnx."
    return None


def choose_backend(model: Model, options: Options, placement: Placement) -> Choice:
    """Open the best back end for a run. Only `--device auto` may fall back from a GPU to the CPU, with a warning."""
    able = able_backends(model, options, placement)
    if able == ["transformers"] and placement.backend == "auto":
        cause = f" ({model.unsupported})" if model.unsupported else ""
        log.warning(
            "%s runs on the transformers back end%s, which is slower than layertap's own.", model.card.name, cause
        )
    on_gpu = [name for name in GPU_ORDER if name in able and not model.live_device]
    if on_gpu and (gpus := parse_device(placement.device)):
        try:
            return _open_on_gpu(model, options, on_gpu, gpus)
        except LayertapError as error:
            if device_kind(placement.device) != "auto":
                raise
            log.warning("There is a GPU, but this runs on the CPU. %s", error)
    return _open_on_cpu(model, options, able[0], placement)


def _open_on_gpu(model: Model, options: Options, names: Sequence[BackendName], gpus: tuple[int, ...]) -> Choice:
    """Open the first of these back ends that works on the first of the GPUs."""
    refusals = []
    for name in names:
        try:
            choice = open_checked(model, options, name, gpus[0])
        except LayertapError as error:
            refusals.append(error)
        else:
            log.info("Using the %s back end on GPU %d, in %s.", name, gpus[0], "float16" if choice.error else "float32")
            return replace(choice, gpus=gpus)
    raise type(refusals[-1])(" Or: ".join(map(str, refusals))) from refusals[-1]


def _open_on_cpu(model: Model, options: Options, name: BackendName, placement: Placement) -> Choice:
    if name == "transformers":
        return Choice(TransformersBackend(model, options))
    if name == "torch":
        runner = torch_runner(model, options, None, half=False)
        return Choice(DeviceBackend(runner, batch_tokens_for(model.network), model.network))
    if name == "native":
        return PrecisionSearch(model, options, placement.threads).open()
    return Choice(OnnxBackend(model, options.taps, maximum=options.pool == "max"))


def likely_backend(able: Collection[BackendName]) -> BackendName:
    """Guess which back end a GPU will use. This is for a plan that is made on a machine without one."""
    cuda_build = any(metadata.distributions(name="torch")) and require("torch", "Planning for a GPU").version.cuda
    return next(name for name in GPU_ORDER if name in able and (name != "torch" or cuda_build or len(able) == 1))
