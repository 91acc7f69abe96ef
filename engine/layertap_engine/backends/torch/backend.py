"""Open the torch back end. Its other modules import torch, and this one does not until it must."""

from layertap_engine.backends.device import Runner
from layertap_engine.backends.protocol import Abilities
from layertap_engine.config.options import Options
from layertap_engine.models.model import Model
from layertap_engine.system.errors import LayertapError, first_line
from layertap_engine.system.extras import require
from layertap_engine.system.gpus import require_cuda_torch

TORCH = Abilities("network")


def open_torch_runner(model: Model, options: Options, gpu: int | None, *, half: bool) -> Runner:
    if gpu is None:
        require("torch.nn.attention.varlen", "--backend torch runs on torch 2.11 or later")
    else:
        require_cuda_torch("--backend torch runs on the GPU")
    try:
        from .runner import TorchRunner

        return TorchRunner(model.network, options, gpu, half=half)
    except (ImportError, RuntimeError) as error:
        where = "the CPU" if gpu is None else f"GPU {gpu}"
        raise LayertapError(
            f"Cannot load the model on {where}: {first_line(error)}. It needs free memory, and torch 2.11 or later."
        ) from error
