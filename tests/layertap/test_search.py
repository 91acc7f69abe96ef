import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, strategies as st

import layertap
from layertap.output.sheet import Quote
from layertap_kernels.cosines import TopScores
from reference import TREEBANK


def assert_are_the_best(hits, scores, allowed):
    """Repeated sentences give equal scores, so rounding may choose among their rows."""
    rows = [hit.row for hit in hits]
    np.testing.assert_allclose([hit.score for hit in hits], np.sort(scores[allowed])[::-1][: len(hits)], atol=1e-5)
    np.testing.assert_allclose([hit.score for hit in hits], scores[rows], atol=1e-5)
    assert (allowed[rows].all(), len(set(rows))) == (True, len(rows))


def cosines(vectors, query):
    return vectors @ query / np.linalg.norm(vectors, axis=1) / np.linalg.norm(query)


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans())), st.integers(1, 9), st.integers(0, 20))
def test_the_heap_equals_a_stable_sort(offers, count, cut):
    scores, allowed = np.array([one for one, _ in offers], np.float32), np.array([one for _, one in offers], bool)
    (best := TopScores(count)).offer(scores[:cut], 0, allowed[:cut])
    best.offer(scores[cut:], cut, allowed[cut:])
    assert best.ranked()[0].tolist() == [row for row in np.argsort(-scores, kind="stable") if allowed[row]][:count]


@pytest.mark.parametrize("transform", [None, "zscore", "whiten:8", "erase:upos"])
@pytest.mark.parametrize("where", [(), "upos=VERB"])
def test_it_equals_brute_force(treebank, transform, where):
    store = treebank()
    vectors, allowed = (
        store.vectors(2, transform=transform),
        np.asarray(store.rows["upos"]) == "VERB" if where else np.ones(len(store), bool),
    )
    options = {"layers": 2, "transform": transform, "where": where, "top": 40}
    assert_are_the_best(layertap.search(store, dim=5, **options).layers[0].hits, vectors[:, 5], allowed)
    hits = layertap.search(store, row=400, **options).layers[0].hits
    assert len(hits) == 40
    assert_are_the_best(hits, cosines(vectors, vectors[400]), allowed & (np.arange(len(store)) != 400))


def test_combined_layers_and_a_views_own_numbers(treebank):
    nouns = treebank().select(upos="NOUN")
    vectors = nouns.vectors(1) + nouns.vectors(3)
    hits = layertap.search(nouns, row=7, layers="1,3", combine="sum", top=10**9).layers[0].hits
    assert len(hits) == len(nouns) - 1
    assert_are_the_best(hits, cosines(vectors, vectors[7]), np.arange(len(nouns)) != 7)
    assert [hit.text for hit in hits] == nouns.rows["text"].take([hit.row for hit in hits]).to_pylist()


def test_a_word_in_a_new_sentence(treebank, cli):
    store = treebank()
    text = store.records["text"][3].as_py()
    word = store.select(record=3, upos="VERB").rows["text"][0].as_py()
    found = json.loads(
        cli("search", store.path, "--sentence", text, "--word", word.upper(), "--layers", 3, "--json").out
    )
    first = found["layers"][0]["hits"][0]
    assert (first["score"], first["text"], first["context"]) == (pytest.approx(1, abs=1e-4), word, found["query"])
    assert found["query"] == text.replace(word, f"[{word}]", 1)
    assert f" {first['row']}  " in cli("search", store.path, "--sentence", text, "--word", word).out
    assert layertap.search(treebank(unit="sentence"), sentence=text).layers[-1].hits[0].text == text


def test_under_a_recipe_the_embedding_is_searched_by_default(cli, bert, write, tmp_path):
    model = shutil.copytree(bert, tmp_path / "model")
    steps = [("", "Transformer"), ("1_Pooling", "Pooling")]
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in steps]
    write("model/modules.json", json.dumps(modules))
    (model / "1_Pooling").mkdir()
    write("model/1_Pooling/config.json", json.dumps({"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True}))

    def searched(store, *flags):
        return [
            one["layer"] for one in json.loads(cli("search", store.path, "--row", 0, *flags, "--json").out)["layers"]
        ]

    def store(name, **flags):
        return layertap.extract(["the cat", "a fish"], tmp_path / name, model=model, unit="sentence", **flags)

    embedded = store("embedded")
    assert searched(embedded) == [3]
    assert searched(embedded, "--layers", "all") == searched(store("pooled", pool="mean")) == [0, 1, 2, 3]
    assert searched(embedded, "--combine", "sum") == ["sum(0-3)"]
    assert searched(store("lower", layers="1-2")) == [1, 2]


def test_the_query_is_marked_also_in_the_result_of_an_earlier_release(bert, tmp_path):
    store = layertap.extract([{"words": ["[a]", "cat", "ran"]}], tmp_path / "s", model=bert)
    found = layertap.search(store, row=1, layers=1)
    assert (found.sheet().title, found.sheet().facts["query"]) == ("Search for “cat”", Quote("[a] ", "cat", " ran"))
    assert replace(found, query="a [cat] ran", text=None).sheet().facts["query"] == Quote("a ", "cat", " ran")


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("", "one of --row"),
        ("--row 1 --dim 2", "one of --row"),
        ("--row 999", "counted from 0"),
        ("--row {empty}", "no tokens"),
        ("--dim 32", "from 0 to 31"),
        ("--dim 1 --word a", "goes with --sentence"),
        ("--sentence cat", "with --word"),
        ("--sentence cat --word fish", "does not hold"),
    ],
)
def test_mistakes(cli, bert, write, tmp_path, arguments, names):
    store = layertap.extract(write("a.conllu", TREEBANK), tmp_path / "s", model=bert, backend="onnx")
    result = cli("search", store.path, *arguments.format(empty=store.valid.argmin()).split())
    assert (result.code, names in result.err) == (2, True), result.err


def test_the_hits_can_be_saved_for_the_report(treebank, cli, tmp_path):
    printed = cli("search", treebank().path, "--row", 0, "--layers", 1, "-o", tmp_path / "hits.json", "--json")
    assert json.loads((tmp_path / "hits.json").read_text()) == json.loads(printed.out)
