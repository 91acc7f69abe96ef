"""ModernBERT: rotary embeddings, gated MLPs, and a sliding window in two of every three blocks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from layertap_engine.models.checkpoint import Checkpoint
from layertap_engine.models.network import Activation, Block, Embeddings, Linear, Network, Norm, SelfAttention
from .config import Config, activation, is_causal, is_sliding, read_rotary, rope_settings
from .head import read_head, read_words

_MODERNBERT = {
    "vocab_size": 50368,
    "hidden_size": 768,
    "intermediate_size": 1152,
    "num_hidden_layers": 22,
    "num_attention_heads": 12,
    "hidden_activation": "gelu",
    "classifier_activation": "gelu",
    "max_position_embeddings": 8192,
    "norm_eps": 1e-5,
    "global_attn_every_n_layers": 3,
    "local_attention": 128,
    "global_rope_theta": 160_000,
    "local_rope_theta": 10_000,
    **dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], False),
    **dict.fromkeys(["decoder_bias", "tie_word_embeddings"], True),
}


def read_modernbert(config: Config, files: Sequence[Path]) -> Network:
    config = {**_MODERNBERT, **config}
    checkpoint = Checkpoint(files, "final_norm.weight")
    width, inner = config["hidden_size"], config["intermediate_size"]
    plain = SelfAttention.plain(width, config["num_attention_heads"], causal=is_causal(config, decoder=False))
    depth, every = config["num_hidden_layers"], config["global_attn_every_n_layers"]
    sliding = is_sliding(config, [number % every > 0 for number in range(depth)])

    def attention(kind: str, theta: float, window: int | None) -> SelfAttention:
        return replace(plain, window=window, rotary=read_rotary(rope_settings(config, theta, kind), plain.head_width))

    def norm(name: str) -> Norm:
        return checkpoint.norm(name, width, config["norm_eps"], bias=config["norm_bias"])

    full = attention("full_attention", config["global_rope_theta"], None)
    local_theta = config["local_rope_theta"] or config["global_rope_theta"]
    local = attention("sliding_attention", local_theta, config.get("sliding_window") or config["local_attention"] // 2)

    def block(number: int) -> Block:
        name, biased = f"layers.{number}", config["attention_bias"]
        query, key, value = checkpoint.linear(f"{name}.attn.Wqkv", 3 * width, width, bias=biased).split(3)
        gate, up = checkpoint.linear(f"{name}.mlp.Wi", 2 * inner, width, bias=config["mlp_bias"]).split(2)
        return Block(
            query,
            key,
            value,
            attention=local if sliding[number] else full,
            attention_out=checkpoint.linear(f"{name}.attn.Wo", width, width, bias=biased),
            attention_norm=norm(f"{name}.attn_norm") if number else None,  # the embeddings were just normalised
            mlp_gate=gate,
            mlp_in=up,
            mlp_out=checkpoint.linear(f"{name}.mlp.Wo", width, inner, bias=config["mlp_bias"]),
            mlp_norm=norm(f"{name}.mlp_norm"),
        )

    def transform() -> tuple[Linear, Activation, Norm]:
        dense = checkpoint.linear("head.dense", width, width, bias=config["classifier_bias"])
        return dense, activation(config, "classifier_activation"), norm("head.norm")

    decoders = ["decoder.weight"]
    biases = ["decoder.bias"] if config["decoder_bias"] else []
    words = read_words(checkpoint, config, "embeddings.tok_embeddings.weight", decoders, width)
    return Network(
        Embeddings(words),
        tuple(map(block, range(depth))),
        width=width,
        activation=activation(config, "hidden_activation"),
        max_length=config["max_position_embeddings"],
        embedding_norm=norm("embeddings.norm"),
        final_norm=norm("final_norm"),
        head=read_head(checkpoint, config, words, decoders, biases, transform),
    )
