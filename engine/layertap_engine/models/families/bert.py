"""BERT, and the families that are BERT under other names."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from layertap_engine.models.checkpoint import Checkpoint
from layertap_engine.models.network import (
    Activation,
    Block,
    Embeddings,
    Linear,
    Network,
    Norm,
    RelativeBias,
    SelfAttention,
)
from .config import Config, activation, is_causal
from .head import read_head, read_words

_BERT = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
    "is_decoder": False,
    "tie_word_embeddings": True,
}
_ELECTRA = {"embedding_size": 128, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
_DISTILBERT = {"dim": 768, "n_layers": 6, "n_heads": 12, "hidden_dim": 3072, "activation": "gelu"}


class Names(NamedTuple):
    """The names that a family gives its weights. The defaults are BERT's."""

    stack: str = "encoder"
    attention: tuple[str, ...] = (
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
        "attention.output.LayerNorm",
    )
    mlp: tuple[str, ...] = ("intermediate.dense", "output.dense", "output.LayerNorm")
    transform: tuple[str, ...] = ("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm")
    decoder: str = "cls.predictions.decoder"
    bias: str = "cls.predictions.bias"


_BERT_NAMES = Names()
ROBERTA_NAMES = Names(transform=("lm_head.dense", "lm_head.layer_norm"), decoder="lm_head.decoder", bias="lm_head.bias")
_ELECTRA_NAMES = Names(
    transform=("generator_predictions.dense", "generator_predictions.LayerNorm"), decoder="generator_lm_head"
)
_DISTILBERT_NAMES = Names(
    "transformer",
    ("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin", "sa_layer_norm"),
    ("ffn.lin1", "ffn.lin2", "output_layer_norm"),
    ("vocab_transform", "vocab_layer_norm"),
    "vocab_projector",
)


def read_bert(
    config: Config,
    files: Sequence[Path],
    names: Names = _BERT_NAMES,
    *,
    first_position: int = 0,
    embedding_size: int | None = None,
    projection: str | None = None,
    block_name: Callable[[int], str] | None = None,
    head_activation: Activation | None = None,
    relative_bias: Callable[[Checkpoint], RelativeBias] | None = None,
) -> Network:
    config = {**_BERT, **config}
    mlp_activation = activation(config, "hidden_act")
    causal = is_causal(config, decoder=bool(config["is_decoder"]))
    checkpoint = Checkpoint(files, "embeddings.position_embeddings.weight")
    width, inner, epsilon = config["hidden_size"], config["intermediate_size"], config["layer_norm_eps"]
    size, length, types = embedding_size or width, config["max_position_embeddings"], config["type_vocab_size"]
    attention = SelfAttention.plain(width, config["num_attention_heads"], causal=causal)
    attention = replace(attention, relative_bias=relative_bias and relative_bias(checkpoint))

    def block(number: int) -> Block:
        prefix = block_name(number) if block_name else f"{names.stack}.layer.{number}"
        own = (f"{prefix}.{name}" for name in (*names.attention, *names.mlp))
        query, key, value, out, first_norm, up, down, last_norm = own
        return Block(
            query=checkpoint.linear(query, width, width),
            key=checkpoint.linear(key, width, width),
            value=checkpoint.linear(value, width, width),
            attention=attention,
            attention_out=checkpoint.linear(out, width, width),
            attention_norm=checkpoint.norm(first_norm, width, epsilon),
            mlp_in=checkpoint.linear(up, inner, width),
            mlp_out=checkpoint.linear(down, width, inner),
            mlp_norm=checkpoint.norm(last_norm, width, epsilon),
        )

    def transform() -> tuple[Linear, Activation, Norm]:
        dense, norm = names.transform
        return (
            checkpoint.linear(dense, size, width),
            head_activation or mlp_activation,
            checkpoint.norm(norm, size, epsilon),
        )

    decoders = [f"{names.decoder}.weight"]
    biases = [f"{names.decoder}.bias", names.bias]  # if the two differ, transformers uses the decoder's own
    words = read_words(checkpoint, config, "embeddings.word_embeddings.weight", decoders, size)
    return Network(
        Embeddings(
            words,
            checkpoint.tensor("embeddings.position_embeddings.weight", length, size).rows(first_position, length),
            checkpoint.tensor("embeddings.token_type_embeddings.weight", types, size) if types else None,
        ),
        tuple(map(block, range(config["num_hidden_layers"]))),
        width=width,
        activation=mlp_activation,
        max_length=length - first_position,
        embedding_norm=checkpoint.norm("embeddings.LayerNorm", size, epsilon),
        projection=checkpoint.linear(projection, width, size) if projection else None,
        head=read_head(checkpoint, config, words, decoders, biases, transform),
    )


def read_roberta(config: Config, files: Sequence[Path]) -> Network:
    """RoBERTa's positions start after the pad id."""
    return read_bert(
        config, files, ROBERTA_NAMES, first_position=config.get("pad_token_id", 1) + 1, head_activation="gelu"
    )


def read_electra(config: Config, files: Sequence[Path]) -> Network:
    config = {**_ELECTRA, **config}
    size = config["embedding_size"]
    projection = "embeddings_project" if size != config["hidden_size"] else None
    return read_bert(config, files, _ELECTRA_NAMES, embedding_size=size, projection=projection, head_activation="gelu")


def read_distilbert(config: Config, files: Sequence[Path]) -> Network:
    config = {**_DISTILBERT, **config}
    as_bert = {
        "hidden_size": config["dim"],
        "num_hidden_layers": config["n_layers"],
        "num_attention_heads": config["n_heads"],
        "intermediate_size": config["hidden_dim"],
        "hidden_act": config["activation"],
        "layer_norm_eps": 1e-12,
        "type_vocab_size": 0,
        "is_decoder": False,
    }
    return read_bert({**config, **as_bert}, files, _DISTILBERT_NAMES)
