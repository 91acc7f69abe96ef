"""Gemma 2 and 3. They are like Llama, with a norm after attention and after the MLP too, and scaled embeddings."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from layertap_engine.models.checkpoint import Checkpoint
from layertap_engine.models.network import Network, Norm, SelfAttention, Tensor
from .config import Config, expect, is_causal, is_sliding, read_rotary, rope_settings
from .llama import ANCHOR, read_decoder

_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attention_bias": False,
    "tie_word_embeddings": True,
}
_GEMMA2 = {"vocab_size": 256_000, "max_position_embeddings": 8192, "rope_theta": 10_000}
_GEMMA2 |= {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
_GEMMA3 = {"vocab_size": 262_208, "max_position_embeddings": 131_072, "sliding_window_pattern": 6}
_GEMMA3 |= {"rope_theta": 1_000_000, "rope_local_base_freq": 10_000}
_NORMS = {
    "attention_norm": "input_layernorm",
    "attention_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}
_HEAD_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}


def read_gemma2(config: Config, files: Sequence[Path]) -> Network:
    config = {**_GEMMA, **_GEMMA2, **config}
    expect(config, use_bidirectional_attention=False, is_causal=True)
    full = _attention(config, rope_settings(config, config["rope_theta"]), causal=True)
    full = replace(full, cap=config["attn_logit_softcapping"])
    return _read(config, files, full, replace(full, window=config["sliding_window"] - 1), every=2, head_norms=False)


def read_gemma3(config: Config, files: Sequence[Path]) -> Network:
    """Read a text model. Its sliding blocks have a rotary base of their own, which is never scaled."""
    config = {**_GEMMA, **_GEMMA3, **config}
    expect(config, attn_logit_softcapping=None, is_causal=True)
    causal = is_causal(config) and not config.get("use_bidirectional_attention")
    full = _attention(config, rope_settings(config, config["rope_theta"], "full_attention"), causal=causal)
    local_rope = rope_settings({**config, "rope_scaling": None}, config["rope_local_base_freq"], "sliding_attention")
    window = config["sliding_window"] - 1 if causal else config["sliding_window"] // 2
    local = replace(_attention(config, local_rope, causal=causal), window=window)
    return _read(config, files, full, local, every=config["sliding_window_pattern"], head_norms=True)


def read_multimodal_gemma3(config: Config, files: Sequence[Path]) -> Network:
    """Read the text model of a checkpoint that also takes images."""
    return read_gemma3(config["text_config"], files)


def _attention(config: Config, rope: Config, *, causal: bool) -> SelfAttention:
    heads, key_heads, size = config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]
    scale = config["query_pre_attn_scalar"] ** -0.5
    return SelfAttention(heads, key_heads, size, scale, causal, rotary=read_rotary(rope, size))


def _read(
    config: Config, files: Sequence[Path], full: SelfAttention, local: SelfAttention, *, every: int, head_norms: bool
) -> Network:
    """Read the weights. Unless the config lists the layer types, one block in `every` has `full` attention."""
    checkpoint, width = Checkpoint(files, ANCHOR), config["hidden_size"]

    def norm(name: str, size: int = width) -> Norm:
        """Gemma stores each norm's weights less one."""
        stored = checkpoint.rms_norm(name, size, config["rms_norm_eps"])
        return replace(stored, weight=Tensor(f"{stored.weight.name}+1", (size,), lambda: stored.weight.load() + 1))

    def norms(block: str) -> dict[str, Norm]:
        for_heads = {
            field: norm(f"{block}.{name}", full.head_width) for field, name in _HEAD_NORMS.items() if head_norms
        }
        return {field: norm(f"{block}.{name}") for field, name in _NORMS.items()} | for_heads

    sliding = is_sliding(config, [(number + 1) % every > 0 for number in range(config["num_hidden_layers"])])
    as_llama = {**config, "hidden_act": config["hidden_activation"], "mlp_bias": False}
    attentions = [local if is_local else full for is_local in sliding]
    cap = config.get("final_logit_softcapping")
    network = read_decoder(as_llama, checkpoint, attentions, norms, norm("norm"), logit_cap=cap)
    return replace(network, embeddings=replace(network.embeddings, scale=width**0.5))
