"""The parts that a network is made of."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from layertap_kernels.arrays import Floats


@dataclass(frozen=True, eq=False)
class Tensor:
    """A weight that stays on disk until it is needed."""

    name: str
    shape: tuple[int, ...]
    load: Callable[[], Floats]
    load_rows: Callable[[slice], Floats] | None = None
    """If some can be read without the others."""

    def rows(self, start: int, stop: int) -> "Tensor":
        def load() -> Floats:
            return self.load_rows(slice(start, stop)) if self.load_rows else self.load()[start:stop]

        return Tensor(f"{self.name}[{start}:{stop}]", (stop - start, *self.shape[1:]), load)

    def transposed(self) -> "Tensor":
        return Tensor(f"{self.name}.T", self.shape[::-1], lambda: np.ascontiguousarray(self.load().T))


@dataclass(frozen=True, eq=False)
class Linear:
    """y = x @ weight.T + bias."""

    weight: Tensor
    bias: Tensor | None

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    def split(self, parts: int, groups: int = 1) -> list["Linear"]:
        """Into layers of equal size. Within each of the `groups` of outputs, theirs lie side by side."""

        def part(tensor: Tensor, number: int) -> Tensor:
            size = self.outputs // parts
            if groups == 1:
                return tensor.rows(number * size, (number + 1) * size)
            shape = size, *tensor.shape[1:]
            return Tensor(
                f"{tensor.name}[{number}/{parts}]",
                shape,
                lambda: tensor.load().reshape(groups, parts, -1)[:, number].reshape(shape),
            )

        return [Linear(part(self.weight, number), self.bias and part(self.bias, number)) for number in range(parts)]


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    centred: bool = True
    """Whether the mean is taken off first. If not, it is an RMS norm."""

    @property
    def tensors(self) -> list[Tensor]:
        return [self.weight, self.bias] if self.bias else [self.weight]
