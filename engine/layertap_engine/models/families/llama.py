"""Llama, and the families that add a sliding window, biases, or a norm on each head's queries and keys."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from layertap_engine.models.checkpoint import Checkpoint
from layertap_engine.models.network import Block, Embeddings, Linear, Network, Norm, SelfAttention
from .config import Config, activation, expect, is_causal, is_sliding, read_rotary, rope_settings
from .head import read_head, read_words

_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000,
    **dict.fromkeys(["attention_bias", "mlp_bias", "tie_word_embeddings"], False),
}
_MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768}


def read_llama(
    config: Config,
    files: Sequence[Path],
    *,
    window: int | None = None,
    first_sliding: int = 0,
    input_biases: bool = False,
    head_norms: bool = False,
) -> Network:
    """Read a model of the Llama kind. `window` counts the query's own token, and starts at block `first_sliding`."""
    config = {**_LLAMA, **config}
    checkpoint, depth = Checkpoint(files, "layers.0.input_layernorm.weight"), config["num_hidden_layers"]
    width, inner, epsilon = config["hidden_size"], config["intermediate_size"], config["rms_norm_eps"]
    heads, causal = config["num_attention_heads"], is_causal(config)
    size, rope = config.get("head_dim") or width // heads, rope_settings(config, config["rope_theta"])
    full = SelfAttention(
        heads, config.get("num_key_value_heads") or heads, size, size**-0.5, causal, rotary=read_rotary(rope, size)
    )
    local = replace(full, window=window - 1 if causal else window) if window else full
    sliding = is_sliding(config, [number >= first_sliding for number in range(depth)])

    def block(number: int) -> Block:
        name, biased = f"layers.{number}", config["attention_bias"]

        def projection(letter: str, outputs: int) -> Linear:
            return checkpoint.linear(f"{name}.self_attn.{letter}_proj", outputs, width, bias=biased or input_biases)

        def head_norm(letter: str) -> Norm | None:
            return checkpoint.rms_norm(f"{name}.self_attn.{letter}_norm", size, epsilon) if head_norms else None

        return Block(
            query=projection("q", full.width),
            key=projection("k", full.key_width),
            value=projection("v", full.key_width),
            query_norm=head_norm("q"),
            key_norm=head_norm("k"),
            attention=local if sliding[number] else full,
            attention_out=checkpoint.linear(f"{name}.self_attn.o_proj", width, full.width, bias=biased),
            attention_norm=checkpoint.rms_norm(f"{name}.input_layernorm", width, epsilon),
            mlp_gate=checkpoint.linear(f"{name}.mlp.gate_proj", inner, width, bias=config["mlp_bias"]),
            mlp_in=checkpoint.linear(f"{name}.mlp.up_proj", inner, width, bias=config["mlp_bias"]),
            mlp_out=checkpoint.linear(f"{name}.mlp.down_proj", width, inner, bias=config["mlp_bias"]),
            mlp_norm=checkpoint.rms_norm(f"{name}.post_attention_layernorm", width, epsilon),
        )

    decoders = ["lm_head.weight"]
    words = read_words(checkpoint, config, "embed_tokens.weight", decoders, width)
    return Network(
        Embeddings(words),
        tuple(map(block, range(depth))),
        width=width,
        activation=activation(config, "hidden_act"),
        max_length=config["max_position_embeddings"],
        final_norm=checkpoint.rms_norm("norm", width, epsilon),
        head=read_head(checkpoint, config, words, decoders),
    )


def read_mistral(config: Config, files: Sequence[Path]) -> Network:
    expect(config, attention_bias=False, mlp_bias=False)
    return read_llama({**_MISTRAL, **config}, files, window=config.get("sliding_window", 4096))


def read_qwen(config: Config, files: Sequence[Path]) -> Network:
    is_qwen3 = config["model_type"] == "qwen3"
    own = {"head_dim": 128, **config} if is_qwen3 else {**config, "attention_bias": False}
    expect(config, mlp_bias=False)
    return read_llama(
        {**_QWEN, **own},
        files,
        window=config.get("sliding_window", 4096) if config.get("use_sliding_window") else None,
        first_sliding=config.get("max_window_layers", 28),
        input_biases=not is_qwen3,
        head_norms=is_qwen3,
    )
