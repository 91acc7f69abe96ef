"""A model, checked and ready to hand to a back end."""

import os
from dataclasses import dataclass

from layertap_engine.errors import InputError
from layertap_engine.models.bert import read_bert
from layertap_engine.models.checkpoint import Checkpoint
from layertap_engine.models.fingerprint import fingerprint
from layertap_engine.models.hub import locate, read_json
from layertap_engine.models.network import Network
from layertap_engine.models.vocabulary import TOKENIZER_FILES, load_tokenizer
from layertap_engine.tokenize.tokens import Tokenizer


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


@dataclass(frozen=True)
class Model:
    card: ModelCard
    network: Network
    tokenizer: Tokenizer


def load_model(model: str | os.PathLike[str], revision: str | None = None) -> Model:
    name = os.fspath(model)
    folder, commit = locate(name, revision)
    if not (folder / "config.json").is_file():
        raise InputError(f"{name} has no config.json. Give a model that transformers saved.")
    config = read_json(folder / "config.json")
    family = config.get("model_type", "bert")  # the oldest BERT checkpoints do not say
    if family != "bert":
        raise InputError(f"{name} is a {family} model, and layertap runs BERT models. Choose another --model.")
    checkpoint = Checkpoint(folder, prefix="bert.")
    network = read_bert(config, checkpoint)
    tokenizer = load_tokenizer(folder, name)
    if len(tokenizer) > (embedded := network.embeddings.words.shape[0]):
        raise InputError(
            f"The tokenizer of {name} has {len(tokenizer)} tokens, and the model embeds {embedded}. "
            "Save the tokenizer that the model was trained with."
        )
    files = [checkpoint.path, *(folder / file for file in ("config.json", *TOKENIZER_FILES))]
    digest = fingerprint(file for file in files if file.is_file())
    return Model(ModelCard(name, commit, digest, family, network.depth, network.width), network, tokenizer)
