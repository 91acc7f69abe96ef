import json
import shutil
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import torch

import layertap
from layertap_engine.models.loading.load import load_model
from reference import TEXTS, VOCABULARY, all_layers, load, save_tiny_bert, word_vectors, words_of, worst_error


def error_against_transformers(model, **options):
    store = layertap.Encoder(model, **options).encode(TEXTS)
    return worst_error(all_layers(store), word_vectors(model, words_of(store)))


@pytest.fixture
def copy(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "copy")


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(edit(safetensors.numpy.load_file(path)), path)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "variant",
    [
        {"head": True},
        {"hidden_act": "gelu_new"},
        {"hidden_act": "relu", "layer_norm_eps": 1e-2},
        {"is_decoder": True},
        {"edit": lambda model: model.to(torch.bfloat16)},
        {"edit": lambda model: model.half()},
    ],
    ids=["head", "tanh", "relu", "causal", "bfloat16", "float16"],
)
def test_variants_equal_transformers(tmp_path, variant):
    assert error_against_transformers(save_tiny_bert(tmp_path, **variant), precision="exact") < 1e-5
    assert error_against_transformers(tmp_path) < 2e-3


@pytest.mark.parametrize(("precision", "limit"), [("exact", 1e-5), ("fast", 2e-3)])
def test_a_pretrained_model_equals_transformers(pretrained, precision, limit):
    assert error_against_transformers(pretrained("sentence-transformers/all-MiniLM-L6-v2"), precision=precision) < limit


def test_a_tokenizer_that_pads_and_truncates_is_overruled(pretrained):
    tokenizer = load_model(pretrained("sentence-transformers/all-MiniLM-L6-v2")).tokenizer
    assert tokenizer(["a", "a " * 300], special=True).lengths.tolist() == [3, 302]


def test_prefixes_and_tensorflow_names(bert, copy):
    def rename(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    edit_weights(copy, lambda weights: {rename(name): value for name, value in weights.items()})
    renamed, plain = (all_layers(layertap.Encoder(model).encode(TEXTS)) for model in (copy, bert))
    np.testing.assert_array_equal(renamed, plain)


@pytest.mark.parametrize(("word", "expected"), [("the", "the"), ("The", "The")])
def test_case_is_inferred_from_a_bare_vocabulary(copy, caplog, word, expected):
    (copy / "tokenizer.json").unlink()
    (copy / "tokenizer_config.json").unlink()
    (copy / "vocab.txt").write_text("\n".join(word if token == "the" else token for token in VOCABULARY))
    tokenizer = load_model(copy).tokenizer
    ids = tokenizer(["The mouse"], special=True).ids
    assert tokenizer.strings(ids).to_pylist() == ["[CLS]", expected, "mouse", "[SEP]"]
    assert "cased" in caplog.text


def test_the_tokenizer_config_decides_case_as_in_transformers(copy):
    edit_json(copy / "tokenizer_config.json", do_lower_case=False)
    assert error_against_transformers(copy, precision="exact") < 1e-5
    assert layertap.info(layertap.Encoder(copy).encode("The mouse")).counts.unknown == 1


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_checkpoint_that_is_overwritten_in_place_is_noticed(copy, name):
    """The native back end reads embeddings from the file itself, for as long as it runs."""
    if name.endswith(".bin"):
        torch.save(load(copy)[1].state_dict(), copy / name)
        (copy / "model.safetensors").unlink()
    encoder, path = layertap.Encoder(copy), copy / name
    if encoder._extractor.backend.name != "native":
        pytest.skip("needs AVX2")
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(layertap.LayertapError, match="has changed since the model was loaded"):
        encoder.encode("yes")


def test_the_hash_follows_contents_and_not_place(bert, copy):
    assert load_model(copy).card.hash == load_model(bert).card.hash
    edit_weights(copy, lambda weights: weights | {"embeddings.LayerNorm.bias": np.zeros(32, np.float32)})
    assert load_model(copy).card.hash != load_model(bert).card.hash


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot read .*config.json"),
        (lambda folder: (folder / "model.safetensors").write_text("junk"), "Cannot read .*model.safetensors"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "Cannot read the tokenizer"),
        (lambda folder: edit_json(folder / "config.json", num_hidden_layers=4), "lacks the weight encoder.layer.3"),
        (lambda folder: edit_json(folder / "config.json", intermediate_size=64), r"has the shape \(80, 32\)"),
        (lambda folder: edit_json(folder / "config.json", position_embedding_type="relative_key"), "relative_key"),
    ],
    ids=range(7),
)
def test_a_damaged_model_is_refused(copy, damage, message):
    damage(copy)
    with pytest.raises(layertap.InputError, match=message):
        load_model(copy)


def test_a_cached_model_works_offline_and_an_unknown_one_is_refused(pretrained, monkeypatch):
    name = pretrained("sentence-transformers/all-MiniLM-L6-v2")
    online = load_model(name).card
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load_model(name).card == load_model(name, online.revision).card == online
    with pytest.raises(layertap.InputError, match="Cannot find the model nobody/nothing"):
        load_model("nobody/nothing")


def test_a_gated_model_is_not_called_missing(monkeypatch):
    def refuse(*arguments, **keywords):
        raise huggingface_hub.errors.GatedRepoError("403", response=Mock(headers={}))

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(layertap.InputError, match=r"is gated\. Accept its licence"):
        load_model("somebody/gated")


def test_hub_shards_are_fetched_by_the_names_in_their_index(tiny, tmp_path, monkeypatch):
    hub, cached = shutil.copytree(tiny("llama"), tmp_path / "hub"), tmp_path / ("0" * 40)
    index = json.loads((hub / "model.safetensors.index.json").read_text())
    names = {
        shard: f"weights/part[{number}].safetensors" for number, shard in enumerate({*index["weight_map"].values()})
    }
    (hub / "weights").mkdir()
    for old, new in names.items():
        (hub / old).rename(hub / new)
    edit_json(
        hub / "model.safetensors.index.json", weight_map={key: names[old] for key, old in index["weight_map"].items()}
    )

    def download(name, allow_patterns, **others):
        files = (str(path.relative_to(hub)) for path in hub.rglob("*.*"))
        for file in huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns):
            (cached / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(hub / file, cached / file)
        return cached

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    found, expected = (
        all_layers(layertap.Encoder(one, precision="exact").encode(TEXTS)) for one in ("a/b", tiny("llama"))
    )
    np.testing.assert_array_equal(found, expected)
