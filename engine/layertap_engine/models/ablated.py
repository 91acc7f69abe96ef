"""Apply `--ablate` and `--steer` to a model.

Positions, heads and neurons are switched off during the forward pass, and not in the weights. So a sweep over them
shares one cached copy of the weights.
"""

import hashlib
from dataclasses import fields, is_dataclass, replace
from typing import Any

import msgspec
import numpy as np
import xxhash

from layertap_engine.config.ablations import INPUT_ABLATIONS, ablated_heads, ablated_neurons
from layertap_engine.config.options import Options
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Floats
from .directions import edits_for, hashes_of, warn_of_other_model
from .model import Model
from .network import Block, Network, Norm, Tensor

_INITIAL_STD = 0.02  # BERT and GPT-2 start their training from this


def ablated(model: Model, options: Options) -> Model:
    """Return the model with the ablations and the steering applied.

    Ablations of the input are applied while tokenizing, and those that the checkpoint was trained with are in its
    weights already. Both kinds are skipped here.
    """
    ablations, seed = options.interventions, options.seed
    applied = tuple(name for name in ablations if name not in (*INPUT_ABLATIONS, *model.ablated))
    if not applied:
        return model
    flag = "--steer" if applied[0].startswith("steer:") else f"--ablate {applied[0]}"
    network, card, head = model.network_for(flag), model.card, model.head
    if "weights" in applied:
        network, head = _reinitialised((network, head), seed)
        digest = hashlib.sha256(f"{card.hash} {seed} {np.__version__}".encode()).hexdigest()
        card = msgspec.structs.replace(card, hash=digest)
    blocks = list(network.blocks)
    for kind, layer, number in ablated_heads(applied):
        if not (1 <= layer <= network.depth and number < network.heads):
            raise InputError(
                f"{card.name} has no head {layer}.{number}. Give --ablate a block from 1 to {network.depth}, "
                f"and a head from 0 to {network.heads - 1}."
            )
        block = blocks[layer - 1]
        if kind == "uniform":
            blocks[layer - 1] = _with_uniform_heads(block, (*block.uniform_heads, number))
        else:
            blocks[layer - 1] = replace(block, zero_heads=(*block.zero_heads, number))
    for layer, number in ablated_neurons(applied):
        if not (1 <= layer <= network.depth and number < network.width_at("neurons")):
            raise InputError(
                f"{card.name} has no neuron {layer}.{number}. Give --ablate a block from 1 to {network.depth}, "
                f"and a neuron from 0 to {network.width_at('neurons') - 1}."
            )
        blocks[layer - 1] = replace(blocks[layer - 1], zero_neurons=(*blocks[layer - 1].zero_neurons, number))
    if hashes_of(options.ablate, options.steer) != options.direction_hashes:
        raise InputError(f"The directions of {applied[-1]} have changed since the store was made. Put that file back.")
    network = replace(
        network,
        blocks=tuple(blocks),
        positioned="position" not in ablations,
        ablations=applied + options.direction_hashes,
        edits=edits_for(network, options.ablate, options.steer),
    )
    warn_of_other_model(card.name, options.ablate, options.steer)
    return replace(model, card=card, weights=network, head=head)


def without_ablations(network: Network) -> Network:
    """Return the network with its positions, heads and neurons switched on again, and with no edits.

    Random weights stay random.
    """
    blocks = tuple(_with_uniform_heads(replace(block, zero_heads=(), zero_neurons=()), ()) for block in network.blocks)
    return replace(network, blocks=blocks, positioned=True, edits={})


def _with_uniform_heads(block: Block, heads: tuple[int, ...]) -> Block:
    """Make these heads attend uniformly. With a zero query and no bias, every key that a head sees scores the same."""
    bias = block.attention.relative_bias
    attention = replace(block.attention, relative_bias=bias and replace(bias, unbiased_heads=heads))
    return replace(block, attention=attention, uniform_heads=heads)


def _reinitialised(part: Any, seed: int) -> Any:
    """Return a copy of part of a network as it was before training: identity norms, zero biases and normal matrices."""
    if isinstance(part, Tensor):

        def draw() -> Floats:
            rng = np.random.default_rng([seed % 2**64, xxhash.xxh3_64_intdigest(part.name.encode())])
            return rng.standard_normal(part.shape, np.float32) * np.float32(_INITIAL_STD)

        def zeros() -> Floats:
            return np.zeros(part.shape, np.float32)

        return replace(part, is_mapped=False, read=draw if len(part.shape) > 1 else zeros)
    if isinstance(part, Norm):
        ones = replace(part.weight, is_mapped=False, read=lambda: np.ones(part.weight.shape, np.float32))
        return replace(part, weight=ones, bias=_reinitialised(part.bias, seed))
    if isinstance(part, tuple):
        return tuple(_reinitialised(one, seed) for one in part)
    if is_dataclass(part) and not isinstance(part, type):
        return replace(part, **{field.name: _reinitialised(getattr(part, field.name), seed) for field in fields(part)})
    return part
