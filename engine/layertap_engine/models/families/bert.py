"""BERT, and the families that are BERT under other names."""

from collections.abc import Sequence
from pathlib import Path

from layertap_engine.models.checkpoint import Checkpoint, Config
from layertap_engine.models.network import ACTIVATIONS, Block, Embeddings, Network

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
}
_ELECTRA = {"embedding_size": 128, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
_DISTILBERT = {"dim": 768, "n_layers": 6, "n_heads": 12, "hidden_dim": 3072, "activation": "gelu"}
# In the order of `Block`'s fields.
_BERT_NAMES = (
    *("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"),
    *("attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm"),
)
_DISTILBERT_NAMES = (
    *("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
    *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)


def read_bert(
    config: Config,
    files: Sequence[Path],
    *,
    first_position: int = 0,
    embedding_size: int | None = None,
    stack: str = "encoder",
    names: Sequence[str] = _BERT_NAMES,
) -> Network | None:
    config = {**_BERT, **config}
    if config["hidden_act"] not in ACTIVATIONS:
        return None
    checkpoint = Checkpoint(files, "embeddings.word_embeddings.weight")
    width, inner, epsilon = config["hidden_size"], config["intermediate_size"], config["layer_norm_eps"]
    size, length, types = embedding_size or width, config["max_position_embeddings"], config["type_vocab_size"]

    def block(number: int) -> Block:
        query, key, value, out, first_norm, up, down, last_norm = (f"{stack}.layer.{number}.{name}" for name in names)
        return Block(
            query=checkpoint.linear(query, width, width),
            key=checkpoint.linear(key, width, width),
            value=checkpoint.linear(value, width, width),
            attention_out=checkpoint.linear(out, width, width),
            attention_norm=checkpoint.norm(first_norm, width, epsilon),
            mlp_in=checkpoint.linear(up, inner, width),
            mlp_out=checkpoint.linear(down, width, inner),
            mlp_norm=checkpoint.norm(last_norm, width, epsilon),
        )

    return Network(
        Embeddings(
            checkpoint.tensor("embeddings.word_embeddings.weight", config["vocab_size"], size),
            checkpoint.tensor("embeddings.position_embeddings.weight", length, size).rows(first_position, length),
            checkpoint.tensor("embeddings.token_type_embeddings.weight", types, size) if types else None,
        ),
        tuple(map(block, range(config["num_hidden_layers"]))),
        width=width,
        heads=config["num_attention_heads"],
        activation=ACTIVATIONS[config["hidden_act"]],
        causal=bool(config["is_decoder"]),
        embedding_norm=checkpoint.norm("embeddings.LayerNorm", size, epsilon),
        projection=checkpoint.linear("embeddings_project", width, size) if size != width else None,
    )


def read_roberta(config: Config, files: Sequence[Path]) -> Network | None:
    """Its positions start after the pad id."""
    return read_bert(config, files, first_position=config.get("pad_token_id", 1) + 1)


def read_electra(config: Config, files: Sequence[Path]) -> Network | None:
    config = {**_ELECTRA, **config}
    return read_bert(config, files, embedding_size=config["embedding_size"])


def read_distilbert(config: Config, files: Sequence[Path]) -> Network | None:
    config = {**_DISTILBERT, **config}
    as_bert = {
        "hidden_size": config["dim"],
        "num_hidden_layers": config["n_layers"],
        "num_attention_heads": config["n_heads"],
        "intermediate_size": config["hidden_dim"],
        "hidden_act": config["activation"],
        "layer_norm_eps": 1e-12,
        "type_vocab_size": 0,
    }
    return read_bert({**config, **as_bert}, files, stack="transformer", names=_DISTILBERT_NAMES)
