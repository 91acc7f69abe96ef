"""Read a model's weights, one tensor at a time."""

import json
import mmap
import os
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from layertap_engine.system.errors import InputError, LayertapError, first_line, require
from layertap_kernels.arrays import BFLOAT16
from .lora import ADAPTER_WEIGHTS, Adapter
from .network import Linear, Norm, Tensor

_TYPES: dict[str, np.dtype[Any]] = {
    "BF16": BFLOAT16,
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
}
_RESIDENT_BYTES = 1200 << 20
"""A larger checkpoint's pages are given back after each use, so that the process never holds all of it."""


class Checkpoint:
    """The tensors in a model's files, looked up by the names that they have without a task head.

    A model that was saved with a task head has a prefix on its names, such as `bert.`. To find that prefix, each family
    gives an `anchor`: the name of a tensor that it always has. If an adapter's weights are among the `files`, they are
    merged into the others.
    """

    def __init__(self, files: Sequence[Path], anchor: str) -> None:
        self.folder = files[0].parent
        own_files = [file for file in files if file.name not in ADAPTER_WEIGHTS]
        keep_pages = sum(file.stat().st_size for file in own_files if file.exists()) <= _RESIDENT_BYTES

        def read(file: Path) -> list[Tensor]:
            return (
                _from_safetensors(file, keep_pages=keep_pages) if file.suffix == ".safetensors" else _from_pickle(file)
            )

        self._tensors = {_modern_name(tensor.name): tensor for file in own_files for tensor in read(file)}
        adapters = (Adapter(file.parent, read(file), self._tensors) for file in files if file not in own_files)
        self._adapter = next(adapters, None)
        self._unadapted: dict[Tensor, Tensor] = {}
        prefixes = sorted(name.removesuffix(anchor) for name in self._tensors if f".{name}".endswith(f".{anchor}"))
        if len(prefixes) == 2 and prefixes[0].startswith("decoder.") and prefixes[1] == "encoder.":
            del prefixes[0]
        if len(prefixes) > 1:
            listed = " and ".join(repr(prefix) for prefix in prefixes[:3])
            raise InputError(f"{self.folder} holds several encoders, under {listed}. Save the one you want by itself.")
        self._prefix = "".join(prefixes)

    def find(self, *names: str) -> str | None:
        """Return the first of the `names` that the files hold, with or without the prefix."""
        return next((one for name in names for one in (self._prefix + name, name) if one in self._tensors), None)

    def adapted_name(self, names: Sequence[str]) -> str:
        """Given the names that one tensor may have, return the first that the adapter changes, or else the first."""
        return next((name for name in names if self._adapter and self._adapter.changes(name)), names[0])

    def tensor(self, name: str, *shape: int, tied: Sequence[str] = ()) -> Tensor:
        """Return a tensor, and check its shape. If it is `tied` to others, the files may hold it under any of the
        names.
        """
        if not (found := self.find(name, *tied)):
            raise InputError(
                f"{self.folder} lacks the weight {name}. Check that its config.json goes with its weights."
            )
        if (tensor := self._tensors[found]).shape != shape:
            raise InputError(
                f"{name} in {self.folder} has the shape {tensor.shape}, and config.json implies {shape}. "
                "Check that the two go together."
            )
        return self._adapted(name, tensor)

    def tied_to(self, tensor: Tensor, name: str) -> Tensor:
        """Return the tensor called `name`, which shares its stored values with `tensor`. An adapter may part them."""
        return self._adapted(name, self._unadapted.get(tensor, tensor))

    def _adapted(self, name: str, stored: Tensor) -> Tensor:
        if not self._adapter:
            return stored
        tensor = self._adapter.applied(name, stored)
        self._unadapted[tensor] = stored
        return tensor

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool = True) -> Linear:
        weight = self.tensor(f"{name}.weight", outputs, inputs)
        return Linear(weight, self.tensor(f"{name}.bias", outputs) if bias else None)

    def norm(self, name: str, width: int, epsilon: float, *, bias: bool = True) -> Norm:
        weight = self.tensor(f"{name}.weight", width)
        return Norm(weight, self.tensor(f"{name}.bias", width) if bias else None, float(epsilon))

    def rms_norm(self, name: str, width: int, epsilon: float) -> Norm:
        return Norm(self.tensor(f"{name}.weight", width), None, float(epsilon), centred=False)


def _modern_name(name: str) -> str:
    """Checkpoints converted from TensorFlow call a norm's weight and bias gamma and beta."""
    stem, dot, leaf = name.rpartition(".")
    return stem + dot + {"gamma": "weight", "beta": "bias"}.get(leaf, leaf)


class _OpenFile:
    """A file of weights that is mapped into memory, and so must not be overwritten. It may be replaced or deleted."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._version = self._current_version()

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise LayertapError(f"{self._path} has changed since the model was loaded. Load it again.")


class _MappedFile(_OpenFile):
    """A safetensors file, mapped into memory. Runs read from it for as long as they last, and keep no copy."""

    def __init__(self, path: Path, *, keep_pages: bool) -> None:
        self._keep_pages = keep_pages
        with safetensors.safe_open(path, "np"):  # this validates the header, but offers no view of the values
            pass
        super().__init__(path)
        self._memory = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self._start = 8 + int.from_bytes(self._memory[:8], "little")
        self.header: dict[str, Any] = json.loads(self._memory[8 : self._start])
        self.header.pop("__metadata__", None)

    def read(self, name: str) -> NDArray[Any]:
        entry = self.header[name]
        if entry["dtype"] not in _TYPES:
            raise _quantised(name, self._path, entry["dtype"])
        self.check_unchanged()
        start, stop = (self._start + offset for offset in entry["data_offsets"])
        values = np.frombuffer(memoryview(self._memory)[start:stop], _TYPES[entry["dtype"]])
        if not self._keep_pages:
            weakref.finalize(values, self.release, name)
        return values.reshape(entry["shape"])

    def release(self, name: str) -> None:
        start, stop = (self._start + offset for offset in self.header[name]["data_offsets"])
        start -= start % mmap.PAGESIZE
        if hasattr(mmap, "MADV_DONTNEED") and start < stop:
            self._memory.madvise(mmap.MADV_DONTNEED, start, stop - start)


def _from_safetensors(path: Path, *, keep_pages: bool) -> list[Tensor]:
    try:
        file = _MappedFile(path, keep_pages=keep_pages)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Save or download it again.") from error
    return [
        Tensor(name, tuple(entry["shape"]), partial(file.read, name), True, partial(file.release, name))
        for name, entry in file.header.items()
    ]


def _from_pickle(path: Path) -> list[Tensor]:
    """List the tensors in a file of torch's. A pickle can hold code, and with `weights_only` torch refuses to
    run it.
    """

    def read(name: str, values: Any) -> NDArray[Any]:
        opened.check_unchanged()
        if not values.is_floating_point() or values.element_size() == 1:
            raise _quantised(name, path, values.dtype)
        if values.dtype == torch.bfloat16:
            return np.asarray(values.detach().view(torch.int16).numpy().view(BFLOAT16))
        return np.asarray(values.detach().numpy())

    torch = require("torch", f"{path} is in torch's own format")
    try:
        opened = _OpenFile(path)
        with path.open("rb") as file:
            mappable = file.read(2) == b"PK"
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
        return [
            Tensor(name, tuple(one.shape), partial(read, name, one), one.is_contiguous())
            for name, one in state.items()
            if torch.is_tensor(one)
        ]
    except Exception as error:  # unpickling can raise nearly anything
        raise InputError(
            f"{path} is damaged, or holds more than plain weights. Save it again as safetensors."
        ) from error


def _quantised(name: str, path: Path, kind: object) -> InputError:
    return InputError(f"{name} in {path} is quantised to {kind}. Use the unquantised model.")
