"""Recipes and prompts, against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import layertap
from reference import TEXTS, worst_error
from tiny import CHAT_TEMPLATE

RECIPE = {"recipe": "sentence-transformers"}
SOME = [*TEXTS, "THE cat " * 40, "", "yes [SEP] the cat"]


def save(folder, source, pooling="mean", steps=(), **settings):
    torch.manual_seed(0)
    body = modules.Transformer(str(source), **{"max_seq_length": 12} | settings)
    SentenceTransformer(modules=[body, modules.Pooling(32, pooling), *steps], device="cpu").save(
        str(folder), create_model_card=False
    )
    return folder


def assert_matches(model, limit=1e-5, precision="exact", ours=None, **theirs):
    expected = SentenceTransformer(str(model), device="cpu").encode(SOME, **theirs)
    found = layertap.Vectorizer(model, precision=precision, **ours or {}).transform(SOME)
    assert worst_error(found[None], expected[None]) < limit


def change(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken"])
def test_each_pooling(bert, tmp_path, pooling):
    assert_matches(save(tmp_path, bert, pooling, [modules.Normalize()]))


def test_dense_layers_and_lower_case(tiny, tmp_path):
    steps = [modules.Dense(32, 20), modules.Dense(20, 9, False, torch.nn.Identity()), modules.Normalize()]
    model = save(tmp_path / "model", tiny("roberta"), steps=steps)
    (model / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 9, "do_lower_case": True}))
    assert_matches(model)
    store = layertap.extract(TEXTS, tmp_path / "store", model=model, **RECIPE)
    assert (store.layers, layertap.open(tmp_path / "store").vectors(2).shape) == ((2,), (5, 9))
    assert store.stats[2].mean_norm == pytest.approx(1)
    assert layertap.info(store, audit=True).audit.error < 2e-3
    with pytest.raises(layertap.InputError, match="keeps no other"):
        layertap.Encoder(model, layers="1-2", **RECIPE)


def test_a_pretrained_model_in_the_older_layout(pretrained):
    assert_matches(pretrained("sentence-transformers/all-MiniLM-L6-v2"), 2e-3, "fast")


def test_other_layers_are_only_pooled_and_a_pool_turns_the_recipe_off(bert, tmp_path):
    model = save(tmp_path, bert, steps=[modules.Normalize()])
    store = layertap.Encoder(model, unit="sentence").encode(SOME)
    np.testing.assert_allclose(np.linalg.norm(store.vectors(3), axis=1), 1, atol=1e-3)
    assert len(layertap.Encoder(model).encode(["the cat"])) == 2
    plain = layertap.Encoder(
        model, unit="sentence", pool="mean", special="keep", long="truncate", max_length=12, control_tokens="feed"
    ).encode(SOME)
    np.testing.assert_array_equal(store.vectors(2), plain.vectors(2))
    assert np.linalg.norm(plain.vectors(3), axis=1).min() > 2


def test_what_a_recipe_cannot_do_is_refused(bert, tmp_path):
    with pytest.raises(layertap.InputError, match=r"no modules\.json"):
        layertap.Encoder(bert, **RECIPE)
    with pytest.raises(layertap.InputError, match="the pooling weightedmean"):
        layertap.Encoder(save(tmp_path / "a", bert, "weightedmean"), **RECIPE)
    with pytest.raises(layertap.InputError, match="the step LayerNorm"):
        layertap.Encoder(save(tmp_path / "b", bert, steps=[modules.LayerNorm(32)]), **RECIPE)
    model = save(tmp_path / "c", bert)
    with pytest.raises(layertap.InputError, match="sets --pool mean"):
        layertap.Encoder(model, pool="max", **RECIPE)


@pytest.mark.parametrize(
    "file", ["sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"]
)
def test_a_key_that_is_not_known_is_refused(bert, tmp_path, file):
    change(save(tmp_path, bert) / file, novelty=3)
    with pytest.raises(layertap.InputError, match=r"the setting novelty: 3.*--recipe none"):
        layertap.Encoder(tmp_path, unit="sentence")
    assert layertap.Vectorizer(tmp_path, recipe="none").transform(["yes"]).shape == (1, 32)


@pytest.mark.parametrize("pooling", ["mean", "cls", "lasttoken"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts(bert, tmp_path, pooling, include_prompt):
    model = save(tmp_path, bert, pooling, max_seq_length=24)
    change(model / "1_Pooling/config.json", include_prompt=include_prompt)
    prompts = {"query": "the cat: ", "document": "fish "}
    change(model / "config_sentence_transformers.json", prompts=prompts, default_prompt_name="query")
    assert_matches(model)
    assert_matches(model, ours={"prompt": "document"}, prompt_name="document")
    assert_matches(model, ours={"prompt": "ran, "}, prompt="ran, ")
    assert_matches(model, ours={"prompt": ""}, prompt="")
    with pytest.raises(layertap.InputError, match=r"no prompt named 'qeury'\. It has: query, document"):
        layertap.Encoder(model, unit="sentence", prompt="qeury")


@pytest.mark.parametrize("family", ["gpt2", "roberta"])
@pytest.mark.parametrize("prompt", ["", "the cat: "])
def test_truncation_on_the_left(tiny, tmp_path, family, prompt):
    change(save(tmp_path, tiny(family), "mean") / "tokenizer_config.json", truncation_side="left")
    assert_matches(tmp_path, ours={"prompt": prompt}, prompt=prompt)


@pytest.mark.parametrize("text", [{"max_length": 7}, {"add_special_tokens": False}])
def test_processing_settings(bert, tmp_path, text):
    change(save(tmp_path, bert) / "sentence_bert_config.json", processing_kwargs={"text": text})
    assert_matches(tmp_path)


def test_an_older_name_of_the_settings(bert, tmp_path):
    (save(tmp_path, bert) / "sentence_bert_config.json").unlink()
    (tmp_path / "sentence_roberta_config.json").write_text(json.dumps({"max_seq_length": 6}))
    assert_matches(tmp_path)


@pytest.mark.parametrize("prompt", ["", "eat fish"])
def test_a_chat_template(tiny, tmp_path, prompt):
    source = shutil.copytree(tiny("qwen2", max_position_embeddings=300), tmp_path / "source")
    (source / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    model = save(tmp_path / "model", source, "lasttoken", max_seq_length=40)
    assert "message" in json.loads((model / "sentence_bert_config.json").read_text())["modality_config"]
    assert_matches(model, ours={"prompt": prompt}, prompt=prompt)


def test_a_recipe_that_keeps_the_first_dimensions(bert, tmp_path):
    path = save(tmp_path, bert, steps=[modules.Normalize()]) / "config_sentence_transformers.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"truncate_dim": 5}))
    assert_matches(tmp_path)
    assert layertap.Vectorizer(tmp_path, **RECIPE).transform(["yes"]).shape == (1, 5)


def test_a_store_is_not_finished_with_a_changed_recipe(bert, tmp_path):
    model = save(tmp_path / "model", bert, steps=[modules.Normalize()])
    options = {"model": model, "part_rows": 3, **RECIPE}
    layertap.extract(TEXTS, tmp_path / "store", shard="0/2", **options)
    steps = (model / "modules.json").read_text()
    (model / "modules.json").write_text(json.dumps(json.loads(steps)[:2]))
    with pytest.raises(layertap.InputError, match="or recipe"):
        layertap.extract(TEXTS, tmp_path / "store", **options)
    (model / "modules.json").write_text(steps)
    assert layertap.info(layertap.extract(TEXTS, tmp_path / "store", **options)).complete
