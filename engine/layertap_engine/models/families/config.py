"""Read the settings that several families share from a config.json."""

import json
from collections.abc import Mapping
from typing import Any

from layertap_engine.models.network import Activation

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
    """A setting that the one forward pass does not cover, and transformers does."""

    def __init__(self, key: str, value: object) -> None:
        super().__init__(f"{key}: {json.dumps(value):.60}")


def activation(config: Config, key: str) -> Activation:
    if config[key] not in _ACTIVATIONS:
        raise Unsupported(key, config[key])
    return _ACTIVATIONS[config[key]]


def expect(config: Config, **usual: object) -> None:
    """Each setting must be absent, or have its usual value."""
    for key, value in usual.items():
        if config.get(key) not in (None, value):
            raise Unsupported(key, config[key])


def is_causal(config: Config, *, decoder: bool = True) -> bool:
    """`is_causal: false` lets a decoder look ahead."""
    if not decoder:
        expect(config, is_causal=False)
    return decoder and config.get("is_causal") is not False


def is_sliding(config: Config, usual: list[bool]) -> list[bool]:
    """For each block, whether it attends within a window."""
    if not (kinds := config.get("layer_types")):
        return usual
    if len(kinds) != len(usual) or not {*kinds} <= {"full_attention", "sliding_attention"}:
        raise Unsupported("layer_types", kinds)
    return [kind == "sliding_attention" for kind in kinds]
