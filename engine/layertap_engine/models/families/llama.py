"""Llama, and the families that add a sliding window, biases, or a norm on each head's queries and keys."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from typing import Any

from layertap_engine.models.checkpoint import Checkpoint
from layertap_engine.models.network import Block, Embeddings, Linear, Network, Norm, SelfAttention
from .config import Config, activation, expect, is_causal, is_sliding, read_rotary, rope_settings
from .head import read_head, read_words

ANCHOR = "layers.0.input_layernorm.weight"
LLAMA = {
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
    config = {**LLAMA, **config}
    checkpoint, full = Checkpoint(files, ANCHOR), full_attention(config)
    local = replace(full, window=window - 1 if full.causal else window) if window else full
    sliding = is_sliding(config, [number >= first_sliding for number in range(config["num_hidden_layers"])])

    def norm(name: str, size: int = config["hidden_size"]) -> Norm:
        return checkpoint.rms_norm(name, size, config["rms_norm_eps"])

    def norms(block: str) -> dict[str, Norm]:
        found = {
            "attention_norm": norm(f"{block}.input_layernorm"),
            "mlp_norm": norm(f"{block}.post_attention_layernorm"),
        }
        if head_norms:
            found["query_norm"] = norm(f"{block}.self_attn.q_norm", full.head_width)
            found["key_norm"] = norm(f"{block}.self_attn.k_norm", full.head_width)
        return found

    attentions = [local if is_local else full for is_local in sliding]
    return read_decoder(config, checkpoint, attentions, norms, norm("norm"), input_biases=input_biases)


def full_attention(config: Config) -> SelfAttention:
    heads = config["num_attention_heads"]
    size, rope = config.get("head_dim") or config["hidden_size"] // heads, rope_settings(config, config["rope_theta"])
    key_heads = config.get("num_key_value_heads") or heads
    return SelfAttention(heads, key_heads, size, size**-0.5, is_causal(config), rotary=read_rotary(rope, size))


def read_decoder(
    config: Config,
    checkpoint: Checkpoint,
    attentions: Sequence[SelfAttention],
    norms: Callable[[str], Mapping[str, Any]],
    final_norm: Norm,
    *,
    input_biases: bool = False,
    logit_cap: float | None = None,
) -> Network:
    """Read the matrices of any family that names them as Llama does.

    `attentions` has each block's attention. Given a block's name, `norms` returns its norms by their fields in `Block`.
    """
    width, inner, biased = config["hidden_size"], config["intermediate_size"], config["attention_bias"]

    def block(number: int, attention: SelfAttention) -> Block:
        name = f"layers.{number}"

        def projection(letter: str, outputs: int) -> Linear:
            return checkpoint.linear(f"{name}.self_attn.{letter}_proj", outputs, width, bias=biased or input_biases)

        return Block(
            query=projection("q", attention.width),
            key=projection("k", attention.key_width),
            value=projection("v", attention.key_width),
            attention=attention,
            attention_out=checkpoint.linear(f"{name}.self_attn.o_proj", width, attention.width, bias=biased),
            mlp_gate=checkpoint.linear(f"{name}.mlp.gate_proj", inner, width, bias=config["mlp_bias"]),
            mlp_in=checkpoint.linear(f"{name}.mlp.up_proj", inner, width, bias=config["mlp_bias"]),
            mlp_out=checkpoint.linear(f"{name}.mlp.down_proj", width, inner, bias=config["mlp_bias"]),
            **norms(name),
        )

    decoders = ["lm_head.weight", "language_model.lm_head.weight"]
    words = read_words(checkpoint, config, "embed_tokens.weight", decoders, width)
    return Network(
        Embeddings(words),
        tuple(starmap(block, enumerate(attentions))),
        width=width,
        activation=activation(config, "hidden_act"),
        max_length=config["max_position_embeddings"],
        final_norm=final_norm,
        head=read_head(checkpoint, config, words, decoders, cap=logit_cap),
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
