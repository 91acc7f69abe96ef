"""Encoding models: ridge for many targets, covariates, and folds of whole groups or of stretches."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.stats import pearsonr
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut, PredefinedSplit, cross_val_predict
from sklearn.preprocessing import StandardScaler

import layertap
from layertap.analysis.probing.ridge import INNER_FOLDS, PENALTIES_PER_EXAMPLE
from reference import random_lines

NOISE = np.array([0.01, 0.5, 2, 8])


def labelled(bert, records):
    """The voxels are linear in layer 2, each with its own amount of noise, and `rt` also grows with the length."""
    store = layertap.Encoder(bert, dtype="float32").encode(records)
    rng, x = np.random.default_rng(0), StandardScaler().fit_transform(store.vectors(2).astype(float))
    signal = x @ rng.normal(size=(x.shape[1], len(NOISE)))
    voxels = 1000 + signal / signal.std(axis=0) + NOISE * rng.normal(size=signal.shape)
    length = np.array([len(text) for text in store.rows["text"].to_pylist()])
    columns = {f"voxel_{number}": values for number, values in enumerate(voxels.T)}
    return store.with_labels(bold=voxels, rt=voxels[:, 1] + 3 * length, **columns)


@pytest.fixture(scope="module")
def stories(bert):
    """Six stories of 25 sentences."""
    lines = list(dict.fromkeys(random_lines(250)))[:150]
    return labelled(bert, [{"text": text, "story": f"s{number // 25}"} for number, text in enumerate(lines)])


@pytest.fixture(scope="module")
def two_long(bert):
    """Two stories, each of which is one record."""
    return labelled(bert, [{"text": " ".join(random_lines(40, seed=seed)), "story": seed} for seed in (1, 2)])


def story_of(store):
    return store.records["story"].to_numpy()[store.rows["record"].to_numpy()]


def predictions(store, tmp_path, **flags):
    flags = {"target": "rt", "layers": 2, "overwrite": True} | flags
    return layertap.probe(store, predictions=tmp_path / "a.parquet", **flags), pd.read_parquet(tmp_path / "a.parquet")


def test_each_target_gets_the_penalty_and_the_scores_that_scikit_learn_finds(stories):
    result = layertap.probe(stories, target="bold", layers=2, folds=6, group_by="story")
    x, y, groups = stories.vectors(2).astype(float), np.array(stories.rows["bold"].to_pylist()), story_of(stories)
    predicted, alphas, correlations = np.empty_like(y), [], []
    for train, test in LeaveOneGroupOut().split(x, groups=groups):
        scaled, turns = StandardScaler().fit(x[train]).transform(x), np.unique(groups[train], return_inverse=True)[1]
        grid, errors = PENALTIES_PER_EXAMPLE * len(train), []
        for alpha in grid:
            guess = cross_val_predict(Ridge(alpha), scaled[train], y[train], cv=PredefinedSplit(turns % INNER_FOLDS))
            errors.append(np.square(guess - y[train]).sum(axis=0))
        alphas.append(grid[np.argmin(errors, axis=0)])
        predicted[test] = Ridge(alphas[-1]).fit(scaled[train], y[train]).predict(scaled[test])
        correlations.append(pearsonr(y[test], predicted[test]).statistic)
    (layer,) = result.layers
    assert result.targets == ("bold[0]", "bold[1]", "bold[2]", "bold[3]")
    np.testing.assert_allclose(layer.by_target.r2, r2_score(y, predicted, multioutput="raw_values"), atol=1e-4)
    np.testing.assert_allclose(layer.by_target.r, np.mean(correlations, axis=0), atol=1e-4)
    np.testing.assert_allclose(layer.by_target.alpha[1:], np.quantile(alphas, 0.5, axis=0, method="lower")[1:])
    assert list(layer.by_target.alpha) == sorted(set(layer.by_target.alpha))
    assert (layer.r2, layer.r) == pytest.approx((r2_score(y, predicted), np.mean(correlations)), abs=1e-4)
    assert layer.r2_interval[0] < layer.r2 < layer.r2_interval[1]


def test_a_pattern_a_list_and_single_targets_agree(stories, monkeypatch):
    monkeypatch.setattr("layertap.analysis.probing.ridge._TARGETS_AT_ONCE", 3)
    listed, matched = (layertap.probe(stories, target=target, layers=2) for target in ("bold", "VOXEL_*"))
    singly = layertap.probe(stories, target=list(matched.targets), layers=2)
    assert matched.targets == ("voxel_0", "voxel_1", "voxel_2", "voxel_3")
    assert listed.layers[0].by_target == matched.layers[0].by_target
    assert [run.layers[0].r2 for run in singly.regressions] == pytest.approx(listed.layers[0].by_target.r2, abs=1e-4)


def test_many_targets_take_no_more_reading_than_one(stories, monkeypatch):
    from layertap.features.gather import Gatherer

    rows, read = [], Gatherer.__call__
    monkeypatch.setattr(Gatherer, "__call__", lambda self, some: rows.append(len(some)) or read(self, some))
    layertap.probe(stories, target="voxel_1", layers=2)
    of_one = sum(rows)
    layertap.probe(stories, target="bold", layers=2)
    assert sum(rows) == 2 * of_one > 0


def test_a_target_that_is_noise_is_not_correlated_against_its_predictions(stories):
    """Over all folds together it would be, since each story has a mean of its own."""
    rng = np.random.default_rng(1)
    noise = (
        rng.normal(size=(len(stories), 50))
        + rng.normal(size=(6, 50))[np.unique(story_of(stories), return_inverse=True)[1]]
    )
    (layer,) = layertap.probe(stories.with_labels(y=noise), target="y", layers=2, folds=6, group_by="story").layers
    assert abs(layer.r) < 0.02
    assert layer.r2 < 0


def test_constant_targets_and_missing_values_are_left_out(stories, caplog):
    voxels = np.array(stories.rows["bold"].to_pylist())
    voxels[:, 0], voxels[:7, 2] = 0.1, np.nan
    result = layertap.probe(stories.with_labels(y=voxels), target="y", layers=2)
    scores = result.layers[0].by_target
    assert (result.examples.test, scores.r2[0], scores.r[0]) == (len(stories) - 7, None, None)
    assert result.layers[0].r2 == pytest.approx(np.mean(scores.r2[1:]))
    assert "leaving out 7 examples that lack a number" in caplog.text


@pytest.mark.parametrize("share", [0.1, 0.7])
def test_na_in_a_single_measurement_is_left_out(stories, share, caplog):
    rt = np.where(np.random.default_rng(0).random(len(stories)) < share, np.nan, stories.rows["rt"])
    store = stories.with_labels(y=rt, spelt=[str(one).replace("nan", "NA") for one in rt])
    expected, result = (layertap.probe(store, target=target, layers=2) for target in ("y", "spelt"))
    assert (result.examples, result.layers) == (expected.examples, expected.layers)
    assert "with no number for spelt" in caplog.text


def test_na_among_classes_is_a_class(stories):
    kinds = np.array(["1", "2", "NA"])[np.arange(len(stories)) % 3]
    assert layertap.probe(stories.with_labels(kind=kinds), target="kind", layers=2, folds=1).classes == 3


def test_a_target_with_no_numbers_costs_no_examples(stories, caplog):
    result = layertap.probe(stories.with_labels(voxel_4=[None] * len(stories)), target="voxel_*", layers=2)
    (expected,) = layertap.probe(stories, target="voxel_*", layers=2).layers
    assert (result.examples.test, result.layers[0].by_target.r2[4]) == (len(stories), None)
    assert (result.layers[0].r2, result.layers[0].r) == pytest.approx((expected.r2, expected.r), abs=1e-5)
    assert "1 target will have no scores" in caplog.text


@pytest.mark.parametrize("spell", [str, lambda row: str(row.tolist()), lambda row: json.dumps(row.tolist())])
def test_lists_that_a_csv_file_has_as_text_are_many_targets(stories, spell):
    voxels = np.array(stories.rows["bold"].to_pylist()).round(3)
    voxels[:3, 1] = np.nan
    store = stories.with_labels(y=voxels, spelt=["NA", None, *map(spell, voxels[2:])])
    expected, result = (layertap.probe(store, target=target, layers=2) for target in ("y", "spelt"))
    assert result.layers[0].by_target == expected.layers[0].by_target


def test_covariates_are_not_penalised_and_form_the_baseline(stories, tmp_path):
    flags = {"folds": 6, "group_by": "story", "covariates": "length,frequency", "spillover": 1}
    result, said = predictions(stories, tmp_path, **flags)
    rows = stories.rows.select(["record", "index", "text", "rt"]).to_pandas()
    rows["story"] = story_of(stories)
    own = pd.DataFrame(
        {"length": rows.text.str.len(), "frequency": np.log(rows.groupby("text").text.transform("size"))}
    )
    kept = (rows["index"] > 0).to_numpy()
    z, y, groups = np.hstack([own, own.shift()])[kept], rows.rt[kept].to_numpy(), rows.story[kept].to_numpy()
    baseline = r2_score(y, cross_val_predict(LinearRegression(), z, y, groups=groups, cv=LeaveOneGroupOut()))
    (layer,) = result.layers
    assert result.baseline.r2 == pytest.approx(baseline, abs=1e-4)
    assert layer.beyond_covariates == pytest.approx(layer.r2 - baseline, abs=1e-4)
    assert 0 < layer.beyond_covariates_interval[0] < layer.beyond_covariates

    # Covariates that are a million times larger than the features are as good as free of the penalty.
    x, is_tested = stories.vectors(2).astype(float)[kept], groups == "s0"
    design = np.hstack([1e6 * z, StandardScaler().fit(x[~is_tested]).transform(x)])
    turns = PredefinedSplit(np.unique(groups[~is_tested], return_inverse=True)[1] % INNER_FOLDS)
    grid = {"alpha": PENALTIES_PER_EXAMPLE * np.count_nonzero(~is_tested)}
    ridge = GridSearchCV(
        Ridge(solver="svd"), grid, cv=turns, scoring=lambda fit, x, y: -np.square(fit.predict(x) - y).sum()
    )
    expected = ridge.fit(design[~is_tested], y[~is_tested]).predict(design[is_tested])
    np.testing.assert_allclose(said[said.record < 25].predicted, expected, atol=2e-3)


def test_a_layer_adds_nothing_to_a_covariate_that_explains_it_all(stories):
    kinds = np.array(["a", "b", "c"])[np.arange(len(stories)) % 3]
    y = 5 * (kinds == "b") + np.random.default_rng(0).normal(size=len(stories))
    result = layertap.probe(stories.with_labels(y=y, kind=kinds), target="y", covariates="kind", layers=2)
    assert result.baseline.r2 > 0.8
    assert result.layers[0].beyond_covariates == pytest.approx(0, abs=0.005)


@pytest.mark.parametrize("kind", [int, str])
def test_a_covariate_that_is_constant_in_training_changes_no_prediction(two_long, tmp_path, kind):
    store = two_long.with_labels(session=[kind(story) if kind is int else f"s{story}" for story in story_of(two_long)])
    store = store.with_labels(y=np.array(store.rows["rt"]) + np.linspace(0, 9, len(store)))
    (plain, expected), (result, said) = (
        predictions(store, tmp_path, target="y", group_by="story", covariates=names)
        for names in ("length", "length,session")
    )
    assert result.baseline.r2 == pytest.approx(plain.baseline.r2, abs=1e-4)
    np.testing.assert_allclose(said.predicted, expected.predicted, atol=2e-3)


def test_a_label_that_training_lacks_is_predicted_as_the_average_label(stories):
    groups = story_of(stories)
    y = np.unique(groups, return_inverse=True)[1] + np.random.default_rng(0).normal(size=len(groups))
    flags = {"target": "y", "layers": 2, "folds": 6, "group_by": "story", "covariates": "story"}
    means = [y[groups != group].mean() for group in groups]
    assert layertap.probe(stories.with_labels(y=y), **flags).baseline.r2 == pytest.approx(r2_score(y, means), abs=0.01)


@pytest.mark.parametrize(("target", "folds", "count"), [("rt", 3, 3), ("rt", None, 5), ("text", 2, 2)])
def test_whole_groups_are_held_out(stories, tmp_path, target, folds, count):
    result, said = predictions(stories, tmp_path, target=target, folds=folds, group_by="story")
    assert (result.folds, len(said), result.held_out) == (count, len(stories), "groups of story")
    assert said.groupby(said.record // 25).fold.nunique().max() == 1


@pytest.mark.parametrize("flags", [{}, {"folds": 5, "group_by": "story"}, {"target": "text"}], ids=str)
def test_too_few_groups_are_cut_into_contiguous_stretches(two_long, tmp_path, flags, caplog):
    result, said = predictions(two_long, tmp_path, **flags)
    assert (result.folds, result.held_out, len(said)) == (5, "contiguous stretches", len(two_long))
    assert said.sort_values(["record", "index"]).fold.is_monotonic_increasing
    assert np.ptp(said.fold.value_counts()) <= 1
    assert "also occur" not in caplog.text


@pytest.mark.parametrize("target", ["rt", "text"])
def test_two_stories_can_test_each_other(two_long, tmp_path, target):
    result, said = predictions(two_long, tmp_path, target=target, group_by="story")
    assert (result.folds, said.groupby("record").fold.nunique().max()) == (2, 1)
    one_way = layertap.probe(train=two_long.select(story=1), test=two_long.select(story=2), target=target, layers=2)
    assert one_way.examples.test == len(two_long.select(story=2))


def test_a_repeated_text_lies_in_one_stretch(bert, tmp_path):
    _, said = predictions(labelled(bert, [" ".join(random_lines(40))] * 2), tmp_path)
    assert (said.fold.nunique(), said.groupby("index").fold.nunique().max()) == (5, 1)


def test_a_label_of_whole_stories_is_never_learnt_from_their_own_stretches(two_long):
    with pytest.raises(layertap.InputError, match="too few to split"):
        layertap.probe(two_long, target="story", layers=2)


def test_lists_from_a_file_through_the_command_line(bert, cli, write, tmp_path):
    corpus = write("a.txt", "\n".join(random_lines(80)))
    store = layertap.extract(corpus, tmp_path / "store", model=bert, unit="sentence", layers="1,2")
    voxels = np.float32(store.vectors(2)[:, :3])
    pq.write_table(pa.table({"record": range(80), "bold": list(voxels)}), tmp_path / "bold.parquet")
    assert cli("label", store.path, tmp_path / "bold.parquet").code == 0
    flags = "--target", "bold", "--folds", 4, "--covariates", "length", "--control", "task"
    saved = "--table", tmp_path / "a.csv", "-o", tmp_path / "a.json", "--plot", tmp_path / "a.png"
    assert "3, each with its own penalty" in cli("probe", store.path, *flags, *saved).out
    layer, table = json.loads((tmp_path / "a.json").read_text())["layers"][1], pd.read_csv(tmp_path / "a.csv")
    assert layer["r2"] > 0.99
    own = table[(table.layer == 2) & (table.measure == "r") & (table.target != "bold")]
    assert list(own.value) == pytest.approx(layer["by_target"]["r"])
    assert cli("report", "-o", tmp_path / "a.html", "--results", tmp_path / "a.json").code == 0


def test_a_thousand_targets_from_a_csv_file_or_an_array(bert, write, tmp_path):
    corpus = write("a.txt", "\n".join(random_lines(60)))
    path = layertap.extract(corpus, tmp_path / "store", model=bert, unit="sentence", layers=2).path
    voxels = np.random.default_rng(0).normal(size=(60, 1000))
    voxels[3, 5] = np.nan
    pd.DataFrame(voxels).add_prefix("voxel_").to_csv(tmp_path / "a.csv", index_label="record", na_rep="NA")
    np.save(tmp_path / "a.npy", voxels)
    with pytest.raises(layertap.InputError, match="is a NumPy file"):
        layertap.label(path, tmp_path / "a.npy")
    layertap.label(path, {"row": range(60), "bold": voxels}, on="row")
    layertap.label(path, tmp_path / "a.csv")
    listed, matched = (layertap.probe(path, target=target) for target in ("bold", "voxel_*"))
    assert (len(matched.targets), matched.examples.test) == (1000, 59)
    assert matched.layers[0].by_target.r2 == pytest.approx(listed.layers[0].by_target.r2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"target": "nothing_*"}, 'No column of .* matches "nothing_\\*"'),
        ({"target": "te?t"}, "text holds .* which is not plainly a number"),
        ({"target": "ragged"}, "lists of 1 and of 2 values"),
        ({"target": "shortened"}, "not a whole, flat list of numbers"),
        ({"target": "sparse"}, r"have every target, and sparse\[1\] has 10"),
        ({"target": "bold", "control": "identity"}, "take no --task classify"),
        ({"target": "bold", "predictions": "a.csv"}, "--predictions holds those of one target"),
        ({"target": "voxel_*", "covariates": "voxel_1"}, "both a target and a covariate"),
        ({"target": "text", "covariates": "length"}, "--covariates are for a regression"),
        ({"covariates": "size"}, "Choose a --covariates from: length, frequency"),
        ({"spillover": 1}, "Name them with --covariates"),
        ({"group_by": "gappy"}, "Leave them out with --where gappy"),
    ],
)
def test_what_cannot_be_fitted_is_refused(stories, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numbers = np.arange(len(stories))
    store = stories.with_labels(
        ragged=[[0.5] * (1 + number % 2) for number in numbers],
        shortened=[str(np.full(2000, 0.5))] * len(numbers),
        sparse=np.column_stack([numbers, np.where(numbers < 10, 1, np.nan)]),
        gappy=np.where(numbers < 10, np.nan, numbers // 100),
    )
    with pytest.raises(layertap.InputError, match=message):
        layertap.probe(store, **{"target": "rt", "layers": 2} | flags)
