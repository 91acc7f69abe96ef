"""Read the settings of config.json that several families share: activations, causality, windows and rotary scaling."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from layertap_engine.models.network import Activation, Rotary
from layertap_kernels.arrays import Floats

Config = Mapping[str, Any]

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


class Unsupported(Exception):
    """Raised for a setting that layertap's forward pass does not compute. The model then runs in transformers."""

    def __init__(self, key: str, value: object) -> None:
        super().__init__(f"{key}: {json.dumps(value):.60}")


def activation(config: Config, key: str) -> Activation:
    if config[key] not in _ACTIVATIONS:
        raise Unsupported(key, config[key])
    return _ACTIVATIONS[config[key]]


def expect(config: Config, **usual: object) -> None:
    """Raise `Unsupported` unless each setting is absent or has its usual value."""
    for key, value in usual.items():
        if config.get(key) not in (None, value):
            raise Unsupported(key, config[key])


def is_causal(config: Config, *, decoder: bool = True) -> bool:
    """Return whether attention is causal. `is_causal: false` lets a decoder look ahead."""
    if not decoder:
        expect(config, is_causal=False)
    return decoder and config.get("is_causal") is not False


def is_sliding(config: Config, usual: list[bool]) -> list[bool]:
    """Return whether each block attends within a sliding window. `usual` applies if the config lists no layer types."""
    if not (kinds := config.get("layer_types")):
        return usual
    if len(kinds) != len(usual) or not {*kinds} <= {"full_attention", "sliding_attention"}:
        raise Unsupported("layer_types", kinds)
    return [kind == "sliding_attention" for kind in kinds]


def rope_settings(config: Config, theta: float, kind: str | None = None) -> Config:
    """Gather the settings of the rotary embeddings, with `theta` as the default base.

    Older files have flat keys and `rope_scaling`. Newer ones have `rope_parameters`, which may hold an entry for each
    `kind` of block.
    """
    parameters = config.get("rope_parameters") or {}
    scaling = config.get("rope_scaling") or {}
    given = scaling | (parameters.get(kind) or {}) if kind else scaling or parameters
    if any(isinstance(value, dict) for value in given.values()):
        raise Unsupported("rope_parameters", given)
    usual = {"rope_theta": theta, "original_max_position_embeddings": config["max_position_embeddings"]}
    older = {"rope_type": given.get("type", "default")}
    top_level = {key: config[key] for key in ["original_max_position_embeddings"] if key in config}
    return usual | older | dict(given) | top_level | {"max_position_embeddings": config["max_position_embeddings"]}


def read_rotary(settings: Config, dimensions: int) -> Rotary:
    """Compute the rotary frequencies for the first `dimensions` of each head.

    Each step rounds to float32 where transformers does, because at position 8,000 the last bit is 5e-4 of a radian.
    """
    exponents = np.arange(0, dimensions, 2, dtype=np.float32) / np.float32(dimensions)
    periods = (float(np.float32(float(settings["rope_theta"]))) ** exponents.astype(np.float64)).astype(np.float32)
    frequencies, gain = (1 / periods).astype(np.float32), 1.0
    match settings["rope_type"]:
        case "default" | "dynamic":  # "dynamic" scales only inputs over the model's length, which are never fed
            pass
        case "linear":
            frequencies /= np.float32(settings["factor"])
        case "llama3":
            frequencies = _llama3(frequencies, settings)
        case "yarn":
            frequencies, gain = _yarn(frequencies, settings)
        case other:
            raise Unsupported("rope_type", other)
    return Rotary(tuple(frequencies.tolist()), gain)


def _blend(frequencies: Floats, factor: float, kept: Floats) -> Floats:
    """Interpolate between each frequency, where `kept` is 1 or more, and frequency / factor, where it is 0 or less."""
    kept = kept.clip(0, 1).astype(np.float32)
    return np.asarray((1 - kept) * frequencies / np.float32(factor) + kept * frequencies)


def _llama3(frequencies: Floats, settings: Config) -> Floats:
    """Scale as Llama 3 does: fast dimensions keep their frequency, and slow ones are slowed by the factor."""
    rotations = frequencies * (settings["original_max_position_embeddings"] / (2 * math.pi))
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    return _blend(frequencies, settings["factor"], (rotations - low) / (high - low))


def _yarn(frequencies: Floats, settings: Config) -> tuple[Floats, float]:
    """Return the frequencies and the gain of YaRN (Peng et al., 2023)."""
    trained, pairs = settings["original_max_position_embeddings"], len(frequencies)
    factor = settings["factor"] or settings["max_position_embeddings"] / trained

    def pair_with_rotations(times: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * times), settings["rope_theta"])

    def magnitude(slope: float) -> float:
        return 1 + 0.1 * slope * math.log(max(factor, 1))

    first = pair_with_rotations(settings.get("beta_fast") or 32)
    last = pair_with_rotations(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slope, all_slope = settings.get("mscale"), settings.get("mscale_all_dim")
    gain = settings.get("attention_factor")
    if not gain:
        gain = magnitude(slope) / magnitude(all_slope) if slope and all_slope else magnitude(1)
    kept = 1 - (np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3)
    return _blend(frequencies, factor, kept), gain
