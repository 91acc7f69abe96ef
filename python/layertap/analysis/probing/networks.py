"""Probes on torch: MLPs anywhere, and the linear probe's products on a GPU. Importing this needs torch."""

import copy
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from layertap_kernels.arrays import Floats, Ints, Stored
from .architecture import Architecture
from .descent import averaging
from .inputs import Bags, ProbeInputs, Words
from .linear import Predictor

_WORD_RATE_FACTOR = 10  # a word's embedding moves only in the steps that see it


def torch_gradient(device: str, weights: Floats, values: Stored, labels: Ints) -> tuple[Floats, Floats]:
    """As `softmax_gradient`."""
    w, x, y = (torch.from_numpy(array).to(device) for array in (weights, values, labels))
    errors = torch.addmm(w[:, -1], x := x.float(), w[:, :-1].T).softmax(dim=1)
    errors[torch.arange(len(y), device=device), y] -= 1
    slopes = torch.column_stack([errors.T @ x, errors.sum(dim=0)])
    return slopes.cpu().numpy(), errors.square().sum(dim=0).cpu().numpy()


class Mlp:
    """Trained by AdamW. What is measured is a running average of its parameters."""

    def __init__(
        self, inputs: ProbeInputs, log_prior: Floats, shape: Architecture, epoch: int, seed: int, device: str
    ) -> None:
        """An `epoch` is that many steps."""
        self._network = _Network(inputs, log_prior, shape, torch.Generator().manual_seed(seed)).to(device)
        self._average = copy.deepcopy(self._network).requires_grad_(False)
        self._chance = np.random.PCG64(seed)
        self._device, self._steps = device, 0
        torch.set_flush_denormal(True)  # for this thread, which is ours: Adam's moments fade into slow denormals
        groups = [
            {"params": list(self._network.layers[::2]), "weight_decay": shape.decay / (shape.rate * max(epoch, 20))},
            {"params": list(self._network.layers[1::2])},  # the biases
            {"params": list(self._network.embeddings.parameters()), "lr": _WORD_RATE_FACTOR * shape.rate},
        ]
        self._optimiser = torch.optim.AdamW(groups, shape.rate, weight_decay=0, fused=True)

    def step(self, batch: Floats | Bags, labels: Ints) -> None:
        self._steps += 1
        with torch.enable_grad():
            logits = self._network(batch, self._device, self._chance)
            nn.functional.cross_entropy(logits, torch.from_numpy(labels).to(self._device)).backward()
        self._optimiser.step()
        self._optimiser.zero_grad()
        for mean, value in zip(self._average.parameters(), self._network.parameters(), strict=True):
            mean.lerp_(value.detach(), averaging(self._steps))

    def snapshot(self) -> Predictor:
        network = copy.deepcopy(self._average)
        return lambda batch: network(batch, self._device).cpu().numpy()


class _Network(nn.Module):  # type: ignore[misc]
    """All its randomness comes from the generators that it is given, so the caller's own seed is left alone."""

    def __init__(self, inputs: ProbeInputs, log_prior: Floats, shape: Architecture, chance: Any) -> None:
        super().__init__()
        self.embeddings, self.layers, width = nn.ParameterList(), nn.ParameterList(), inputs.width
        if isinstance(inputs, Words):
            self.embeddings.append(0.1 * torch.randn(len(inputs.rare), shape.embedding, generator=chance))
            width = shape.embedding * inputs.texts.shape[1]
        widths = [width, *(shape.hidden >> layer for layer in range(shape.depth))]
        for before, after in pairwise(widths):
            self.layers.extend([torch.randn(after, before, generator=chance) / (3 * before) ** 0.5, torch.zeros(after)])
        self.layers.extend([torch.zeros(len(log_prior), widths[-1]), torch.tensor(log_prior)])
        self._dropouts = [shape.input_dropout, *[shape.dropout] * shape.depth]

    def forward(self, batch: Floats | Bags, device: str, chance: np.random.BitGenerator | None = None) -> Any:
        if isinstance(batch, Bags):
            words, offsets = torch.from_numpy(batch.words).to(device), torch.from_numpy(batch.offsets[:-1]).to(device)
            x = nn.functional.embedding_bag(words, self.embeddings[0], offsets).reshape(len(batch), -1)
        else:
            x = torch.from_numpy(batch).to(device)
        for number, dropout in enumerate(self._dropouts):
            x = x.relu() if number else x
            if chance is not None and dropout:
                x = x * torch.from_numpy(_dropout_mask(x.numel(), dropout, chance)).to(device).view(x.shape)
            x = nn.functional.linear(x, self.layers[2 * number], self.layers[2 * number + 1])
        return x


def _dropout_mask(size: int, dropout: float, chance: np.random.BitGenerator) -> Floats:
    """A random byte decides each unit. torch's own sampler would take as long as the matrix products."""
    dropped = round(256 * dropout)
    kept = chance.random_raw(-(-size // 8)).view(np.uint8)[:size] >= dropped
    return kept * np.float32(256 / (256 - dropped))
