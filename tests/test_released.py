"""The two promises: programs written against a release keep working, and what it wrote can still be read."""

import dataclasses
import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

import layertap
import release
from reference import all_layers, snapshot

RELEASED = Path(__file__).with_name("released")
RELEASES = sorted(RELEASED.iterdir())
COMMANDS = [(folder, name) for folder in RELEASES for name in json.loads((folder / "surface.json").read_text())["json"]]
NEW_DEFAULTS = {
    "pool='mean'": "pool=None",
    "recipe=None": "recipe='auto'",
    "control_tokens='text'": "control_tokens='auto'",
}
"""The defaults that were changed on purpose. CHANGELOG.md has their upgrade steps."""
NEW_IN_VECTORIZER = {"special='drop'": "special=None", "long='window'": "long=None"}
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
    """A release's surface. The working folder is a copy of its recording."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))
    return json.loads(Path("surface.json").read_text())


def recorded(pattern):
    """Runs a test for each file or folder that matches in any release, with its stem as `name`."""
    found = [(folder, path.stem) for folder in RELEASES for path in sorted(folder.glob(pattern))]
    ids = [f"{folder.name}-{name}" for folder, name in found]
    return pytest.mark.parametrize(("promised", "name"), found, indirect=["promised"], ids=ids)


def broken_calls(before, now):
    """Parameters may be added, if they have defaults and no earlier one loses its place."""
    places, places_now = ([one for one in parameters if not one.startswith("*")] for parameters in (before, now))
    lost = [one for one in before if one not in now and one.removeprefix("*") not in now]
    required = [one for one in now if "=" not in one and one not in before and f"*{one}" not in before]
    return lost + required + ["the order"] * (places_now[: len(places)] != places)


@pytest.mark.parametrize(
    ("now", "faults"),
    [
        (["a", "b=1", "new=2", "*c=3", "*other=4"], []),
        (["a", "b=1", "c=3"], []),
        (["a", "b=2", "*c=3"], ["b=1", "the order"]),
        (["a", "new=2", "b=1", "*c=3"], ["the order"]),
        (["a", "b=1", "*c=3", "*needed"], ["*needed"]),
        (["a", "b=1"], ["*c=3"]),
    ],
)
def test_the_net_knows_a_break_from_an_addition(now, faults):
    assert broken_calls(["a", "b=1", "*c=3"], now) == faults


@each_release
def test_functions_and_classes_take_what_they_took(promised):
    now = release.surface()["python"]
    assert promised["python"].keys() - {"Vectorizer"} <= set(layertap.__all__)
    for name, before in promised["python"].items():
        changed = NEW_DEFAULTS | NEW_IN_VECTORIZER if name == "Vectorizer" else NEW_DEFAULTS
        expected = [f"*{changed[one[1:]]}" if one[1:] in changed else one for one in before.get("parameters", [])]
        assert broken_calls(expected, now[name].get("parameters", [])) == [], name
        assert set(before.get("bases", [])) <= set(now[name].get("bases", [])), name
        for member, parameters in before.get("members", {}).items():
            if (name, member) != ("Vectorizer", "recipe"):  # that is an attribute of each instance
                assert broken_calls(parameters, now[name]["members"][member]) == [], f"{name}.{member}"


@each_release
def test_commands_take_what_they_took(promised):
    for command, flags in promised["commands"].items():
        now = release.surface()["commands"][command]
        for flag, before in flags.items():
            assert set(before.pop("choices", [])) <= set(now[flag].pop("choices", [])), (command, flag)
            if changed := NEW_DEFAULTS.get(f"{flag[2:].replace('-', '_')}={before.get('default')}"):
                before["default"] = changed.partition("=")[2]
            assert now[flag] == before, (command, flag)
        assert not [flag for flag in now.keys() - flags.keys() if now[flag]["required"]]


@pytest.mark.parametrize(("promised", "name"), COMMANDS, indirect=["promised"])
def test_json_keeps_its_keys(promised, name):
    result = release.printed((release.SAVED | release.PRINTED)[name])
    assert set(promised["json"][name]) - release.key_paths(result) == set()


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


@pytest.mark.parametrize("name", ["featurizing.vectorizer\nVectorizer", "probing.results\nSizes", "anisotropy\nStats"])
def test_the_first_releases_pickles_find_their_classes(name):
    load = f"import pickle; print(pickle.loads({f'clayertap.{name}{chr(10)}.'.encode()}).__name__)"
    assert subprocess.check_output([sys.executable, "-c", load], text=True).strip() == name.split()[1]
