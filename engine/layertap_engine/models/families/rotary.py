"""Work out a model's rotary frequencies, with the scalings that stretch them over longer inputs."""

import math

import numpy as np

from layertap_engine.models.attention import Rotary
from layertap_kernels.arrays import Floats
from .config import Config, Unsupported


def rope_settings(config: Config, theta: float, kind: str | None = None) -> Config:
    """From the flat keys of older files, or `rope_parameters`, which may have an entry for each `kind` of block."""
    given = config.get("rope_parameters") or {}
    given = (
        (config.get("rope_scaling") or {}) | (given.get(kind) or {}) if kind else config.get("rope_scaling") or given
    )
    if any(isinstance(value, dict) for value in given.values()):
        raise Unsupported("rope_parameters", given)
    usual = {"rope_theta": theta, "original_max_position_embeddings": config["max_position_embeddings"]}
    older = {"rope_type": given.get("type", "default")}
    on_top = {key: config[key] for key in ["original_max_position_embeddings"] if key in config}
    return usual | older | dict(given) | on_top | {"max_position_embeddings": config["max_position_embeddings"]}


def read_rotary(settings: Config, dimensions: int) -> Rotary:
    """The steps round to float32 where transformers does. At position 8,000, a last bit is 5e-4 of a radian."""
    exponents = np.arange(0, dimensions, 2, dtype=np.float32) / np.float32(dimensions)
    periods = (float(np.float32(float(settings["rope_theta"]))) ** exponents.astype(np.float64)).astype(np.float32)
    frequencies, gain = (1 / periods).astype(np.float32), 1.0
    match settings["rope_type"]:
        case "default" | "dynamic":  # it scales only inputs past the model's length, and windows never are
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
    """Fast dimensions are `kept`, slow ones are slowed by the `factor`, and those between are mixed."""
    kept = kept.clip(0, 1).astype(np.float32)
    return np.asarray((1 - kept) * frequencies / np.float32(factor) + kept * frequencies)


def _llama3(frequencies: Floats, settings: Config) -> Floats:
    turns = frequencies * (settings["original_max_position_embeddings"] / (2 * math.pi))
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    return _blend(frequencies, settings["factor"], (turns - low) / (high - low))


def _yarn(frequencies: Floats, settings: Config) -> tuple[Floats, float]:
    """Peng et al. (2023)."""
    trained, pairs = settings["original_max_position_embeddings"], len(frequencies)
    factor = settings["factor"] or settings["max_position_embeddings"] / trained

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * times), settings["rope_theta"])

    def warmth(slope: float) -> float:
        return 1 + 0.1 * slope * math.log(max(factor, 1))

    first, last = pair_that_turns(settings.get("beta_fast") or 32), pair_that_turns(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slopes = settings.get("mscale"), settings.get("mscale_all_dim")
    gain = settings.get("attention_factor") or (
        warmth(slopes[0]) / warmth(slopes[1]) if slopes[0] and slopes[1] else warmth(1)
    )
    return _blend(frequencies, factor, 1 - (np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3)), gain
