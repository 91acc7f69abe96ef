"""Where each family keeps its weights. Defaults are what transformers assumes where config.json is silent."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from layertap_engine.models.checkpoint import Checkpoint
from layertap_engine.models.network import Activation, Block, Embeddings, Linear, Network, Norm

Config = Mapping[str, Any]

FAMILIES = "a BERT, RoBERTa, XLM-R, DistilBERT, ELECTRA or GPT-2 model"
"""For messages."""

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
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
_GPT2 = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "n_inner": None,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
}
# In the order of `Block`'s fields.
_BERT_NAMES = (
    *("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"),
    *("attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm"),
)
_DISTILBERT_NAMES = (
    *("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
    *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)


def read_network(family: str, config: Config, files: Sequence[Path]) -> Network | None:
    """None for a family, or a variant of one, that the one forward pass does not cover."""
    reader = _READERS.get(family)
    return reader(config, files) if reader else None


def _linear(checkpoint: Checkpoint, name: str, outputs: int, inputs: int) -> Linear:
    return Linear(checkpoint.tensor(f"{name}.weight", outputs, inputs), checkpoint.tensor(f"{name}.bias", outputs))


def _norm(checkpoint: Checkpoint, name: str, width: int, epsilon: float) -> Norm:
    return Norm(checkpoint.tensor(f"{name}.weight", width), checkpoint.tensor(f"{name}.bias", width), float(epsilon))


def _bert(
    config: Config,
    files: Sequence[Path],
    *,
    first_position: int = 0,
    embedding_size: int | None = None,
    stack: str = "encoder",
    names: Sequence[str] = _BERT_NAMES,
) -> Network | None:
    config = {**_BERT, **config}
    if config["hidden_act"] not in _ACTIVATIONS:
        return None
    checkpoint = Checkpoint(files, "embeddings.word_embeddings.weight")
    width, inner, epsilon = config["hidden_size"], config["intermediate_size"], config["layer_norm_eps"]
    size, length, types = embedding_size or width, config["max_position_embeddings"], config["type_vocab_size"]

    def block(number: int) -> Block:
        query, key, value, out, first_norm, up, down, last_norm = (f"{stack}.layer.{number}.{name}" for name in names)
        return Block(
            query=_linear(checkpoint, query, width, width),
            key=_linear(checkpoint, key, width, width),
            value=_linear(checkpoint, value, width, width),
            attention_out=_linear(checkpoint, out, width, width),
            attention_norm=_norm(checkpoint, first_norm, width, epsilon),
            mlp_in=_linear(checkpoint, up, inner, width),
            mlp_out=_linear(checkpoint, down, width, inner),
            mlp_norm=_norm(checkpoint, last_norm, width, epsilon),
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
        activation=_ACTIVATIONS[config["hidden_act"]],
        causal=bool(config["is_decoder"]),
        embedding_norm=_norm(checkpoint, "embeddings.LayerNorm", size, epsilon),
        projection=_linear(checkpoint, "embeddings_project", width, size) if size != width else None,
    )


def _roberta(config: Config, files: Sequence[Path]) -> Network | None:
    """Its positions start after the pad id."""
    return _bert(config, files, first_position=config.get("pad_token_id", 1) + 1)


def _electra(config: Config, files: Sequence[Path]) -> Network | None:
    config = {**_ELECTRA, **config}
    return _bert(config, files, embedding_size=config["embedding_size"])


def _distilbert(config: Config, files: Sequence[Path]) -> Network | None:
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
    return _bert({**config, **as_bert}, files, stack="transformer", names=_DISTILBERT_NAMES)


def _gpt2(config: Config, files: Sequence[Path]) -> Network | None:
    config = {**_GPT2, **config}
    usual_scale = config.get("scale_attn_weights", True) and not config.get("scale_attn_by_inverse_layer_idx")
    if config["activation_function"] not in _ACTIVATIONS or not usual_scale:
        return None
    checkpoint, width, epsilon = Checkpoint(files, "wte.weight"), config["n_embd"], config["layer_norm_epsilon"]
    inner = config["n_inner"] or 4 * width

    def linear(name: str, outputs: int, inputs: int) -> Linear:
        weight = checkpoint.tensor(f"{name}.weight", inputs, outputs).transposed()
        return Linear(weight, checkpoint.tensor(f"{name}.bias", outputs))

    def block(number: int) -> Block:
        fused = linear(f"h.{number}.attn.c_attn", 3 * width, width)
        query, key, value = (
            Linear(fused.weight.rows(first, first + width), fused.bias.rows(first, first + width))
            for first in range(0, 3 * width, width)
        )
        return Block(
            query,
            key,
            value,
            attention_out=linear(f"h.{number}.attn.c_proj", width, width),
            attention_norm=_norm(checkpoint, f"h.{number}.ln_1", width, epsilon),
            mlp_in=linear(f"h.{number}.mlp.c_fc", inner, width),
            mlp_out=linear(f"h.{number}.mlp.c_proj", width, inner),
            mlp_norm=_norm(checkpoint, f"h.{number}.ln_2", width, epsilon),
        )

    return Network(
        Embeddings(
            checkpoint.tensor("wte.weight", config["vocab_size"], width),
            checkpoint.tensor("wpe.weight", config["n_positions"], width),
            segments=None,
        ),
        tuple(map(block, range(config["n_layer"]))),
        width=width,
        heads=config["n_head"],
        activation=_ACTIVATIONS[config["activation_function"]],
        causal=True,
        final_norm=_norm(checkpoint, "ln_f", width, epsilon),
    )


_READERS: dict[str, Callable[[Config, Sequence[Path]], Network | None]] = {
    "bert": _bert,
    "camembert": _roberta,
    "distilbert": _distilbert,
    "electra": _electra,
    "gpt2": _gpt2,
    "roberta": _roberta,
    "xlm-roberta": _roberta,
}
