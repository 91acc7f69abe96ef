"""Where probes train."""

import logging

from layertap_engine.backends.gpu import require_cuda_torch
from layertap_engine.devices import device_kind, parse_device
from layertap_engine.errors import InputError
from layertap_engine.extras import require
from layertap_engine.options import ProbeName

log = logging.getLogger("layertap")


def choose_device(device: str, probe: ProbeName) -> str:
    """As torch names it. A linear probe is too small to gain from a GPU, so it goes there only when sent."""
    gpus = () if device == "auto" and probe == "linear" else parse_device(device)
    if probe != "linear":
        require("torch", f"--probe {probe} trains a network")
    try:
        if gpus:
            require_cuda_torch("The probe is to train on a GPU")
    except InputError as error:
        if device_kind(device) != "auto":
            raise
        log.warning("There is a GPU, but this runs on the CPU. %s", error)
        return "cpu"
    return f"cuda:{gpus[0]}" if gpus else "cpu"
