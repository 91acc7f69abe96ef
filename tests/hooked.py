"""The inside of a block, the obvious way: transformers with hooks."""

import copy
import functools

import numpy as np
import torch
import transformers

from reference import randomise

SITES = ("layer", "attn_out", "mlp_out", "neurons")


def save_tiny_gpt2(folder, bert):
    """With the tokenizer of the tiny BERT."""
    sizes = {"vocab_size": 200, "n_positions": 48, "n_embd": 32, "n_layer": 3, "n_head": 4}
    randomise(transformers.GPT2Model(transformers.GPT2Config(**sizes, bos_token_id=2, eos_token_id=3))).save_pretrained(
        folder
    )
    transformers.AutoTokenizer.from_pretrained(bert).save_pretrained(folder)
    return folder


@functools.cache
def _eager(model):
    return transformers.AutoModel.from_pretrained(model, dtype=torch.float32, attn_implementation="eager").eval()


def hooked(model, ids, ablate=(), types=None):
    """For one input, by site: (layers, tokens, width). Under "attention": (blocks, heads, tokens, tokens)."""
    network, caught = copy.deepcopy(_eager(model)), {site: [] for site in SITES[1:]}
    if network.config.model_type == "gpt2":
        positions = network.wpe
        blocks = [(one.attn.c_attn, one.attn.c_proj, one.mlp.c_proj) for one in network.h]
    else:
        positions = network.embeddings.position_embeddings
        blocks = [
            (one.attention.self.query, one.attention.output.dense, one.output.dense) for one in network.encoder.layer
        ]
    for _, attention_out, mlp_out in blocks:
        attention_out.register_forward_hook(lambda _, given, out: caught["attn_out"].append(out.clone()))
        mlp_out.register_forward_hook(lambda _, given, out: caught["mlp_out"].append(out.clone()))
        mlp_out.register_forward_hook(lambda _, given, out: caught["neurons"].append(given[0].clone()))
    size = network.config.hidden_size // network.config.num_attention_heads
    for name in ablate:
        if name == "position":
            positions.register_forward_hook(lambda _, given, out: out * 0)
            continue
        layer, head = map(int, name.split(":")[1].split("."))
        columns = torch.arange(head * size, (head + 1) * size)
        query, attention_out, _ = blocks[layer - 1]
        if name.startswith("head-uniform"):
            query.register_forward_hook(lambda _, given, out, columns=columns: out.index_fill(-1, columns, 0))
        else:
            attention_out.register_forward_pre_hook(
                lambda _, given, columns=columns: given[0].index_fill(-1, columns, 0)
            )
    extra = {} if types is None else {"token_type_ids": torch.tensor([types])}
    with torch.no_grad():
        output = network(torch.tensor([ids]), output_hidden_states=True, output_attentions=True, **extra)
    caught |= {"layer": output.hidden_states, "attention": output.attentions}
    return {name: np.concatenate([one.numpy() for one in tensors]) for name, tensors in caught.items()}
