"""--recipe sentence-transformers, against that library."""

import json
import pickle

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import layertap
from reference import TEXTS, worst_error

RECIPE = {"recipe": "sentence-transformers"}
SOME = [*TEXTS, "THE cat " * 40, "", "yes [SEP] the cat"]


def save(folder, source, pooling="mean", steps=(), **settings):
    torch.manual_seed(0)
    body = modules.Transformer(str(source), **{"max_seq_length": 12} | settings)
    SentenceTransformer(modules=[body, modules.Pooling(32, pooling), *steps], device="cpu").save(
        str(folder), create_model_card=False
    )
    return folder


def assert_matches(model, limit=1e-5, precision="exact"):
    expected = SentenceTransformer(str(model), device="cpu").encode(SOME)
    found = layertap.Vectorizer(model, precision=precision, **RECIPE).transform(SOME)
    assert worst_error(found[None], expected[None]) < limit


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


def test_other_layers_are_only_pooled_and_the_default_stays(bert, tmp_path, caplog):
    model = save(tmp_path, bert, steps=[modules.Normalize()])
    store = layertap.Encoder(model, **RECIPE).encode(SOME)
    layertap.Encoder(model)
    assert "--recipe" not in caplog.text
    plain = layertap.Encoder(
        model, unit="sentence", special="keep", long="truncate", max_length=12, control_tokens="feed"
    ).encode(SOME)
    assert caplog.text.count("give --recipe sentence-transformers") == 1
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
    for options, message in (({"pool": "max"}, "sets --pool mean"), ({"layers": 1}, "as layer 3")):
        with pytest.raises(layertap.InputError, match=message):
            layertap.Encoder(model, **options, **RECIPE)


def test_a_vectorizer_that_was_pickled_without_a_recipe_still_works(bert):
    del (older := layertap.Vectorizer(bert)).recipe
    assert pickle.loads(pickle.dumps(older)).transform(["yes"]).shape == (1, 32)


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
    with pytest.raises(layertap.InputError, match="holds other vectors"):
        layertap.extract(TEXTS, tmp_path / "store", **options)
    (model / "modules.json").write_text(steps)
    assert layertap.info(layertap.extract(TEXTS, tmp_path / "store", **options)).complete
