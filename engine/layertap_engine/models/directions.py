"""Read and write files of directions, which `probe --directions` makes and `--ablate` and `--steer` take.

Such a file is safetensors, with a vector named `layer_N` for each layer that has one, in the space of the raw vectors.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from layertap_engine.config.ablations import direction_file, parse_steer
from layertap_engine.system.errors import InputError, first_line, log
from layertap_kernels.arrays import Floats
from .network import Edit, Network


def serialised(directions: Mapping[int, Floats], notes: dict[str, str]) -> bytes:
    """Return the contents of a file of directions. The `notes` become its metadata."""
    vectors = {f"layer_{layer}": np.ascontiguousarray(vector, np.float32) for layer, vector in directions.items()}
    return bytes(safetensors.numpy.save(vectors, notes))


def hashes_of(ablations: Iterable[str], steer: str | None) -> tuple[str, ...]:
    """Return the SHA-256 of the file that is ablated, and then of the one that steers, as far as there are any."""
    return tuple(hashlib.sha256(_contents(file)).hexdigest() for file in _files(ablations, steer))


def warn_of_other_model(name: str, ablations: Iterable[str], steer: str | None) -> None:
    """Warn if a file's metadata names another model. That is no error, since one may be a fine-tuned copy."""
    for file in _files(ablations, steer):
        with safetensors.safe_open(file, "numpy") as opened:
            source = (opened.metadata() or {}).get("model", name)
        if Path(source).name != Path(name).name:
            log.warning("The directions in %s were found in %s. In %s they may mean nothing.", file, source, name)


def edits_for(network: Network, ablations: Iterable[str], steer: str | None) -> dict[int, Edit]:
    """Return what to do to each layer's hidden state."""
    removed, added = {}, {}
    if file := direction_file(ablations):
        for layer, vector in _read(file, network).items():
            if not (length := np.linalg.norm(vector.astype(np.float64))):
                raise InputError(f"layer_{layer} in {file} is zero, and so has no direction. Leave it out of the file.")
            removed[layer] = (vector / length).astype(np.float32)
    if steer:
        file, scale = parse_steer(steer)
        added = {layer: vector * np.float32(scale) for layer, vector in _read(file, network).items()}
    zeros = np.zeros(network.width, np.float32)
    return {layer: Edit(removed.get(layer, zeros), added.get(layer, zeros)) for layer in sorted({*removed, *added})}


def _files(ablations: Iterable[str], steer: str | None) -> list[str]:
    return [file for file in (direction_file(ablations), steer and parse_steer(steer)[0]) if file]


def _contents(file: str) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read the directions in {file}: {error.strerror}. Make the file with probe --directions."
        ) from error


def _read(file: str, network: Network) -> dict[int, Floats]:
    contents = _contents(file)
    try:
        named = safetensors.numpy.load(contents)
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise InputError(
            f"{file} is not a safetensors file of float32 or float16 vectors: {first_line(error)}. "
            "Make it with probe --directions."
        ) from error
    directions = {}
    for name, vector in named.items():
        match = re.fullmatch(r"layer_(0|[1-9]\d{0,5})", name)
        if not match or int(match[1]) > network.depth:
            raise InputError(f"{file} has {name!r:.60}. Name its vectors layer_0 to layer_{network.depth}.")
        if vector.shape != (network.width,):
            raise InputError(
                f"{name} in {file} has the shape {vector.shape}, and the model is {network.width} wide. "
                "Use directions that were found in this model."
            )
        if not np.isfinite(vector).all():
            raise InputError(f"{name} in {file} holds NaN or infinity. Leave it out of the file.")
        directions[int(match[1])] = vector.astype(np.float32)
    if not directions:
        raise InputError(f"{file} has no vectors. Make it with probe --directions.")
    return directions
