import json
import math
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import layertap
from layertap.analysis.probing import inputs
from layertap.analysis.probing.classify import LabelledInputs, ProbeTrainer
from layertap.analysis.probing.linear import Spectrum
from layertap.analysis.probing.networks import torch_gradient
from layertap.analysis.probing.scores import bootstrap_interval
from layertap.studies.probe.structural import Trees
from layertap_kernels.featurize import FeatureRecipe
from layertap_kernels.softmax import softmax_gradient
from reference import random_lines, random_treebank, save_tiny_bert


@pytest.fixture
def splits(treebank):
    return {"train": treebank(), "dev": treebank(30, 1), "test": treebank(40, 2)}


@pytest.fixture
def probe(splits):
    return lambda **options: layertap.probe(**splits | {"target": "upos", "layers": 1, "quiet": True} | options)


@pytest.fixture(scope="module")
def other_bert(tmp_path_factory):
    return save_tiny_bert(tmp_path_factory.mktemp("other"), seed=1, hidden_size=16, num_hidden_layers=2)


def test_entropies_and_predictions_equal_counts(probe, splits, tmp_path):
    result = probe(exclude="PUNCT", layers="0,2", predictions=tmp_path / "said.parquet")
    rows = pd.concat(store.rows.to_pandas() for store in splits.values()).query("upos != 'PUNCT'")
    assert result.h_t == pytest.approx(stats.entropy(rows.upos.value_counts(), base=2))
    by_word = [len(own) * stats.entropy(own.upos.value_counts(), base=2) for _, own in rows.groupby("text")]
    assert result.h_t_given_word == pytest.approx(sum(by_word) / len(rows))

    test = splits["test"].rows.to_pandas().query("upos != 'PUNCT'")
    for layer, (number, said) in zip(
        result.layers, pd.read_parquet(tmp_path / "said.parquet").groupby("layer"), strict=True
    ):
        assert layer.layer == number
        assert said[["record", "index", "label"]].values.tolist() == test[["record", "index", "upos"]].values.tolist()
        assert layer.accuracy == pytest.approx((said.label == said.predicted).mean())
        assert layer.h_t_given_r == pytest.approx(said.bits.mean())
        assert layer.mi == pytest.approx(result.h_t_test - layer.h_t_given_r)
        assert layer.mi_interval[0] < layer.mi < layer.mi_interval[1]


@pytest.mark.parametrize("target", ["upos", "deprel", "xpos", "transitive"])
def test_the_linear_probe_is_as_good_as_a_tuned_logistic_regression(probe, splits, target):
    (X, y), (X_dev, y_dev) = (
        splits[name].features(3, target, transform="zscore", fit_on=splits["train"]) for name in ("train", "dev")
    )
    models = (LogisticRegression(C=C, max_iter=1000).fit(X, y) for C in np.logspace(-4, 2, 7))
    best = min(log_loss(y_dev, model.predict_proba(X_dev)) for model in models) / math.log(2)
    assert probe(target=target, layers=3).layers[0].dev_loss < best + 0.003


def in_memory(X):
    recipe = FeatureRecipe(np.zeros_like(X[:1]), np.ones_like(X[:1]))
    return inputs.VectorInputs((inputs.MemoryReader(X, recipe),), np.arange(len(X))[:, None])


@pytest.mark.parametrize("weakest", [0.1, 0.001])
def test_a_label_is_found_where_the_features_barely_vary(weakest):
    rng = np.random.default_rng(0)
    causes = rng.normal(size=(7000, 60))
    y = (3 * causes[:, -4:] + rng.gumbel(size=(7000, 4))).argmax(axis=1)
    X = causes * np.geomspace(1, weakest, 60) @ np.linalg.qr(rng.normal(size=(60, 60)))[0]
    X = ((X - X[:5000].mean(axis=0)) / X[:5000].std(axis=0)).astype(np.float32)
    train, dev = LabelledInputs(in_memory(X[:5000]), y[:5000]), LabelledInputs(in_memory(X[5000:]), y[5000:])
    trainer = ProbeTrainer(class_count=4, seed=0, device="cpu", tick=lambda done: None)
    optimum = LogisticRegression(C=1e6).fit(causes[:5000], y[:5000]).predict_proba(causes[5000:])
    found = trainer.run_trial(train, dev, dev)
    assert found.converged
    assert found.curve[-1] < log_loss(y[5000:], optimum) / math.log(2) + 0.002


@pytest.mark.parametrize("rows", [12, 400])
def test_the_spectrum_solves_with_the_covariance(rows):
    """With few rows, the weaker half of their axes count as one level."""
    rng = np.random.default_rng(0)
    X, slopes = rng.standard_normal((rows, 30), np.float32), rng.standard_normal((1, 30), np.float32)
    variances, axes = np.linalg.eigh(X.T @ X / rows)
    covariance = axes * np.maximum(variances, variances[-rows // 2 :][0]) @ axes.T
    solved = Spectrum.of(in_memory(X), rng).solve(slopes, np.float32([2]), np.float32([0.5]))
    np.testing.assert_allclose(solved[0], np.linalg.solve(2 * covariance + 0.5 * np.eye(30), slopes[0]), atol=1e-4)


def test_saving_up_small_errors_changes_the_gradient_little():
    rng = np.random.default_rng(0)
    weights, values = rng.standard_normal((40, 11), np.float32), 1 + rng.standard_normal((5000, 10), np.float32)
    given = weights / 5, values, rng.integers(40, size=5000)
    rough, exact = softmax_gradient(*given)[0], softmax_gradient(*given, grain=0)[0]
    assert 0 < np.linalg.norm(rough - exact) < 0.01 * np.linalg.norm(exact)


def test_torch_gives_the_same_gradient():
    rng = np.random.default_rng(0)
    given = *(rng.standard_normal(shape, np.float32) for shape in [(3, 11), (64, 10)]), rng.integers(3, size=64)
    for ours, theirs in zip(softmax_gradient(*given, grain=0), torch_gradient("cpu", *given), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("target", ["upos", "deprel"])
def test_layers_in_memory_give_as_good_a_probe_as_the_store(probe, monkeypatch, target):
    held = probe(target=target).layers[0]
    monkeypatch.setattr(inputs, "_MAX_CACHED_BYTES", 0)
    assert probe(target=target).layers[0].dev_loss == pytest.approx(held.dev_loss, abs=0.005)


@pytest.mark.parametrize("options", [{}, {"probe": "mlp", "trials": 3, "target": "xpos"}])
def test_a_seed_decides_everything_and_threads_nothing(probe, options):
    once = probe(threads=1, **options)
    assert once == probe(threads=3, **options)
    assert once.layers != probe(seed=1, **options).layers


def test_a_search_keeps_the_best_by_dev_loss(probe):
    one, four = (probe(probe="mlp", trials=trials, control="identity", layers=0) for trials in (1, 4))
    assert four.layers[0].dev_loss < one.layers[0].dev_loss
    (identity,) = four.layers[0].controls
    assert identity.h_t_given_r == pytest.approx(four.h_t_given_word, abs=0.06)


def test_noise_carries_no_information(probe):
    for options in ({}, {"probe": "mlp", "trials": 1}):
        assert abs(probe(target="xpos", **options).layers[0].mi) < 0.03


def test_no_test_row_changes_the_probe(probe, splits, tmp_path):
    """So nothing is scaled by the test split."""
    for name, test in {"all": splits["test"], "few": splits["test"].select(upos="DET")}.items():
        probe(test=test, layers="1-2", combine="sum", transform="zscore", predictions=tmp_path / f"{name}.jsonl")
    whole, few = (pd.read_json(tmp_path / f"{name}.jsonl", lines=True) for name in ("all", "few"))
    np.testing.assert_allclose(few.bits, whole.query("label == 'DET'").bits, atol=1e-5)
    assert set(few.layer) == {"sum(1-2)"}


def test_one_store_is_split_by_record(treebank, tmp_path):
    store = treebank()
    result = layertap.probe(store, target="upos", layers=0, folds=1, predictions=tmp_path / "said.arrow")
    tested, lengths = (
        Counter(pd.read_feather(tmp_path / "said.arrow").record),
        Counter(store.rows["record"].to_pylist()),
    )
    assert len({store.records["text"][record] for record in tested}) == round(len(store.records["text"].unique()) / 10)
    assert all(count == lengths[record] for record, count in tested.items())
    assert sum(vars(result.examples).values()) == len(store)


def test_sentence_stores_probe_record_labels(treebank):
    result = layertap.probe(treebank(400, unit="sentence"), target="transitive", layers=0, control="identity")
    assert (result.examples.test, result.classes) == (400, 2)
    assert result.layers[0].accuracy > 0.9 > result.majority


def test_a_label_that_training_lacks_has_a_finite_cost(probe, splits, tmp_path, caplog):
    train = splits["train"].select(upos=["DET", "NOUN", "VERB", "PUNCT"])
    result = probe(train=train, predictions=tmp_path / "said.csv")
    unseen = pd.read_csv(tmp_path / "said.csv").query("label == 'ADJ'")
    assert len(unseen) == result.unseen > 0
    np.testing.assert_allclose(unseen.bits, math.log2(len(train) + 5))
    assert "training lacks, such as: ADJ" in caplog.text


def test_controls(probe, splits, treebank, other_bert, write):
    words = ["the", "well", "fed", "mouse", "cat", "otters", "fish", "rose", "ran", "eat"]  # and not the full stop
    lines = [f"{word} {' '.join(map(str, row))} " for word, row in zip(words, np.eye(10), strict=True)]
    vectors = write("one-hot.vec", "\n".join(["11 10", "the end " + "1 " * 10, *lines]))
    others = {name: treebank(*key, model=other_bert) for name, key in zip(splits, [(), (30, 1), (40, 2)], strict=True)}
    paths = "store:" + ",".join(str(store.path) for store in others.values())
    result = probe(control=["identity", f"vectors:{vectors}", paths, f"{paths}@0", "task"], layers="0-1")

    layer = result.layers[1]
    identity, static, same_layer, pinned, task = layer.controls
    assert identity.h_t_given_r == pytest.approx(result.h_t_given_word, abs=0.05)
    assert static.h_t_given_r == pytest.approx(result.h_t_given_word, abs=0.05)
    assert [pinned.h_t_given_r, same_layer.h_t_given_r] == [
        one.h_t_given_r for one in probe(**others, layers="0-1").layers
    ]
    assert task.selectivity == layer.accuracy - task.accuracy
    assert result.layers[0].controls[-1].accuracy > 0.95  # layer 0 knows the word, and so its random label
    for control in layer.controls:
        assert control.gain == control.h_t_given_r - layer.h_t_given_r
        assert control.gain_interval[0] < control.gain < control.gain_interval[1]


def test_only_rows_valid_in_every_store_are_probed(treebank):
    cut = treebank(long="truncate", max_length=6)
    result = layertap.probe(treebank(), target="upos", layers=0, control=f"store:{cut.path}")
    assert result.examples.test == cut.valid.sum() < len(cut)


def test_conditional_probing_gives_the_probe_both_layers(probe):
    zero, two = probe(layers="0,2", conditional=True).layers
    assert zero.conditional is None
    assert two.conditional.h_t_given_baseline == zero.h_t_given_r
    assert two.conditional.h_t_given_both == pytest.approx(
        probe(layers="0,2", combine="concat").layers[0].h_t_given_r, abs=1e-3
    )


def test_noise_does_not_compress_and_tags_do(probe):
    noise, tags = probe(target="xpos", mdl=True), probe(mdl=True, layers=0).layers[0].mdl
    assert noise.layers[0].mdl.bits == pytest.approx(noise.examples.train, rel=0.05)
    assert tags.compression == pytest.approx(noise.examples.train * math.log2(5) / tags.bits)
    assert tags.compression > 3


def test_intervals_resample_whole_records():
    values = np.random.default_rng(0).standard_normal(400)
    low, high = bootstrap_interval(np.repeat(values, 25), np.repeat(np.arange(400), 25), seed=0)
    assert (high - low) / 2 == pytest.approx(1.96 * values.std() / 20, rel=0.1)


def test_edge_probing_with_one_list_of_pairs_for_every_split(probe, splits):
    pairs = [
        {
            "split": name,
            "record": row["record"],
            "first": row["index"],
            "second": row["head"] - 1,
            "role": row["deprel"],
        }
        for name, store in splits.items()
        for row in store.rows.to_pylist()
        if row["head"]
    ]
    arcs = probe(target="deprel").layers
    assert probe(target="role", pairs=pairs).layers == arcs
    assert (
        probe(target="role", pairs=[pd.DataFrame(pairs).query(f"split == '{name}'") for name in splits]).layers == arcs
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_structural_probe_beats_a_chain(probe, device):
    result = probe(probe="structural", target=None, layers=0, rank=16, device=device)
    assert vars(result.sentences) == {"train": 150, "dev": 30, "test": 40}
    assert result.layers[0].uuas > result.chain_uuas + 0.1
    assert result.layers[0].spearman > 0.7


def test_tree_scores_equal_scipy():
    trees = Trees(np.array([0, 6]), np.array([2, 2, 3, -1, 3, 3]), np.array([True] * 5 + [False]))
    assert [np.sum(one) for one in trees.score([trees.distances(0)])] == pytest.approx([4, 4, 6, 1])
    (chain,) = trees.chain_distances()
    rho = np.mean([stats.spearmanr(*rows).statistic for rows in zip(chain, trees.distances(0), strict=True)])
    assert [np.sum(one) for one in trees.score([chain])] == pytest.approx([3, 4, 6, rho])


def test_stores_that_do_not_match_are_refused(probe, treebank, other_bert, bert, tmp_path, write):
    unlabelled = layertap.extract(["the cat"], tmp_path / "plain", model=bert, backend="onnx")
    respelt = write("b.conllu", random_treebank(150).replace("cat", "bat"))
    respelt = layertap.extract(respelt, tmp_path / "respelt", model=bert, backend="onnx")
    alone = {"dev": None, "test": None}
    for options, names in [
        ({"dev": treebank(30, 1, other_bert)}, r"differ in model \(.*\), and in width \(32 and 16\)"),
        ({"dev": treebank(30, 1, pool="first")}, r"--pool \(mean and first\)"),
        ({"dev": treebank(30, 1, layers=2)}, "has no layer 1"),
        ({"dev": treebank(30, 1, no_vectors=True)}, "--no-vectors"),
        ({"test": unlabelled}, 'plain has no column named "upos"'),
        ({"control": f"store:{treebank().path}"}, "other rows .* store:TRAIN,DEV,TEST"),
        ({"control": f"store:{treebank(30, 1).path}", **alone}, r"other rows than .*: \d+ against 1,\d+"),
        ({"control": f"store:{respelt.path}", **alone}, 'is "bat" against "cat"'),
        ({"control": f"store:{treebank(model=other_bert).path}", "layers": 3, **alone}, "@LAYER"),
        ({"train": treebank(unit="token"), "target": "deprel", **alone}, "layertap extract .* --unit word"),
    ]:
        with pytest.raises(layertap.InputError, match=names):
            probe(**options)


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("", "--target"),
        ("--target upos --trials 3", "--probe mlp"),
        ("--target upos --probe structural", "does not use --target"),
        ("--target upos --control glove", "vectors:FILE"),
        ("--target upos --control vectors:absent.vec", "absent.vec"),
        ("--target upos --control vectors:bad.vec", "bad.vec, line 2"),
        ("--target upos --where upos=DET", "nothing to learn"),
        ("--target upos --where record=0", "too few to split"),
        ("--target upos --plot a.gif", ".png"),
        ("--target upos -o taken.json", "--overwrite"),
        ("--target upos --seed -1", "--seed"),
        ("--target upos --device cuda:99", "GPU"),
    ],
)
def test_a_mistake_is_one_line(cli, treebank, write, monkeypatch, arguments, names):
    write("bad.vec", "cat 1 2\nthe 1 2 3\n")
    monkeypatch.chdir(write("taken.json", "mine").parent)
    result = cli("probe", treebank().path, *arguments.split())
    assert (result.code, result.out) == (2, "")
    assert names in result.err.splitlines()[-1]


def test_a_table_json_and_a_plot(cli, treebank, tmp_path):
    command = (
        "probe",
        treebank().path,
        "--target",
        "transitive",
        "--control",
        "task",
        "--mdl",
        "--conditional",
        "--layers",
        "0-1",
    )
    shown = cli(*command, "-o", tmp_path / "new/a.json", "--plot", tmp_path / "a.svg")
    result = json.loads(cli(*command, "--json", "--quiet").out)
    assert result == json.loads((tmp_path / "new/a.json").read_text())
    assert f"{result['layers'][1]['conditional']['gain']:z.4f} [" in shown.out
    assert "Training 5 linear probes" in shown.err
    assert "Probe for transitive" in (tmp_path / "a.svg").read_text()
    assert "UUAS" in cli("probe", treebank().path, "--probe", "structural", "--layers", 0).out


def test_a_spreadsheet_runs_none_of_the_predictions(bert, tmp_path):
    corpus = [{"words": ["=1+1", "-", str(number)], "tag": ["@a", "b", None]} for number in range(10)]
    store = layertap.extract(corpus, tmp_path / "store", model=bert, backend="onnx")
    layertap.probe(store, target="tag", layers=0, folds=1, predictions=tmp_path / "said.csv")
    assert pd.read_csv(tmp_path / "said.csv")[["text", "label"]].values.tolist() == [["'=1+1", "'@a"], ["-", "b"]]


def test_a_failure_stops_every_other_trial(probe, monkeypatch):
    def fail(*arguments):
        raise layertap.LayertapError("the first failure")

    monkeypatch.setattr("layertap.analysis.probing.networks.MlpProbe.step", fail)
    with pytest.raises(layertap.LayertapError, match="the first failure"):
        probe(probe="mlp", trials=8, layers="all", threads=2)


def test_the_identity_control_reads_both_texts_of_a_pair(bert, tmp_path):
    lines = enumerate(random_lines(200))
    corpus = [{"text": line, "b": "jjj" if n % 2 else "qqq", "label": n % 2} for n, line in lines]
    store = layertap.extract(corpus, tmp_path, model=bert, backend="onnx", unit="sentence", pair_column="b")
    assert layertap.probe(store, target="label", layers=0, control="identity").layers[0].controls[0].accuracy == 1


def test_no_pair_has_a_record_in_another_split(bert, caplog):
    pairs = [
        {"record": a, "first": 0, "second_record": b, "second": 0, "odd": a % 2} for a in range(50) for b in range(50)
    ]
    store = layertap.Encoder(bert).encode([f"{number} cat" for number in range(50)])
    assert layertap.probe(store, target="odd", pairs=pairs, layers=0).examples.test == 5 * 10**2
    assert "2000 pairs whose records fall in two splits" in caplog.text
    result = layertap.probe(store, target="odd", pairs=pairs, layers=0, folds=1)
    assert vars(result.examples) == {"train": 40**2, "dev": 5**2, "test": 5**2}
    assert "850 pairs whose records fall in two splits" in caplog.text

    named = [pair | {"split": ["train", "dev", "test", "train"][n % 4]} for n, pair in enumerate(pairs[:200])]
    result = layertap.probe(store, target="odd", pairs=named, layers=0)
    assert vars(result.examples) == {"train": 100, "dev": 50, "test": 50}
    assert "4 of 4 test records also occur in train" in caplog.text


def test_the_targets_and_the_labels_to_exclude_may_be_iterators(probe):
    result = probe(target=iter(["upos"]), exclude=iter(["PUNCT"]), layers=0)
    assert (result.exclude, result.classes) == (("PUNCT",), 4)
