"""GPT-2, which keeps its matrices transposed, and its queries, keys and values in one."""

from collections.abc import Sequence
from pathlib import Path

from layertap_engine.models.checkpoint import Checkpoint, Config
from layertap_engine.models.network import ACTIVATIONS, Block, Embeddings, Linear, Network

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


def read_gpt2(config: Config, files: Sequence[Path]) -> Network | None:
    config = {**_GPT2, **config}
    usual_scale = config.get("scale_attn_weights", True) and not config.get("scale_attn_by_inverse_layer_idx")
    if config["activation_function"] not in ACTIVATIONS or not usual_scale:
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
            attention_norm=checkpoint.norm(f"h.{number}.ln_1", width, epsilon),
            mlp_in=linear(f"h.{number}.mlp.c_fc", inner, width),
            mlp_out=linear(f"h.{number}.mlp.c_proj", width, inner),
            mlp_norm=checkpoint.norm(f"h.{number}.ln_2", width, epsilon),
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
        activation=ACTIVATIONS[config["activation_function"]],
        causal=True,
        final_norm=checkpoint.norm("ln_f", width, epsilon),
    )
