import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from scipy.spatial.distance import cdist, jensenshannon
from sklearn.metrics import adjusted_rand_score, silhouette_score
from sklearn.utils.extmath import randomized_svd

import layertap
from layertap.analysis.clusters import by_kmeans, by_linkage, silhouette
from layertap.studies.senses.induction import agreement, principal_plane
from layertap.studies.senses.substitutes import Substitutes
from layertap.views.contexts import Context
from layertap_engine.models.loading.load import load_model
from layertap_kernels.cosines import unit_rows
from reference import random_lines, save_tiny_bert

MICE = (Path(__file__).parents[2] / "examples/mouse.txt").read_text().splitlines()


def blobs(count):
    rng = np.random.default_rng(count)
    labels = rng.integers(count, size=120)
    return unit_rows((rng.normal(size=(count, 200))[labels] + rng.normal(size=(120, 200))).astype("f")), labels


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
    for found in (by_kmeans(units, None, seed=0), by_linkage(units, None), by_linkage(units, count)):
        assert len(found.centres) == count
        assert adjusted_rand_score(found.labels, labels) == 1
        assert (found.cosines(units).argmax(axis=1) == found.labels).all()


def test_linkage_finds_a_rare_sense_beside_strays_and_a_rogue_dimension():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], [285, 15])
    vectors = rng.normal(size=(2, 200))[labels] + rng.normal(size=(300, 200))
    vectors[:2] = rng.normal(size=(2, 200))
    vectors[:, 0] = rng.choice([-30, 30], 300)
    units = unit_rows(vectors)
    assert adjusted_rand_score(by_linkage(units, None).labels[2:], labels[2:]) == 1
    assert adjusted_rand_score(by_kmeans(units, None, 0).labels, labels) < 0.5


def test_b_cubed_is_the_mean_over_occurrences():
    clusters, truth = np.random.default_rng(0).integers(3, size=(2, 50))
    together, alike = clusters[:, None] == clusters, truth[:, None] == truth
    precision, recall = (((together & alike).sum(axis=1) / one.sum(axis=1)).mean() for one in (together, alike))
    found = agreement(np.append(clusters, 0), np.append(truth, -1))
    assert found == pytest.approx((adjusted_rand_score(clusters, truth), 2 / (1 / precision + 1 / recall)))


@pytest.mark.parametrize("word", ["mouse", "otters"])
def test_substitutes_are_the_logits_of_transformers(tmp_path, word):
    """A word of two tokens has only its masked run."""
    model = load_model(folder := save_tiny_bert(tmp_path, head=True))
    found = Substitutes.of(model, model.head, [Context(0, 0, "the cat ", word, " ran")], 1)
    module, tokenizer = (
        one.from_pretrained(folder) for one in (transformers.BertForMaskedLM, transformers.AutoTokenizer)
    )
    texts = ["the cat [MASK] ran", f"the cat {'mouse' if word == 'mouse' else '[MASK]'} ran"]
    logits = module(**tokenizer(texts, return_tensors="pt")).logits[:, 3] - module.cls.predictions.decoder.bias
    logits = logits.sum(dim=0).detach().numpy()
    floor = np.sort(logits)[-100:][0]
    expected = np.minimum(logits[logits >= floor] - floor, 2)
    np.testing.assert_allclose(found.weights[0], expected / np.linalg.norm(expected), atol=3e-3)


def test_substitutes_part_and_name_the_senses(pretrained, cli, tmp_path):
    rows = [{"text": line, "sense": number // 20} for number, line in enumerate(MICE)]
    options = {"model": pretrained("distilbert/distilbert-base-uncased"), "words": "mouse", "layers": "3,6"}
    store = layertap.extract(rows, tmp_path / "a", **options, quiet=True)
    result = layertap.senses(store, word="mouse", target="sense", quiet=True)
    assert [one.method for one in result.layers] == ["linkage", "substitutes"]
    assert result.layers[1].adjusted_rand > 0.8
    assert (result.one_cluster.adjusted_rand, result.one_cluster.b_cubed) == pytest.approx((0, 2 / 3))
    names = {max(sense.labels, key=sense.labels.get): set(sense.substitutes) for sense in result.layers[1].senses}
    assert names["0"] & {"rat", "rats", "squirrel", "rabbit"}
    assert names["1"] & {"keyboard", "button", "pointer", "computer"}
    assert ", like " in cli("senses", store.path, "--word", "mouse", "--layers", 3).out


def test_without_its_model_a_store_is_clustered_by_linkage(tmp_path, caplog):
    model = save_tiny_bert(tmp_path / "model", head=True)
    store = layertap.extract(random_lines(30), tmp_path / "a", model=model, layers=-1, quiet=True)
    before, moved = layertap.senses(store, word="mouse", quiet=True), model.rename(tmp_path / "moved")
    assert layertap.senses(store, word="mouse", model=moved, quiet=True) == before
    methods = [one.layers[0].method for one in (before, layertap.senses(store, word="mouse", quiet=True))]
    assert (methods, "give its folder with --model" in caplog.text) == (["substitutes", "linkage"], True)


def test_the_silhouette_equals_scikit_learns():
    units, labels = blobs(3)
    other = np.where(np.arange(120) % 4, labels, 0)
    other[0] = 3
    assert silhouette(units, other) == pytest.approx(silhouette_score(units, other, metric="cosine"), abs=1e-5)


@pytest.mark.parametrize("shape", [(300, 40), (40, 300), (40, 40), (5, 30), (30, 5)])
def test_the_map_equals_scikit_learns_with_its_signs(shape):
    units = unit_rows(np.random.default_rng(0).normal(size=shape).astype("f"))
    # With so many samples, its sketch spans the whole matrix, and the result is exact.
    directions = randomized_svd(units - units.mean(axis=0), 2, n_oversamples=min(shape), random_state=0)[2]
    np.testing.assert_allclose(principal_plane(units), directions.T, atol=1e-3)


def test_the_map_is_the_principal_plane():
    units = blobs(3)[0]
    axes = np.linalg.svd(units - units.mean(axis=0))[2][:2]
    np.testing.assert_allclose(abs(axes @ principal_plane(units)), np.eye(2), atol=1e-3)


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
        (["--word", "mouse", "--method", "substitutes"], "need a masked model with its head"),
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
