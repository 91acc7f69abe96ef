"""Probes on little data: folds, intervals, and telling measurements from classes."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

import layertap
from layertap.analysis.probing.scores import NOT_NEGATIVE, ZERO_TO_ONE, bootstrap_interval, entropy
from layertap.analysis.probing.task import are_measurements
from reference import random_lines


@pytest.fixture(scope="module")
def few(bert):
    """60 sentences, of which the first ten come again at the end."""
    texts = [f"{line} {'cat' if number % 3 else 'fish'}" for number, line in enumerate(random_lines(50, longest=6))]
    rows = [{"text": text, "label": text.endswith("cat"), "size": len(text) / 7} for text in texts + texts[:10]]
    return layertap.Encoder(bert, unit="sentence", pool="last").encode(rows)


def test_a_small_store_is_cross_validated(few, tmp_path):
    result = layertap.probe(few, target="label", layers=0, predictions=tmp_path / "a.csv", control="identity")
    said = pd.read_csv(tmp_path / "a.csv")
    assert (result.folds, result.examples.test, sorted(said.record)) == (5, 60, list(range(60)))
    assert result.layers[0].accuracy == (said.label == said.predicted).mean() > 0.95
    assert result.layers[0].h_t_given_r == pytest.approx(said.bits.mean())
    assert said.groupby("text").fold.nunique().max() == 1
    assert ("H(T|word)" in result.sheet().facts, result.sheet().charts[0].levels) == (False, {})
    assert np.ptp(said.drop_duplicates("text").groupby("fold").label.sum()) <= 1


def test_labels_that_are_noise_stay_at_chance(few):
    noise = np.random.default_rng(0).integers(2, size=50)
    (layer,) = layertap.probe(few.with_labels(noise=[*noise, *noise[:10]]), target="noise", layers=2).layers
    assert layer.accuracy_interval[0] < 0.5
    assert layer.mi < 0.05


def test_the_number_of_folds_can_be_given(treebank, cli):
    arguments = "probe", treebank().path, "--target", "upos", "--layers", 1, "--json", "--folds"
    three, one = (json.loads(cli(*arguments, folds).out) for folds in (3, 1))
    assert (three["folds"], three["examples"]["test"]) == (3, len(treebank()))
    assert (one["folds"], sum(one["examples"].values())) == (1, len(treebank()))
    assert "too many" in cli(*arguments, 1000).err
    with pytest.raises(layertap.InputError, match="--folds tests on each part"):
        layertap.probe(train=treebank(), test=treebank(40, 2), target="upos", folds=5)


def test_a_large_store_keeps_its_single_split(treebank):
    assert layertap.probe(treebank(800), target="upos", layers=1).folds == 1


def test_regression_is_scored_over_all_folds(few, tmp_path):
    result = layertap.probe(few, target="size", layers=2, predictions=tmp_path / "a.csv")
    said = pd.read_csv(tmp_path / "a.csv")
    assert (len(said), result.layers[0].r2) == (60, pytest.approx(r2_score(said.label, said.predicted)))


def test_ridge_on_fewer_examples_than_dimensions(few, tmp_path):
    store = few.with_labels(part=["train"] * 20 + ["dev"] * 10 + ["test"] * 20 + [None] * 10)
    result = layertap.probe(store, target="size", split_by="part", layers=2, predictions=tmp_path / "a.csv")
    X, y = few.vectors(2).astype(float), few.records["size"].to_numpy()
    X = (X - X[:20].mean(axis=0)) / X[:20].std(axis=0)
    expected = Ridge(result.layers[0].alpha).fit(X[:20], y[:20]).predict(X[30:50])
    np.testing.assert_allclose(pd.read_csv(tmp_path / "a.csv").predicted, expected, atol=1e-3)


def test_trees_and_positions_are_cross_validated_too(treebank):
    trees, places = (
        layertap.probe(treebank(40), probe="structural", layers=1, rank=4),
        layertap.position(treebank(40), layers=0),
    )
    assert (trees.folds, trees.sentences.test, places.folds, places.examples.test) == (5, 40, 5, len(treebank(40)))


def test_no_interval_has_zero_width():
    wilsons = pytest.approx((0.954, 1), abs=1e-3)
    assert bootstrap_interval(np.ones(80), np.arange(80), 0, ZERO_TO_ONE) == wilsons
    assert bootstrap_interval(np.zeros(8), np.arange(8), 0, NOT_NEGATIVE) == pytest.approx((0, 0.324), abs=1e-3)
    assert bootstrap_interval(np.arange(50) % 2, np.zeros(50, int), 0, ZERO_TO_ONE) == (0, 1)


def test_mutual_information_is_that_of_the_test_split(treebank):
    test = treebank(40, 2).select(upos=["NOUN", "VERB"])
    result = layertap.probe(train=treebank(), test=test, target="upos", layers=1)
    (layer,), own = result.layers, entropy(np.asarray(test.rows["upos"]) == "NOUN")
    assert layer.mi == pytest.approx(own - layer.h_t_given_r)
    assert layer.mi_pooled == pytest.approx(result.h_t - layer.h_t_given_r)
    assert layer.mi_interval[0] < layer.mi <= 1 < layer.mi_pooled


TIMES, CODES = list(range(200, 900, 7)), list(range(77))


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("meanItemRT", TIMES, True),
        ("gaze", TIMES, True),
        ("rt_item", TIMES, True),
        ("valence", ["2.5", "4.75", "3.20"], True),
        ("p_class", ["0.1234", "0.87"], True),
        ("meaning", ["1.1", "1.10", "2.1"], False),
        ("gaze", [*map(str, TIMES), "NA"], True),
        ("sentence_length", CODES, True),
        ("stars", [1, 2, 3, 4, 5], False),
        ("label", CODES, False),
        ("speakerID", TIMES, False),
        ("region", [f"{one:04}" for one in TIMES], False),
        ("named", CODES, False),
        ("thing", CODES, None),
        ("label", TIMES, None),
    ],
)
def test_many_whole_numbers_are_measurements_unless_they_are_codes(name, values, expected):
    if expected is None:
        with pytest.raises(layertap.InputError, match="--task regress or --task classify"):
            are_measurements([pa.array(values)], name, [])
    else:
        assert are_measurements([pa.array(values)], name, ["named_name"]) is expected


def test_a_name_that_the_input_shares_with_layertap_must_be_told_apart(bert):
    rows = [{"text": text, "position": ["for", "against"][at % 2]} for at, text in enumerate(random_lines(30))]
    store = layertap.Encoder(bert, layers=0).encode(rows)
    with pytest.raises(layertap.InputError, match=r"--target input_position .* --target layertap\.position"):
        store.features(0, target="position")
    assert list(store.features(0, target="input_position").classes) == ["against", "for"]
    assert len(store.features(0, target="layertap.position").classes) == layertap.position(store).positions
