"""The pointer that finds a moved word, and the small encoders that it is also tried on. Importing this needs torch."""

import math
from typing import Any

import torch
from torch import nn

WIDTH = 128


class Pointer(nn.Module):  # type: ignore[misc]
    """One softmax over the words finds the moved one. Its vector is then the query for the place that it left."""

    def __init__(self, width: int, encoder: Any = None) -> None:
        super().__init__()
        self.encoder = encoder
        self.insert = nn.Sequential(nn.Linear(width, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))
        self.query, self.key = nn.Linear(width, WIDTH), nn.Linear(width, WIDTH)

    def forward(self, inputs: Any, padding: Any) -> Any:
        """(sentences, words, 2): the logits of Insert and of Original."""
        states = inputs if self.encoder is None else self.encoder(inputs, padding)
        insert = self.insert(states)[:, :, 0].masked_fill(padding, -math.inf)
        query = self.query(insert.softmax(dim=1)[:, None] @ states)
        original = (self.key(states) @ query.mT)[:, :, 0] / math.sqrt(WIDTH)
        return torch.stack([insert, original.masked_fill(padding, -math.inf)], dim=2)


class Recurrent(nn.Module):  # type: ignore[misc]
    """One bidirectional GRU."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.words = _embeddings(vocabulary)
        self.forth, self.back = (nn.GRU(WIDTH, WIDTH // 2, batch_first=True) for _ in range(2))

    def forward(self, words: Any, padding: Any) -> Any:
        # Each sentence is reversed within its own length, so that neither direction reads padding first.
        places = torch.arange(words.shape[1], device=words.device)
        mirror = torch.where(padding, places, (~padding).sum(dim=1, keepdim=True) - 1 - places)
        backwards = self.back(self.words(words.gather(1, mirror)))[0]
        return torch.cat([self.forth(self.words(words))[0], backwards.take_along_dim(mirror[:, :, None], dim=1)], dim=2)


class SelfAttention(nn.Module):  # type: ignore[misc]
    """Two transformer blocks, with sinusoidal positions."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.words, self.norm = _embeddings(vocabulary), nn.LayerNorm(WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )

    def forward(self, words: Any, padding: Any) -> Any:
        places, halves = (torch.arange(count, device=words.device) for count in (words.shape[1], WIDTH // 2))
        angles = places[:, None] / 10_000 ** (2 * halves / WIDTH)
        states = self.words(words) + torch.cat([angles.sin(), angles.cos()], dim=1)
        for block in self.blocks:
            states = block(states, src_key_padding_mask=padding)
        return self.norm(states)


def _embeddings(vocabulary: int) -> Any:
    table = nn.Embedding(vocabulary, WIDTH)
    nn.init.normal_(table.weight, std=0.5)
    return table


SCRATCH = {"recurrent": Recurrent, "self-attention": SelfAttention}
