"""Where BERT keeps its weights."""

from collections.abc import Mapping
from typing import Any

from layertap_engine.errors import InputError
from layertap_engine.models.checkpoint import Checkpoint
from layertap_engine.models.network import Activation, Block, Embeddings, Linear, Network, Norm

_DEFAULTS = {  # what transformers assumes where config.json is silent
    "vocab_size": 30522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
    "position_embedding_type": "absolute",
    "is_decoder": False,
}
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def read_bert(config: Mapping[str, Any], checkpoint: Checkpoint) -> Network:
    config = {**_DEFAULTS, **config}
    for key, supported in (("hidden_act", list(_ACTIVATIONS)), ("position_embedding_type", ["absolute"])):
        if config[key] not in supported:
            raise InputError(
                f"config.json in {checkpoint.path.parent} sets {key} to {config[key]!r}. "
                f"Use a model with one of: {', '.join(supported)}."
            )
    width, inner = config["hidden_size"], config["intermediate_size"]

    def linear(name: str, outputs: int, inputs: int) -> Linear:
        return Linear(checkpoint.tensor(f"{name}.weight", outputs, inputs), checkpoint.tensor(f"{name}.bias", outputs))

    def norm(name: str) -> Norm:
        weight, bias = (checkpoint.tensor(f"{name}.LayerNorm.{leaf}", width) for leaf in ("weight", "bias"))
        return Norm(weight, bias, config["layer_norm_eps"])

    def block(name: str) -> Block:
        return Block(
            query=linear(f"{name}.attention.self.query", width, width),
            key=linear(f"{name}.attention.self.key", width, width),
            value=linear(f"{name}.attention.self.value", width, width),
            attention_out=linear(f"{name}.attention.output.dense", width, width),
            attention_norm=norm(f"{name}.attention.output"),
            mlp_in=linear(f"{name}.intermediate.dense", inner, width),
            mlp_out=linear(f"{name}.output.dense", width, inner),
            mlp_norm=norm(f"{name}.output"),
        )

    return Network(
        Embeddings(
            checkpoint.tensor("embeddings.word_embeddings.weight", config["vocab_size"], width),
            checkpoint.tensor("embeddings.position_embeddings.weight", config["max_position_embeddings"], width),
            checkpoint.tensor("embeddings.token_type_embeddings.weight", config["type_vocab_size"], width),
        ),
        norm("embeddings"),
        tuple(block(f"encoder.layer.{number}") for number in range(config["num_hidden_layers"])),
        heads=config["num_attention_heads"],
        activation=_ACTIVATIONS[config["hidden_act"]],
        causal=bool(config["is_decoder"]),
    )
