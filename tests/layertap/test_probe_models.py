"""`probe` on the stores of several models, and on a morphological feature."""

import json

import pandas as pd
import pytest

import layertap
from reference import random_treebank, save_tiny_bert


@pytest.fixture(scope="module")
def stores(bert, tmp_path_factory):
    """A model of three blocks and one of two. Every noun has a number, and those that end in "t" are plural."""
    folder, lines = tmp_path_factory.mktemp("models"), []
    for line in random_treebank(150).splitlines():
        cells = line.split("\t")
        if cells[3:4] == ["NOUN"]:
            cells[5] = "Case=Nom|Number=" + ("Plur" if cells[1].endswith("t") else "Sing")
        lines.append("\t".join(cells))
    (folder / "a.conllu").write_text("\n".join(lines) + "\n")
    models = {"deep.store": bert, "shallow.store": save_tiny_bert(folder / "small", seed=3, num_hidden_layers=2)}
    return [layertap.extract(folder / "a.conllu", folder / name, model=model) for name, model in models.items()]


def test_each_store_gets_what_it_would_get_alone(stores, caplog):
    together = layertap.probe(stores, target="feats.Number", control="identity")
    assert "WARNING" not in caplog.text
    for store, run in zip(stores, together.probes, strict=True):
        assert run.layers == layertap.probe(store, target="feats.Number", control="identity").layers
        assert (run.classes, run.examples.test) == (2, len(store.select(upos="NOUN")))


def test_models_of_different_depths_share_one_chart_and_one_table(stores, cli, tmp_path):
    names = "--name", f"{stores[0].path}=Deep"
    saved = "--table", tmp_path / "a.csv", "--plot", tmp_path / "a.png", "-o", tmp_path / "a.json"
    printed = cli("probe", *(store.path for store in stores), "--target", "upos", *names, *saved)
    assert "Deep. Best layer" in printed.out
    assert pd.read_csv(tmp_path / "a.csv").groupby("series").layer.max().to_dict() == {"Deep": 3, "small": 2}
    assert [run["series"] for run in json.loads((tmp_path / "a.json").read_text())["probes"]] == ["Deep", "small"]

    result = layertap.probe(stores, target="upos")
    sheet = result.sheet()
    chart = sheet.charts[1]
    assert (len(sheet.tables), list(chart.ticks)) == (1, ["0", "0.333", "0.5", "0.667", "1"])
    first, middle, last = (layer.accuracy for layer in result.probes[1].layers)
    assert list(chart.lines[1].values) == [first, None, middle, None, last]
    assert not any(line.dashed for line in chart.lines)


def test_stores_of_one_model_are_named_after_themselves_and_other_rows_get_a_warning(stores, treebank, caplog):
    result = layertap.probe([stores[0], treebank(40)], target="upos", layers=1)
    assert [run.series for run in result.probes] == ["deep.store", treebank(40).path.name]
    assert "tested on different examples" in caplog.text


@pytest.mark.parametrize("flags", [{"predictions": "a.csv"}, {"probe": "structural", "target": None}, {"test": "x"}])
def test_what_needs_one_store_is_refused(stores, flags):
    with pytest.raises(layertap.InputError, match="Probe them one by one"):
        layertap.probe(stores, **{"target": "upos"} | flags)
