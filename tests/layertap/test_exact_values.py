"""No value that a user gave is changed, merged with another, or lost."""

import shutil
from itertools import product
from pathlib import Path

import pytest

import layertap
from layertap.stores import label as labelling
from layertap_engine.corpus import block
from reference import snapshot

CASES = Path(__file__).parents[1] / "cases/defaults"
IDS = [1234567890123456789, 1234567890123456790]


@pytest.fixture
def path(treebank, tmp_path):
    return shutil.copytree(treebank().path, tmp_path / "store")


@pytest.mark.parametrize(
    ("name", "cells", "values"),
    [
        ("new", ["1.1", "1.10", "2.1"], None),
        ("new", ["1.2", "1.10", "2.1"], None),
        ("new", ["1.1", "1.10", "-1"], None),
        ("new", ["2.5", "4.75", "3.20"], [2.5, 4.75, 3.2]),
        ("p_class", ["0.1234", "0.870", "0.5"], [0.1234, 0.87, 0.5]),
        ("sense", ["1.10", "1.11", "1.12"], None),
        ("new", ["123456789012345678", "123456789012345679", "1.23457E+17"], None),
        ("new", ["+4420794600", "+4420794601", "+4420794602"], None),
        ("new", ["1.10", "1.25", "2.50"], [1.1, 1.25, 2.5]),
        ("new", ["0.5", "0.50", "-1.2"], [0.5, 0.5, -1.2]),
        ("rating", ["1.5", "1.50", "2"], [1.5, 1.5, 2.0]),
    ],
)
def test_a_column_stays_text_where_numbers_would_spoil_it(treebank, write, name, cells, values):
    file = write("a.csv", f"row,{name}\n" + "".join(f"{row},{cell}\n" for row, cell in enumerate(cells)))
    assert treebank().with_labels(file, on="row").rows[name].to_pylist()[:3] == (values or cells)


def test_any_column_can_be_kept_as_text(path, cli, write):
    file = write("a.csv", "row,a,b\n0,1.50,1\n1,NA,2")
    assert "--as-text" in cli("label", path, file, "--on", "row", "--as-text", "c").err
    assert cli("label", path, file, "--on", "row", "--as-text", "A").code == 0
    assert layertap.open(path).rows.select(["a", "b"])[:2].to_pydict() == {"a": ["1.50", "NA"], "b": [1, 2]}


@pytest.mark.parametrize(
    ("how", "floats_first"), [*product(["blocks", "append", "joined"], [False, True]), ("earlier append", False)]
)
def test_long_ids_keep_their_digits_beside_a_float(bert, tmp_path, monkeypatch, how, floats_first):
    groups = [[{"words": ["yes"], "id": one, "ids": [one], "n": one % 9} for one in own] for own in (IDS, [1.5e18])]
    first, second = groups[::-1] if floats_first else groups
    monkeypatch.setattr(block, "BLOCK_CHARACTERS", 1)
    store = layertap.extract(first + second * (how == "blocks"), tmp_path / "a", model=bert)
    if how == "joined":
        store = layertap.open([store, layertap.extract(second, tmp_path / "b", model=bert)])
    elif how != "blocks":
        with monkeypatch.context() as patch:
            if how == "earlier append":  # it wrote floats, and left the ids on disk as they were
                patch.setattr(block, "fits", lambda *given: True)
            layertap.extract(second, tmp_path / "a", append=True)
        store = layertap.open(tmp_path / "a")
    assert {*store.records["id"].to_pylist()} == {*store.rows["ids"].to_pylist()} == {*map(str, IDS), "1.5e+18"}
    assert store.records["n"].type == "double"


def test_of_two_runs_that_add_one_column_the_later_is_refused(path, monkeypatch):
    write = labelling.write_labels

    def overtaken(*arguments, **options):
        monkeypatch.setattr(labelling, "write_labels", write)
        layertap.label(path, {"row": [0], "Mark": ["theirs"]}, on="row")
        write(*arguments, **options)

    monkeypatch.setattr(labelling, "write_labels", overtaken)
    with pytest.raises(layertap.InputError, match=r'meanwhile labelled .* with "mark"'):
        layertap.label(path, {"row": [0], "mark": ["ours"]}, on="row")
    assert layertap.open(path).rows["Mark"][0].as_py() == "theirs"


def test_two_results_never_share_a_file(treebank, tmp_path):
    with pytest.raises(layertap.InputError, match="--predictions and --table both name"):
        layertap.probe(treebank(), target="upos", predictions=tmp_path / "x.csv", table=tmp_path / "a/../x.csv")


def test_an_append_does_not_pass_over_other_labels(bert, write, tmp_path, caplog):
    text, tags, others = write("a.txt", "the cat\nyes"), write("a.tags", "D N\nI"), write("b.tags", "X Y\nZ")
    before = snapshot(layertap.extract(text, tmp_path / "a", model=bert, labels={"pos": tags}).path)
    for labels in ({"pos": others}, {"chunk": tags}):
        with pytest.raises(layertap.InputError, match=r"other --labels.*layertap label"):
            layertap.extract(text, tmp_path / "a", append=True, labels=labels)
    layertap.extract(text, tmp_path / "a", append=True, labels={"pos": tags})
    assert ("nothing changes" in caplog.text, snapshot(tmp_path / "a")) == (True, before)


def test_words_that_were_divided_otherwise_are_shown(bert, tmp_path):
    store = layertap.extract(CASES / "stories.csv", tmp_path / "a", model=bert)
    with pytest.raises(layertap.InputError, match=r"'well-fed' .* has 'well'\..*--word-rule whitespace") as refusal:
        layertap.label(store, CASES / "times.csv", on="story,index")
    assert "another name" not in str(refusal.value)


def test_subword_pieces_do_not_block_a_join(bert, write, tmp_path):
    store = layertap.extract(CASES / "stories.csv", tmp_path / "a", model=bert, word_rule="whitespace")
    alone = write("a.csv", "story,index,token,rt\n1,1,well ##- ##fed,340\n1,2,ot ##ter,290")
    assert store.with_labels(alone, on="story,index").rows["rt"].to_pylist() == [None, 340, 290, None, None]
    lists = [{"story": 1, "index": at, "token": one} for at, one in enumerate([["th", "##e"], ["[UNK]"], ["ĠÃ©"]])]
    assert store.with_labels(lists, on="story,index").rows["token"][0].as_py() == ["th", "##e"]
    with pytest.raises(layertap.InputError, match="has 'swam'"):
        store.with_labels(write("b.csv", "story,index,token,rt\n1,3,ot.ter,290"), on="story,index")
    layertap.label(store, CASES / "pieces.csv", on="story,index")
    assert layertap.open(store.path).rows["rt"].to_pylist() == [210, 340, 290, 260, 310]


def test_a_thousand_labels_in_a_chain(bert):
    store = layertap.Encoder(bert).encode("the cat")
    for number in range(1000):
        store = store.with_labels(**{f"a{number % 500}": [number, -number]})
    assert (store.rows["a0"].to_pylist(), store.rows["a499"].to_pylist()) == ([500, -500], [999, -999])
