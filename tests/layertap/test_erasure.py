"""Interventions: erasing a column, multiplying by a matrix, and switching off a neuron."""

import json
import pickle

import numpy as np
import pytest
import torch
from concept_erasure import LeaceEraser

import layertap
from layertap.output.results import to_json


def eraser_of(vectors, concept):
    eraser = LeaceEraser.fit(torch.tensor(vectors, dtype=torch.float64), torch.tensor(concept, dtype=torch.float64))
    return lambda values: eraser(torch.tensor(values, dtype=torch.float64)).numpy()


def one_hot(labels):
    return np.eye(len(set(labels)))[np.unique(labels, return_inverse=True)[1]]


def test_it_equals_the_concept_erasure_package(treebank):
    train, test = treebank(), treebank(40, 1)
    erase = eraser_of(train.vectors(2), one_hot(train.rows["upos"].to_pylist()))
    np.testing.assert_allclose(train.vectors(2, transform="erase:UPOS"), erase(train.vectors(2)), atol=1e-4)
    np.testing.assert_allclose(test.vectors(2, transform="erase:upos", fit_on=train), erase(test.vectors(2)), atol=1e-4)


def test_a_quantity_with_gaps_and_a_records_column(treebank):
    store, vectors = treebank(), treebank().vectors(1)
    sizes = np.where(np.arange(len(store)) % 5, np.asarray(store.rows["index"], float), np.nan)
    erase = eraser_of(vectors[known := np.isfinite(sizes)], sizes[known])
    np.testing.assert_allclose(
        store.with_labels(size=sizes / 1e6).vectors(1, transform="erase:size"), erase(vectors), atol=1e-4
    )
    erase = eraser_of(vectors, one_hot(store.records["transitive"].take(store.rows["record"]).to_pylist()))
    np.testing.assert_allclose(store.vectors(1, transform="erase:transitive"), erase(vectors), atol=1e-4)


def test_a_linear_probe_then_does_no_better_than_the_majority(treebank):
    options = {"target": "upos", "layers": 1, "exclude": ["DET", "ADJ"]}  # those are as common as nouns
    before, after = (layertap.probe(treebank(600), transform=one, **options) for one in (None, "erase:upos"))
    assert before.layers[0].accuracy > 0.8
    assert after.layers[0].accuracy <= after.majority + 0.01
    assert abs(after.layers[0].mi) < 0.02


@pytest.mark.parametrize(
    ("column", "names"), [("nothing", "no column named"), ("segment", "nothing to erase"), ("record", "more values")]
)
def test_what_cannot_be_erased(treebank, column, names):
    with pytest.raises(layertap.InputError, match=names):
        treebank().vectors(1, transform=f"erase:{column}")


def test_a_matrix(treebank, tmp_path):
    store, matrix = treebank(), np.random.default_rng(0).normal(size=(32, 32))
    expected = store.vectors(2) @ matrix
    np.testing.assert_allclose(store.vectors(2, transform=torch.tensor(matrix)), expected, atol=1e-4)
    np.testing.assert_allclose(store.features(2, transform=matrix).X, expected, atol=1e-4)
    np.testing.assert_allclose(
        np.load(layertap.convert(store, tmp_path / "a.npz", to="npz", transform=matrix))["layer_2"], expected, atol=1e-4
    )
    stats, geometry = (study(store, layers=2, transform=matrix) for study in (layertap.stats, layertap.geometry))
    (name,) = json.loads(to_json(geometry))["transformed"]
    assert pickle.loads(pickle.dumps(stats)).transform == name
    assert stats.layers[0].anisotropy == pytest.approx(geometry.transformed[name][0].anisotropy, abs=1e-5)
    assert abs(layertap.probe(store, target="upos", layers=2, transform=0 * matrix).layers[0].mi_test) < 0.05
    with pytest.raises(layertap.InputError, match=r"U @ U\.T"):
        store.vectors(2, transform=matrix[:, :3])


@pytest.mark.parametrize("backend", ["native", "onnx", "torch"])
@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_a_neuron_that_is_off_equals_one_with_no_way_out(tiny, tmp_path, family, backend):
    import transformers

    model = transformers.AutoModel.from_pretrained(tiny(family))
    out = model.layers[0].mlp.down_proj if family == "llama" else model.encoder.layer[0].output.dense
    out.weight.data[:, [3, 17]] = 0
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tiny(family)).save_pretrained(tmp_path)
    options, text = {"backend": backend, "sites": "layer,neurons"}, ["the cat ran to the mouse"]
    found = layertap.Encoder(tiny(family), ablate="neuron-zero:1.17,neuron-zero:1.3", **options).encode(text)
    expected, whole = (layertap.Encoder(one, **options).encode(text).vectors(2) for one in (tmp_path, tiny(family)))
    assert np.linalg.norm(found.vectors(2) - expected) < 0.1 * np.linalg.norm(whole - expected)
    assert np.flatnonzero(~found.at("neurons").vectors(1).any(axis=0)).tolist() == [3, 17]
    with pytest.raises(layertap.InputError, match=r"no neuron 1\.999"):
        layertap.Encoder(tiny(family), ablate="neuron-zero:1.999")
