"""OLMo 2. It normalises the results of attention and of the MLP, and not their inputs."""

from collections.abc import Sequence
from pathlib import Path

from layertap_engine.models.checkpoint import Checkpoint
from layertap_engine.models.network import Network, Norm
from .config import Config, expect
from .llama import LLAMA, full_attention, read_decoder

_OLMO2 = {**LLAMA, "vocab_size": 50304, "rms_norm_eps": 1e-5}


def read_olmo2(config: Config, files: Sequence[Path]) -> Network:
    config = {**_OLMO2, **config}
    expect(config, mlp_bias=False)
    checkpoint = Checkpoint(files, "layers.0.post_feedforward_layernorm.weight")
    attention = full_attention(config)

    def norm(name: str, size: int = config["hidden_size"]) -> Norm:
        return checkpoint.rms_norm(name, size, config["rms_norm_eps"])

    def norms(block: str) -> dict[str, Norm]:
        return {
            "query_norm": norm(f"{block}.self_attn.q_norm", attention.width),
            "key_norm": norm(f"{block}.self_attn.k_norm", attention.key_width),
            "attention_out_norm": norm(f"{block}.post_attention_layernorm"),
            "mlp_out_norm": norm(f"{block}.post_feedforward_layernorm"),
        }

    return read_decoder(config, checkpoint, [attention] * config["num_hidden_layers"], norms, norm("norm"))
