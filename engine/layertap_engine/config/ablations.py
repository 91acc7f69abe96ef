"""Read `--ablate`."""

import re
from collections.abc import Iterable

from layertap_engine.system.errors import InputError
from .choices import listed

Ablate = str | Iterable[str]

OF_THE_INPUT = ("order", "context")
"""The others change the model."""
SEEDED = ("order", "weights")
_PLAIN = ("position", "order", "context", "weights")
_HEAD = re.compile(r"head-(uniform|zero):(\d{1,6})\.(\d{1,6})")
_NEURON = re.compile(r"neuron-zero:(\d{1,6})\.(\d{1,7})")


def parse_ablations(ablate: Ablate | None) -> tuple[str, ...]:
    """From `position,order` or a list, each once, in a fixed order."""
    plain, heads, neurons = set(), set(), set()
    for name in (item.strip().lower() for item in listed(ablate or ())):
        if found := _HEAD.fullmatch(name):
            heads.add((found[1], int(found[2]), int(found[3])))
        elif found := _NEURON.fullmatch(name):
            neurons.add((int(found[1]), int(found[2])))
        elif name in _PLAIN:
            plain.add(name)
        else:
            raise InputError(
                f"--ablate cannot be {name!r}. Choose from: {', '.join(_PLAIN)}, head-uniform:L.H, head-zero:L.H "
                "and neuron-zero:L.N, where the block L counts from 1, and the head H and the neuron N from 0."
            )
    if plain >= set(OF_THE_INPUT):
        raise InputError("--ablate context runs each word alone, so there is no order to shuffle. Drop one of the two.")
    return (
        *(name for name in _PLAIN if name in plain),
        *("head-{}:{}.{}".format(*head) for head in sorted(heads)),
        *("neuron-zero:{}.{}".format(*neuron) for neuron in sorted(neurons)),
    )


def ablated_neurons(ablations: Iterable[str]) -> list[tuple[int, int]]:
    """Each as its block and its number."""
    return [(int(found[1]), int(found[2])) for found in filter(None, map(_NEURON.fullmatch, ablations))]


def ablated_heads(ablations: Iterable[str]) -> list[tuple[str, int, int]]:
    """Each as "uniform" or "zero", its block and its number."""
    return [(found[1], int(found[2]), int(found[3])) for found in filter(None, map(_HEAD.fullmatch, ablations))]


def ablated_name(model: str, ablations: Iterable[str]) -> str:
    return f"{model} (ablated: {listing})" if (listing := ", ".join(ablations)) else model
