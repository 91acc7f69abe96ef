"""Read `--device`, and find the GPUs. Counting them imports no framework."""

import ctypes
import functools
import re
import sys

from .errors import InputError
from .extras import require


def gpu_count() -> int:
    """How many NVIDIA GPUs this process may use. The driver itself honours CUDA_VISIBLE_DEVICES."""
    driver, count = _driver(), ctypes.c_int(0)
    return 0 if not driver or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def gpu_name(gpu: int) -> str:
    driver, handle, name = _driver(), ctypes.c_int(0), ctypes.create_string_buffer(256)
    if driver and not driver.cuDeviceGet(ctypes.byref(handle), gpu):
        driver.cuDeviceGetName(name, len(name), handle)
    return name.value.decode(errors="replace") or "an unknown GPU"


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return None if driver.cuInit(0) else driver


def device_kind(device: str) -> str:
    """auto, cpu or cuda, whatever this machine has."""
    return _read(device)[0].partition(":")[0]


def parse_device(device: str) -> tuple[int, ...]:
    """The GPUs that `auto`, `cpu`, `cuda` or `cuda:0,1` names. Those that are named must exist."""
    if (match := _read(device))[0] == "cpu":
        return ()
    if match[0] != "auto" and not gpu_count():
        raise InputError(
            f"--device {device} needs an NVIDIA GPU and its driver, and none was found. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    chosen = tuple(dict.fromkeys(map(int, match[1].split(",")))) if match[1] else tuple(range(gpu_count()))
    if chosen and max(chosen) >= gpu_count():
        raise InputError(f"There is no GPU {max(chosen)}. Choose --device from cuda:0 to cuda:{gpu_count() - 1}.")
    return chosen


def _read(device: str) -> re.Match[str]:
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,3}(?:,\d{1,3})*))?", str(device).replace(" ", "").lower())
    if not match:
        raise InputError(f"--device cannot be {device!r}. Choose from: auto, cpu, cuda, or some GPUs, as in cuda:0,1.")
    return match


def require_cuda_torch(reason: str) -> None:
    torch = require("torch", reason)
    if not torch.cuda.is_available():
        fault = "cannot reach the driver, which may be too old" if torch.version.cuda else "was built without CUDA"
        raise InputError(
            f"{reason}, and torch {torch.__version__} {fault}. Install a build that fits, from pytorch.org."
        )
