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
    network = transformers.AutoModel.from_pretrained(model, dtype=torch.float32, attn_implementation="eager").eval()
    return network.get_encoder() if network.config.is_encoder_decoder else network


def _named(network, *endings):
    return [part for name, part in network.named_modules() if f".{name}".endswith(endings)]


def hooked(model, ids, ablate=(), types=None):
    """For one input, by site: (layers, tokens, width). Under "attention": (blocks, heads, tokens, tokens)."""
    network, caught = copy.deepcopy(_eager(model)), {site: [] for site in SITES[1:]}
    attention_outs = _named(
        network,
        "attn.c_proj",
        "attention.output.dense",
        "attn.o",
        "attn.Wo",
        "o_proj",
        "attention.dense",
        "SelfAttention.o",
    )
    mlp_outs = _named(network, "mlp.c_proj", "output.dense", "mlp.Wo", "down_proj", "4h_to_h", "Dense.wo")
    mlp_outs = [one for one in mlp_outs if one not in attention_outs]
    added = attention_outs, mlp_outs
    if after_mlps := _named(network, "post_feedforward_layernorm"):
        added = _named(network, "post_attention_layernorm"), after_mlps
    for attention_result, mlp_result, mlp_out in zip(*added, mlp_outs, strict=True):
        attention_result.register_forward_hook(lambda _, given, out: caught["attn_out"].append(out.clone()))
        mlp_result.register_forward_hook(lambda _, given, out: caught["mlp_out"].append(out.clone()))
        mlp_out.register_forward_hook(lambda _, given, out: caught["neurons"].append(given[0].clone()))
    size = getattr(network.config, "head_dim", None) or network.config.hidden_size // network.config.num_attention_heads
    for name in ablate:
        if name == "position":
            for table in _named(network, ".wpe", ".position_embeddings", ".relative_attention_bias"):
                table.register_forward_hook(lambda _, given, out: out * 0)
            for rotary in _named(network, ".rotary_emb"):
                rotary.register_forward_hook(lambda _, given, out: (out[0] * 0 + 1, out[1] * 0))
            continue
        layer, head = map(int, name.split(":")[1].split("."))
        columns = torch.arange(head * size, (head + 1) * size)
        if name.startswith("head-uniform"):
            query = _named(network, "c_attn", "self.query", "attn.q", "Wqkv", "q_proj", "key_value", "Attention.q")[
                layer - 1
            ]
            if network.config.model_type == "olmo2":  # its norm spans all the heads
                query = _named(network, "q_norm")[layer - 1]
            columns += 2 * head * size * (network.config.model_type == "gpt_neox")
            query.register_forward_hook(lambda _, given, out, columns=columns: out.index_fill(-1, columns, 0))
        else:
            attention_outs[layer - 1].register_forward_pre_hook(
                lambda _, given, columns=columns: given[0].index_fill(-1, columns, 0)
            )
    extra = {} if types is None else {"token_type_ids": torch.tensor([types])}
    with torch.no_grad():
        output = network(torch.tensor([ids]), output_hidden_states=True, output_attentions=True, **extra)
    caught |= {"layer": output.hidden_states, "attention": output.attentions}
    return {name: np.concatenate([one.numpy() for one in tensors]) for name, tensors in caught.items()}
