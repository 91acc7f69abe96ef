"""Read the layers that predict tokens. Many checkpoints are saved without them."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from layertap_engine.models.checkpoint import Checkpoint
from layertap_engine.models.network import Activation, Head
from layertap_engine.models.weights import Linear, Norm, Tensor
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Floats
from .config import Config, Unsupported

SLICE = 4096
"""So many logits of a token are held at once."""


def read_words(checkpoint: Checkpoint, config: Config, name: str, decoders: Sequence[str], width: int) -> Tensor:
    """The word embeddings. If they are tied to the head, they may be saved under its name alone."""
    return checkpoint.tensor(name, config["vocab_size"], width, tied=decoders if config["tie_word_embeddings"] else ())


def read_head(
    checkpoint: Checkpoint,
    config: Config,
    words: Tensor,
    decoders: Sequence[str],
    biases: Sequence[str] = (),
    transform: Callable[[], tuple[Linear, Activation, Norm]] | None = None,
) -> Head | None:
    """`decoders` and `biases` are the names that the last layer's may have. None if anything is missing."""
    try:
        tied = config["tie_word_embeddings"] and not checkpoint.find(*decoders)
        weight = words if tied else checkpoint.tensor(decoders[0], *words.shape, tied=decoders)
        bias = checkpoint.tensor(biases[0], words.shape[0], tied=biases) if biases else None
        return Head(_slices(weight, bias), transform and transform())
    except (InputError, Unsupported):
        return None


def _slices(weight: Tensor, bias: Tensor | None) -> tuple[Linear, ...]:
    """Taking one vector off every row changes no probability, and brings GPT-2's logits from -100 to near 0."""
    count = weight.shape[0]

    @cache
    def centre() -> Floats:
        return np.asarray(weight.rows(0, min(count, SLICE)).load().mean(axis=0, dtype=np.float64), np.float32)

    def piece(start: int) -> Linear:
        rows = weight.rows(start, stop := min(count, start + SLICE))
        return Linear(Tensor(rows.name, rows.shape, lambda: rows.load() - centre()), bias and bias.rows(start, stop))

    return tuple(map(piece, range(0, count, SLICE)))
