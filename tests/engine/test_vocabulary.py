"""Tokenizers that are built from their files give the ids that transformers does."""

import json
import shutil

import pytest
import tokenizers
import transformers
from tokenizers import normalizers, processors

import layertap
from layertap_engine.models.loading.load import load_model
from reference import VOCABULARY, random_lines
from tiny import CONTROL

TEXTS = ["The cat ran.", " two  spaces\nand a line ", "an xyzzy, and unxyzzyish", "the cat"]


def without_tokenizer(source, folder, **files):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("tokenizer*"), dirs_exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def assert_tokenizes_as_transformers(folder):
    ours, theirs = load_model(folder).tokenizer, transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert ours([text], special=True).ids.tolist() == theirs(text).input_ids, text
    assert ours(TEXTS[:1], TEXTS[3:], special=True).ids.tolist() == theirs(TEXTS[0], TEXTS[3]).input_ids
    return ours, theirs


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}},
        {
            "tokenizer_config": {"add_bos_token": True, "add_eos_token": True},
            "special_tokens_map": {"bos_token": {"content": "<mask>"}, "eos_token": "<pad>", "unk_token": "<unk>"},
        },
        {
            "tokenizer_config": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "</s>")
            | {"added_tokens_decoder": {"300": {"content": "xyzzy", "lstrip": True, "single_word": True}}}
        },
    ],
    ids=["start", "map", "added"],
)
def test_byte_pairs_without_a_tokenizer_json(tiny, tmp_path, files):
    source = tiny("gpt2", vocab_size=310)
    tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).model.save(
        str(without_tokenizer(source, tmp_path, **files))
    )
    ours, theirs = assert_tokenizes_as_transformers(tmp_path)
    assert (ours.lead, ours.id_of("eos")) == ([theirs.bos_token] * theirs.add_bos_token, theirs.eos_token_id)


def test_word_pieces_with_their_own_special_tokens(bert, tmp_path):
    names = {"[CLS]": "<go>", "[SEP]": "<end>", "[UNK]": "<what>", "[MASK]": "<gap>"}
    roles = {f"{old[1:-1].lower()}_token": new for old, new in names.items()}
    without_tokenizer(bert, tmp_path, special_tokens_map=roles, tokenizer_config={"do_lower_case": True})
    (tmp_path / "vocab.txt").write_text("\n".join(names.get(token, token) for token in VOCABULARY))
    ours, theirs = assert_tokenizes_as_transformers(tmp_path)
    assert ours.id_of("mask") == theirs.mask_token_id


@pytest.mark.parametrize("stale", [False, True])
def test_the_class_that_config_json_names_is_followed(bert, tmp_path, stale):
    config = json.loads((bert / "config.json").read_text()) | {"tokenizer_class": "BertJapaneseTokenizer"}
    without_tokenizer(bert, tmp_path, config=config)
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
    if stale:
        shutil.copy(bert / "tokenizer.json", tmp_path)
    with pytest.raises(layertap.InputError, match=r"BertJapaneseTokenizer .* where its tokens lie"):
        load_model(tmp_path)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_an_older_llama_file(tiny, tmp_path, settings, family):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=100, special_tokens=CONTROL, show_progress=False)
    inner.train_from_iterator([*TEXTS, *random_lines(20)], trainer)
    inner.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", 0)])
    config = {"tokenizer_class": "LlamaTokenizer", **settings}
    inner.save(str(without_tokenizer(tiny(family), tmp_path, tokenizer_config=config) / "tokenizer.json"))
    assert_tokenizes_as_transformers(tmp_path)


@pytest.mark.parametrize("name", ["XLMRobertaTokenizer", "CamembertTokenizer"])
def test_a_file_that_has_only_metaspace(tiny, tmp_path, name):
    path = shutil.copytree(tiny("xlm-roberta", vocab_size=310), tmp_path / "model") / "tokenizer_config.json"
    path.write_text(json.dumps({"tokenizer_class": name}))
    ours, theirs = load_model(path.parent).tokenizer, transformers.AutoTokenizer.from_pretrained(path.parent)
    for text in ("the cat ", " the  cat", "the\ncat"):
        assert ours([text], special=True).ids.tolist() == theirs(text).input_ids, text


def test_a_prefix_space_is_left_to_a_tokenizer_json_without_a_class(tiny, tmp_path):
    path = shutil.copytree(tiny("modernbert"), tmp_path / "model") / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"add_prefix_space": True}))
    assert_tokenizes_as_transformers(path.parent)
