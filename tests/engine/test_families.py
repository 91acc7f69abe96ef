"""Every family against transformers, with random weights and a tiny tokenizer of the right kind."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given, strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import layertap
from reference import TEXTS, all_layers, hidden_states, load, random_lines, randomise, words_of, worst_error

CONTROL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
COMMON = {"vocab_size": 300, "max_position_embeddings": 50, "pad_token_id": 1}
FAMILIES = {
    "roberta": ("bpe", transformers.AutoModelForMaskedLM, SIZES | {"type_vocab_size": 1}),
    "xlm-roberta": ("unigram", transformers.AutoModelForSequenceClassification, SIZES),
    "distilbert": (
        "wordpiece",
        transformers.AutoModelForQuestionAnswering,
        {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
    ),
    "electra": ("wordpiece", transformers.AutoModelForPreTraining, SIZES | {"embedding_size": 20}),
    "gpt2": (
        "bare bpe",
        transformers.AutoModelForCausalLM,
        {"n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 2},
    ),
    "mpnet": ("wordpiece", transformers.AutoModel, SIZES),
    "modernbert": (
        "bpe",
        transformers.AutoModelForMaskedLM,
        SIZES | dict.fromkeys(["bos_token_id", "cls_token_id", "eos_token_id", "sep_token_id"], 0),
    ),
    "t5": ("unigram", transformers.AutoModel, {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}),
}
FAST = ["roberta", "xlm-roberta", "distilbert", "electra", "gpt2"]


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


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {}
    for family, (kind, loader, sizes) in FAMILIES.items():
        folders[family] = tmp_path_factory.mktemp(family)
        model = loader.from_config(transformers.AutoConfig.for_model(family, **COMMON, **sizes))
        randomise(model).save_pretrained(folders[family], max_shard_size="30KB")
        make_tokenizer(kind).save_pretrained(folders[family])
    return folders


def encode(model, texts=TEXTS, **options):
    return layertap.Encoder(model, unit="token", special="keep", **options).encode(texts)


def expected_states(folder, texts=TEXTS):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return np.concatenate([hidden_states(folder, tokenizer.encode(text).ids) for text in texts], axis=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_sharded_models_with_heads_equal_transformers(folders, family, caplog):
    folder, expected = folders[family], expected_states(folders[family])
    assert len(list(folder.glob("*.safetensors"))) > 1
    exact, fast = encode(folder, precision="exact"), encode(folder)
    assert worst_error(all_layers(exact), expected) < 1e-5
    assert worst_error(all_layers(fast), expected) < 2e-3
    assert worst_error(all_layers(encode(folder, layers=1, precision="exact")), expected[1:2]) < 1e-5
    assert layertap.info(exact).backend == ("onnx" if family in FAST else "transformers")
    assert ("transformers back end" in caplog.text) == (family not in FAST)


@pytest.mark.parametrize(("family", "length"), [("roberta", 48), ("mpnet", 48), ("gpt2", 50)])
def test_windows_use_every_position_and_no_more(folders, family, length):
    store = encode(folders[family], ["cat " * 99])
    assert max(store.rows["position"].to_pylist()) == length - 1


@pytest.mark.parametrize("family", ["roberta", "gpt2", "distilbert"])
def test_pairs_for_models_without_segments(folders, family):
    folder = folders[family]
    store = layertap.Encoder(folder, unit="token", special="keep").encode(
        [{"a": "the cat", "b": "yes"}], pair_column="b"
    )
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("the cat", "yes").ids
    assert store.rows["token_id"].to_pylist() == ids
    assert worst_error(all_layers(store), hidden_states(folder, ids)) < 2e-3


@pytest.fixture(scope="module", params=["distilbert", "roberta", "gpt2", "xlm-roberta"])
def encoder(request, folders):
    return layertap.Encoder(folders[request.param], layers=0, max_length=12, precision="exact")


def test_a_typed_control_token_is_text(encoder):
    tokenizer = encoder._extractor.model.tokenizer
    for text in [*CONTROL, "\uff1cs\uff1e"]:
        pieces = tokenizer.strings(tokenizer([f"a {text} b"], special=False).ids)
        assert len(pieces) > 3 or not text.isascii()
        assert not {"<s>", "</s>", "<pad>", "<mask>"} & set(pieces)


@given(st.lists(st.text(), min_size=1, max_size=4), st.lists(st.text(), max_size=6))
def test_every_word_of_any_text_has_one_row(encoder, texts, words):
    store = encoder.encode([*texts, words])
    sources = [*texts, " ".join(words)]
    for row in store.rows.to_pylist():
        assert sources[row["record"]][row["start"] : row["end"]] == row["text"]
    *found, given_words = words_of(store)
    assert given_words == words
    for text, own in zip(texts, found, strict=True):
        assert "".join("".join(own).split()) == "".join(text.split())
    assert store.vectors(0).any(axis=1).tolist() == store.valid.tolist()
    tokens = encoder._extractor.model.tokenizer(sources, special=False)
    for row in store.rows.to_pylist():
        own = slice(*tokens.offsets[row["record"] : row["record"] + 2])
        overlapping = np.minimum(tokens.ends[own], row["end"]) > np.maximum(tokens.starts[own], row["start"])
        assert row["n_tokens"] >= overlapping.sum()
        assert (row["n_tokens"] > 0) == overlapping.any()


def test_an_old_checkpoint_with_pickled_weights_and_no_tokenizer_json(folders, tmp_path):
    folder = folders["roberta"]
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(tmp_path))
    torch.save(load(folder)[1].state_dict(), tmp_path / "pytorch_model.bin")
    np.testing.assert_array_equal(all_layers(encode(tmp_path)), all_layers(encode(folder)))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("family", ["roberta", "mpnet", "own code"])
def test_a_models_code_is_never_run(folders, tmp_path, family):
    source = folders.get(family, folders["mpnet"])
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).write_bytes((source / name).read_bytes())
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(tmp_path / "ran"), protocol=2))
    if family == "own code":
        (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        auto_map = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    with pytest.raises(layertap.InputError):
        layertap.Encoder(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_missing_weight_is_an_error_on_the_transformers_back_end_too(folders, tmp_path):
    weights = load(folders["mpnet"])[1].state_dict()
    del weights["encoder.layer.1.output.dense.weight"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).write_bytes((folders["mpnet"] / name).read_bytes())
    with pytest.raises(layertap.InputError, match=r"lacks the weight encoder\.layer\.1\.output"):
        layertap.Encoder(tmp_path)


def test_a_live_module_runs_with_its_hooks_and_is_left_as_found(bert, tmp_path):
    tokenizer = copy.deepcopy(load(bert)[0])
    tokenizer.backend_tokenizer.enable_truncation(3)
    module = transformers.AutoModelForSequenceClassification.from_pretrained(bert).train()
    module.bert.embeddings.eval()
    plain = layertap.extract(TEXTS, tmp_path / "store", model=module, tokenizer=tokenizer, precision="exact")
    assert worst_error(all_layers(plain), all_layers(layertap.Encoder(bert, precision="exact").encode(TEXTS))) < 1e-5
    module.bert.encoder.layer[1].output.register_forward_hook(lambda part, inputs, output: output * 2)

    def state():
        parts = [(part.training, list(part._forward_hooks), sorted(vars(part))) for part in module.modules()]
        return parts, tokenizer.backend_tokenizer.to_str(), module.config.to_dict(), torch.get_num_threads()

    before = state()
    hooked = layertap.Encoder(module, tokenizer=tokenizer, precision="exact").encode(TEXTS)
    assert state() == before
    np.testing.assert_allclose(hooked.vectors(2), 2 * plain.vectors(2), atol=1e-5)
    with pytest.raises(layertap.InputError, match="hooks"):
        layertap.extract(TEXTS, tmp_path / "store", model=module, tokenizer=tokenizer, precision="exact")
    with pytest.raises(layertap.InputError, match="tokenizer="):
        layertap.Encoder(module)
