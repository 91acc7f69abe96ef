"""Substitutes: the words that a masked model would put in an occurrence's place (Amrami and Goldberg, 2019)."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from layertap.stores.store import Store
from layertap.views.contexts import Context
from layertap.views.view import View
from layertap_engine.backends.onnx.backend import OnnxHead
from layertap_engine.config.flags import ExtractorFlags
from layertap_engine.config.options import Reading
from layertap_engine.corpus.corpus import corpus_in_memory
from layertap_engine.corpus.readers.columns import Columns
from layertap_engine.models.model import Model
from layertap_engine.models.network import Head
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.pipeline.run import run_in_memory
from layertap_engine.system.cpus import usable_threads
from layertap_kernels.arrays import Bools, Floats, Ints
from layertap_kernels.cosines import unit_rows

_KEPT_TOKENS = 100
"""Each occurrence keeps this many of its likeliest tokens."""
_MAX_WEIGHT = 2
"""A token's weight is its logit above the least likely kept token, up to this limit.

The limit makes the word itself, which always leads by far, count no more than other good substitutes.
"""
_NAMES = 5
"""How many substitutes name a cluster."""
_BATCH = 64
"""How many occurrences go through the head at once."""


def has_substitutes(model: Model) -> bool:
    """Return whether the model is a masked one, with its head and a mask token."""
    return bool(model.head and not model.network.causal and model.tokenizer.id_of("mask") is not None)


@dataclass(frozen=True, eq=False)
class Substitutes:
    """The substitutes of some occurrences, over the tokens that any of them keeps."""

    weights: Floats
    """The weight of each token for each occurrence, (occurrences, tokens). Each row has unit length."""
    words: list[str | None]
    """The word that each token spells, or None if it would make a poor name for a cluster."""

    @classmethod
    def of(cls, model: Model, head: Head, contexts: Sequence[Context], threads: int | None) -> Self:
        """Find the substitutes of the word in each of the `contexts`."""
        masked, unmasked = _last_layer(model, contexts, threads)
        ids, logits = _likeliest(model, head, masked, unmasked, threads)
        tokens, columns = np.unique(ids, return_inverse=True)
        weights = np.zeros((len(ids), len(tokens)), np.float32)
        np.put_along_axis(weights, columns, np.minimum(logits - logits.min(axis=1, keepdims=True), _MAX_WEIGHT), 1)
        return cls(unit_rows(weights), _names(model, tokens, contexts))

    def typical(self, members: Bools) -> tuple[str, ...]:
        """Return the substitutes that the `members` of a cluster favour most, compared with the other occurrences."""
        if not members.any():
            return ()
        lead = self.weights[members].mean(axis=0) - self.weights[~members].sum(axis=0) / max(1, np.sum(~members))
        words = (self.words[place] for place in np.argsort(-lead, kind="stable") if lead[place] > 0)
        return tuple(filter(None, words))[:_NAMES]


def _last_layer(model: Model, contexts: Sequence[Context], threads: int | None) -> tuple[Floats, Floats]:
    """Return each occurrence's vector with the word masked, and with the word in place.

    The masked vector predicts the words that fit the context, and the other one the words that resemble this word.
    A word of several tokens has no single prediction, so it gets its masked vector both times.
    """
    mask = model.tokenizer.roles["mask"]
    rows = [
        {"text": one.before + word + one.after, "spans": [{"start": len(one.before), "end": len(one.before + word)}]}
        for one in contexts
        for word in (mask, one.text)
    ]
    flags = ExtractorFlags(unit="span", spans="spans", layers=-1, control_tokens="feed", threads=threads)
    run = View(run_in_memory(Extractor.of(flags, model), corpus_in_memory(rows, Columns()), Reading()))
    vectors = Store(run).vectors(-1)
    masked, unmasked = vectors[::2], vectors[1::2]
    is_one_token = np.asarray(run.table(["n_tokens"])["n_tokens"])[1::2, None] == 1
    return masked, np.where(is_one_token, unmasked, masked)


def _likeliest(model: Model, head: Head, masked: Floats, unmasked: Floats, threads: int | None) -> tuple[Ints, Floats]:
    """Return each occurrence's likeliest tokens and their logits, which are summed over its two vectors.

    The head's output bias is left out, because it favours frequent words.
    """
    unbiased = OnnxHead(model, replace(head, slices=tuple(replace(w, bias=None) for w in head.slices)))

    def run_batch(first: int) -> tuple[Ints, Floats]:
        rows = slice(first, first + _BATCH)
        logits = unbiased.logits(masked[rows]) + unbiased.logits(unmasked[rows])
        count = min(_KEPT_TOKENS, logits.shape[1])
        ids = np.argpartition(logits, -count, axis=1)[:, -count:].copy()  # a view would keep the whole array alive
        return ids, np.take_along_axis(logits, ids, 1)

    with ThreadPoolExecutor(min(threads or usable_threads(), 4)) as pool:  # each batch holds a whole vocabulary
        ids, logits = zip(*pool.map(run_batch, range(0, len(masked), _BATCH)), strict=True)
    return np.concatenate(ids), np.concatenate(logits)


def _names(model: Model, tokens: Ints, contexts: Sequence[Context]) -> list[str | None]:
    """Return the word of each token, or None unless it is a whole word of letters other than the studied word.

    The studied word with one more letter, such as its plural, is left out too.
    """
    spaced = model.tokenizer.spaced_ids
    starts_a_word = np.isin(tokens, spaced) if len(spaced) else np.ones(len(tokens), bool)
    studied = {one.text.casefold() for one in contexts}
    names: list[str | None] = []
    for token, is_start in zip(model.tokenizer.strings(tokens).to_pylist(), starts_a_word, strict=True):
        word = (token or "").lstrip("Ġ▁ ")
        is_studied = word.casefold() in studied or word[:-1].casefold() in studied
        names.append(word if is_start and word.isalpha() and not is_studied else None)
    return names
