import json
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist, jensenshannon
from sklearn.metrics import adjusted_rand_score, silhouette_score

import layertap
from layertap.studies.senses.clusters import cluster, silhouette
from layertap.studies.senses.maps import plane_of
from layertap_kernels.cosines import unit_rows
from reference import random_lines, save_tiny_bert

MICE = (Path(__file__).parents[2] / "examples/mouse.txt").read_text().splitlines()


def blobs(count):
    chance = np.random.default_rng(count)
    labels = chance.integers(count, size=120)
    return unit_rows((chance.normal(size=(count, 200))[labels] + chance.normal(size=(120, 200))).astype("f")), labels


@pytest.fixture(scope="module")
def dated(bert, tmp_path_factory):
    """The mouse is the first word in 999, and comes late in 2000. Both happen in 1500."""
    rows = []
    for number, line in enumerate(random_lines(60, seed=0)):
        year, others = ("999", "1500", "2000")[number % 3], line.replace("mouse", "cat").split()[:3]
        late = year == "2000" or (year == "1500" and number % 2)
        rows.append({"text": " ".join(["yes"] * 6 * late + ["Mouse", *others]), "year": year, "late": bool(late)})
    return layertap.extract(rows, tmp_path_factory.mktemp("dated") / "a", model=bert, part_rows=90, quiet=True)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_planted_clusters_are_counted_and_found(count):
    units, labels = blobs(count)
    found = cluster(units, None, seed=0)
    assert len(found.centres) == count
    assert adjusted_rand_score(found.assign(units)[0], labels) == 1


def test_the_silhouette_equals_scikit_learns():
    units, labels = blobs(3)
    other = np.where(np.arange(120) % 4, labels, 0)
    other[0] = 3
    assert silhouette(units, other) == pytest.approx(silhouette_score(units, other, metric="cosine"), abs=1e-5)


def test_the_map_is_the_principal_plane():
    units = blobs(3)[0]
    axes = np.linalg.svd(units - units.mean(axis=0))[2][:2]
    np.testing.assert_allclose(abs(axes @ plane_of(units)), np.eye(2), atol=1e-3)


@pytest.mark.parametrize("rows", [1, 30])
def test_identical_occurrences_have_one_sense(bert, rows):
    result = layertap.senses(layertap.Encoder(bert).encode(["the mouse"] * rows), word="mouse", layers=2, quiet=True)
    assert [sense.count for sense in result.layers[0].senses] == [rows]


def test_a_pretrained_model_tells_the_animal_from_the_gadget(pretrained):
    store = layertap.Encoder(pretrained("sentence-transformers/all-MiniLM-L6-v2"), layers=3, backend="onnx").encode(
        MICE
    )
    result = layertap.senses(store, word="mouse", quiet=True)
    assert adjusted_rand_score(np.array(result.assigned), np.arange(40) // 20) > 0.6
    for sense in result.layers[0].senses:
        assert all(one.before + one.text + one.after == MICE[one.record] for one in sense.typical)


def test_change_between_groups(dated):
    result = layertap.senses(dated, word="mouse", layers=0, by="year", target="late", quiet=True)
    (layer,) = result.layers
    assert [(group.name, sorted(group.shares)) for group in layer.groups] == [
        ("999", [0, 1]),
        ("1500", [0.5, 0.5]),
        ("2000", [0, 1]),
    ]
    assert layer.adjusted_rand == 1
    assert {tuple(sense.labels.items()) for sense in layer.senses} == {(("true", 30),), (("false", 30),)}
    (layer,) = layertap.senses(dated, word="mouse", layers=3, by="year", clusters=3, quiet=True).layers
    shares = {group.name: group.shares for group in layer.groups}
    assert len(layer.changes) == 3
    for change in layer.changes:
        first, second = (dated.select(text="Mouse", year=year).vectors(3) for year in (change.first, change.second))
        assert change.distance == pytest.approx(cdist(first, second, "cosine").mean(), abs=1e-5)
        assert change.jsd == pytest.approx(jensenshannon(shares[change.first], shares[change.second], 2) ** 2)


def test_disambiguation_chooses_among_a_words_own_senses(treebank, cli):
    train, test = treebank(8, 3), treebank(40, 1)

    def table(store):
        vectors = (store.vectors(2) + store.vectors(3))[store.valid]
        rows = store.rows.filter(store.valid)
        return vectors, np.char.lower(rows["text"].to_pylist()), np.array(rows["deprel"].to_pylist())

    vectors, words, senses = table(train)
    right, unseen = [], 0
    for vector, word, sense in zip(*table(test), strict=True):
        known = sorted(set(senses[words == word]))
        centroids = [vectors[(words == word) & (senses == own)].mean(axis=0) for own in known]
        right.append(bool(known) and known[cdist([vector], centroids, "cosine").argmin()] == sense)
        unseen += sense not in known
    command = "senses", train.path, "--target", "deprel", "--test", test.path, "--layers", "2-3", "--combine", "sum"
    result = json.loads(cli(*command, "--json").out)
    assert (result["accuracy"], result["unseen"], result["tested"]) == (np.mean(right), unseen, len(right))
    assert 0 < unseen < len(right)
    assert f"{np.mean(right):.4f}" in cli(*command).out


def test_a_sentence_finds_its_nearest_occurrences(dated, bert, tmp_path):
    options = {"word": "mouse", "layers": 3, "transform": "zscore", "sentence": "yes the mouse ran", "quiet": True}
    asked = layertap.Encoder(bert).encode(options["sentence"]).vectors(3, transform="zscore", fit_on=dated)[2]
    cosines = 1 - cdist([asked], dated.select(text="Mouse").vectors(3, transform="zscore"), "cosine")[0]
    nearest = layertap.senses(dated, **options).layers[0].nearest
    np.testing.assert_allclose([one.cosine for one in nearest], np.sort(cosines)[:-4:-1], atol=1e-3)
    np.testing.assert_allclose([one.cosine for one in nearest], cosines[[one.record for one in nearest]], atol=1e-3)
    with pytest.raises(layertap.InputError, match="not the model that made"):
        layertap.senses(dated, **options, model=save_tiny_bert(tmp_path, seed=1))


def test_corpus_text_cannot_drive_the_terminal_or_the_plot(bert, cli, tmp_path):
    rows = [{"text": "the mouse \x1b[2J ran", "kind": "$\\bad{$"}, {"text": "mouse", "kind": "\x07<b>"}]
    store = layertap.extract(rows, tmp_path / "a", model=bert, quiet=True)
    result = cli("senses", store.path, "--word", "mouse", "--by", "kind", "--plot", tmp_path / "a.svg")
    assert "the [mouse]  [2J ran" in result.out
    assert "\x07" not in result.out + (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Name a word"),
        (["--word", "mousse"], "Did you mean Mouse"),
        (["--word", "mouse", "--test", "."], "--target"),
        (["--word", "mouse", "--by", "decade"], "Choose a --by from"),
        (["--word", "mouse", "--by", "segment"], "1 value of segment"),
        (["--word", "mouse", "--sentence", "a cat"], "does not hold"),
        (["--word", "mouse", "--match", "lemma"], "no lemma column"),
    ],
)
def test_a_mistake_names_its_remedy(dated, cli, flags, message):
    result = cli("senses", dated.path, *flags)
    assert result.code == 2
    assert message in result.err


def test_testing_on_the_training_rows_warns(dated, caplog):
    layertap.senses(dated, target="late", test=dated, layers=1, quiet=True)
    assert "so the figures are too good" in caplog.text


@pytest.mark.parametrize(("count", "outliers"), [(3, 0), (5, 1), (15, 3)])
def test_few_occurrences_have_few_outliers(bert, count, outliers):
    store = layertap.Encoder(bert, layers=1).encode([f"{'yes ' * number}mouse" for number in range(count)])
    assert len(layertap.senses(store, word="mouse", quiet=True).layers[0].outliers) == outliers
