"""The one training loop: take steps, look at the dev loss now and then, and keep the best that was seen."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

GROWTH = 1.25
"""Looks grow apart by this factor, so the rule for stopping means the same at any size."""
PATIENCE, LEAST_GAIN = 2, 0.001
LEAST_STEPS = 50
MOST_EPOCHS = 50

Model = TypeVar("Model")


@dataclass(frozen=True)
class Trained(Generic[Model]):
    model: Model
    dev_loss: float
    steps: int
    """At which it was kept."""
    curve: list[float]
    """The best dev loss up to each look."""
    converged: bool
    """Whether it had stopped gaining."""

    def then(self, more: "Trained[Model]") -> "Trained[Model]":
        """`more` went on from this model."""
        return replace(more, steps=self.steps + more.steps, curve=self.curve + more.curve[1:])


def descend(
    steps: Iterator[object],
    snapshot: Callable[[], Model],
    dev_loss: Callable[[Model], float],
    *,
    epoch: int,
    dev_batches: int,
    most_steps: int = 2000,
    hopeless: Callable[[int, list[float]], bool] = lambda taken, curve: False,
    stride: int = 1,
    least_gain: Callable[[float], float] = lambda loss: LEAST_GAIN,
) -> Trained[Model]:
    """Advancing `steps` takes one. Stops once `PATIENCE` looks together have gained less than `least_gain` each.

    It also stops, gaining or not, once it has passed both `MOST_EPOCHS` and `most_steps`.
    Looks are a multiple of `stride` steps apart.
    The untrained model counts too: where there is nothing to learn, it wins.
    """
    best = snapshot()
    curve, best_steps, taken = [dev_loss(best)], 0, 0
    spacing = min(epoch, 2 * dev_batches)  # so that looking costs less than learning
    while True:
        for _ in range(more := stride * max(1, round(max(spacing, math.ceil(taken * (GROWTH - 1))) / stride))):
            next(steps)
        taken += more
        if (loss := dev_loss(model := snapshot())) < curve[-1]:
            best, best_steps = model, taken
        curve.append(min(curve[-1], loss))
        stalled = (
            taken >= LEAST_STEPS and curve[PATIENCE:] and curve[-1 - PATIENCE] - curve[-1] < PATIENCE * least_gain(loss)
        )
        if stalled or taken >= max(MOST_EPOCHS * epoch, most_steps) or hopeless(taken, curve):
            return Trained(best, curve[-1], best_steps, curve, bool(stalled))


def averaging(step: int) -> float:
    """The weight of a step, from 1, in the running average of the parameters. The last fifth of them count most."""
    return 4 / (step + 3)
