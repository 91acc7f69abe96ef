import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import layertap
from reference import random_treebank, snapshot


@pytest.fixture
def path(treebank, tmp_path):
    return shutil.copytree(treebank().path, tmp_path / "store")


@pytest.fixture
def frame(treebank):
    """A label for each row, in another order."""
    rows = treebank().to_pandas()[["record", "index", "text"]]
    return rows.assign(size=rows["record"] * 100 + rows["index"]).sample(frac=1, random_state=0)


def sizes_of(store):
    return (np.asarray(store.rows["record"]) * 100 + store.rows["index"]).tolist()


WRITERS = {
    "a.csv": lambda frame, file: frame.to_csv(file, index=False),
    "b.csv": lambda frame, file: file.write_text(
        "My labels\n\n" + frame.rename(columns={"record": "Record"}).to_csv(index=False, sep=";")
    ),
    "a.tsv.gz": lambda frame, file: frame.to_csv(file, index=False, sep="\t"),
    "a.xlsx": lambda frame, file: frame.to_excel(file, index=False),
    "a.jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "a.parquet": lambda frame, file: frame.to_parquet(file, index=False),
}


@pytest.mark.parametrize("name", WRITERS)
def test_labels_land_on_their_rows_and_no_vector_is_written(path, frame, cli, tmp_path, name):
    before = snapshot(path)
    WRITERS[name](frame, tmp_path / name)
    result = json.loads(cli("label", path, tmp_path / name, "--json").out)
    assert (result["columns"], result["on"], result["unmatched_rows"]) == ({"size": "int64"}, ["record", "index"], 0)
    store = layertap.open(path)
    assert store.rows["size"].to_pylist() == sizes_of(store)
    assert before.items() <= snapshot(path).items()
    assert "size" in layertap.info(path).columns


def test_they_work_everywhere(path, frame, tmp_path, cli):
    layertap.label(path, frame.assign(long=frame["text"].str.len() > 3))
    store = layertap.open(path)
    assert store.select(size=101).rows.select(["record", "index"]).to_pylist() == [{"record": 1, "index": 1}]
    assert layertap.stats(path, where="long=true").rows == (frame["text"].str.len() > 3).sum()
    assert (
        json.loads(cli("probe", path, "--target", "long", "--layers", 0, "--json").out)["layers"][0]["accuracy"] > 0.9
    )
    exported = layertap.convert(path, tmp_path / "a.parquet", to="parquet", where="upos=NOUN")
    assert pq.read_table(exported)["size"].to_pylist() == sizes_of(store.select(upos="NOUN"))
    assert pickle.loads(pickle.dumps(layertap.open(path))).rows == store.rows


def test_every_kind_of_key(treebank, write):
    store = treebank()
    rows = store.rows.to_pydict()

    def joined(text, **options):
        return store.with_labels(write("a.csv", text), **options).rows["new"].to_pylist()

    assert joined("record,new\n3,x\n") == ["x" if one == 3 else None for one in rows["record"]]
    assert joined("sent_id,new\n0-3,x\n", on="sent_id") == joined("record,new\n3,x\n")
    assert joined("row,new\n400,2.5\n", on="row") == [2.5 if row == 400 else None for row in range(len(store))]
    assert joined("word,new\nCat,1\n", on="word", match="casefold") == [
        1 if one == "cat" else None for one in rows["text"]
    ]
    verbs = [1 if one == ("fish", "VERB") else None for one in zip(rows["text"], rows["upos"], strict=True)]
    assert joined("form,tag,new\nfish,VERB,1\nfish,DET,2\n", on="text=form,upos=tag") == verbs


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-2", ""], [1, -2, None]),
        (["1", "2.5e-1", "NA"], [1.0, 0.25, None]),
        (["1,5", "2", "0,25"], [1.5, 2.0, 0.25]),
        (["1,500", "2", "3"], ["1,500", "2", "3"]),
        (["1,500", "12,250", "1200"], ["1,500", "12,250", "1200"]),
        (["1,500", "12,250", "0.5"], ["1,500", "12,250", "0.5"]),
        (["1.500", "12.250", "800"], ["1.500", "12.250", "800"]),
        (["1.500", "0.250", "n/a"], [1.5, 0.25, None]),
        (["007", "1", "2"], ["007", "1", "2"]),
        (["NA", "EU", "1"], ["NA", "EU", "1"]),
        (["12345678901234567891", "1", "2"], ["12345678901234567891", "1", "2"]),
    ],
)
def test_numbers_are_numbers(treebank, write, cells, values):
    file = write("a.tsv", "row\tnew\n" + "".join(f"{row}\t{cell}\n" for row, cell in enumerate(cells)))
    found = treebank().with_labels(file, on="row").rows["new"].to_pylist()[:3]
    assert [(type(one), one) for one in found] == [(type(one), one) for one in values]


def test_arrays_follow_a_view(treebank):
    verbs = treebank().select(upos="VERB")
    labelled = verbs.with_labels(size=np.array(sizes_of(verbs)), kind=pd.Categorical(["a", "b"] * (len(verbs) // 2)))
    assert labelled.rows["size"].to_pylist() == sizes_of(verbs)
    np.testing.assert_array_equal(labelled.select(kind="b").vectors(1), verbs.vectors(1)[1::2])
    assert labelled.features(1, target="size").y.tolist() == sizes_of(verbs)
    assert "size" not in verbs.rows.column_names
    with pytest.raises(layertap.InputError, match="has 2 values"):
        verbs.with_labels(size=[1, 2])
    with pytest.raises(layertap.InputError, match="own columns"):
        verbs.with_labels(UPOS=sizes_of(verbs))


def test_a_stray_among_numbers_is_named(treebank, write, caplog):
    treebank().with_labels(write("a.csv", "row,new\n0,1\n1,#DIV/0!\n2,3\n"), on="row")
    assert "line 3 has '#DIV/0!'" in caplog.text


def test_the_index_of_a_data_frame(path, frame, tmp_path):
    frame.to_csv(tmp_path / "a.csv")
    assert list(layertap.label(path, tmp_path / "a.csv").columns) == ["size"]
    genres = pd.DataFrame({"record": range(150), "genre": "web"}).reset_index()
    assert layertap.label(path, genres, on="record").unmatched_rows == 0
    store = layertap.open(path).with_labels(frame["text"].value_counts(), on="text")
    assert store.select(text="cat").rows["count"][0].as_py() == len(store.select(text="cat"))
    assert list(layertap.label(store, frame["text"].value_counts(), on="text").columns) == ["count"]


def test_what_does_not_match_is_reported(path, cli, write):
    result = cli("label", path, write("a.csv", "record,new\n0,a\n9999,b\n"))
    first = len(layertap.open(path).select(record=0))
    assert f"{len(layertap.open(path)) - first:,} of the store's" in result.err
    assert "a.csv, line 3" in result.err
    assert f"{first} matched" in result.out


@pytest.mark.parametrize(
    ("text", "flags", "names"),
    [
        ("record,new\n0,a\n1,b\n0,c\n", "", "line 4 has the same record as line 2"),
        ("word,new\nCat,a\ncat,b\n", "--on word --match casefold", "--match exact"),
        ("record,new\n0,a\n,b\n", "", 'line 3 has no "record"'),
        ("record,new\nfirst,a\n", "", "holds int64"),
        ("word,new\ncat,a\n", "", "--on"),
        ("word,new\nzebra,a\n", "--on word", "No row of"),
        ("word,new\ncat,a\n", "--on nothing=word", 'no column named "nothing"'),
        ("record,index,text,new\n0,1,the,a\n", "", "count from 0"),
        ("record,index,word,new\n0,1,the,a\n", "", "count from 0"),
        ("record,new\n1,a\n150,b\n", "", "seems to count from 1"),
        ("record,index,new\n0,1,a\n0,99,b\n", "", "seems to count from 1"),
        ("index,record,new\n0,0,a\n1,1,b\n2,2,c\n", "", "give --on record"),
        ("record,layer_1\n0,a\n", "", "own columns"),
        ("record,new\n", "", "has no rows"),
    ],
)
def test_refusals_change_nothing(path, cli, write, text, flags, names):
    before = {name: content for name, content in snapshot(path).items() if content}
    result = cli("label", path, write("a.csv", text), *flags.split())
    assert (result.code, names in result.err) == (2, True), result.err
    assert {name: content for name, content in snapshot(path).items() if content} == before


def test_replacing_takes_overwrite(path):
    layertap.label(path, {"record": [0], "a": [1], "b": [2]})
    assert layertap.label(path, {"record": [0], "a": [1]}).columns == {}
    for changed in ({"record": [0], "a": [5]}, {"record": [1], "a": [1]}):
        with pytest.raises(layertap.InputError, match="--overwrite"):
            layertap.label(path, changed)
    layertap.label(path, {"record": [0], "A": ["text"]}, overwrite=True)
    assert layertap.open(path).rows.select(["a", "b"]).to_pylist()[0] == {"a": "text", "b": 2}


def test_an_append_has_nulls_or_its_own(path, write, caplog):
    layertap.label(path, {"text": ["cat"], "animal": ["yes"]}, on="text")
    cats = len(layertap.open(path).select(animal="yes"))
    layertap.extract(write("b.conllu", random_treebank(20, 1)), path, append=True)
    layertap.extract([{"words": ["otters"], "animal": ["yes"]}], path, append=True)
    assert len(layertap.open(path).select(animal="yes")) == cats + 1
    assert "has grown since" in caplog.text
    with pytest.raises(layertap.InputError, match='has labels named "animal"'):
        layertap.extract([{"text": "a fish", "animal": "yes"}], path, append=True)
    layertap.label(path, {"text": ["cat"], "animal": ["yes"]}, on="text", overwrite=True)
    assert layertap.open(path).select(animal="yes").rows == layertap.open(path).select(text="cat").rows


def test_damaged_labels_are_found_and_the_remedies_work(path, frame, cli, tmp_path):
    layertap.label(path, frame)
    (file,) = path.glob("labels/*.parquet")
    file.write_bytes(file.read_bytes()[:-20])
    assert (result := cli("info", path, "--verify")).code == 1
    assert "labels/" in result.err
    with pytest.raises(layertap.InputError, match=r"delete .*00000001\.json and run `layertap label`"):
        layertap.convert(path, tmp_path / "a.npz", to="npz")
    layertap.label(path, frame, overwrite=True)
    assert layertap.info(path, verify=True).complete
    layertap.extract(["the cat"], path, model=layertap.info(path).model, overwrite=True)
    assert "size" not in layertap.open(path).rows.column_names


def test_a_table_that_is_keyed_by_story_and_place_must_have_the_same_words(bert):
    words = pd.DataFrame(
        {"item": [1, 1, 1, 2, 2], "zone": [1, 2, 3, 1, 2], "word": ["the", "cat", "ran.", "a", "fish"]}
    )
    store = layertap.Encoder(bert, layers=0).encode(words, group_by="item")
    times = words.assign(word=["The", "cat", "ran", "a", "fish"], rt=[5, 4, 3, 2, 1])
    assert store.with_labels(times, on="item,zone").rows["rt"].to_pylist() == [5, 4, 3, 2, 1]
    with pytest.raises(layertap.InputError, match="cat"):
        store.with_labels(times.assign(zone=times.zone - 1), on="item,zone")
