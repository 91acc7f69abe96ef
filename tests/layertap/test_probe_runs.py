"""Regression, several targets and seeds, a corpus's own splits, and searches that are interrupted."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

import layertap
from layertap.analysis.probing import search
from reference import random_lines

SPLITS = ["TRAIN"] * 300 + ["Validation"] * 60 + ["test"] * 60


@pytest.fixture
def sentences(bert, write, tmp_path):
    """Of a TSV, in which every value is text."""
    texts = [f"{line} {number}" for number, line in enumerate(random_lines(len(SPLITS)))]
    lines = [f"{text}\t{len(text) / 7:.2f}\t{len(text) % 3}\t{one}" for text, one in zip(texts, SPLITS, strict=True)]
    file = write("a.tsv", "\n".join(["text\tscore\tgrade\tpart", *lines]))
    return layertap.extract(file, tmp_path / "a.store", model=bert, unit="sentence", quiet=True)


@pytest.fixture
def splits(treebank):
    return {"train": treebank(), "dev": treebank(30, 1), "test": treebank(40, 2), "quiet": True}


def test_ridge_equals_scikit_learns(sentences, tmp_path):
    said = tmp_path / "said.csv"
    result = layertap.probe(sentences, target="score", split_by="part", layers=2, predictions=said, quiet=True)
    X, y = sentences.vectors(2).astype(float), np.array(sentences.records["score"].to_pylist(), float)
    X, (layer,) = (X - X[:300].mean(axis=0)) / X[:300].std(axis=0), result.layers
    models = {times: Ridge(layer.alpha * times).fit(X[:300], y[:300]) for times in (0.1, 1, 10)}
    losses = {times: np.square(one.predict(X[300:360]) - y[300:360]).mean() for times, one in models.items()}
    predicted = models[1].predict(X[360:])
    np.testing.assert_allclose(pd.read_csv(said).predicted, predicted, atol=1e-3)
    assert layer.dev_loss == pytest.approx(min(losses.values()), rel=1e-3)
    assert layer.r2 == pytest.approx(r2_score(y[360:], predicted), abs=1e-3)
    assert layer.spearman == pytest.approx(stats.spearmanr(y[360:], predicted).statistic, abs=1e-2)
    assert layer.r2_interval[0] < layer.r2 < layer.r2_interval[1]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["score"], "ridge regression, for score from sentence features"),
        (["grade"], "for grade (3 classes) from sentence features"),
        (["grade", "--task", "regress"], "ridge regression, for grade"),
        (["score", "--task", "classify"], "classes)"),
    ],
)
def test_the_task_follows_the_numbers_unless_it_is_given(cli, sentences, flags, said):
    assert said in cli("probe", sentences.path, "--layers", 1, "--target", *flags).out


def test_a_regression_has_the_controls(sentences):
    options = {"target": "score", "layers": 1, "conditional": True, "quiet": True}
    (layer,) = layertap.probe(sentences, control=["identity", f"store:{sentences.path}"], **options).layers
    identity, itself = layer.controls
    assert (itself.r2, itself.gain) == pytest.approx((layer.r2, 0), abs=1e-6)
    assert identity.gain == pytest.approx(layer.r2 - identity.r2)
    assert math.isfinite(layer.beyond_layer_0)


def test_split_by_equals_three_views(sentences):
    options = {"target": "grade", "layers": 1, "quiet": True}
    views = dict(
        zip(("train", "dev", "test"), (sentences.select(part=one) for one in dict.fromkeys(SPLITS)), strict=True)
    )
    result = layertap.probe(sentences, split_by="part", **options)
    assert (result.examples.train, result.examples.dev, result.examples.test) == (300, 60, 60)
    assert result.layers == layertap.probe(**views, **options).layers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_by": "grade"}, "grade holds '.', and --split-by needs train, dev or test"),
        ({"target": "part", "task": "regress"}, "part"),
        ({"mdl": True}, "regressed by ridge, which has no --mdl"),
        ({"target": np.zeros(420)}, "with_labels"),
        ({"seeds": 0}, "--seeds"),
        ({"name": "nobody=x"}, "with a key from: probe, score"),
    ],
)
def test_refusals(sentences, options, message):
    with pytest.raises(layertap.InputError, match=message):
        layertap.probe(sentences, **{"target": "score", "layers": 1, "quiet": True} | options)


def test_several_targets_and_seeds_equal_single_runs(splits, tmp_path):
    options = splits | {"layers": "1,2", "control": "identity"}
    result = layertap.probe(target=["upos", "deprel"], seed=4, seeds=2, table=tmp_path / "t.csv", **options)
    singles = [layertap.probe(target=one, seed=seed, **options) for one in ("upos", "deprel") for seed in (4, 5)]
    assert list(result.probes) == singles
    values = [one.layers[1].h_t_given_r for one in singles[2:]]
    key = "deprel", "probe", 2, "h_t_given_r"
    (spread,) = (one for one in result.summary if (one.target, one.series, one.layer, one.measure) == key)
    assert (spread.mean, spread.std) == pytest.approx((np.mean(values), np.std(values, ddof=1)))
    table = pd.read_csv(tmp_path / "t.csv")
    pd.testing.assert_frame_equal(table, result.to_pandas(), check_dtype=False)
    chosen = table.query("target == 'deprel' and series == 'probe' and layer == 2 and measure == 'h_t_given_r'")
    assert chosen.value.tolist() == pytest.approx(values)


def test_the_figure_names_its_series_and_axes(cli, splits, tmp_path):
    train, figure = splits["train"].path, tmp_path / "a.svg"
    flags = ["--target", "upos", "--target", "deprel", "--seeds", 2, "--control", f"store:{train}", "--plot", figure]
    result = cli("probe", train, "--layers", "0,1", *flags, "--name", "store=random weights", "--name", "upos=POS")
    assert " \u00b1 " in result.out
    wanted = "random weights", "POS: Accuracy", "deprel: H(T|R) in bits", "seeds"
    assert [text for text in wanted if text not in figure.read_text()] == []


def test_the_test_split_has_its_own_entropy(splits):
    result = layertap.probe(target="upos", layers=1, **splits)
    counts = splits["test"].rows.to_pandas().upos.value_counts()
    assert result.h_t_test == pytest.approx(stats.entropy(counts, base=2))
    assert result.layers[0].mi_test == pytest.approx(result.h_t_test - result.layers[0].h_t_given_r)


def test_a_search_goes_on_after_an_interruption(splits, monkeypatch, tmp_path):
    options = splits | {"target": "upos", "layers": 1, "probe": "mlp", "trials": 3}
    load_or_run = search.Journal.load_or_run
    ran = []

    def noted(self, number, run):
        def interrupted():
            ran.append(number)
            if len(ran) == 3:
                raise KeyboardInterrupt
            return run()

        return load_or_run(self, number, interrupted)

    monkeypatch.setattr(search, "cache_root", lambda: tmp_path)
    whole = layertap.probe(**options)
    monkeypatch.setattr(search.Journal, "load_or_run", noted)
    with pytest.raises(KeyboardInterrupt):
        layertap.probe(**options)
    assert layertap.probe(**options) == whole
    assert (sorted(ran), list((tmp_path / "trials").iterdir())) == ([0, 1, 2, 2], [])


def test_commas_between_thousands_are_not_taken_for_decimals(sentences):
    options = {"target": "count", "layers": 1, "task": "regress", "quiet": True}
    with pytest.raises(layertap.InputError, match=r"'1,234'.*without thousands separators"):
        layertap.probe(sentences.with_labels(count=["1,234", "987", "12,000"] * 140), **options)
    commas, points = (sentences.with_labels(count=[f"0{mark}875", *[f"1{mark}234", "987"] * 209, "3"]) for mark in ",.")
    assert layertap.probe(commas, **options).layers == layertap.probe(points, **options).layers


def test_two_targets_of_one_name_are_not_averaged(splits, tmp_path):
    layertap.probe(target=["upos", "deprel"], name=["upos=x", "deprel=x"], layers=1, plot=tmp_path / "a.svg", **splits)
    assert (tmp_path / "a.svg").read_text().count("x: Accuracy") == 2
