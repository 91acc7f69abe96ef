"""What the report reads, computes and writes. These tests need no browser."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import layertap
from layertap.reporting.saved import load_result, sheets_of
from layertap.stores.store import view_of
from layertap.views.contexts import contexts_of
from reference import random_lines, save_tiny_bert

RELEASED = Path(__file__).parents[1] / "released/cb9e66e/results"
TEXTS = [f"{line.replace('mouse', 'cat')[:20]} mouse and otter" for line in random_lines(20, seed=0)]


@pytest.fixture(scope="module")
def store(bert, tmp_path_factory):
    rows = [{"text": text, "kind": "plain" if number else "odd"} for number, text in enumerate(TEXTS)]
    return layertap.extract(rows, tmp_path_factory.mktemp("report") / "store", model=bert, quiet=True)


def page_data(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text())[1])


def test_figures_are_saved_and_words_are_suggested(cli, store, drawn, tmp_path):
    command = "report", store.path, "-o", tmp_path / "a.html", "--layers", 3, "--figures", tmp_path / "new"
    assert cli(*command, "--where", "text=mouse").code == 0
    names = sorted(path.name for path in (tmp_path / "new").iterdir())
    assert names == [f"{stem}.{kind}" for stem in ("01-senses-of-mouse", "02-geometry") for kind in ("png", "svg")]
    assert sum(map(len, drawn[0]["Layer 3, raw"].dots)) == len(store.select(text="mouse"))
    assert "--overwrite" in cli(*command).err


def test_fine_tuning_with_and_without_position_gets_a_figure(drawn, tmp_path):
    intact = load_result(RELEASED / "finetune.json")
    results = [intact, replace(intact, ablate=("position",), test={"accuracy": 0.25})]
    layertap.report(None, tmp_path / "a.html", results=results, figures=tmp_path / "figures")
    names = sorted(path.stem for path in (tmp_path / "figures").glob("*.png"))
    assert names == [
        "01-fine-tuning-for-upos",
        "02-fine-tuning-for-upos-without-position",
        "03-with-and-without-position",
    ]
    assert drawn[-1]["Test scores after fine-tuning"].lines == [[intact.test["accuracy"], 0.25]]


def test_runs_are_headed_by_the_facts_that_differ_or_else_by_a_number():
    run = replace(load_result(RELEASED / "position-probe.json"), model="a")
    others = [replace(run, model="b"), replace(run, model="b", positions=7, chance=0.5, majority=0.5)]
    titles = [sheet.title.removeprefix("Absolute position · ") for sheet in sheets_of([run, run, *others])]
    assert titles[:2] == ["model: a (1)", "model: a (2)"]
    assert titles[3] == "model: b · positions: 7: chance is 0.5000, and the majority 0.5000"


@pytest.mark.parametrize("flags", [{}, {"method": "kmeans", "layers": "1-2", "combine": "sum", "where": "upos=NOUN"}])
def test_the_maps_clusters_are_those_of_senses(treebank, tmp_path, monkeypatch, flags):
    """In a random model all substitutes are alike, so the test for a single sense is switched off."""
    monkeypatch.setattr("layertap.analysis.clusters._SIMILAR_SUBSTITUTES", 2)
    monkeypatch.setattr("layertap.reporting.colouring._MAX_DOTS", 10**6 if flags else 25)
    store = treebank(model=save_tiny_bert(tmp_path / "model", head=True))
    found = layertap.senses(store, word="fish", quiet=True, **flags)
    (shown,) = page_data(layertap.report(store, tmp_path / "a.html", words="fish", quiet=True, **flags))["senses"][
        "maps"
    ]
    assert found.layers[-1].method == flags.get("method", "substitutes")
    assert f"clustered by {found.layers[-1].method}" in shown["colours_note"]
    names = [name.rpartition(" (")[0] for name in found.sheet().charts[0].names]
    assert [colour["name"] for colour in shown["colours"]] == names
    contexts = contexts_of(view_of(store), np.array(found.rows))
    senses = {(contexts[row][2:], sense) for row, sense in zip(found.rows, found.assigned, strict=True)}
    assert set(zip(map(tuple, shown["contexts"]), shown["groups"], strict=True)) <= senses
    assert len(set(shown["groups"])) > 1


def test_without_its_model_the_map_falls_back_as_senses_does(cli, tiny, tmp_path):
    model = shutil.copytree(tiny("distilbert"), tmp_path / "model")
    store = layertap.extract(TEXTS, tmp_path / "s", model=model, layers=-1, quiet=True)
    command = "report", store.path, "-o", tmp_path / "a.html", "--words", "mouse,otter", "--overwrite"
    moved = model.rename(tmp_path / "moved")
    for flags, warnings, method in (((), 1, "linkage"), (("--model", moved), 0, "substitutes")):
        assert cli(*command, *flags).err.count("There are no substitutes") == warnings
        assert [method in one["colours_note"] for one in page_data(tmp_path / "a.html")["senses"]["maps"]] == [
            True,
            True,
        ]
    assert "--method is for clustering" in cli(*command, "--by", "index", "--method", "kmeans").err


def test_a_saved_result_loads_as_it_was(store, tmp_path):
    studies = {
        layertap.geometry: {},
        layertap.senses: {"word": "mouse", "by": "kind"},
        layertap.compare: {"second": store},
    }
    for study, options in studies.items():
        result = study(store, **options, layers="2-3", output=tmp_path / "a.json", overwrite=True, quiet=True)
        assert load_result(tmp_path / "a.json") == result


@pytest.mark.parametrize("content", ["", "[1]", '{"layers": []}', '{"model": 1'])
def test_a_file_that_is_no_result_is_refused(cli, store, write, tmp_path, content):
    result = cli("report", store.path, "-o", tmp_path / "a.html", "--results", write("x.json", content))
    assert (result.code, "x.json is not" in result.err) == (2, True)


def test_a_saved_geometry_stands_in_only_for_the_same_vectors(store, tmp_path):
    def geometries(**options):
        page = layertap.report(
            store, tmp_path / "a.html", words="mouse", layers=1, overwrite=True, quiet=True, **options
        )
        return len(page_data(page)["sheets"])

    saved = layertap.geometry(store, layers=1, quiet=True)
    assert geometries(results=saved) == 1
    for change in ({"where": "kind=plain"}, {"transform": "center"}, {"fit_on": store.select(text="and")}):
        assert geometries(results=saved, **change) == 2


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"rows": "5"}, "not a whole Geometry: Expected `int`, got `str` - at `$.rows`"),
        ({"transformed": {"zscore": [{}]}}, "missing required field"),
        ({"result": "Probe"}, "not a whole Probe"),
        ({"result": "Other"}, "not a whole result"),
        ({"format": 2, "result": "Other"}, "format 2, and this release reads up to 1. Upgrade"),
    ],
)
def test_a_saved_result_is_checked_against_the_type_that_it_names(cli, store, write, tmp_path, edit, message):
    saved = json.loads(cli("geometry", store.path, "--layers", 1, "--json").out)
    assert (saved["result"], saved["format"]) == ("Geometry", 1)
    result = cli("report", "-o", tmp_path / "a.html", "--results", write("x.json", json.dumps(saved | edit)))
    assert (result.code, message in result.err) == (2, True)


def test_a_result_whose_lists_disagree_is_refused(cli, write, tmp_path):
    saved = json.loads((RELEASED / "senses.json").read_text())
    damaged = write("x.json", json.dumps(saved | {"assigned": saved["assigned"][1:]}))
    result = cli("report", "-o", tmp_path / "a.html", "--results", damaged)
    assert (result.code, "not a whole Senses" in result.err) == (2, True)


def test_a_search_without_hits_is_drawn(store, drawn, tmp_path):
    found = layertap.search(store.select(record=0, text="mouse"), row=0, layers=1)
    layertap.report(None, tmp_path / "a.html", results=found, figures=tmp_path / "figures")
    assert drawn[0]["Score of each hit"].lines == [[]]
