"""A model, checked and ready to hand to a back end."""

import hashlib
import logging
import os
from dataclasses import dataclass
from typing import Any

from layertap_engine.corpus.sample import sample_texts
from layertap_engine.errors import InputError
from layertap_engine.models.families import FAMILIES, read_network
from layertap_engine.models.fingerprint import fingerprint
from layertap_engine.models.hub import SENTENCEPIECE_FILES, TOKENIZER_FILES, locate, read_json, weight_files
from layertap_engine.models.network import Network
from layertap_engine.models.torch_module import TorchModule, load_module
from layertap_engine.models.vocabulary import copy_tokenizer, load_tokenizer
from layertap_engine.options import Options
from layertap_engine.tokenize.tokenizer import Tokenizer
from layertap_kernels.arrays import Floats

ABLATED_KEY = "layertap_ablate"
"""In the config.json of a checkpoint that `finetune` saved."""
_PROBE_TOKENS = 32

log = logging.getLogger("layertap")


@dataclass(frozen=True)
class ModelCard:
    """What a store records about its model."""

    name: str
    revision: str | None
    hash: str
    """Of the config, the weights and the tokenizer."""
    family: str
    depth: int
    width: int
    neurons: int | None = None
    """Of one block's MLP, if that can be tapped."""

    def widths(self, options: Options) -> dict[str, int]:
        """Of each vector column. `endpoints` lays a row's first and last token side by side."""
        sides = 2 if options.pool == "endpoints" else 1
        return {tap.name: sides * ((tap.site == "neurons" and self.neurons) or self.width) for tap in options.taps}


@dataclass(frozen=True)
class Model:
    card: ModelCard
    tokenizer: Tokenizer
    body: Network | TorchModule
    """Weights for the one forward pass, or else a module that has its own."""
    ablated: tuple[str, ...] = ()
    """What the checkpoint was fine-tuned without."""

    @property
    def network(self) -> Network:
        if not isinstance(self.body, Network):
            raise InputError(
                f"{self.card.name} runs only on the transformers back end, and this needs another. "
                f"Use {FAMILIES}, given by its id or its folder."
            )
        return self.body


def load_model(model: Any, revision: str | None = None, tokenizer: Any = None, *, as_module: bool = False) -> Model:
    """`model` is a hub id, a folder, or a live torch module that comes with its `tokenizer`."""
    if not isinstance(model, str | os.PathLike):
        return _borrow(model, revision, tokenizer)
    if tokenizer is not None:
        raise InputError("tokenizer= goes with a live torch module. Leave it out, or save it in the model's folder.")
    name = os.fspath(model)
    folder, commit = locate(name, revision)
    if not (folder / "config.json").is_file():
        remedy = (
            "Merge the adapter, or give the module in Python" if any(folder.glob("adapter_*")) else "Check the path"
        )
        raise InputError(f"{name} has no config.json, which a model that transformers saved has. {remedy}.")
    config, weights = read_json(folder / "config.json"), weight_files(folder)
    family = str(config.get("model_type", "bert"))  # the oldest BERT checkpoints do not say
    network = _read_network(name, family, config, weights)
    body = load_module(folder, name, family) if as_module or not network else network
    own_tokenizer = load_tokenizer(folder, name, family if network else None)
    if isinstance(body, Network):
        depth, width, embedded = body.depth, body.width, body.embeddings.words.shape[0]
    else:
        states = _probe(body, own_tokenizer)
        depth, width, embedded = len(states) - 1, states.shape[2], getattr(body.config, "vocab_size", 0)
    _check_vocabulary(name, own_tokenizer, embedded)
    if "AutoModel" in (config.get("auto_map") or ()):
        log.warning("%s comes with its own code, which is never run. It runs as a standard %s model.", name, family)
    others = (folder / file for file in ("config.json", *TOKENIZER_FILES, *SENTENCEPIECE_FILES))
    digest = fingerprint([*weights, *(file for file in others if file.is_file())])
    card = ModelCard(name, commit, digest, family, depth, width, network.neurons if network else None)
    return Model(card, own_tokenizer, body, _remembered(name, config, network))


def _remembered(name: str, config: dict[str, Any], network: Network | None) -> tuple[str, ...]:
    """The weights have the last word, since somebody may have trained the checkpoint further."""
    if not network or config.get(ABLATED_KEY) != ["position"]:
        return ()
    if network.embeddings.positions.load().any():
        log.warning(
            "%s was once trained without position embeddings, but has some now, so it is not taken for ablated.", name
        )
        return ()
    return ("position",)


def _read_network(name: str, family: str, config: dict[str, Any], weights: Any) -> Network | None:
    try:
        network = read_network(family, config, weights)
        fits = not network or (network.depth > 0 and network.width % network.heads == 0)
    except (TypeError, ZeroDivisionError):
        network, fits = None, False
    if not fits:
        raise InputError(f"The sizes in the config.json of {name} make no sense. Save or download the model again.")
    # transformers 5 has dropped these, and would run such a model wrongly without a word.
    if network and (positions := config.get("position_embedding_type")) not in (None, "absolute"):
        raise InputError(
            f"{name} has {positions} position embeddings. Give the module in Python, or use another model."
        )
    return network


def _borrow(module: Any, revision: str | None, tokenizer: Any) -> Model:
    if not hasattr(module, "named_modules"):
        raise InputError(f"The model is a {type(module).__name__}. Give a hub id, a folder or a torch module.")
    if tokenizer is None or revision is not None:
        raise InputError("A live torch module needs its tokenizer as tokenizer=, and takes no revision.")
    body = TorchModule(module, f"<{type(module).__name__}>", lent=True)
    own_tokenizer = copy_tokenizer(tokenizer)
    _check_vocabulary(body.name, own_tokenizer, getattr(body.config, "vocab_size", None))
    states = _probe(body, own_tokenizer)
    # Hooks leave no trace in the weights, so the hash also covers what the module does to one sentence.
    digest = hashlib.sha256((body.weights_hash() + own_tokenizer.to_json()).encode() + states.tobytes()).hexdigest()
    family = getattr(body.config, "model_type", "module")
    return Model(ModelCard(body.name, None, digest, family, len(states) - 1, states.shape[2]), own_tokenizer, body)


def _probe(body: TorchModule, tokenizer: Tokenizer) -> Floats:
    return body.probe(tokenizer(sample_texts()[-1:], special=True).truncated(min(_PROBE_TOKENS, body.max_length)).ids)


def _check_vocabulary(name: str, tokenizer: Tokenizer, embedded: int | None) -> None:
    if embedded and tokenizer.largest_id >= embedded:
        raise InputError(
            f"The tokenizer of {name} has {tokenizer.largest_id + 1} tokens, and the model embeds {embedded}. "
            "Use the tokenizer that the model was trained with."
        )
