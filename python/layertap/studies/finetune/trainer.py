"""The training loop. Importing this needs torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from layertap.analysis.training import length_batches
from layertap.flags.studies import FinetuneFlags
from layertap_engine.system.errors import InputError, LayertapError
from layertap_kernels.arrays import Ints
from .heads import Runner
from .results import Epoch, Scores
from .task import IGNORED, Encoded, Task, Window

_WARM_UP, _DECAY, _CLIP = 0.1, 0.01, 1.0


@dataclass
class Course:
    """How far training has come."""

    order: dict[str, Any]
    """The state of the generator that shuffles, at the start of this epoch."""
    losses: list[float] = field(default_factory=list)
    """Of this epoch's steps."""
    epochs: list[Epoch] = field(default_factory=list)
    best_epoch: int = 0


class Trainer:
    """AdamW, with a linear warm-up and then a linear fall to zero. Its `state` is all that a later step depends on."""

    def __init__(self, module: Any, task: Task, flags: FinetuneFlags, device: str) -> None:
        self._runner, self._task, self._size = Runner(module.to(device), task.head), task, flags.batch_size
        self._windows = [one for one in task.splits[0].windows if len(one.ids) and np.any(one.labels != IGNORED)]
        if not self._windows:
            raise InputError("No training label falls on a token. Check the texts, and --max-length.")
        self._epoch_steps, self._chance = math.ceil(len(self._windows) / self._size), np.random.default_rng(flags.seed)
        self.steps, self.course = flags.epochs * self._epoch_steps, Course(dict(self._chance.bit_generator.state))
        self._weights = [weight for weight in module.parameters() if weight.requires_grad]
        self._best: list[Any] = []
        groups = [
            {"params": [one for one in self._weights if (one.ndim > 1) == matrices], "weight_decay": _DECAY * matrices}
            for matrices in (True, False)
        ]
        self._optimiser, self._rate = torch.optim.AdamW(groups, flags.learning_rate, fused=True), flags.learning_rate
        self._dropout = torch.default_generator
        if device != "cpu":
            self._dropout = torch.cuda.default_generators[torch.device(device).index or 0]

    @property
    def taken(self) -> int:
        return len(self.course.epochs) * self._epoch_steps + len(self.course.losses)

    def epoch(self, tick: Callable[[float], None]) -> None:
        """Finish this one, and score it. `tick` is called with each step's loss."""
        course, metric = self.course, self._task.metric
        self._runner.module.train()
        self._chance.bit_generator.state = course.order
        for batch in length_batches(_lengths(self._windows), self._size, self._chance)[len(course.losses) :]:
            course.losses.append(self._step([self._windows[at] for at in batch]))
            tick(course.losses[-1])
        course.epochs.append(Epoch(float(np.mean(course.losses)), dev := self.score(self._task.splits[1])))
        course.losses, course.order = [], dict(self._chance.bit_generator.state)
        if not course.best_epoch or dev[metric] > course.epochs[course.best_epoch - 1].dev[metric]:
            course.best_epoch, self._best = len(course.epochs), [one.detach().cpu().clone() for one in self._weights]

    def _step(self, windows: Sequence[Window]) -> float:
        loss, warm = self._runner.loss(windows), max(1.0, _WARM_UP * self.steps)
        if not math.isfinite(value := loss.item()):
            raise LayertapError("The loss is no longer finite. Lower --learning-rate.")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._weights, _CLIP)
        share = min((self.taken + 1) / warm, (self.steps - self.taken) / max(1.0, self.steps - warm), 1.0)
        for group in self._optimiser.param_groups:
            group["lr"] = self._rate * share
        self._optimiser.step()
        self._optimiser.zero_grad()
        return float(value)

    def score(self, split: Encoded) -> Scores:
        self._runner.module.eval()
        outputs: dict[int, Any] = {}
        with torch.no_grad():
            for batch in length_batches(_lengths(split.windows), self._size):
                outputs.update(zip(batch, self._runner.outputs([split.windows[at] for at in batch]), strict=True))
        return split.score([outputs[at] for at in range(len(split.windows))])

    def go_back_to_best(self) -> None:
        self._set(self._best)

    def state(self) -> dict[str, Any]:
        tensors = {"weights": [one.detach() for one in self._weights], "best": self._best}
        tensors |= {"optimiser": self._optimiser.state_dict(), "dropout": self._dropout.get_state()}
        return {"course": asdict(self.course), **tensors}

    def restore(self, state: dict[str, Any]) -> None:
        self.course = Course(**state["course"] | {"epochs": [Epoch(**one) for one in state["course"]["epochs"]]})
        self._best = state["best"]
        self._set(state["weights"])
        self._optimiser.load_state_dict(state["optimiser"])
        self._dropout.set_state(state["dropout"])

    def _set(self, values: Sequence[Any]) -> None:
        for weight, value in zip(self._weights, values, strict=True):
            weight.data.copy_(value)


def _lengths(windows: Sequence[Window]) -> Ints:
    return np.array([len(window.ids) // (1 + len(window.cuts)) for window in windows])
