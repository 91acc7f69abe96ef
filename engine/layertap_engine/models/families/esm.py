"""ESM-2, a masked model of proteins. Its blocks normalise their inputs, and its positions are rotary."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from layertap_engine.models.checkpoint import Checkpoint
from layertap_engine.models.network import Activation, Block, Embeddings, Linear, Network, Norm, Rotary, SelfAttention
from .config import Config, Unsupported, expect, is_causal, read_rotary
from .head import read_head, read_words

_ESM = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "max_position_embeddings": 1026,
    "layer_norm_eps": 1e-12,
    "position_embedding_type": "absolute",
    "rope_theta": 10_000,
    "token_dropout": False,
    "tie_word_embeddings": True,
}
_FREQUENCIES = "rotary_embeddings.inv_freq", "encoder.layer.0.attention.self.rotary_embeddings.inv_freq"
_UNMASKED_IN_TRAINING = 1 - 0.15 * 0.8
"""Training chose 15% of the tokens, and masked four in five of those."""


def read_esm(config: Config, files: Sequence[Path]) -> Network:
    config = {**_ESM, **config}
    if config["position_embedding_type"] != "rotary":
        raise Unsupported("position_embedding_type", config["position_embedding_type"])
    expect(config, is_folding_model=False, is_decoder=False, emb_layer_norm_before=False)
    checkpoint = Checkpoint(files, "encoder.emb_layer_norm_after.weight")
    width, inner = config["hidden_size"], config["intermediate_size"]
    plain = SelfAttention.plain(width, config["num_attention_heads"], causal=is_causal(config, decoder=False))
    rope = {"rope_type": "default", "rope_theta": config["rope_theta"]}
    rotary = read_rotary(rope, plain.head_width)
    if stored := checkpoint.find(*_FREQUENCIES):  # the published ones were rounded to float16
        rotary = Rotary(tuple(checkpoint.tensor(stored, len(rotary.frequencies)).load().tolist()))
    attention = replace(plain, rotary=rotary)

    def norm(name: str) -> Norm:
        return checkpoint.norm(name, width, config["layer_norm_eps"])

    def block(number: int) -> Block:
        name = f"encoder.layer.{number}"
        return Block(
            query=checkpoint.linear(f"{name}.attention.self.query", width, width),
            key=checkpoint.linear(f"{name}.attention.self.key", width, width),
            value=checkpoint.linear(f"{name}.attention.self.value", width, width),
            attention=attention,
            attention_out=checkpoint.linear(f"{name}.attention.output.dense", width, width),
            attention_norm=norm(f"{name}.attention.LayerNorm"),
            mlp_in=checkpoint.linear(f"{name}.intermediate.dense", inner, width),
            mlp_out=checkpoint.linear(f"{name}.output.dense", width, inner),
            mlp_norm=norm(f"{name}.LayerNorm"),
        )

    def transform() -> tuple[Linear, Activation, Norm]:
        return checkpoint.linear("lm_head.dense", width, width), "gelu", norm("lm_head.layer_norm")

    decoders = ["lm_head.decoder.weight"]
    words = read_words(checkpoint, config, "embeddings.word_embeddings.weight", decoders, width)
    embeddings = Embeddings(words)
    if config["token_dropout"]:
        embeddings = Embeddings(words, scale=_UNMASKED_IN_TRAINING, dropped_id=int(config["mask_token_id"]))
    return Network(
        embeddings,
        tuple(map(block, range(config["num_hidden_layers"]))),
        width=width,
        activation="gelu",  # transformers does not read `hidden_act` for this family
        max_length=config["max_position_embeddings"],
        final_norm=norm("encoder.emb_layer_norm_after"),
        head=read_head(checkpoint, config, words, decoders, ["lm_head.bias"], transform),
    )
