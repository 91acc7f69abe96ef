"""GPT-NeoX and Pythia: only part of a head is rotated, and attention and the MLP run side by side."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from layertap_engine.models.checkpoint import Checkpoint
from layertap_engine.models.network import Block, Embeddings, Network, SelfAttention
from .config import Config, activation, is_causal, read_rotary, rope_settings
from .head import read_head, read_words

_NEOX = {
    "vocab_size": 50432,
    "hidden_size": 6144,
    "intermediate_size": 24576,
    "num_hidden_layers": 44,
    "num_attention_heads": 64,
    "hidden_act": "gelu",
    "max_position_embeddings": 2048,
    "layer_norm_eps": 1e-5,
    "rotary_emb_base": 10_000,
    "rotary_pct": 0.25,
    "use_parallel_residual": True,
    "attention_bias": True,
    "tie_word_embeddings": False,
}


def read_neox(config: Config, files: Sequence[Path]) -> Network:
    config = {**_NEOX, **config}
    checkpoint, heads = Checkpoint(files, "final_layer_norm.weight"), config["num_attention_heads"]
    width, inner, epsilon = config["hidden_size"], config["intermediate_size"], config["layer_norm_eps"]
    plain = SelfAttention.plain(width, heads, causal=is_causal(config))
    rope = rope_settings(config, config["rotary_emb_base"])
    rotated = int(plain.head_width * rope.get("partial_rotary_factor", config["rotary_pct"]))
    attention = replace(plain, rotary=read_rotary(rope, rotated) if rotated else None)

    def block(number: int) -> Block:
        name, biased = f"layers.{number}", config["attention_bias"]
        fused = checkpoint.linear(f"{name}.attention.query_key_value", 3 * width, width, bias=biased)
        query, key, value = fused.split(3, groups=heads)
        return Block(
            query,
            key,
            value,
            attention,
            attention_out=checkpoint.linear(f"{name}.attention.dense", width, width, bias=biased),
            attention_norm=checkpoint.norm(f"{name}.input_layernorm", width, epsilon),
            mlp_in=checkpoint.linear(f"{name}.mlp.dense_h_to_4h", inner, width),
            mlp_out=checkpoint.linear(f"{name}.mlp.dense_4h_to_h", width, inner),
            mlp_norm=checkpoint.norm(f"{name}.post_attention_layernorm", width, epsilon),
        )

    decoders = ["embed_out.weight", "lm_head.weight"]
    words = read_words(checkpoint, config, "embed_in.weight", decoders, width)
    return Network(
        Embeddings(words),
        tuple(map(block, range(config["num_hidden_layers"]))),
        width=width,
        activation=activation(config, "hidden_act"),
        max_length=config["max_position_embeddings"],
        final_norm=checkpoint.norm("final_layer_norm", width, epsilon),
        parallel=bool(config["use_parallel_residual"]),
        head=read_head(checkpoint, config, words, decoders),
    )
