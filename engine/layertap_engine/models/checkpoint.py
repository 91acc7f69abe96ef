"""Read weights from safetensors, one tensor at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors

from layertap_engine.errors import InputError, first_line
from layertap_kernels.arrays import Floats


@dataclass(frozen=True, eq=False)
class Tensor:
    """A weight that stays on disk until it is needed."""

    name: str
    shape: tuple[int, ...]
    load: Callable[[], Floats]


class Checkpoint:
    """A model's tensors, by the names that they have without a task head."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self.path = folder / "model.safetensors"
        if not self.path.is_file():
            raise InputError(f"{folder} has no model.safetensors. Save the model with transformers' save_pretrained.")
        try:
            with safetensors.safe_open(self.path, "np") as file:
                shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"Cannot read {self.path}: {first_line(error)}. Save or download it again.") from error
        self._entries = {_plain_name(key, prefix): (key, shape) for key, shape in shapes.items()}

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self._entries:
            raise InputError(f"{self.path} lacks the weight {name}. Check that it goes with the config.json beside it.")
        key, found = self._entries[name]
        if found != shape:
            raise InputError(
                f"{name} in {self.path} has the shape {found}, and config.json implies {shape}. "
                "Check that the two files go together."
            )
        return Tensor(name, shape, lambda: self._load(key))

    def _load(self, key: str) -> Floats:
        with safetensors.safe_open(self.path, "np") as file:
            if file.get_slice(key).get_dtype() not in ("F16", "F32", "F64"):
                import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, and takes up to two seconds)
            values = file.get_tensor(key)
        if values.dtype.name not in ("bfloat16", "float16", "float32", "float64"):
            raise InputError(f"{key} in {self.path} is quantised to {values.dtype}. Use the unquantised model.")
        return np.asarray(values, np.float32)


def _plain_name(key: str, prefix: str) -> str:
    """Checkpoints converted from TensorFlow call a norm's weight and bias gamma and beta."""
    stem, dot, leaf = key.removeprefix(prefix).rpartition(".")
    return stem + dot + {"gamma": "weight", "beta": "bias"}.get(leaf, leaf)
