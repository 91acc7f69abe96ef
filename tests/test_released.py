"""The two promises: programs written against a release keep working, and what it wrote can still be read."""

import dataclasses
import json
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

import layertap
import release
from reference import all_layers, snapshot

RELEASED = Path(__file__).with_name("released")
RELEASES = sorted(RELEASED.iterdir())
OUTDATED = {
    "causal": "--start-token",
    "causal-pair": "the joining of pairs",
    "causal-scored": "the rules for --score",
    "causal-windowed": "the window that",
    "mean": "--recipe",
    "plural": "the matching of features",
    "pseudo": "the rules for --score",
}
"""The stores of cb9e66e that the same command would now make otherwise, and in what."""

before_start_tokens = pytest.mark.parametrize("promised", [RELEASED / "cb9e66e"], indirect=True, ids=["cb9e66e"])
each_release = pytest.mark.parametrize("promised", RELEASES, indirect=True, ids=lambda folder: folder.name)


@pytest.fixture
def promised(request, tmp_path, monkeypatch):
    """The working folder is a copy of a release's recording."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))


def recorded(pattern):
    """Runs a test for each file or folder that matches in any release, with its stem as `name`."""
    found = [(folder, path.stem) for folder in RELEASES for path in sorted(folder.glob(pattern))]
    ids = [f"{folder.name}-{name}" for folder, name in found]
    return pytest.mark.parametrize(("promised", "name"), found, indirect=["promised"], ids=ids)


@recorded("results/*.json")
def test_json_keeps_its_keys(promised, name):
    before, now = json.loads(Path(f"results/{name}.json").read_text()), release.printed(release.SAVED[name])
    assert release.key_paths(before) - release.key_paths(now) == set()


@recorded("contents/*.npz")
def test_a_store_opens_whole(promised, name):
    assert layertap.info(f"stores/{name}", verify=True).damaged_parts == ()
    found = release.contents(layertap.open(f"stores/{name}"))
    with np.load(f"contents/{name}.npz") as expected:
        assert found.keys() == set(expected)
        for key, values in expected.items():
            check = np.testing.assert_allclose if key.endswith("statistics") else np.testing.assert_array_equal
            check(found[key], values, err_msg=key)


@recorded("contents/*.npz")
def test_the_command_that_made_a_store_finds_it_complete_or_says_how_it_differs(promised, cli, name):
    before = snapshot(Path("stores"))
    result = cli(*release.extraction(name).split())
    assert (result.code, OUTDATED.get(name, "already complete") in result.err) == (2 * (name in OUTDATED), True)
    assert snapshot(Path("stores")) == before


@before_start_tokens
@pytest.mark.parametrize("name", ["causal", "causal-scored", "causal-windowed", "causal-pair", "mean", "recipe"])
def test_an_audit_feeds_text_as_the_store_was_made(promised, name):
    assert layertap.info(f"stores/{name}", audit=True).audit.error < 5e-4


@before_start_tokens
def test_a_store_without_a_start_token_is_searched_and_grown_without_one(promised):
    found = layertap.search("stores/causal", sentence="Otters do n't eat .", word="Otters", layers=2, top=1)
    assert found.layers[0].hits[0].score == pytest.approx(1, abs=1e-4)
    before = layertap.open("stores/causal").vectors(2)
    Path("again.conllu").write_text(Path("written.conllu").read_text() + "\n")
    after = layertap.extract("again.conllu", "stores/causal", append=True).vectors(2)
    np.testing.assert_allclose(after, np.vstack([before, before]), atol=5e-3)


@before_start_tokens
def test_a_store_without_a_start_token_is_finished_without_one(promised, caplog):
    store = layertap.extract("written.conllu", "stores/causal-unfinished", model="causal")
    np.testing.assert_allclose(all_layers(store), all_layers(layertap.open("stores/causal")), atol=5e-3)
    assert "goes on as an earlier release began it" in caplog.text


@before_start_tokens
@pytest.mark.parametrize("name", ["causal-scored", "pseudo", "plural"])
def test_rows_that_cannot_be_made_alike_are_not_appended(promised, name):
    with pytest.raises(layertap.InputError, match=OUTDATED[name]):
        layertap.extract("treebank.conllu", f"stores/{name}", append=True)


@before_start_tokens
def test_stores_of_two_conventions_are_never_mixed(promised):
    old, new = layertap.open("stores/causal"), layertap.extract("written.conllu", "new", model="causal")
    for mix in (
        lambda: layertap.open([old, new]),
        lambda: layertap.probe(train=old, test=new, target="upos"),
        lambda: layertap.compare(old, new),
        lambda: new.vectors(2, transform="zscore", fit_on=old),
    ):
        with pytest.raises(layertap.InputError, match="--start-token"):
            mix()
    same = layertap.extract("written.conllu", "same", model="causal", start_token="template", spacing="spaces")
    assert len(layertap.open([old, same])) == 2 * len(old)
    np.testing.assert_allclose(all_layers(same), all_layers(old), atol=2e-2)
    masked = layertap.extract("treebank.conllu", "bert", model="model")
    assert len(layertap.open(["stores/arrow", masked])) == 2 * len(masked)


@each_release
def test_an_unfinished_store_is_finished(promised):
    assert layertap.info("stores/unfinished").missing_parts == (1,)
    with pytest.raises(layertap.InputError, match="unfinished"):
        layertap.open("stores/unfinished")
    store, whole = (
        layertap.extract("treebank.conllu", "stores/unfinished", model="model"),
        layertap.open("stores/arrow"),
    )
    assert store.rows == whole.rows
    np.testing.assert_allclose(all_layers(store), all_layers(whole), atol=5e-3)


@each_release
def test_saved_results_are_drawn(promised):
    results = sorted(Path("results").iterdir())
    page = layertap.report("stores/arrow", "report.html", words="fish", layers=2, results=results).read_text()
    titles = "Structural probe", "Geometry", "Comparison", "Senses of \\u201cfish\\u201d"
    titles += "Absolute position", "Position embeddings", "Word reordering", "Attention", "Fine-tuning for upos"
    assert [page.count(f'"title": "{title}"') for title in titles] == [1] * len(titles)  # its geometry is reused
    assert page.count('"title": "Probe for ') == len(results) - len(titles)


def has_all_of(now, before):
    """Whether every field that a result had is still there, with its value."""
    if isinstance(before, dict):
        return all(has_all_of(now[name], value) for name, value in before.items())
    if isinstance(before, list | tuple):
        return len(now) == len(before) and all(map(has_all_of, now, before))
    return now == before


@recorded("pickles/results.pickle")
def test_pickled_results_load_whole(promised, name):
    for kind, (result, fields) in pickle.loads(Path(f"pickles/{name}.pickle").read_bytes()).items():
        assert has_all_of(dataclasses.asdict(result), fields), kind
        assert "<table" in result._repr_mimebundle_()["text/html"], kind


@recorded("pickles/vectorizers.pickle")
def test_a_pickled_vectorizer_gives_the_vectors_that_it_gave(promised, name):
    for kind, (vectorizer, vectors) in pickle.loads(Path(f"pickles/{name}.pickle").read_bytes()).items():
        for one in (vectorizer, clone(vectorizer), pickle.loads(pickle.dumps(vectorizer))):
            np.testing.assert_allclose(one.transform(release.VECTORIZED), vectors, atol=1e-5, err_msg=kind)


@pytest.mark.parametrize("promised", [RELEASED / "d54b843"], indirect=True)
def test_false_values_that_the_first_release_recorded_mean_none(promised):
    manifest = Path("stores/arrow/manifest.json")
    manifest.write_text(re.sub(r'("spans"|"text_column"|"encoding"): null', r"\1: false", manifest.read_text()))
    assert layertap.info("stores/arrow").options["spans"] is None
