"""The encoder of T5: a relative bias that all blocks share, no other biases, and scores that are not scaled."""

from collections.abc import Sequence
from pathlib import Path

from layertap_engine.models.checkpoint import Checkpoint
from layertap_engine.models.network import Block, Embeddings, Linear, Network, RelativeBias, SelfAttention
from .config import Config, activation, is_causal

_T5 = {
    "vocab_size": 32128,
    "d_model": 512,
    "d_kv": 64,
    "d_ff": 2048,
    "num_layers": 6,
    "num_heads": 8,
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
    "layer_norm_epsilon": 1e-6,
    "feed_forward_proj": "relu",
    "max_position_embeddings": 512,  # T5 has no limit, but was trained on inputs of this length
}


def read_t5(config: Config, files: Sequence[Path]) -> Network:
    config = {**_T5, **config}
    kind = config["feed_forward_proj"]
    derived = {
        "dense_act_fn": "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"),
        "is_gated_act": kind.startswith("gated-"),
    }
    config = {**derived, **config}
    checkpoint, heads = Checkpoint(files, "encoder.final_layer_norm.weight"), config["num_heads"]
    width, inner, epsilon = config["d_model"], config["d_ff"], config["layer_norm_epsilon"]
    gated = config["is_gated_act"]
    buckets = checkpoint.tensor(
        "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        config["relative_attention_num_buckets"],
        heads,
    )
    bias = RelativeBias(buckets, config["relative_attention_max_distance"])
    attention = SelfAttention(heads, heads, config["d_kv"], 1.0, is_causal(config, decoder=False), relative_bias=bias)

    def block(number: int) -> Block:
        first, second = (f"encoder.block.{number}.layer.{half}" for half in (0, 1))

        def linear(name: str, outputs: int, inputs: int) -> Linear:
            return checkpoint.linear(name, outputs, inputs, bias=False)

        query, key, value = (linear(f"{first}.SelfAttention.{letter}", attention.width, width) for letter in "qkv")
        return Block(
            query,
            key,
            value,
            attention,
            attention_out=linear(f"{first}.SelfAttention.o", width, attention.width),
            attention_norm=checkpoint.rms_norm(f"{first}.layer_norm", width, epsilon),
            mlp_gate=linear(f"{second}.DenseReluDense.wi_0", inner, width) if gated else None,
            mlp_in=linear(f"{second}.DenseReluDense.{'wi_1' if gated else 'wi'}", inner, width),
            mlp_out=linear(f"{second}.DenseReluDense.wo", width, inner),
            mlp_norm=checkpoint.rms_norm(f"{second}.layer_norm", width, epsilon),
        )

    tied = ["shared.weight", "decoder.embed_tokens.weight"]
    if config.get("tie_word_embeddings", True):
        tied.append("lm_head.weight")
    return Network(
        Embeddings(checkpoint.tensor("encoder.embed_tokens.weight", config["vocab_size"], width, tied=tied)),
        tuple(map(block, range(config["num_layers"]))),
        width=width,
        activation=activation(config, "dense_act_fn"),
        max_length=config["max_position_embeddings"],
        final_norm=checkpoint.rms_norm("encoder.final_layer_norm", width, epsilon),
    )
