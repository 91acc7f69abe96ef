"""Save a trainer's state now and then, so that the same command goes on after a kill. Importing this needs torch."""

import time

import torch

from layertap.flags.studies import FinetuneFlags
from layertap_engine.system.errors import InputError, first_line, log
from layertap_engine.system.publish import publishing, remove_drafts
from .checkpoint import CheckpointFolder
from .task import Task, digest_of
from .trainer import Trainer

_SECONDS, _PATIENCE = 60, 20
"""Saves are at least so many seconds apart, and so many times as long as one takes."""
_DECISIVE = "epochs", "batch_size", "learning_rate", "seed", "depth", "heads"


def run_key(task: Task, flags: FinetuneFlags, *others: object) -> str:
    """Of all that decides the training. The test split does not."""
    return repr(
        [task.name, task.classes, [getattr(flags, one) for one in _DECISIVE], digest_of(task.splits[:2]), others]
    )


class Resumer:
    def __init__(self, trainer: Trainer, folder: CheckpointFolder, key: str) -> None:
        self._trainer, self._folder, self._key, self._due = trainer, folder, key, time.monotonic() + _SECONDS

    def resume(self, *, overwrite: bool) -> None:
        """Another run's state is lost only under `overwrite`."""
        if not self._folder.state.exists():
            return
        try:
            state, fault = torch.load(self._folder.state, "cpu", weights_only=True), "has other flags, data or weights"
        except Exception as error:  # torch raises many kinds
            state, fault = {}, f"cannot be read ({first_line(error)[:80]})"
        if state.get("key") == self._key:
            self._trainer.restore(state)
            log.info("Going on from step %d of %d.", self._trainer.taken, self._trainer.steps)
        elif not overwrite:
            raise InputError(
                f"{self._folder.draft} holds an unfinished run that {fault}. "
                "Repeat its command, choose another -o, or replace it with --overwrite."
            )

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        start = time.monotonic()
        with self._folder.writing():
            remove_drafts(self._folder.draft)
            with publishing(self._folder.state) as fresh:
                torch.save(self._trainer.state() | {"key": self._key}, fresh)
        self._due = time.monotonic() + max(_SECONDS, _PATIENCE * (time.monotonic() - start))
