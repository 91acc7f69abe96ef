"""The training loop of every probe: take steps, evaluate on the dev split now and then, and keep the best model."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

_EVALUATION_GROWTH = 0.25
"""Between evaluations, the number of steps grows by at least this share. So early stopping suits data of any size."""
_PATIENCE = 2
_MIN_GAIN = 0.001
_MIN_STEPS = 50
_MAX_EPOCHS = 50

Model = TypeVar("Model")
GiveUp = Callable[[int, list[float]], bool]
"""Decides, from the steps taken and the learning curve so far, whether to abandon training."""


@dataclass(frozen=True)
class Trained(Generic[Model]):
    """The model that had the lowest dev loss, and how training went."""

    model: Model
    steps: int
    """The number of steps after which the model was kept."""
    curve: list[float]
    """The lowest dev loss so far, at each evaluation."""
    converged: bool
    """Whether the dev loss had stopped falling when training ended."""

    @property
    def dev_loss(self) -> float:
        return self.curve[-1]

    def followed_by(self, later: "Trained[Model]") -> "Trained[Model]":
        """Join this training to a `later` one that started from its model."""
        return replace(later, steps=self.steps + later.steps, curve=self.curve + later.curve[1:])


def descend(
    steps: Iterator[object],
    snapshot: Callable[[], Model],
    dev_loss: Callable[[Model], float],
    *,
    steps_per_epoch: int,
    dev_batches: int,
    max_steps: int = 2000,
    give_up: GiveUp | None = None,
    stride: int = 1,
    min_gain: Callable[[float], float] = lambda loss: _MIN_GAIN,
) -> Trained[Model]:
    """Train with early stopping. Advancing `steps` takes one step, and `snapshot` copies the model as it stands.

    Training has converged once the last `_PATIENCE` evaluations have gained less than `min_gain(loss)` on average. It
    also ends, converged or not, once it has passed both `_MAX_EPOCHS` and `max_steps`. Evaluations are a multiple of
    `stride` steps apart. The untrained model is evaluated too, and it wins where there is nothing to learn.
    """
    best, best_steps = snapshot(), 0
    curve = [dev_loss(best)]
    taken = 0
    min_gap = min(steps_per_epoch, 2 * dev_batches)  # so that evaluating costs less than training
    step_limit = max(_MAX_EPOCHS * steps_per_epoch, max_steps)
    while True:
        gap = max(min_gap, math.ceil(taken * _EVALUATION_GROWTH))
        gap = stride * max(1, round(gap / stride))
        for _ in range(gap):
            next(steps)
        taken += gap

        model = snapshot()
        loss = dev_loss(model)
        if loss < curve[-1]:
            best, best_steps = model, taken
        curve.append(min(curve[-1], loss))

        may_stop = taken >= _MIN_STEPS and len(curve) > _PATIENCE
        converged = may_stop and curve[-1 - _PATIENCE] - curve[-1] < _PATIENCE * min_gain(loss)
        if converged or taken >= step_limit or (give_up and give_up(taken, curve)):
            return Trained(best, best_steps, curve, converged)


def averaging_weight(step: int) -> float:
    """Return the weight of a step, counted from 1, in the running average of the parameters.

    The last fifth of the steps count most.
    """
    return 4 / (step + 3)
