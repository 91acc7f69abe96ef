"""Parse `--device`, and find the GPUs. They are counted through the driver, so no framework has to be imported."""

import ctypes
import functools
import re
import sys

from .errors import InputError, require


def gpu_count() -> int:
    """Return how many NVIDIA GPUs this process may use. The driver itself honours CUDA_VISIBLE_DEVICES."""
    driver = _driver()
    count = ctypes.c_int(0)
    if not driver or driver.cuDeviceGetCount(ctypes.byref(count)):
        return 0
    return count.value


def gpu_name(gpu: int) -> str:
    driver = _driver()
    handle = ctypes.c_int(0)
    name = ctypes.create_string_buffer(256)
    if driver and not driver.cuDeviceGet(ctypes.byref(handle), gpu):
        driver.cuDeviceGetName(name, len(name), handle)
    return name.value.decode(errors="replace") or "an unknown GPU"


@functools.cache
def _driver() -> ctypes.CDLL | None:
    """Load the CUDA driver, or return None if there is none that works. Its functions return 0 on success."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return None if driver.cuInit(0) else driver


def device_kind(device: str) -> str:
    """Return "auto", "cpu" or "cuda", without checking that this machine has the device."""
    return _split_device(device)[0]


def parse_device(device: str) -> tuple[int, ...]:
    """Return the numbers of the GPUs that `auto`, `cpu`, `cuda` or `cuda:0,1` names, and check that they exist."""
    kind, numbers = _split_device(device)
    if kind == "cpu":
        return ()
    if kind == "cuda" and not gpu_count():
        raise InputError(
            f"--device {device} needs an NVIDIA GPU and its driver, and none was found. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    chosen = tuple(dict.fromkeys(map(int, numbers.split(",")))) if numbers else tuple(range(gpu_count()))
    if chosen and max(chosen) >= gpu_count():
        raise InputError(f"There is no GPU {max(chosen)}. Choose --device from cuda:0 to cuda:{gpu_count() - 1}.")
    return chosen


def _split_device(device: str) -> tuple[str, str]:
    """Check the spelling of a device, and return what comes before its colon and what comes after it."""
    plain = str(device).replace(" ", "").lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3}(,\d{1,3})*)?", plain):
        raise InputError(f"--device cannot be {device!r}. Choose from: auto, cpu, cuda, or some GPUs, as in cuda:0,1.")
    kind, _, numbers = plain.partition(":")
    return kind, numbers


def require_cuda_torch(reason: str) -> None:
    """Raise an error unless torch is installed and can use a GPU. `reason` is the first half of its sentence."""
    torch = require("torch", reason)
    if not torch.cuda.is_available():
        fault = "cannot reach the driver, which may be too old" if torch.version.cuda else "was built without CUDA"
        raise InputError(
            f"{reason}, and torch {torch.__version__} {fault}. Install a build that fits, from pytorch.org."
        )
