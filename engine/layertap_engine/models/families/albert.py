"""ALBERT, which is BERT with narrow embeddings, and with blocks that share their weights."""

from collections.abc import Sequence
from pathlib import Path

from layertap_engine.models.network import Network
from .bert import Names, read_bert
from .config import Config, expect

_ALBERT = {
    "vocab_size": 30000,
    "embedding_size": 128,
    "hidden_size": 4096,
    "num_hidden_layers": 12,
    "num_hidden_groups": 1,
    "num_attention_heads": 64,
    "intermediate_size": 16384,
    "hidden_act": "gelu_new",
}
_NAMES = Names(
    attention=("attention.query", "attention.key", "attention.value", "attention.dense", "attention.LayerNorm"),
    mlp=("ffn", "ffn_output", "full_layer_layer_norm"),
    transform=("predictions.dense", "predictions.LayerNorm"),
    decoder="predictions.decoder",
    bias="predictions.bias",
)


def read_albert(config: Config, files: Sequence[Path]) -> Network:
    config = {**_ALBERT, **config, "is_decoder": False}
    expect(config, inner_group_num=1)

    def block_name(number: int) -> str:
        group = int(number / (config["num_hidden_layers"] / config["num_hidden_groups"]))
        return f"encoder.albert_layer_groups.{group}.albert_layers.0"

    return read_bert(
        config,
        files,
        _NAMES,
        embedding_size=config["embedding_size"],
        projection="encoder.embedding_hidden_mapping_in",
        block_name=block_name,
    )
