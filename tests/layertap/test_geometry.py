import json

import numpy as np
import pytest
from scipy.stats import spearmanr

import layertap
from layertap.studies.geometry import measure
from layertap.studies.geometry.wordsim import Ratings
from reference import WORDS, save_tiny_bert


def units(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def cosines(vectors):
    return (units(vectors) @ units(vectors).T)[np.triu_indices(len(vectors), 1)]


def top_share(vectors):
    squares = np.linalg.svd(vectors, compute_uv=False) ** 2
    return squares[0] / squares.sum()


def cka(x, y):
    x, y = x - x.mean(axis=0), y - y.mean(axis=0)
    return np.linalg.norm(x.T @ y) ** 2 / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y)


def valid_rows(store, layer, transform=None):
    rows = store.rows.filter(store.valid)
    vectors = store.vectors(layer, transform=transform)[store.valid].astype(float)
    return vectors, np.char.lower(rows["text"].to_pylist()), np.asarray(rows["record"])


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return save_tiny_bert(tmp_path_factory.mktemp("other"), seed=1)


@pytest.mark.parametrize("transform", [None, "zscore", "abtt:2", "whiten:20"])
def test_every_measure_equals_its_definition(treebank, transform):
    store = treebank(35, part_rows=100)  # so small that the samples hold every row
    result = layertap.geometry(store, layers=2, transform=transform, top=2, quiet=True)
    (layer,) = result.transformed[transform] if transform else result.layers
    vectors, words, records = valid_rows(store, 2, transform)
    by_word = {word: vectors[words == word] for word in set(words) if (words == word).sum() >= 5}
    alike = {word: cosines(own).mean() for word, own in by_word.items()}
    sentences = [vectors[records == record] for record in set(records) if (records == record).sum() > 1]
    intra = np.mean([(units(own) @ units(own.mean(axis=0))).mean() for own in sentences])
    variances, anisotropy = np.linalg.eigvalsh(np.cov(vectors.T)), cosines(vectors).mean()
    mev = np.mean([top_share(own) for own in by_word.values()])
    expected = {
        "anisotropy": anisotropy,
        "self_similarity": np.mean(list(alike.values())),
        "self_similarity_adjusted": np.mean(list(alike.values())) - anisotropy,
        "intra_similarity": intra,
        "intra_similarity_adjusted": intra - anisotropy,
        "isoscore": (variances.sum() ** 2 / (variances**2).sum() - 1) / 31,
        "mev": mev,
        "mev_adjusted": mev - top_share(vectors),
    }
    assert {name: getattr(layer, name) for name in expected} == pytest.approx(expected, abs=1e-4)
    assert [one.word.lower() for one in layer.most_contextual] == sorted(alike, key=alike.get)[:2]
    assert layer.least_contextual[0].cosine == pytest.approx(max(alike.values()), abs=1e-5)
    for count, r2 in enumerate(layer.r2, 1):
        without = np.delete(vectors, [one.dim for one in layer.top_dims[:count]], axis=1)
        assert r2 == pytest.approx(np.corrcoef(cosines(vectors), cosines(without))[0, 1] ** 2, abs=0.02)
    assert (result.rows, result.words) == (len(vectors), len(by_word))


def test_small_blocks_and_extra_passes_change_nothing(treebank, monkeypatch):
    def figures(store):
        (layer,) = layertap.geometry(store, layers="1-2", combine="concat", quiet=True).transformed["zscore"]
        return [layer.self_similarity, layer.intra_similarity, layer.mev, layer.isoscore, *layer.r2]

    whole = figures(treebank(60, part_rows=10_000))
    monkeypatch.setattr(measure, "TABLE_VALUES", 64 * 3)
    monkeypatch.setattr("layertap.analysis.spaces.Space.block_rows", 3)
    assert figures(treebank(60, part_rows=100, format="parquet")) == pytest.approx(whole, abs=1e-4)


def test_word_similarity_and_its_coverage(treebank, write, cli):
    store, rng = treebank(), np.random.default_rng(0)
    vectors, words, _ = valid_rows(store, 3, "zscore")
    pairs = [(*rng.choice(sorted(set(words) & set(WORDS)), 2, replace=False), rng.integers(5)) for _ in range(9)]
    file = write("pairs.txt", "".join(f"{a.upper()};{b};{score} \r\n" for a, b, score in [*pairs, ("the", "zebra", 1)]))
    result = json.loads(cli("geometry", store.path, "--layers", 3, "--wordsim", file, "--json").out)
    ours = [np.prod([units(vectors[words == word].mean(axis=0)) for word in pair[:2]], axis=0).sum() for pair in pairs]
    expected = spearmanr(ours, [pair[2] for pair in pairs]).statistic
    assert result["wordsim"] == [{"file": str(file), "pairs": 10, "covered": 9}]
    assert result["transformed"]["zscore"][0]["wordsim"] == {str(file): pytest.approx(expected)}
    assert "10 pairs 9 occur" in cli("geometry", store.path, "--layers", 3, "--wordsim", file).out


@pytest.mark.parametrize(
    "content",
    [
        "word1\tword2\tPOS\tSimLex999\tconc\nold\tnew\tA\t1.5\t2\ncat\tdog\tN\t7\t3\n",
        '# a comment\n"old",new,1.5\n\ncat, dog, 7\n',
        "Ratings, by our own lab\n\nw1,w2,score\nold,new,1.5\ncat,dog,7\nTotal,,8.5\n",
        "Ratings, version 2, 2020\nw1,w2,score\nold,new,1.5\ncat,dog,7\n",
        "# w1\tw2\tsd\tscore\nold\tnew\t3\t1.5\ncat\tdog\t4\t7\n",
        "old new 1,5\ncat dog 7,0",
        "old new  1.5\ncat dog 7",
        "old;new;1,5\ncat;dog;7\n",
        ",w1,w2,y\n0,old,new,1.5\n1,cat,dog,7\n",
        "w1,w2,pair_id,2,mean\nold,new,1,9,1.5\ncat,dog,2,9,7\n",
    ],
)
def test_ratings_are_read_in_their_usual_layouts(write, content):
    ratings = Ratings.read(write("a.txt", content))
    assert (ratings.pairs, ratings.scores) == ([("old", "new"), ("cat", "dog")], [1.5, 7])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("old\tnew\t1\ncat\tdog\nup\tdown\t2\n", "line 2 has the rating ''"),
        ("old,new,NA,4\ncat,dog,7,5\n", "line 1 has the rating 'NA'"),
        ("old,new,1\ncat,dog,7\nup,,8\n", "line 3 lacks one"),
        ("a,b,x,y\nold,new,1,2\n", "several columns of numbers"),
    ],
)
def test_ratings_are_never_guessed(write, content, message):
    with pytest.raises(layertap.InputError, match=message):
        Ratings.read(write("a.txt", content))


def test_what_the_rows_cannot_give_is_none(cli, treebank, tmp_path):
    result = cli("geometry", treebank(unit="sentence").path, "--layers", 1, "--json")
    (layer,) = json.loads(result.out)["layers"]
    assert [layer[name] for name in ("self_similarity", "intra_similarity", "mev")] == [None] * 3
    assert 0 < layer["isoscore"] < 1


def test_a_comparison_equals_numpy(treebank, other_model):
    first, second = treebank(60), treebank(60, model=other_model, part_rows=77)
    result = layertap.compare(first, second, layers="1-3", transform="zscore", top=1, quiet=True)
    ours, theirs = ([valid_rows(store, layer, "zscore")[0] for layer in (1, 2, 3)] for store in (first, second))
    np.testing.assert_allclose(result.cka, [[cka(x, y) for y in theirs] for x in ours], atol=1e-5)
    np.testing.assert_allclose([one.cka for one in result.layers], np.diag(result.cka), atol=1e-5)
    by_row, words = (units(ours[2]) * units(theirs[2])).sum(axis=1), valid_rows(first, 3)[1]
    by_word = {word: by_row[words == word].mean() for word in set(words) if (words == word).sum() >= 5}
    assert result.layers[2].cosine == pytest.approx(by_row.mean(), abs=1e-5)
    (changed,) = result.layers[2].most_changed
    assert (changed.word.lower(), changed.cosine) == (
        min(by_word, key=by_word.get),
        pytest.approx(min(by_word.values()), abs=1e-5),
    )


def test_models_of_other_sizes_get_cka_alone(bert, cli, treebank, tmp_path):
    small = treebank(60, model=save_tiny_bert(tmp_path, hidden_size=16, num_hidden_layers=2))
    command = "compare", treebank(60).path, small.path, "--where", "upos=NOUN"
    result = json.loads(cli(*command, "--layers", -1, "--sample", 20, "--json").out)
    (layer,) = result["layers"]
    expected = cka(*(valid_rows(store.select(upos="NOUN"), -1)[0] for store in (treebank(60), small)))
    assert (layer["layer"], layer["second_layer"], layer["cosine"], result["cka_rows"]) == (3, 2, None, 20)
    assert layer["cka"] == pytest.approx(expected, abs=1e-5)
    assert f"Down: layer of {bert.name}." in cli(*command).out


def test_stores_with_other_rows_are_not_compared(cli, treebank):
    result = cli("compare", treebank(60).path, treebank(40, 1).path)
    assert (result.code, "has other rows" in result.err) == (2, True)
