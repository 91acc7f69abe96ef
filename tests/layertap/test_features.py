import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from torch.utils.data import DataLoader

import layertap
from layertap.features import gather, sampler
from reference import TEXTS, TREEBANK


def arcs_of(store):
    """The slow way: (dependent's row, head's row), in a store that has every word."""
    rows = store.rows.to_pylist()
    return np.array([(n, n - row["index"] + row["head"] - 1) for n, row in enumerate(rows) if row["head"]]).T


@pytest.mark.parametrize("options", [{}, {"format": "parquet"}, {"dtype": "float32"}])
def test_words_and_arcs_equal_the_vectors(treebank, options):
    store = treebank(**options)
    vectors, (dependents, heads) = store.vectors(2), arcs_of(store)
    X, y = store.features(2, target="upos")
    np.testing.assert_array_equal(X, vectors)
    assert y.tolist() == store.rows["upos"].to_pylist()
    assert LogisticRegression(max_iter=500).fit(X, y).score(X, y) > 0.9

    arcs = store.features(2, target="deprel")
    np.testing.assert_array_equal(arcs.X, np.hstack([vectors[dependents], vectors[heads]]))
    np.testing.assert_array_equal(arcs.row_numbers, dependents)
    assert arcs.classes.tolist() == ["amod", "det", "nsubj", "obj", "punct"]
    assert arcs[1].tolist() == store.rows["deprel"].take(dependents).to_pylist()


def test_layers_combine_in_the_order_given_and_then_join(treebank):
    store, other = treebank(), treebank(30, 1)
    three, one = (store.vectors(layer, transform="zscore", fit_on=other) for layer in (3, 1))
    dependents, heads = arcs_of(store)

    def features(layers, **options):
        return store.features(layers, transform="zscore", fit_on=other, **options).X

    np.testing.assert_allclose(features([-1, 1]), np.hstack([three, one]), atol=1e-5)
    np.testing.assert_allclose(features("3,1", combine="mean"), (three + one) / 2, atol=1e-5)
    mixed = 2 * three - one
    for join, expected in {
        "difference": mixed[dependents] - mixed[heads],
        "product": mixed[dependents] * mixed[heads],
    }.items():
        np.testing.assert_allclose(features([3, 1], weights=[2, -1], kind="arc", join=join), expected, atol=1e-4)


def test_arcs_survive_special_rows_views_and_filters(treebank, caplog):
    plain = treebank().features(1, "deprel")
    np.testing.assert_allclose(treebank(special="keep").features(1, "deprel").X, plain.X, atol=1e-2)

    nouns = treebank().select(upos="NOUN").features(1, "deprel")
    np.testing.assert_array_equal(nouns.X, plain.X[np.isin(plain.y, ["nsubj", "obj"])])
    assert (nouns.missing_heads, nouns.row_numbers.tolist()) == (0, list(range(len(nouns.y))))

    for special in ("drop", "keep"):
        filtered = treebank(where=("upos=NOUN", "upos=ADJ"), special=special).features(1, "deprel")
        np.testing.assert_allclose(filtered.X, plain.X[plain.y == "amod"], atol=1e-2)
        assert filtered.missing_heads == len(nouns.y)
    assert f"{len(nouns.y)} arcs whose head" in caplog.text


def test_rows_without_tokens_or_labels_are_left_out(bert, write, tmp_path):
    store = layertap.extract(write("a.conllu", TREEBANK), tmp_path / "store", model=bert, backend="onnx")
    assert store.features(0, "upos", exclude=["NOUN", "VERB"]).y.tolist() == ["AUX", "PART", "PUNCT", "DET"]
    assert store.features(0, "xpos").y.tolist() == ["NNS"]
    assert store.features(0, "sent_id").y.tolist() == ["one"] * 5 + ["two"] * 3
    assert store.features(0, "head", exclude=0).y.tolist() == [4, 4, 4, 4, 3, 4]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", "Record,first,second,second_record,same\n3,0,2,,yes\n0,1,1,140,no\n"),
        ("p.txt", "record\tfirst\tsecond\tsecond_record\tsame\n3\t0\t2\t3\tyes\n\n0\t1\t1\t140\tno\n"),
        ("p.jsonl", '{"record": 3, "first": 0, "second": 2, "same": "yes"}\n'
         '{"record": 0, "first": 1, "second": 1, "second_record": 140, "same": "no"}'),
    ],
)  # fmt: skip
def test_pairs(treebank, write, name, text):
    store = treebank()
    X, y = store.features(2, "same", pairs=write(name, text))
    rows = [store.select(record=record, index=index).vectors(2) for record, index in [(3, 0), (3, 2), (0, 1), (140, 1)]]
    np.testing.assert_array_equal(X, np.reshape(rows, (2, -1)))
    assert y.tolist() == ["yes", "no"]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("record,first,second\n0,0,1\n0,0,99\n", "line 3 names index 99 of record 0"),
        ("record,first,second\n9999,0,1\n", "line 2 names index 0 of record 9999"),
        ("record,first,second\n0,-1,1\n", "line 2 has '-1' for \"first\""),
        ("record,a,b\n0,0,1\n", 'line 2 has no "first"'),
        ("0,0,1\n", 'no column named "record"'),
        ("record,first,second\n", "lists no pair"),
    ],
)
def test_bad_pairs(treebank, write, text, names):
    with pytest.raises(layertap.InputError, match=names):
        treebank().features(0, pairs=write("p.csv", text))


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"target": "pos"}, "upos, xpos"),
        ({"kind": "pair"}, "--pairs"),
        ({"weights": [1, 2]}, "1 layers"),
        ({"exclude": "X"}, "--target"),
        ({"join": "sum"}, "difference"),
    ],
)
def test_mistakes(treebank, options, names):
    with pytest.raises(layertap.InputError, match=names):
        treebank().features(0, **options)


@pytest.mark.parametrize("transform", [None, "abtt:1"])
@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_features_do_not_depend_on_blocks_or_threads(treebank, monkeypatch, format, transform):
    features = treebank(format=format).features([3, 1], "deprel", transform=transform)
    whole, rows = features.X, features._examples.rows
    order = np.random.default_rng(0).permutation(len(rows))
    monkeypatch.setattr(gather, "_READ_VALUES", 5000)
    np.testing.assert_allclose(features._gather(rows[order], threads=3), whole[order], atol=1e-5)


@pytest.mark.parametrize("window", [1 << 14, 1 << 26])
def test_shuffled_batches_hold_every_example_once(treebank, monkeypatch, window):
    monkeypatch.setattr(sampler, "WINDOW_BYTES", window)
    features = treebank(dtype="float32").features(3, "deprel")

    def epoch(seed):
        batches = list(features.batches(50, seed=seed))
        assert {len(y) for _, y in batches[:-1]} == {50}
        return [(row.tobytes(), label) for X, y in batches for row, label in zip(X, y, strict=True)]

    assert epoch(None) == [(row.tobytes(), label) for row, label in zip(*features, strict=True)]
    assert epoch(1) == epoch(1) != epoch(2)
    assert sorted(epoch(1)) == sorted(epoch(None))


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_dataset_is_safe_with_workers(treebank, start):
    features = treebank().features(1, "deprel", transform="zscore")
    classes = ["unused", *features.classes[::-1]]
    dataset = features.dataset(classes)
    np.testing.assert_array_equal(dataset[-1][0], features.X[-1])  # a file is open when the workers start
    X, y = zip(*DataLoader(dataset, 64, num_workers=2, multiprocessing_context=start), strict=True)
    np.testing.assert_array_equal(np.concatenate(X), features.X)
    assert [classes[number] for number in np.concatenate(y)] == features.y.tolist()
    with pytest.raises(layertap.InputError, match="'amod' is not in"):
        features.dataset(["det"])


def test_the_vectorizer_serves_scikit_learn_and_senteval(bert):
    vectorizer = layertap.Vectorizer(bert, layers=[1, 2], combine="sum", precision="exact")
    store = layertap.Encoder(bert, unit="sentence", precision="exact").encode(TEXTS)
    np.testing.assert_allclose(vectorizer.fit_transform(TEXTS), store.vectors(1) + store.vectors(2), atol=1e-5)
    np.testing.assert_allclose(vectorizer.set_params(layers=3).transform(TEXTS), store.vectors(3), atol=1e-5)

    pipeline = make_pipeline(clone(vectorizer), LogisticRegression(C=1e4)).fit(TEXTS, [0, 1, 0, 1, 1])
    assert pickle.loads(pickle.dumps(pipeline)).predict(TEXTS).tolist() == [0, 1, 0, 1, 1]

    batch = vectorizer.batcher({}, [["The", b"mouse", "ran", "."], []])
    np.testing.assert_allclose(batch, [store.vectors(3)[0], np.zeros(32)], atol=1e-5)
