"""GPT-2, which stores its matrices transposed, and has one matrix for its queries, keys and values."""

from collections.abc import Sequence
from pathlib import Path

from layertap_engine.models.checkpoint import Checkpoint
from layertap_engine.models.network import Block, Embeddings, Linear, Network, SelfAttention
from .config import Config, activation, expect, is_causal
from .head import read_head, read_words

_GPT2 = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "n_inner": None,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
}


def read_gpt2(config: Config, files: Sequence[Path]) -> Network:
    config = {**_GPT2, **config}
    expect(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    mlp_activation = activation(config, "activation_function")
    checkpoint = Checkpoint(files, "wpe.weight")
    width, epsilon = config["n_embd"], config["layer_norm_epsilon"]
    inner = config["n_inner"] or 4 * width
    attention = SelfAttention.plain(width, config["n_head"], causal=is_causal(config))

    def linear(name: str, outputs: int, inputs: int) -> Linear:
        weight = checkpoint.tensor(f"{name}.weight", inputs, outputs).transposed()
        return Linear(weight, checkpoint.tensor(f"{name}.bias", outputs))

    def block(number: int) -> Block:
        query, key, value = linear(f"h.{number}.attn.c_attn", 3 * width, width).split(3)
        return Block(
            query,
            key,
            value,
            attention,
            attention_out=linear(f"h.{number}.attn.c_proj", width, width),
            attention_norm=checkpoint.norm(f"h.{number}.ln_1", width, epsilon),
            mlp_in=linear(f"h.{number}.mlp.c_fc", inner, width),
            mlp_out=linear(f"h.{number}.mlp.c_proj", width, inner),
            mlp_norm=checkpoint.norm(f"h.{number}.ln_2", width, epsilon),
        )

    decoders = ["lm_head.weight"]
    words = read_words(checkpoint, config, "wte.weight", decoders, width)
    return Network(
        Embeddings(words, checkpoint.tensor("wpe.weight", config["n_positions"], width)),
        tuple(map(block, range(config["n_layer"]))),
        width=width,
        activation=mlp_activation,
        max_length=config["n_positions"],
        final_norm=checkpoint.norm("ln_f", width, epsilon),
        head=read_head(checkpoint, config, words, decoders),
    )
