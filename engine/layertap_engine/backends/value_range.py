"""Find out whether a model's vectors are too large to store as float16, from a few of the built-in texts."""

import numpy as np

from layertap_engine.config.options import Options
from layertap_engine.corpus.sample import checking_texts
from layertap_engine.models.model import Model
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Floats
from .cache import cached_json, entry_for, key_of
from .native.backend import NATIVE, in_float32
from .onnx.backend import OnnxBackend

_LARGEST_FOR_FLOAT16 = 50_000
"""float16 ends at 65,504, and a corpus has somewhat larger values than a few texts."""
_TEXTS, _TOKENS = 4, 32


def may_outgrow_float16(model: Model, options: Options) -> bool:
    """Return whether it takes a run to tell. Each layer of a model like BERT has just been normalised."""
    if options.no_vectors or options.dtype != "float16":
        return False
    return not model.weights or model.network.pre_norm or options.sites != ("layer",) or bool(options.steer)


def outgrows_float16(model: Model, options: Options) -> bool:
    """Return whether the vectors that these options store come too near the end of float16."""
    skipped = int(options.special == "drop" and options.pool != "cls")  # the first token is often by far the largest
    if model.probed_states is not None:
        return _peak([model.probed_states[layer, skipped:] for layer in options.layers]) > _LARGEST_FOR_FLOAT16

    def measure() -> float:
        texts = checking_texts(model.card.family)[:_TEXTS]
        tokenizer = model.tokenizer.following(options)
        tokens = tokenizer(texts, special=options.special != "none").truncated(min(_TOKENS, options.max_length))
        batch = PackedBatch.of(tokens, skipped)
        if not len(batch.starts):
            return 0.0
        if NATIVE.lacks():
            return _peak(OnnxBackend(model, options.taps, maximum=False).run(batch))
        return _peak(in_float32(model.network, options.taps).run(batch))

    key = key_of(options.taps, options.special, skipped, options.start_token, model.network.ablations)
    return bool(cached_json(f"{entry_for(model, 'reference')}/peak-{key}", measure) > _LARGEST_FOR_FLOAT16)


def _peak(taps: list[Floats]) -> float:
    """Return the largest finite magnitude. Values that are not finite get an error of their own later."""
    return max(float(np.abs(values[np.isfinite(values)]).max(initial=0)) for values in taps)
