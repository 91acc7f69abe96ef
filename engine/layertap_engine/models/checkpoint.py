"""Read a model's weights, one tensor at a time."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import Any

import numpy as np
import safetensors

from layertap_engine.system.errors import InputError, first_line, require
from layertap_kernels.arrays import Floats
from .network import Linear, Norm, Tensor


class Checkpoint:
    """The tensors in a model's files, looked up by the names that they have without a task head.

    A model that was saved with a task head has a prefix on its names, such as `bert.`. To find that prefix, each family
    gives an `anchor`: the name of a tensor that it always has.
    """

    def __init__(self, files: Sequence[Path], anchor: str) -> None:
        self.folder = files[0].parent
        read = _from_safetensors if files[0].suffix == ".safetensors" else _from_pickle
        self._tensors = {_modern_name(tensor.name): tensor for file in files for tensor in read(file)}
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


def _from_safetensors(path: Path) -> list[Tensor]:
    def load(name: str, rows: slice | None = None) -> Floats:
        with safetensors.safe_open(path, "np") as file:
            if (kind := file.get_slice(name).get_dtype()) not in ("BF16", "F16", "F32", "F64"):
                raise _quantised(name, path, kind)
            if kind == "BF16":
                import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, and takes up to two seconds)
            return np.asarray(file.get_tensor(name) if rows is None else file.get_slice(name)[rows], np.float32)

    try:
        with safetensors.safe_open(path, "np") as file:
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            return [Tensor(name, shape, partial(load, name), partial(load, name)) for name, shape in shapes.items()]
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Save or download it again.") from error


def _from_pickle(path: Path) -> list[Tensor]:
    """List the tensors in a file of torch's. A pickle can hold code, and with `weights_only` torch refuses to
    run it.
    """

    def load(name: str, values: Any, rows: slice | EllipsisType = ...) -> Floats:
        if not values.is_floating_point() or values.element_size() == 1:
            raise _quantised(name, path, values.dtype)
        return np.asarray(values.detach()[rows].float().numpy())

    torch = require("torch", f"{path} is in torch's own format")
    try:
        with path.open("rb") as file:
            mappable = file.read(2) == b"PK"
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
        return [
            Tensor(name, tuple(one.shape), partial(load, name, one), partial(load, name, one))
            for name, one in state.items()
            if torch.is_tensor(one)
        ]
    except Exception as error:  # unpickling can raise nearly anything
        raise InputError(
            f"{path} is damaged, or holds more than plain weights. Save it again as safetensors."
        ) from error


def _quantised(name: str, path: Path, kind: object) -> InputError:
    return InputError(f"{name} in {path} is quantised to {kind}. Use the unquantised model.")
