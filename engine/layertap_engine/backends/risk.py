"""Find the tokens whose rows a fast precision may get wrong, from a few numbers that the forward pass gives.

Nearly all such tokens are on their way to becoming an attention sink. A few MLP neurons with very long weights do that
work. They are off for most tokens and saturated for a sink, but in between they multiply the rounding error that
reaches them, often in two or three blocks in a row.

So those neurons are watched. For each token, their slopes give a block's gain: the norm of their Jacobian, from the
MLP's normalised input to the stream, relative to the stream's length. A token's risk is the product of its gains.
"""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from layertap_engine.models.model import Model
from layertap_engine.models.network import Network
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Bools, Doubles, Floats, to_float32
from .cache import cached_json, entry_for

INT16_RISK_LIMIT, FLOAT16_RISK_LIMIT = 22.0, 8.0
"""In `fine` int16 and in float16, a token with a higher risk runs again. The worst rows below are off by about 6e-3."""
_CANDIDATES = 16
"""How many neurons of each block are considered."""
_BLOCK_GAIN, _NEURON_GAIN = 12, 3
"""A block is watched if a neuron reaches the first gain on the sample, and then so is each that reaches the second."""
_GRADUAL_GAIN, _GRADUAL_SHARE = 9, 0.6
"""Some models, such as RoBERTa, make a sink in many smaller steps. So if the highest gain of all reaches the first
number, a block with this share of it is watched too."""
_ORDINARY_GAIN = 5
"""A gain of this size adds about as much error as the token has already."""
_ROWLESS_DISCOUNT = 3.0
"""A special token without a row matters only through the tokens that attend to it, so it may be this much riskier."""
_SHARPNESS = {"gelu": 1.702, "gelu_tanh": 1.702, "silu": 1.0, "relu": 100.0}
"""Each activation is close to x * sigmoid(sharpness * x)."""


class NeuronReading(NamedTuple):
    """What a back end measures in one watched block, for each token."""

    inputs: Floats
    """(tokens, rows of `WatchedBlock.weight`): the watched neurons' values before the activation."""
    lengths: Floats
    """The norm of the stream, once the MLP has been added to it, or of the MLP's result if that is normalised."""


@dataclass(frozen=True)
class WatchedBlock:
    """The neurons that are watched in one block."""

    network: Network
    layer: int
    neurons: list[int]
    usual_length: float = 1.0
    """The median of `NeuronReading.lengths` on the built-in sample."""
    discount: float = 1.0
    """Gains are divided by this. It is over 1 if a tenth of the sample's tokens have more than an ordinary gain, since
    the accuracy check then sees for itself what such gains do."""

    @cached_property
    def weight(self) -> Floats:
        """The neurons' input weights. In a gated MLP, the rows of all their gates come before those of their values."""
        linears = self.network.blocks[self.layer - 1].products["mlp_in"]
        return np.concatenate([to_float32(w.weight.read()[self.neurons]) for w in linears])

    @cached_property
    def bias(self) -> Floats:
        linears = self.network.blocks[self.layer - 1].products["mlp_in"]
        zeros = np.zeros(len(self.neurons), np.float32)
        return np.concatenate([w.bias.load()[self.neurons] if w.bias else zeros for w in linears])

    @cached_property
    def _overlaps(self) -> Doubles:
        """The matrix M for which the squared norm of the Jacobian is slopes @ M @ slopes."""
        block = self.network.blocks[self.layer - 1]
        reads = self.weight.astype(np.float64) * _input_scales(self.network, self.layer)
        writes = to_float32(block.mlp_out.weight.read()[:, self.neurons]).astype(np.float64)
        writes = np.tile(writes, len(reads) // len(self.neurons))
        return np.asarray((reads @ reads.T) * (writes.T @ writes) * self.network.width)

    def _slopes(self, inputs: Floats) -> Doubles:
        """Return the derivative of each neuron with respect to each of its inputs."""
        gates, values = np.split(inputs.astype(np.float64), [len(self.neurons)], axis=1)
        scaled = _SHARPNESS[self.network.activation] * gates
        sigmoid = (1 + np.tanh(scaled / 2)) / 2
        slopes = sigmoid * (1 + scaled * (1 - sigmoid))
        return np.hstack([slopes * values, gates * sigmoid]) if values.size else slopes

    def gains(self, reading: NeuronReading) -> Doubles:
        slopes = self._slopes(reading.inputs)
        return np.asarray(
            np.sqrt(np.abs((slopes @ self._overlaps * slopes).sum(axis=1))) / reading.lengths / self.discount
        )

    def peak_gains(self, reading: NeuronReading) -> Doubles:
        """Return the highest gain of each neuron by itself, against the usual length of the stream.

        Against that length a finished sink reveals its neurons, even if no token of the reading is halfway there.
        """
        squares = self._slopes(reading.inputs) ** 2 * self._overlaps.diagonal()
        by_neuron = squares.reshape(len(squares), -1, len(self.neurons)).sum(axis=1)
        return np.asarray(np.sqrt(by_neuron.max(axis=0)) / self.usual_length)


Watch = dict[int, WatchedBlock]
"""The watched blocks by their numbers, in ascending order."""
SavedWatch = dict[int, tuple[list[int], float, float]]
"""A `Watch` as the cache holds it: each block's neurons, usual length and discount."""


def to_saved(watch: Watch) -> SavedWatch:
    return {layer: (block.neurons, block.usual_length, block.discount) for layer, block in watch.items()}


def from_saved(network: Network, saved: SavedWatch) -> Watch:
    return {layer: WatchedBlock(network, layer, *fields) for layer, fields in saved.items()}


def candidates(model: Model, threads: int) -> Watch:
    """Return a few neurons of every block, chosen by their weights alone. `narrowed` then picks among them."""
    network, layers = model.network, range(1, model.network.depth + 1)

    def find() -> list[list[int]]:
        with ThreadPoolExecutor(min(threads, 4)) as pool:  # each thread holds a matrix in float32
            return list(pool.map(partial(_longest_neurons, network), layers))

    found = cached_json(f"{entry_for(model, 'reference')}/candidates", find)
    return {layer: WatchedBlock(network, layer, neurons) for layer, neurons in zip(layers, found, strict=True)}


def narrowed(
    watch: Watch, batches: Sequence[Mapping[int, NeuronReading]]
) -> tuple[Watch, list[dict[int, NeuronReading]]]:
    """Keep the blocks and the neurons that matter, given the readings of each batch of the sample.

    Returns them, and the readings of just those.
    """
    kept: Watch = {}
    kept_readings: list[dict[int, NeuronReading]] = [{} for _ in batches]
    samples = {
        layer: NeuronReading(*map(np.concatenate, zip(*(own[layer] for own in batches), strict=True)))
        for layer in watch
    }
    blocks = {layer: replace(watch[layer], usual_length=float(np.median(samples[layer].lengths))) for layer in watch}
    with np.errstate(all="ignore"):
        peaks = {layer: np.nan_to_num(block.peak_gains(samples[layer]), posinf=0) for layer, block in blocks.items()}
    highest = max((own.max() for own in peaks.values()), default=0)
    needed = min(_BLOCK_GAIN, _GRADUAL_SHARE * highest) if highest >= _GRADUAL_GAIN else math.inf
    for layer, block in blocks.items():
        if peaks[layer].max() >= needed:
            sample, matters = samples[layer], peaks[layer] >= _NEURON_GAIN
            discount = max(1.0, float(np.quantile(block.gains(sample), 0.9)) / _ORDINARY_GAIN)
            kept[layer] = replace(block, neurons=np.array(block.neurons)[matters].tolist(), discount=discount)
            columns = np.resize(matters, sample.inputs.shape[1])
            for readings, own in zip(batches, kept_readings, strict=True):
                own[layer] = NeuronReading(readings[layer].inputs[:, columns], readings[layer].lengths)
    return kept, kept_readings


def _longest_neurons(network: Network, layer: int) -> list[int]:
    """Return the neurons of a block for which the norms of the input and output weights have the largest product."""
    block, scales = network.blocks[layer - 1], _input_scales(network, layer)
    writes = block.mlp_out.weight.load()
    sizes = np.einsum("ij,ij->j", writes, writes).astype(np.float64)
    for w in block.products["mlp_in"]:
        reads = w.weight.load()
        reads *= scales
        sizes *= np.einsum("ij,ij->i", reads, reads)
    return sorted(np.argsort(-sizes, kind="stable")[:_CANDIDATES].tolist())


def _input_scales(network: Network, layer: int) -> Floats:
    """Return the weights of the norm that comes before a block's MLP."""
    block = network.blocks[layer - 1]
    norm = block.mlp_norm if network.pre_norm else block.attention_norm
    return norm.weight.load() if norm else np.ones(network.width, np.float32)


class Specials(NamedTuple):
    """The special tokens that every input has."""

    before: int
    after: int
    have_rows: bool

    def among(self, batch: PackedBatch) -> Bools:
        """Mark them in a batch, together with the separator of a pair, where segment ids show it."""
        (firsts, ends), tokens = batch.input_bounds(), np.arange(len(batch.ids))
        ends_first_text = (np.diff(batch.segments, append=0) > 0) & (tokens + 1 < ends) & (self.after > 0)
        return (tokens < firsts + self.before) | (tokens >= ends - self.after) | ends_first_text


@dataclass(frozen=True)
class RepairRule:
    """The rule that says which tokens are at risk, and so must be computed again."""

    watch: Watch
    limit: float
    """The highest risk that is left alone."""
    specials: Specials

    def excess(self, batch: PackedBatch, readings: Mapping[int, NeuronReading], *, causal: bool) -> Doubles:
        """Return each token's risk as a multiple of the highest that it may have. Those over 1 must run again."""
        excess = _risks(self.watch, readings) / self.limit
        if not (excess > 1).any():
            return excess
        is_special = self.specials.among(batch)
        if not self.specials.have_rows:
            excess = np.where(is_special, excess / _ROWLESS_DISCOUNT, excess)
        if causal:  # a start token sees nothing else, so its error is always the one that the sample has shown
            excess[is_special & (batch.positions == 0)] = 0
        return excess


def _risks(watch: Watch, readings: Mapping[int, NeuronReading]) -> Doubles:
    """Return each token's risk in the block where it is highest. It depends on that token's readings alone."""
    carried: Doubles | float = 1.0
    highest: Doubles | float = 0.0
    with np.errstate(all="ignore"):
        for layer, reading in readings.items():
            block = watch[layer]
            if not any(layer - gap in watch for gap in (1, 2)):  # blocks further apart have not been seen to compound
                carried = 1.0
            gains = block.gains(reading)
            highest = np.fmax(highest, carried * gains)
            # Once the neurons dominate the stream, their error lies along it, and the next norm removes most of that.
            passed_on = gains * np.minimum(1, block.usual_length / reading.lengths)
            carried = carried * np.hypot(1, passed_on / _ORDINARY_GAIN)
    return np.asarray(highest)
