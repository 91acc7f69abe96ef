"""The training loop, and the state file that lets an interrupted run resume. Importing this module needs torch."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from layertap.analysis.training import length_batches
from layertap.flags.studies import FinetuneFlags
from layertap.output.progress import progress
from layertap_engine.system.cpus import torch_threads
from layertap_engine.system.errors import InputError, LayertapError, first_line, log
from layertap_engine.system.files import publishing, remove_drafts
from layertap_kernels.arrays import Ints
from .checkpoint import CheckpointFolder
from .modules import BatchRunner
from .results import Epoch, Scores
from .task import IGNORED, EncodedSplit, FinetuneTask, ModelInput, hash_splits

_WARM_UP_SHARE = 0.1
_WEIGHT_DECAY = 0.01
_MAX_GRADIENT_NORM = 1.0
_SECONDS_BETWEEN_SAVES = 60
_WORK_PER_SAVE = 20
"""If saving the state is slow, training goes on for this many times as long before the next save."""


def train(trainer: "Trainer", state_file: "StateFile", save_model: Callable[[], None], *, quiet: bool) -> None:
    """Run the epochs that remain. Afterwards the best epoch's weights are in the module, and have been saved."""
    task, state = trainer.task, trainer.state
    is_resumed = trainer.steps_taken > 0
    heading = f"Training for {task.name} on {task.splits.train.examples:,} examples ({trainer.device})"
    with progress(heading, trainer.total_steps - trainer.steps_taken, quiet=quiet) as advance:

        def after_step(loss: float) -> None:
            advance(1, f"epoch {len(state.epochs) + 1}, loss {loss:.3f}")
            state_file.save_if_due()

        for epoch in range(len(state.epochs) + 1, trainer.total_epochs + 1):
            trainer.finish_epoch(after_step)
            if state.best_epoch == epoch:
                save_model()
            state_file.save()
            score, draft = state.epochs[-1].dev[task.metric], state_file.folder.draft
            log.info("Epoch %d: dev %s %.4f. Epoch %d is in %s.", epoch, task.metric, score, state.best_epoch, draft)
    trainer.load_best_weights()
    if is_resumed:  # the interrupted run may have saved a later epoch than its state file knew of
        save_model()


@contextmanager
def torch_session(seed: int, device: str, threads: int) -> Iterator[None]:
    """Seed torch and set its threads, and restore the caller's settings afterwards. Other GPUs are not touched."""
    gpus = [] if device == "cpu" else [_gpu_number(device)]
    try:
        with torch.random.fork_rng(gpus), torch.enable_grad(), torch_threads(threads):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(seed)
            yield
    except torch.OutOfMemoryError:
        raise LayertapError("The GPU ran out of memory. Lower --batch-size or --max-length.") from None


def _gpu_number(device: str) -> int:
    return int(torch.device(device).index or 0)


@dataclass
class TrainingState:
    """How far training has come. The state file holds these fields by name, so they cannot be renamed."""

    order: dict[str, Any]
    """The state of the generator that shuffles the batches, as it was at the start of the current epoch."""
    losses: list[float] = field(default_factory=list)
    """The loss of each step so far in the current epoch."""
    epochs: list[Epoch] = field(default_factory=list)
    """The epochs that are finished."""
    best_epoch: int = 0
    """The epoch with the best dev score, counted from 1. It is 0 until an epoch is finished."""


class Trainer:
    """Trains a module with AdamW. The learning rate has a linear warm-up, and then falls linearly to zero."""

    def __init__(self, module: Any, task: FinetuneTask, flags: FinetuneFlags, device: str) -> None:
        self.task = task
        self.device = device
        self._runner = BatchRunner(module.to(device), task.head)
        self._inputs = [one for one in task.splits.train.inputs if len(one.ids) and np.any(one.labels != IGNORED)]
        if not self._inputs:
            raise InputError("No training label falls on a token. Check the texts, and --max-length.")

        self._batch_size = flags.batch_size
        self._steps_per_epoch = math.ceil(len(self._inputs) / flags.batch_size)
        self.total_epochs = flags.epochs
        self.total_steps = flags.epochs * self._steps_per_epoch

        self._rng = np.random.default_rng(flags.seed)
        self._dropout_rng = torch.default_generator
        if device != "cpu":
            self._dropout_rng = torch.cuda.default_generators[_gpu_number(device)]
        self.state = TrainingState(order=dict(self._rng.bit_generator.state))

        self._weights = [weight for weight in module.parameters() if weight.requires_grad]
        self._best_weights: list[Any] = []
        groups = [  # biases and the scales of norms do not decay
            {"params": [weight for weight in self._weights if weight.ndim > 1], "weight_decay": _WEIGHT_DECAY},
            {"params": [weight for weight in self._weights if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        self._peak_rate = flags.learning_rate
        self._optimiser = torch.optim.AdamW(groups, flags.learning_rate, fused=True)

    @property
    def steps_taken(self) -> int:
        return len(self.state.epochs) * self._steps_per_epoch + len(self.state.losses)

    def finish_epoch(self, after_step: Callable[[float], None]) -> None:
        """Take the current epoch's remaining steps, and evaluate on the dev split. `after_step` is given each loss."""
        state, metric = self.state, self.task.metric
        self._runner.module.train()
        # A resumed epoch draws the same batches again, and skips those that it has trained on.
        self._rng.bit_generator.state = state.order
        batches = length_batches(_sequence_lengths(self._inputs), self._batch_size, self._rng)
        for batch in batches[len(state.losses) :]:
            loss = self._step([self._inputs[number] for number in batch])
            state.losses.append(loss)
            after_step(loss)

        dev_scores = self.evaluate(self.task.splits.dev)
        state.epochs.append(Epoch(float(np.mean(state.losses)), dev_scores))
        state.losses = []
        state.order = dict(self._rng.bit_generator.state)
        if not state.best_epoch or dev_scores[metric] > state.epochs[state.best_epoch - 1].dev[metric]:
            state.best_epoch = len(state.epochs)
            self._best_weights = [weight.detach().cpu().clone() for weight in self._weights]

    def _step(self, batch: Sequence[ModelInput]) -> float:
        """Update the weights on one batch, and return its loss."""
        loss = self._runner.loss(batch)
        value = float(loss.item())
        if not math.isfinite(value):
            raise LayertapError("The loss is no longer finite. Lower --learning-rate.")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._weights, _MAX_GRADIENT_NORM)
        for group in self._optimiser.param_groups:
            group["lr"] = self._learning_rate()
        self._optimiser.step()
        self._optimiser.zero_grad()
        return value

    def _learning_rate(self) -> float:
        warm_up_steps = max(1.0, _WARM_UP_SHARE * self.total_steps)
        rising = (self.steps_taken + 1) / warm_up_steps
        falling = (self.total_steps - self.steps_taken) / max(1.0, self.total_steps - warm_up_steps)
        return self._peak_rate * min(rising, falling, 1.0)

    def evaluate(self, split: EncodedSplit) -> Scores:
        self._runner.module.eval()
        outputs: dict[int, Any] = {}
        with torch.no_grad():
            for batch in length_batches(_sequence_lengths(split.inputs), self._batch_size):
                predictions = self._runner.predict([split.inputs[number] for number in batch])
                outputs.update(zip(batch, predictions, strict=True))
        return split.score([outputs[number] for number in range(len(split.inputs))])

    def load_best_weights(self) -> None:
        self._load_weights(self._best_weights)

    def _load_weights(self, values: Sequence[Any]) -> None:
        for weight, value in zip(self._weights, values, strict=True):
            weight.data.copy_(value)

    def state_dict(self) -> dict[str, Any]:
        """Return everything that later steps depend on. Runs of earlier releases resume only if these keys stay.

        torch saves a tensor once, however often it appears. So the best weights stand in for the current ones where
        they are equal, and also after the last step. The optimiser's moments are then of no more use either.
        """
        state = self.state
        is_finished = len(state.epochs) == self.total_epochs
        is_at_best = 0 < state.best_epoch == len(state.epochs) and not state.losses
        return {
            "course": asdict(state),
            "weights": self._best_weights if is_finished or is_at_best else [one.detach() for one in self._weights],
            "best": self._best_weights,
            "optimiser": self._optimiser.state_dict() | ({"state": {}} if is_finished else {}),
            "dropout": self._dropout_rng.get_state(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        epochs = [Epoch(**fields) for fields in saved["course"]["epochs"]]
        self.state = TrainingState(**saved["course"] | {"epochs": epochs})
        self._load_weights(saved["weights"])
        self._best_weights = saved["best"]
        self._optimiser.load_state_dict(saved["optimiser"])
        self._dropout_rng.set_state(saved["dropout"])


def _sequence_lengths(inputs: Sequence[ModelInput]) -> Ints:
    """Return each input's length or, for multiple choice, the mean length of its sequences."""
    return np.array([len(one.ids) // (1 + len(one.cuts)) for one in inputs])


def run_key(task: FinetuneTask, flags: FinetuneFlags, model_hash: str, ablate: tuple[str, ...], device: str) -> str:
    """Return a string that is equal for two runs if they train alike. The test split has no part in it.

    A state file is resumed only under the key that it was saved with, so the form of the string cannot change.
    """
    settings = [flags.epochs, flags.batch_size, flags.learning_rate, flags.seed, flags.depth, flags.heads]
    data_hash = hash_splits([task.splits.train, task.splits.dev])
    return repr([task.name, task.classes, settings, data_hash, (model_hash, ablate, device != "cpu")])


class StateFile:
    """Saves a trainer's state from time to time, so that the same command resumes after the process is killed."""

    def __init__(self, trainer: Trainer, folder: CheckpointFolder, key: str) -> None:
        self.folder = folder
        self._trainer = trainer
        self._key = key
        self._next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES

    def resume(self, *, overwrite: bool) -> None:
        """Load the saved state, if there is one. Another run's state is refused, or with `overwrite` ignored."""
        if not self.folder.state_path.exists():
            return
        try:
            saved = torch.load(self.folder.state_path, "cpu", weights_only=True)
        except Exception as error:  # torch raises many kinds
            problem = f"cannot be read ({first_line(error)[:80]})"
        else:
            if saved.get("key") == self._key:
                self._trainer.load_state_dict(saved)
                log.info("Resuming from step %d of %d.", self._trainer.steps_taken, self._trainer.total_steps)
                return
            problem = "has other flags, data or weights"
        if not overwrite:
            raise InputError(
                f"{self.folder.draft} holds an unfinished run that {problem}. "
                "Repeat its command, choose another -o, or replace it with --overwrite."
            )

    def save_if_due(self) -> None:
        if time.monotonic() >= self._next_save:
            self.save()

    def save(self) -> None:
        start = time.monotonic()
        with self.folder.writing_draft():
            remove_drafts(self.folder.draft)  # a killed run may have left half of a state file
            with publishing(self.folder.state_path) as temporary:
                torch.save(self._trainer.state_dict() | {"key": self._key}, temporary)
        end = time.monotonic()
        self._next_save = end + max(_SECONDS_BETWEEN_SAVES, _WORK_PER_SAVE * (end - start))
