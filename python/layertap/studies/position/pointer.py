"""The networks that find a moved word, and their training. Importing this module needs torch."""

import copy
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from layertap.analysis.training import length_batches
from layertap.analysis.workers import Tick
from layertap_kernels.arrays import Ints
from .results import Detection

WIDTH = 128
_BATCH_SIZE = 32
_LEARNING_RATE = 3e-3
_SEED_LOCK = threading.Lock()
"""All threads share torch's generator, so only one may initialise a network at a time."""


class Pointer(nn.Module):  # type: ignore[misc]
    """Points at the moved word, by a softmax over the words. That word's vector is then the query for its old place."""

    def __init__(self, width: int, encoder: Any = None) -> None:
        """Without an `encoder`, the inputs are already vectors. With one, they are word ids."""
        super().__init__()
        self.encoder = encoder
        self.insert = nn.Sequential(nn.Linear(width, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))
        self.query = nn.Linear(width, WIDTH)
        self.key = nn.Linear(width, WIDTH)

    def forward(self, inputs: Any, padding: Any) -> Any:
        """Return (sentences, words, 2): the logits of where the moved word is now, and of where it was."""
        states = inputs if self.encoder is None else self.encoder(inputs, padding)
        insert = self.insert(states)[:, :, 0].masked_fill(padding, -math.inf)
        query = self.query(insert.softmax(dim=1)[:, None] @ states)
        original = (self.key(states) @ query.mT)[:, :, 0] / math.sqrt(WIDTH)
        return torch.stack([insert, original.masked_fill(padding, -math.inf)], dim=2)


class RecurrentEncoder(nn.Module):  # type: ignore[misc]
    """One bidirectional GRU."""

    def __init__(self, vocabulary_size: int) -> None:
        super().__init__()
        self.embed = _word_embeddings(vocabulary_size)
        self.left_to_right = nn.GRU(WIDTH, WIDTH // 2, batch_first=True)
        self.right_to_left = nn.GRU(WIDTH, WIDTH // 2, batch_first=True)

    def forward(self, words: Any, padding: Any) -> Any:
        # Each sentence is reversed within its own length, so that neither direction reads padding first.
        positions = torch.arange(words.shape[1], device=words.device)
        lengths = (~padding).sum(dim=1, keepdim=True)
        reverse = torch.where(padding, positions, lengths - 1 - positions)
        backward_states, _ = self.right_to_left(self.embed(words.gather(1, reverse)))
        forward_states, _ = self.left_to_right(self.embed(words))
        return torch.cat([forward_states, backward_states.take_along_dim(reverse[:, :, None], dim=1)], dim=2)


class SelfAttentionEncoder(nn.Module):  # type: ignore[misc]
    """Two transformer blocks, with sinusoidal position embeddings."""

    def __init__(self, vocabulary_size: int) -> None:
        super().__init__()
        self.embed = _word_embeddings(vocabulary_size)
        self.norm = nn.LayerNorm(WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )

    def forward(self, words: Any, padding: Any) -> Any:
        positions = torch.arange(words.shape[1], device=words.device)
        dimensions = torch.arange(WIDTH // 2, device=words.device)
        angles = positions[:, None] / 10_000 ** (2 * dimensions / WIDTH)
        states = self.embed(words) + torch.cat([angles.sin(), angles.cos()], dim=1)
        for block in self.blocks:
            states = block(states, src_key_padding_mask=padding)
        return self.norm(states)


def _word_embeddings(vocabulary_size: int) -> Any:
    table = nn.Embedding(vocabulary_size, WIDTH)
    nn.init.normal_(table.weight, std=0.5)
    return table


SCRATCH_ENCODERS = {"recurrent": RecurrentEncoder, "self-attention": SelfAttentionEncoder}
"""The baselines that are trained from scratch, under the names that the result gives them."""


@dataclass(frozen=True, eq=False)
class PointerExamples:
    """The sentences of one split, in each of which one word has been moved."""

    lengths: Ints
    labels: Ints
    """(sentences, 2): where the moved word is now, and where it was."""
    read: Callable[[Ints], NDArray[Any]]
    """Returns the inputs of all the words of some sentences, end to end."""


def train_pointer(
    build_network: Callable[[], Any],
    train_examples: Callable[[], PointerExamples],
    dev: PointerExamples,
    test: PointerExamples,
    epochs: int,
    seed: int,
    device: str,
    tick: Tick,
) -> Detection:
    """Train a pointer, and test it as it was after its best epoch on dev. Each epoch calls `train_examples` anew."""
    with _SEED_LOCK, torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        network = build_network().to(device)
    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    rng = np.random.default_rng(seed)
    best, best_score = network, -1.0
    for epoch in range(epochs):
        train = train_examples()
        batches = length_batches(train.lengths, _BATCH_SIZE, rng)
        for number, batch in enumerate(batches):
            # The learning rate warms up over the first twentieth of training, and then falls linearly to zero.
            progress = (epoch + number / len(batches)) / epochs
            optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(20 * progress + 0.01, 1 - progress)
            with torch.enable_grad():
                logits, labels = _logits_and_labels(network, train, batch, device)
                nn.functional.cross_entropy(logits, labels).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
            tick(1 / (epochs * len(batches)))
        accuracies = _evaluate(network, dev, device)
        score = accuracies.insert + accuracies.original
        if score > best_score:
            best, best_score = copy.deepcopy(network), score
    return _evaluate(best, test, device)


def _logits_and_labels(network: Any, examples: PointerExamples, batch: Ints, device: str) -> tuple[Any, Any]:
    lengths = examples.lengths[batch].tolist()
    inputs = nn.utils.rnn.pad_sequence(torch.from_numpy(examples.read(batch)).split(lengths), batch_first=True)
    padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
    labels = torch.from_numpy(examples.labels[batch]).to(device)
    return network(inputs.to(device), padding.to(device)), labels


def _evaluate(network: Any, examples: PointerExamples, device: str) -> Detection:
    by_batch = []
    with torch.no_grad():
        for batch in length_batches(examples.lengths, _BATCH_SIZE):
            logits, labels = _logits_and_labels(network, examples, batch, device)
            by_batch.append(logits.argmax(dim=1) == labels)
    correct = torch.cat(by_batch).cpu().numpy()
    return Detection(float(correct[:, 0].mean()), float(correct[:, 1].mean()), float(correct.all(axis=1).mean()))
