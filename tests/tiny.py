"""A tiny model of every family, with random weights and a tokenizer of the right kind."""

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from reference import TEXTS, random_lines, randomise

CONTROL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
CHAT_TEMPLATE = "{% for one in messages %}<s>{{ one.role }}\n{{ one.content }}</s>\n{% endfor %}"
MASKED, CAUSAL, BARE = transformers.AutoModelForMaskedLM, transformers.AutoModelForCausalLM, transformers.AutoModel
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
COMMON = {"vocab_size": 300, "max_position_embeddings": 50, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
GROUPED = SIZES | {"num_key_value_heads": 2}
GEMMA = GROUPED | {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 5}
FAMILIES = {
    "roberta": ("bpe", MASKED, SIZES | {"type_vocab_size": 1}),
    "xlm-roberta": ("unigram", transformers.AutoModelForSequenceClassification, SIZES),
    "distilbert": ("wordpiece", MASKED, {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}),
    "electra": ("wordpiece", MASKED, SIZES | {"embedding_size": 20}),
    "gpt2": ("bare bpe", CAUSAL, {"n_embd": 32, "n_layer": 2, "n_head": 4}),
    "mpnet": ("wordpiece", MASKED, SIZES),
    "modernbert": ("bpe", MASKED, SIZES | {"cls_token_id": 0, "sep_token_id": 2, "local_attention": 6}),
    "t5": ("unigram", BARE, {"d_model": 32, "d_kv": 6, "d_ff": 48, "num_layers": 2, "num_heads": 4}),
    "llama": ("bpe", CAUSAL, GROUPED | {"tie_word_embeddings": True}),
    "mistral": ("bare bpe", CAUSAL, GROUPED | {"sliding_window": 5, "head_dim": 40}),
    "qwen2": ("bare bpe", CAUSAL, GROUPED | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3": ("bare bpe", CAUSAL, GROUPED | {"head_dim": 24}),
    "gpt_neox": ("bare bpe", CAUSAL, SIZES | {"rotary_pct": 0.5}),
    "gemma2": ("bpe", CAUSAL, GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3_text": ("bpe", CAUSAL, GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}),
    "olmo2": ("bare bpe", CAUSAL, GROUPED),
    "albert": ("wordpiece", MASKED, SIZES | {"embedding_size": 16}),
    "esm": (
        "wordpiece",
        MASKED,
        SIZES | {"position_embedding_type": "rotary", "token_dropout": True, "mask_token_id": 4},
    ),
    "rembert": ("wordpiece", MASKED, SIZES | {"input_embedding_size": 16, "output_embedding_size": 16}),
}
FAST = [family for family in FAMILIES if family != "rembert"]
NEWER = [
    "mpnet",
    "modernbert",
    "t5",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gpt_neox",
    "gemma2",
    "gemma3_text",
    "olmo2",
]


def make_tokenizer(kind):
    settings = {"vocab_size": 300, "special_tokens": CONTROL, "show_progress": False}
    if kind == "wordpiece":
        inner, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**settings)
        inner.normalizer, inner.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    elif kind == "unigram":
        inner, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(**settings, unk_token="<unk>")
        inner.normalizer, inner.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    else:
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        inner, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer(**settings, initial_alphabet=alphabet)
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.train_from_iterator([*TEXTS, *random_lines(50), "< s / > u n k p a d m"], trainer)
    if kind != "bare bpe":
        inner.post_processor = processors.RobertaProcessing(
            ("</s>", 2), ("<s>", 0), trim_offsets=kind == "bpe", add_prefix_space=False
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", unk_token="<unk>")


def save_tiny(folder, family, gain=1, **settings):
    """`gain` scales its matrices. float16 can follow only gentle ones."""
    kind, loader, sizes = FAMILIES[family]
    model = randomise(loader.from_config(transformers.AutoConfig.for_model(family, **COMMON | sizes | settings)))
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(gain if weight.ndim == 2 else 1)
    model.save_pretrained(folder, max_shard_size="30KB")
    make_tokenizer(kind).save_pretrained(folder)
    return folder


def save_with_sink(folder, family):
    """Neuron 7 of block 2 has long weights and is off for most tokens, like those that make an attention sink."""
    depth = {"n_layer": 3} if family == "gpt2" else {"num_hidden_layers": 3, "mlp_bias": True}
    model = FAMILIES[family][1].from_pretrained(save_tiny(folder, family, gain=0.4, **depth))
    names = {
        "roberta": ("intermediate.dense", "output.dense"),
        "gpt2": ("mlp.c_fc", "mlp.c_proj"),
        "llama": ("mlp.gate_proj", "mlp.down_proj"),
    }
    reads, writes = (
        next(one for path, one in model.named_modules() if path.endswith(f".1.{name}")) for name in names[family]
    )
    tokenizer, inputs = transformers.AutoTokenizer.from_pretrained(folder), []
    reads.register_forward_hook(lambda module, given, output: inputs.append(output[0, :, 7]))
    with torch.no_grad():
        rows, columns = (one.weight.T if family == "gpt2" else one.weight for one in (reads, writes))
        rows[7] *= 150
        columns[:, 7] *= 4
        for line in random_lines(100, longest=30):
            model(torch.tensor([tokenizer(line).input_ids[:40]]))
        reads.bias[7] -= torch.cat(inputs).quantile(0.99)
    model.save_pretrained(folder, max_shard_size="30KB")
    return folder


def ids_of(folder, text):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def fed_ids(folder, text):
    """With the start token, which is the end-of-text token, where the tokenizer adds none."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return [COMMON["eos_token_id"]] * (not tokenizer.encode("").ids) + tokenizer.encode(text).ids
