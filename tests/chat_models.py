"""Tiny chat models, whose templates and tokenizers are written in the styles of well-known ones."""

import shutil

import numpy as np
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from reference import TEXTS, all_layers, hidden_states, load, random_lines, worst_error

SIZES = {"vocab_size": 420, "max_position_embeddings": 400}
EVERY_TOKEN = {"unit": "token", "special": "keep", "precision": "exact"}

LLAMA = """\
{{- bos_token }}
{%- if messages[0].role == 'system' %}
    {%- set system, messages = messages[0].content | trim, messages[1:] %}
{%- endif %}
{{- '<|start_header_id|>system<|end_header_id|>\\n\\nToday: 26 Jul\\n\\n' + system | default('') + '<|eot_id|>' }}
{%- for one in messages %}
    {{- '<|start_header_id|>' + one.role + '<|end_header_id|>\\n\\n' + one.content | trim + '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"""

QWEN = """\
{%- for one in messages %}
    {%- set parts = one.content.split('</think>') if one.role == 'assistant' else [one.content] %}
    {{- '<|im_start|>' + one.role + '\\n' }}
    {%- if one.role == 'assistant' and loop.last %}
        {%- set thought = parts[0].split('<think>')[-1] if parts[1:] else one.reasoning_content or '' %}
        {{- '<think>\\n' + thought.strip('\\n') + '\\n</think>\\n\\n' + parts[-1].lstrip('\\n') }}
    {%- else %}
        {{- parts[-1] }}
    {%- endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

GEMMA = """\
{{ bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{%- for one in (messages[1:] if has_system else messages) %}
    {%- if (one.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate') }}{% endif %}
    {{- '<start_of_turn>' + ('model' if one.role == 'assistant' else one.role) + '\\n' }}
    {{- messages[0].content + '\\n\\n' if has_system and loop.first else '' }}
    {{- one.content | trim + '<end_of_turn>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"""

PHI = """\
{%- for one in messages if one.content %}{{ '<|' + one.role + '|>\\n' + one.content + '<|end|>\\n' }}{% endfor %}
{{- '<|assistant|>\\n' if add_generation_prompt else eos_token }}"""

STYLES = {
    "llama": ("llama", LLAMA, ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]),
    "qwen": ("qwen3", QWEN, ["<|im_start|>", "<|im_end|>"]),
    "gemma": ("llama", GEMMA, ["<start_of_turn>", "<end_of_turn>"]),
    "phi": ("llama", PHI, ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]),
}
"""For each style: the family of its model, its template, and the template's control tokens."""
_SPLIT = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def save_chat_model(folder, tiny, style):
    family, template, control = STYLES[style]
    shutil.copytree(tiny(family, **SIZES), folder, dirs_exist_ok=True)
    inner, alphabet = Tokenizer(models.BPE(unk_token="<unk>")), list(map(chr, range(32, 127)))
    if style == "gemma":
        inner.normalizer, inner.pre_tokenizer = normalizers.Replace(" ", "▁"), pre_tokenizers.Split("▁", "isolated")
    elif style == "phi":
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    else:
        as_bytes, alphabet = pre_tokenizers.ByteLevel(False, use_regex=False), pre_tokenizers.ByteLevel.alphabet()
        inner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_SPLIT), "isolated"), as_bytes])
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<s>", "<pad>", "</s>", "<unk>"], initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator([*TEXTS, *random_lines(50), *["user\n\nyes.\n\nuser\n\n"] * 30], trainer)
    inner.add_special_tokens([AddedToken(token, rstrip=style == "phi", normalized=False) for token in control])
    inner.add_tokens(["<think>", "</think>"])
    if style != "qwen":
        inner.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", 0)])
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **roles).save_pretrained(
        folder
    )
    return folder


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[number % 2], "content": one} for number, one in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system is not None else turns


CHATS = [
    chat("Where do otters sleep?", "In holts."),
    chat("user", "assistant", "user", system="The mouse  ran.\n\nIt hid."),
    chat("\n the cat \n", " yes.\n", "", "Élks 水 ran"),
    chat(" \n", "well-fed", system=""),
    chat("the mouse"),
]


def template_ids(model, messages, **settings):
    return load(model)[0].apply_chat_template(messages, return_dict=True, **settings)["input_ids"]


def column(store, name):
    return store.rows[name].to_pylist()


def assert_fed_as_in_transformers(model, store, chats, **settings):
    ids = [template_ids(model, one, **settings) for one in chats]
    assert column(store, "token_id") == [token for one in ids for token in one]
    assert worst_error(all_layers(store), np.hstack([hidden_states(model, one) for one in ids])) < 1e-5
