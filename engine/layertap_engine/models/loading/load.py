"""Load a model from the hub, from a folder, or from a live torch module."""

import hashlib
import os
from dataclasses import replace
from typing import Any

from layertap_engine.corpus.sample import english_texts
from layertap_engine.models.families.config import Unsupported
from layertap_engine.models.families.registry import ignored_setting, read_network
from layertap_engine.models.model import Model, ModelCard
from layertap_engine.models.network import Network
from layertap_engine.models.torch_module import TorchModule, load_module
from layertap_engine.system.errors import InputError, log
from layertap_engine.tokenize.tokenizer import Tokenizer
from layertap_kernels.arrays import Floats
from .hub import (
    SENTENCEPIECE_FILES,
    TOKENIZER_FILES,
    adapter_files,
    base_of,
    fingerprint,
    locate,
    read_json,
    weight_files,
)
from .tokenizer_files import copy_tokenizer, has_vocabulary, load_tokenizer

ABLATED_KEY = "layertap_ablate"
"""The key in config.json under which `finetune` records the ablations that it trained with."""
_PROBE_TOKENS = 32


def load_model(model: Any, revision: str | None = None, tokenizer: Any = None, *, as_module: bool = False) -> Model:
    """Load `model`, which is a hub id, a folder, or a live torch module that comes with its `tokenizer`.

    With `as_module`, transformers loads the model even if layertap's own forward pass could run it.
    """
    if not isinstance(model, str | os.PathLike):
        return _load_live_module(model, revision, tokenizer)
    if tokenizer is not None:
        raise InputError("tokenizer= goes with a live torch module. Leave it out, or save it in the model's folder.")
    name = os.fspath(model)
    folder, commit = locate(name, revision)
    adapter = adapter_files(folder)
    base = base_of(folder) if adapter else folder
    if not (base / "config.json").is_file():
        raise InputError(f"{name} has no config.json, which a model that transformers saved has. Check the path.")
    config, weights = read_json(base / "config.json"), weight_files(base) + adapter[:1]
    if "AutoModel" in (config.get("auto_map") or ()) and not as_module:
        raise InputError(
            f"{name} comes with its own code, which may compute other vectors than its standard family, and is never "
            "run. Load it yourself and give the live module, or run it as the standard one with --backend transformers."
        )
    if config.get("model_type") == "encoder-decoder" and isinstance(config.get("encoder"), dict) and not as_module:
        config = config["encoder"]
    family = str(config.get("model_type", "bert"))  # the oldest BERT checkpoints do not say
    if setting := ignored_setting(family, config):
        raise InputError(
            f"{name} has {setting}, which neither layertap nor transformers computes. "
            "Give a module that does in Python, or use another model."
        )
    try:
        network, unsupported = _read_network(name, family, config, weights), None
    except Unsupported as error:
        network, unsupported = None, str(error)
    module = None
    if adapter and (as_module or not network):
        raise InputError(
            f"{name} has an adapter, which only layertap's own back ends merge, and it would run in transformers "
            f"({unsupported or '--backend transformers'}). Merge the adapter, or give the live module in Python."
        )
    if as_module or not network:
        module = load_module(folder, name, unsupported or "--backend transformers")
    tokenizer_folder = folder if has_vocabulary(folder) else base
    tokenizer, respaced = load_tokenizer(tokenizer_folder, name, family if network else None, config)
    states = None
    if module:
        states, causal = _probe(module, tokenizer)
        depth, width = len(states) - 1, states.shape[2]
    elif network:
        depth, width, causal = network.depth, network.width, network.causal
    others = (base / "config.json", *(tokenizer_folder / file for file in (*TOKENIZER_FILES, *SENTENCEPIECE_FILES)))
    digest = fingerprint([*weights, *adapter[1:], *(file for file in others if file.is_file())])
    neurons = network.neurons if network else None
    loaded = Model(
        ModelCard(name, commit, digest, family, depth, width, neurons, respaced=respaced),
        tokenizer,
        weights=replace(network, head=None) if network and not module else None,
        module=module,
        ablated=_trained_ablations(name, config, network),
        head=network.head if network and not module else None,
        unsupported=unsupported,
        folder=folder,
        causal=causal,
        has_adapter=bool(adapter),
        probed_states=states,
    )
    check_vocabulary(name, tokenizer, loaded.vocabulary)
    return loaded


def _trained_ablations(name: str, config: dict[str, Any], network: Network | None) -> tuple[str, ...]:
    """Return the ablations that config.json records, if the weights agree. Someone may have trained them further."""
    if not network or config.get(ABLATED_KEY) != ["position"]:
        return ()
    attention = network.attention(1)
    if attention.rotary:
        return ()
    tables = network.embeddings.positions, attention.relative_bias and attention.relative_bias.weight
    if any(table.load().any() for table in tables if table):
        log.warning(
            "%s was once trained without position embeddings, but has some now, so it is not taken for ablated.", name
        )
        return ()
    return ("position",)


def _read_network(name: str, family: str, config: dict[str, Any], weights: Any) -> Network:
    """Read the network, and turn the errors that a nonsensical config.json causes into one message."""
    try:
        if (network := read_network(family, config, weights)).depth:
            return network
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError):
        pass
    raise InputError(f"The sizes in the config.json of {name} make no sense. Save or download the model again.")


def _load_live_module(module: Any, revision: str | None, tokenizer: Any) -> Model:
    if not hasattr(module, "named_modules"):
        raise InputError(f"The model is a {type(module).__name__}. Give a hub id, a folder or a torch module.")
    if tokenizer is None or revision is not None:
        raise InputError("A live torch module needs its tokenizer as tokenizer=, and takes no revision.")
    body = TorchModule(module, f"<{type(module).__name__}>")
    family = getattr(body.config, "model_type", "module")
    if (setting := ignored_setting(family, getattr(body.config, "__dict__", {}))) and body.is_stock:
        raise InputError(f"{body.name} has {setting}, which transformers no longer computes. Use a module that does.")
    tokenizer = copy_tokenizer(tokenizer)
    check_vocabulary(body.name, tokenizer, getattr(body.text_config, "vocab_size", None))
    states, causal = _probe(body, tokenizer)
    # Hooks leave no trace in the weights, so the hash also covers what the module does to one sentence.
    digest = hashlib.sha256((body.weights_hash() + tokenizer.to_json()).encode() + states.tobytes()).hexdigest()
    card = ModelCard(body.name, None, digest, family, len(states) - 1, states.shape[2])
    return Model(card, tokenizer, None, body, causal=causal, probed_states=states)


def _probe(body: TorchModule, tokenizer: Tokenizer) -> tuple[Floats, bool]:
    """Run one sentence through the module. Returns its states, and whether the module is causal."""
    ids = tokenizer(english_texts()[-1:], special=True).truncated(min(_PROBE_TOKENS, body.max_length)).ids
    states = body.probe(ids)
    return states, body.is_causal(ids, states)


def check_vocabulary(name: str, tokenizer: Tokenizer, embedded: int | None) -> None:
    """Raise an error if the tokenizer can give an id that the model has no embedding for."""
    if embedded and tokenizer.largest_id >= embedded:
        raise InputError(
            f"The tokenizer of {name} has {tokenizer.largest_id + 1} tokens, and the model embeds {embedded}. "
            "Use the tokenizer that the model was trained with."
        )
