"""Train a pointer, and score it. Importing this needs torch."""

import copy
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from layertap.analysis.training import length_batches
from layertap_kernels.arrays import Ints
from .moves import Move
from .results import Detection

_BATCH, _RATE = 32, 3e-3
_SEEDING = threading.Lock()


@dataclass(frozen=True, eq=False)
class MoveInputs:
    moves: Sequence[Move]
    read: Callable[[Ints], NDArray[Any]]
    """For some of the moves: the inputs of all their words, end to end."""

    @property
    def lengths(self) -> Ints:
        return np.array([len(move.words) for move in self.moves])


def detect(
    build: Callable[[], Any],
    train: Callable[[], MoveInputs],
    dev: MoveInputs,
    test: MoveInputs,
    epochs: int,
    seed: int,
    device: str,
    tick: Callable[[float], None],
) -> Detection:
    """`train` is asked before each epoch. The epoch with the best dev accuracy is tested."""
    with _SEEDING, torch.random.fork_rng([]):  # torch's generator is one for all threads
        torch.default_generator.manual_seed(seed)
        network = build().to(device)
    optimiser, chance = torch.optim.Adam(network.parameters(), fused=True), np.random.default_rng(seed)
    best, best_score = network, -1.0
    for epoch in range(epochs):
        batches = length_batches((examples := train()).lengths, _BATCH, chance)
        for number, batch in enumerate(batches):
            done = (epoch + number / len(batches)) / epochs
            optimiser.param_groups[0]["lr"] = _RATE * min(20 * done + 0.01, 1 - done)
            with torch.enable_grad():
                torch.nn.functional.cross_entropy(*_logits_and_labels(network, examples, batch, device)).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
            tick(1 / (epochs * len(batches)))
        scores = _score(network, dev, device)
        if scores.insert + scores.original > best_score:
            best, best_score = copy.deepcopy(network), scores.insert + scores.original
    return _score(best, test, device)


def _logits_and_labels(network: Any, examples: MoveInputs, batch: Ints, device: str) -> tuple[Any, Any]:
    moves = [examples.moves[at] for at in batch]
    lengths = [len(move.words) for move in moves]
    inputs = torch.nn.utils.rnn.pad_sequence(torch.from_numpy(examples.read(batch)).split(lengths), batch_first=True)
    padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
    labels = torch.tensor([(move.insert, move.original) for move in moves], device=device)
    return network(inputs.to(device), padding.to(device)), labels


def _score(network: Any, examples: MoveInputs, device: str) -> Detection:
    with torch.no_grad():
        each = (
            _logits_and_labels(network, examples, batch, device) for batch in length_batches(examples.lengths, _BATCH)
        )
        right = torch.cat([logits.argmax(dim=1) == labels for logits, labels in each]).cpu().numpy()
    return Detection(float(right[:, 0].mean()), float(right[:, 1].mean()), float(right.all(axis=1).mean()))
