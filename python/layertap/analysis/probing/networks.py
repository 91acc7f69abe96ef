"""The parts of probing that need torch: MLPs, and the linear probe's gradient on a GPU."""

import copy
import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from layertap_kernels.arrays import Floats, Ints, Stored
from .descent import averaging_weight
from .inputs import Bags, ProbeInputs, WordInputs
from .linear import Predictor
from .search import MlpSettings

_EMBEDDING_RATE_FACTOR = 10
"""Word embeddings learn this much faster than the rest, since each moves only in the steps that see its word."""


def torch_gradient(device: str, weights: Floats, features: Stored, labels: Ints) -> tuple[Floats, Floats]:
    """Compute the same gradients and squared errors as `softmax_gradient`, on a torch device."""
    w, x, y = (torch.from_numpy(array).to(device) for array in (weights, features, labels))
    x = x.float()
    errors = torch.addmm(w[:, -1], x, w[:, :-1].T).softmax(dim=1)
    errors[torch.arange(len(y), device=device), y] -= 1
    gradients = torch.column_stack([errors.T @ x, errors.sum(dim=0)])
    return gradients.cpu().numpy(), errors.square().sum(dim=0).cpu().numpy()


class MlpProbe:
    """An MLP that is trained by AdamW. Its snapshots are a running average of its parameters."""

    def __init__(
        self, inputs: ProbeInputs, log_prior: Floats, mlp: MlpSettings, steps_per_epoch: int, seed: int, device: str
    ) -> None:
        self._network = _MlpNetwork(inputs, log_prior, mlp, torch.Generator().manual_seed(seed)).to(device)
        self._average = copy.deepcopy(self._network).requires_grad_(False)
        self._dropout_rng = np.random.PCG64(seed)
        self._device = device
        self._steps = 0
        # Adam's moments decay into denormal numbers, which are slow. This affects only the job's own thread.
        torch.set_flush_denormal(True)
        groups = [
            {"params": list(self._network.weights), "weight_decay": mlp.decay / (mlp.rate * max(steps_per_epoch, 20))},
            {"params": list(self._network.biases)},
            {"params": list(self._network.embeddings), "lr": _EMBEDDING_RATE_FACTOR * mlp.rate},
        ]
        self._optimiser = torch.optim.AdamW(groups, mlp.rate, weight_decay=0, fused=True)

    def step(self, batch: Floats | Bags, labels: Ints) -> None:
        self._steps += 1
        with torch.enable_grad():
            logits = self._network(batch, self._device, self._dropout_rng)
            nn.functional.cross_entropy(logits, torch.from_numpy(labels).to(self._device)).backward()
        self._optimiser.step()
        self._optimiser.zero_grad()
        for mean, value in zip(self._average.parameters(), self._network.parameters(), strict=True):
            mean.lerp_(value.detach(), averaging_weight(self._steps))

    def snapshot(self) -> Predictor:
        network = copy.deepcopy(self._average)
        return lambda batch: network(batch, self._device).cpu().numpy()


class _MlpNetwork(nn.Module):  # type: ignore[misc]
    """The layers of an MLP. It uses only the generators that it is given, and leaves torch's global seed alone."""

    def __init__(self, inputs: ProbeInputs, log_prior: Floats, mlp: MlpSettings, generator: Any) -> None:
        super().__init__()
        self.embeddings = nn.ParameterList()
        """One table if the inputs are words, and otherwise none."""
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        self._dropouts = [mlp.input_dropout] + [mlp.dropout] * mlp.depth

        input_width = inputs.width
        if isinstance(inputs, WordInputs):
            self.embeddings.append(0.1 * torch.randn(inputs.vocabulary_size, mlp.embedding, generator=generator))
            input_width = mlp.embedding * inputs.sides
        widths = [input_width, *(mlp.hidden // 2**layer for layer in range(mlp.depth))]
        for fan_in, fan_out in pairwise(widths):
            self.weights.append(torch.randn(fan_out, fan_in, generator=generator) / (3 * fan_in) ** 0.5)
            self.biases.append(torch.zeros(fan_out))
        # The untrained network predicts the labels' frequencies.
        self.weights.append(torch.zeros(len(log_prior), widths[-1]))
        self.biases.append(torch.tensor(log_prior))

    def forward(self, batch: Floats | Bags, device: str, dropout_rng: np.random.BitGenerator | None = None) -> Any:
        """Return the logits. Without a `dropout_rng` there is no dropout."""
        if isinstance(batch, Bags):
            words = torch.from_numpy(batch.words).to(device)
            offsets = torch.from_numpy(batch.offsets[:-1]).to(device)
            x = nn.functional.embedding_bag(words, self.embeddings[0], offsets).reshape(len(batch), -1)
        else:
            x = torch.from_numpy(batch).to(device)
        for layer, dropout in enumerate(self._dropouts):
            if layer > 0:
                x = x.relu()
            if dropout_rng is not None and dropout:
                x = x * torch.from_numpy(_dropout_mask(x.numel(), dropout, dropout_rng)).to(device).view(x.shape)
            x = nn.functional.linear(x, self.weights[layer], self.biases[layer])
        return x


def _dropout_mask(size: int, dropout: float, rng: np.random.BitGenerator) -> Floats:
    """Draw a mask from one random byte per unit. torch's own sampler would take as long as the matrix products."""
    threshold = round(256 * dropout)
    random_bytes = rng.random_raw(math.ceil(size / 8)).view(np.uint8)[:size]
    return (random_bytes >= threshold) * np.float32(256 / (256 - threshold))
