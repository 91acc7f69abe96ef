"""The words that a masked model would put in an occurrence's place, after Amrami and Goldberg (2019)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import erf, expit

from layertap.stores.store import Store
from layertap.views.contexts import Context
from layertap.views.view import View
from layertap_engine.config.flags import ExtractorFlags
from layertap_engine.config.options import Reading
from layertap_engine.corpus.corpus import corpus_in_memory
from layertap_engine.corpus.readers.columns import Columns
from layertap_engine.models.model import Model
from layertap_engine.models.network import Head
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.pipeline.run import run_in_memory
from layertap_kernels.arrays import Bools, Floats, Ints
from layertap_kernels.cosines import unit_rows

_LIKELIEST, _NAMES = 100, 5
_MOST_WEIGHT = 2
"""In logits above the least likely that is kept. So the word itself, which always leads, counts like any other."""
_ACTIVATIONS = {
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * expit(x),
}


def has_substitutes(model: Model) -> bool:
    return bool(model.head and not model.network.causal and model.tokenizer.id_of("mask") is not None)


@dataclass(frozen=True, eq=False)
class Substitutes:
    weights: Floats
    """(occurrences, tokens), in unit rows."""
    words: list[str | None]
    """Of each token. None for one that would make a poor name."""

    @classmethod
    def of(cls, model: Model, head: Head, contexts: Sequence[Context], threads: int | None) -> Self:
        """Logits are summed over two runs. The masked one gives what fits the context, and the other what is alike."""
        ids, logits = _likeliest(head, _states(model, head, contexts, threads))
        tokens, places = np.unique(ids, return_inverse=True)
        weights = np.zeros((len(ids), len(tokens)), np.float32)
        np.put_along_axis(weights, places, np.minimum(logits - logits.min(axis=1, keepdims=True), _MOST_WEIGHT), 1)
        spaced, own = model.tokenizer.spaced_ids, {one.text.casefold() for one in contexts}
        is_whole = np.isin(tokens, spaced) | (not len(spaced))
        words = [(token or "").lstrip("Ġ▁ ") for token in model.tokenizer.strings(tokens).to_pylist()]
        is_fit = is_whole & [word.isalpha() and not {word.casefold(), word[:-1].casefold()} & own for word in words]
        return cls(unit_rows(weights), [word if fit else None for word, fit in zip(words, is_fit, strict=True)])

    def typical(self, members: Bools) -> tuple[str, ...]:
        """Those that these occurrences have more than the others."""
        if not members.any():
            return ()
        lead = self.weights[members].mean(axis=0) - self.weights[~members].sum(axis=0) / max(1, np.sum(~members))
        words = (self.words[place] for place in np.argsort(-lead, kind="stable") if lead[place] > 0)
        return tuple(filter(None, words))[:_NAMES]


def _states(model: Model, head: Head, contexts: Sequence[Context], threads: int | None) -> Floats:
    """What the head multiplies with the vocabulary. A word of several tokens has only its masked run, twice."""
    mask = model.tokenizer.roles["mask"]
    rows = [
        {"text": one.before + word + one.after, "spans": [{"start": len(one.before), "end": len(one.before + word)}]}
        for one in contexts
        for word in (mask, one.text)
    ]
    flags = ExtractorFlags(unit="span", spans="spans", layers=-1, control_tokens="feed", threads=threads)
    run = View(run_in_memory(Extractor.of(flags, model), corpus_in_memory(rows, Columns()), Reading()))
    x = Store(run).vectors(-1)
    if head.transform:
        dense, activation, norm = head.transform
        x = _ACTIVATIONS[activation](x @ dense.weight.load().T + (dense.bias.load() if dense.bias else 0))
        x -= x.mean(axis=1, keepdims=True) * norm.centred
        x *= norm.weight.load() / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + norm.epsilon)
        x += norm.bias.load() if norm.bias else 0
    is_one_token = np.asarray(run.table(["n_tokens"])["n_tokens"])[1::2, None] == 1
    return np.asarray(x[::2] + np.where(is_one_token, x[1::2], x[::2]), np.float32)


def _likeliest(head: Head, states: Floats) -> tuple[Ints, Floats]:
    """Some tokens for each state, and their logits. The head's bias is left out: it favours frequent words."""
    ids, logits, first = np.empty((len(states), 0), np.int64), states[:, :0], 0
    for part in head.slices:
        ids = np.hstack([ids, np.tile(np.arange(first, first := first + part.outputs), (len(states), 1))])
        logits = np.hstack([logits, states @ part.weight.load().T])
        kept = np.argpartition(-logits, min(_LIKELIEST, logits.shape[1] - 1), axis=1)[:, :_LIKELIEST]
        ids, logits = np.take_along_axis(ids, kept, 1), np.take_along_axis(logits, kept, 1)
    return ids, logits
