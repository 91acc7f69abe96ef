"""Pick the device and the back end for a run."""

from collections.abc import Sequence
from dataclasses import dataclass

from layertap_engine.config.choices import BackendName, Device
from layertap_engine.config.options import Mix, Options
from layertap_engine.models.families.registry import FAMILIES
from layertap_engine.models.model import Model
from layertap_engine.system.errors import InputError, LayertapError, log
from layertap_engine.system.gpus import device_kind, parse_device
from .device import DeviceBackend
from .gpu import PREFERENCE, open_on_gpu
from .ladder import Ladder
from .native.backend import NATIVE
from .onnx.backend import ONNX, OnnxBackend
from .protocol import Abilities, Backend, batch_tokens_for
from .torch.backend import TORCH, open_torch_runner
from .transformers import TRANSFORMERS, TransformersBackend

BACKENDS: dict[BackendName, Abilities] = {"native": NATIVE, "onnx": ONNX, "torch": TORCH, "transformers": TRANSFORMERS}
"""In order of preference on a CPU."""


@dataclass(frozen=True)
class Placement:
    """Where a model is asked to run."""

    backend: BackendName = "auto"
    device: Device = "cpu"
    threads: int = 1
    remote: bool = False
    """Whether other machines will run it, so that this one need have no GPU."""
    mix: Mix | None = None
    """That of the store which is being resumed."""


@dataclass(frozen=True)
class Choice:
    backend: Backend
    error: tuple[float, ...] | None = None
    """For each requested layer, or None if the back end computes in float32."""
    gpus: tuple[int, ...] = ()
    """The back end runs on the first. The others are for more processes."""
    mix: Mix | None = None


def able_backends(model: Model, options: Options, placement: Placement) -> list[BackendName]:
    """Those of the back ends asked for that can do the job. What could never run is refused at once."""
    kind = device_kind(placement.device)
    if model.live_device and kind not in ("auto", model.live_device):
        raise InputError(f"A live module runs where it is, on {model.live_device}. Move it, or leave out the device.")
    fitting = [name for name, able in BACKENDS.items() if able.form == model.form]
    names = fitting if placement.backend == "auto" else [placement.backend]
    refusals = {name: _refusal(name, model, options, kind) for name in names}
    if all(refusals.values()):
        raise InputError(refusals[names[-1]])
    return [name for name in names if not refusals[name]]


def _refusal(name: BackendName, model: Model, options: Options, device: str) -> str | None:
    able = BACKENDS[name]
    if able.form != model.form:
        if model.form == "network":
            return f"The store was begun on the {name} back end. Give --backend {name}, or --overwrite."
        return f"{model.card.name} runs only on the transformers back end. Leave out --backend {name}."
    if inner := [site for site in options.sites if site not in able.sites]:
        return (
            f"--sites {inner[-1]} lies inside a block, and {model.card.name} runs on the {name} back end, which "
            f"gives only layers. Use {FAMILIES}, on another --backend."
        )
    if device == "cuda" and not able.gpu:
        return f"--backend {name} runs on the CPU. Leave it out, or leave out --device cuda."
    if options.precision == "exact" and not able.exact:
        return f"--backend {name} multiplies in int16, and --precision exact needs float32. Drop one of them."
    if lacking := able.lacks():
        return f"The {name} back end needs {lacking}. Use another machine, or start a new store with --backend onnx."
    return None


def choose_backend(model: Model, options: Options, placement: Placement) -> Choice:
    """Only `--device auto` may end up on the CPU when there is a GPU, and it says so."""
    able = able_backends(model, options, placement)
    if able == ["transformers"] and placement.backend == "auto":
        cause = f" ({model.unsupported})" if model.unsupported else ""
        log.warning(
            "%s runs on the transformers back end%s, which is slower than layertap's own.", model.card.name, cause
        )
    on_gpu = [name for name in PREFERENCE if name in able and not model.live_device]
    if on_gpu and (gpus := parse_device(placement.device)):
        try:
            return _on_gpu(model, options, on_gpu, gpus)
        except LayertapError as error:
            if device_kind(placement.device) != "auto":
                raise
            log.warning("There is a GPU, but this runs on the CPU. %s", error)
    return _on_cpu(model, options, able[0], placement)


def _on_gpu(model: Model, options: Options, names: Sequence[BackendName], gpus: tuple[int, ...]) -> Choice:
    refusals = []
    for name in names:
        try:
            backend, errors = open_on_gpu(model, options, name, gpus[0])
        except LayertapError as error:
            refusals.append(error)
        else:
            log.info("Using the %s back end on GPU %d, in %s.", name, gpus[0], "float16" if errors else "float32")
            return Choice(backend, errors, gpus)
    raise type(refusals[-1])(" Or: ".join(map(str, refusals))) from refusals[-1]


def _on_cpu(model: Model, options: Options, name: BackendName, placement: Placement) -> Choice:
    if name == "transformers":
        return Choice(TransformersBackend(model, options))
    if name == "torch":
        runner = open_torch_runner(model, options, None, half=False)
        return Choice(DeviceBackend(runner, batch_tokens_for(model.network), model.network))
    if name == "native":
        backend, mix, errors = Ladder(model, options, placement.threads).open(placement.mix)
        return Choice(backend, errors, mix=mix)
    return Choice(OnnxBackend(model, options.taps, maximum=options.pool == "max"))
