"""Parse `--ablate` and `--steer`."""

import math
import os
import re
from collections.abc import Iterable
from pathlib import Path

from layertap_engine.system.errors import InputError
from .choices import split_commas

Ablate = str | Iterable[str]

INPUT_ABLATIONS = ("order", "context")
"""The ablations that change the model's input. All others change the model."""
RANDOM_ABLATIONS = ("order", "weights")
"""The ablations that depend on `--seed`."""
_SIMPLE = ("position", "order", "context", "weights")
_DIRECTION = "direction:"
_HEAD = re.compile(r"head-(uniform|zero):(\d{1,6})\.(\d{1,6})")
_NEURON = re.compile(r"neuron-zero:(\d{1,6})\.(\d{1,7})")


def parse_ablations(ablate: Ablate | None) -> tuple[str, ...]:
    """Return the ablations in a string such as `position,order` or in a list, each once and in a fixed order."""
    items = [item.strip() for item in split_commas(ablate or ())]
    files = {_absolute(item[len(_DIRECTION) :]) for item in items if item.lower().startswith(_DIRECTION)}
    if len(files) > 1:
        raise InputError("--ablate takes one file of directions. Give only one direction:FILE.")
    names = [item.lower() for item in items if not item.lower().startswith(_DIRECTION)]
    for name in names:
        if not (name in _SIMPLE or _HEAD.fullmatch(name) or _NEURON.fullmatch(name)):
            raise InputError(
                f"--ablate cannot be {name!r}. Choose from: {', '.join(_SIMPLE)}, head-uniform:L.H, head-zero:L.H, "
                "neuron-zero:L.N and direction:FILE, where the block L counts from 1, "
                "and the head H and the neuron N from 0."
            )
    if "order" in names and "context" in names:
        raise InputError("--ablate context runs each word alone, so there is no order to shuffle. Drop one of the two.")
    return (
        *(name for name in _SIMPLE if name in names),
        *(f"head-{kind}:{block}.{head}" for kind, block, head in sorted(set(ablated_heads(names)))),
        *(f"neuron-zero:{block}.{neuron}" for block, neuron in sorted(set(ablated_neurons(names)))),
        *(_DIRECTION + file for file in files),
    )


def direction_file(ablations: Iterable[str]) -> str | None:
    """Return the file whose directions are projected out, if there is one."""
    return next((name.removeprefix(_DIRECTION) for name in ablations if name.startswith(_DIRECTION)), None)


def parse_steer(steer: str | os.PathLike[str]) -> tuple[str, float]:
    """Return the file and the scale of `FILE` or `FILE:SCALE`."""
    file, _, last = os.fspath(steer).rpartition(":")
    try:
        scale = float(last)
    except ValueError:
        return _absolute(os.fspath(steer)), 1.0
    if not (file and math.isfinite(scale)):
        raise InputError(f"--steer cannot be {steer!r}. Give a file of directions, as in truth.safetensors:-2.5.")
    return _absolute(file), scale


def _absolute(file: str) -> str:
    """A store records the whole path, so that it can run its model again from any folder."""
    return str(Path(file).expanduser().resolve())


def ablated_neurons(ablations: Iterable[str]) -> list[tuple[int, int]]:
    """Return the block and the number of each neuron that is set to zero."""
    return [(int(match[1]), int(match[2])) for match in map(_NEURON.fullmatch, ablations) if match]


def ablated_heads(ablations: Iterable[str]) -> list[tuple[str, int, int]]:
    """Return the kind of ablation ("uniform" or "zero"), the block and the number of each ablated head."""
    return [(match[1], int(match[2]), int(match[3])) for match in map(_HEAD.fullmatch, ablations) if match]


def ablated_name(model: str, ablations: Iterable[str]) -> str:
    """Return the model's name for display, followed by its ablations if it has any."""
    listing = ", ".join(ablations)
    return f"{model} (ablated: {listing})" if listing else model
