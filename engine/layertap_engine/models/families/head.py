"""Read the prediction head, and the word embeddings that it may be tied to. Many checkpoints have no head."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from layertap_engine.models.checkpoint import Checkpoint
from layertap_engine.models.network import Activation, Head, Linear, Norm, Tensor
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Floats
from .config import Config, Unsupported

SLICE = 4096
"""How many of a token's logits are computed at once."""


def read_words(checkpoint: Checkpoint, config: Config, name: str, decoders: Sequence[str], width: int) -> Tensor:
    """Read the word embeddings. If they are tied to the head, they may be saved under one of the `decoders` alone."""
    return checkpoint.tensor(name, config["vocab_size"], width, tied=decoders if config["tie_word_embeddings"] else ())


def read_head(
    checkpoint: Checkpoint,
    config: Config,
    words: Tensor,
    decoders: Sequence[str],
    biases: Sequence[str] = (),
    transform: Callable[[], tuple[Linear, Activation, Norm]] | None = None,
    cap: float | None = None,
) -> Head | None:
    """Read the head, or return None if the checkpoint lacks any of it.

    `decoders` and `biases` are the names that the output layer's weight and bias may have.
    """
    try:
        tied = config["tie_word_embeddings"] and not checkpoint.find(*decoders)
        name = checkpoint.adapted_name(decoders)
        weight = checkpoint.tied_to(words, name) if tied else checkpoint.tensor(name, *words.shape, tied=decoders)
        bias = checkpoint.tensor(checkpoint.adapted_name(biases), words.shape[0], tied=biases) if biases else None
        return Head(_slices(weight, bias, centred=not cap), transform and transform(), cap=cap)
    except (InputError, Unsupported):
        return None


def _slices(weight: Tensor, bias: Tensor | None, *, centred: bool) -> tuple[Linear, ...]:
    """Split the output layer into slices of the vocabulary.

    One vector, the mean of the first slice, is subtracted from every row. That changes no probability, and it brings
    GPT-2's logits from about -100 to near 0, where rounding costs less. Logits that are capped cannot be `centred`.
    """
    count = weight.shape[0]

    @cache
    def centre() -> Floats:
        return np.asarray(weight.rows(0, min(count, SLICE)).load().mean(axis=0, dtype=np.float64), np.float32)

    def slice_from(start: int) -> Linear:
        stop = min(count, start + SLICE)
        rows = weight.rows(start, stop)
        shifted = Tensor(rows.name, rows.shape, lambda: rows.load() - centre()) if centred else rows
        return Linear(shifted, bias and bias.rows(start, stop), uncentred=rows)

    return tuple(map(slice_from, range(0, count, SLICE)))
