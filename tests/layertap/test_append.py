"""Two halves, appended or opened together, are the whole."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.dataset
import pytest

import layertap
from layertap_engine.pipeline import compute
from reference import assert_same_store, random_treebank, snapshot

RELEASED = Path(__file__).parents[1] / "released/d54b843"


@pytest.fixture(autouse=True)
def _halves(monkeypatch, tmp_path, write):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("abc"):
        write(f"{name}.conllu", random_treebank(60, seed))


@pytest.fixture
def extract(bert):
    return lambda inputs, output="s", **options: layertap.extract(inputs, output, model=bert, part_rows=100, **options)


@pytest.fixture
def interrupted(extract, monkeypatch):
    """A store of a.conllu, whose append of b.conllu stopped after two parts."""
    before, commit, done = extract("a.conllu"), compute.commit_part, []

    def commit_two(*arguments):
        if len(done) == 2:
            raise KeyboardInterrupt
        done.append(commit(*arguments))

    with monkeypatch.context() as patch:
        patch.setattr(compute, "commit_part", commit_two)
        with pytest.raises(KeyboardInterrupt):
            layertap.extract("b.conllu", "s", append=True)
    return before


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"format": "parquet", "precision": "exact", "layers": "1,-1", "pool": "first"},
        {"unit": "token", "special": "keep", "sites": "all", "max_length": 8},
        {"unit": "sentence", "pool": "cls", "ablate": "position"},
        {"words": "otters", "where": "deprel=obj"},  # the last records have no hit, and still count
        {"ablate": "order", "seed": 5},
    ],
    ids=str,
)
def test_halves_are_the_whole(extract, options):
    whole = extract(["a.conllu", "b.conllu", "c.conllu"], "whole", **options)
    extract("a.conllu", **options)
    layertap.extract("b.conllu", "s", append=True)
    assert_same_store(layertap.extract("c.conllu", "s", append=True), whole, exact=not options.get("precision"))
    appended, at_once = layertap.info("s", verify=True).counts, layertap.info(whole).counts
    assert replace(appended, computed=at_once.computed) == at_once  # a repeated sentence runs once in each chunk
    assert len(pyarrow.dataset.dataset("s/rows", format=options.get("format", "arrow")).to_table()) == len(whole)
    if "ablate" not in options:
        thirds = [extract(f"{name}.conllu", name, **options).path for name in "abc"]
        assert_same_store(layertap.open(thirds), whole, exact=not options.get("precision"))


def test_an_appended_store_lines_up_with_the_whole(extract):
    whole = extract(["a.conllu", "b.conllu"], "whole", pool="first")
    extract("a.conllu")
    assert layertap.compare(layertap.extract("b.conllu", "s", append=True), whole, layers=1).rows == len(whole)


def test_what_is_there_changes_nothing(extract, cli):
    extract("a.conllu")
    assert "Appended" in cli("extract", "b.conllu", "-o", "s", "--append").err
    before = snapshot(Path("s"))
    shutil.copy("b.conllu", "copy.conllu")
    for inputs in (["a.conllu"], ["copy.conllu"], ["b.conllu", "a.conllu"]):
        result = cli("extract", *inputs, "-o", "s", "--append")
        assert (result.code, "already in s, so nothing changes" in result.err) == (0, True)
    assert len(extract("a.conllu").records) == 120
    assert snapshot(Path("s")) == before
    assert "Passing over what is already in" in cli("extract", "a.conllu", "c.conllu", "-o", "s", "--append").err
    assert layertap.info("s").inputs == ("a.conllu", "b.conllu", "c.conllu")


def test_readers_see_the_old_store_until_it_has_resumed(interrupted, extract, cli, caplog):
    assert_same_store(layertap.open("s"), interrupted)
    assert "unfinished append" in caplog.text
    assert layertap.info("s", verify=True).unfinished_append == ("b.conllu",)
    assert "unfinished append of b.conllu" in cli("extract", "c.conllu", "-o", "s", "--append").err
    assert "Resuming" in cli("extract", "b.conllu", "-o", "s", "--append").err
    assert_same_store(layertap.open("s"), extract(["a.conllu", "b.conllu"], "whole"))
    assert len(interrupted.vectors(1)) == len(interrupted) < len(layertap.open("s"))


def test_an_unfinished_append_can_be_given_up(interrupted, extract):
    replaced = layertap.extract("c.conllu", "s", append=True, overwrite=True)
    assert_same_store(replaced, extract(["a.conllu", "c.conllu"], "whole"))
    assert len(layertap.extract("b.conllu", "s", append=True, overwrite=True).records) == 180


def test_giving_up_needs_no_new_input(interrupted):
    assert_same_store(layertap.extract("a.conllu", "s", append=True, overwrite=True), interrupted)
    assert layertap.info("s").unfinished_append == ()


def test_another_column_is_another_input(extract, write):
    extract(write("a.csv", "text,other\nthe cat,a fish\n"))
    assert len(layertap.extract("a.csv", "s", append=True, text_column="text").records) == 1
    layertap.extract(write("b.csv", "text,other\nno,they ran\n"), "s", append=True, text_column="other")
    assert len(layertap.extract("a.csv", "s", append=True).records) == 2
    assert len(layertap.extract("a.csv", "s", append=True, text_column="other").records) == 3


def test_a_recipe_carries_over(pretrained):
    options = {"model": pretrained("sentence-transformers/all-MiniLM-L6-v2"), "recipe": "sentence-transformers"}
    whole = layertap.extract(["the cat", "a fish"], "whole", backend="onnx", **options)
    layertap.extract(["the cat"], "s", backend="onnx", **options)
    np.testing.assert_allclose(layertap.extract(["a fish"], "s", append=True).vectors(-1), whole.vectors(-1), atol=1e-3)


def test_the_last_shard_commits(extract):
    first = len(extract("a.conllu"))
    layertap.extract("b.conllu", "s", append=True, plan=True)
    sizes = [len(layertap.extract("b.conllu", "s", append=True, shard=(shard, 3))) for shard in (2, 0, 1, 1)]
    assert sizes == [first, first, *[len(extract(["a.conllu", "b.conllu"], "whole"))] * 2]


def test_an_append_is_repaired(extract, cli):
    extract("a.conllu")
    expected = layertap.extract("b.conllu", "s", append=True).vectors(2)
    max(Path("s/records").iterdir()).write_bytes(b"garbled")
    with pytest.raises(layertap.InputError, match="`layertap extract --append` that read it"):
        extract("a.conllu")
    np.testing.assert_array_equal(layertap.extract("b.conllu", "s", append=True).vectors(2), expected)
    Path("s/appends/00000001.json").unlink()
    assert "is damaged" in cli("extract", "c.conllu", "-o", "s", "--append", "--overwrite").err
    assert len(extract("c.conllu", overwrite=True).records) == 60
    assert not list(Path("s/appends").iterdir())


def test_columns_are_added_and_widened(extract, write):
    one = write("a.jsonl", '{"words": ["the", "cat"], "n": [1, 2], "id": 1}\n{broken\n')
    two = write("b.jsonl", '{broken\n{"words": ["fish"], "n": [0.5], "tag": ["N"], "id": "x"}\n')
    whole = extract([one, two], "whole", on_error="skip")
    extract(one, on_error="skip")
    assert_same_store(layertap.extract(two, "s", append=True), whole)
    assert layertap.open("s").rows.select(["record", "n", "tag"]).to_pydict() == {
        "record": [0, 0, 3],
        "n": [1, 2, 0.5],
        "tag": [None, None, "N"],
    }
    joined = layertap.open([extract(one, "one", on_error="skip"), extract(two, "two", on_error="skip")])
    assert joined.rows.select(whole.rows.column_names).equals(whole.rows)
    assert (joined.skipped.equals(whole.skipped), len(joined.select(id="x"))) == (True, 1)


def test_a_layout_carries_over_where_it_applies(extract, write):
    extract(write("a.csv", "text,review\nno,the cat\n"), text_column="review")
    layertap.extract(write("b.csv", "text,review\nno,a fish\n"), "s", append=True)
    layertap.extract(write("c.txt", "otters ran\n"), "s", append=True)
    layertap.extract(["they eat"], "s", append=True)
    store = layertap.extract("a.csv", "s", append=True, text_column="text")
    assert store.records["text"].to_pylist() == ["the cat", "a fish", "otters ran", "they eat", "no"]


@pytest.mark.parametrize("name", ["arrow", "parquet"])
def test_format_1_grows_and_takes_labels(name):
    old = layertap.open(shutil.copytree(RELEASED / "stores" / name, "s"))
    manifest = Path("s/manifest.json").read_bytes()
    grown = layertap.extract("c.conllu", "s", append=True, model=RELEASED / "model")
    layertap.label("s", {"record": [0], "mark": [7]})
    assert grown.rows[: len(old)].equals(old.rows)
    assert grown.records["record"][len(old.records)].as_py() > old.records["record"][-1].as_py()
    np.testing.assert_array_equal(grown.vectors(old.layers[-1])[: len(old)], old.vectors(old.layers[-1]))
    assert layertap.open("s").select(mark=7).rows["text"] == old.select(record=0).rows["text"]
    assert (Path("s/manifest.json").read_bytes(), layertap.info("s", verify=True).complete) == (manifest, True)


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("b.conllu -o absent --append", "Leave out --append"),
        ("b.conllu -o s --append --pool mean", "--pool first (now mean)"),
        ("b.conllu -o s --append --layers 1", "--layers 0-3 (now 1)"),
        ("b.conllu -o s --append --word cat", "--words unset (now cat)"),
        ("b.conllu -o s --append --format parquet", "--format arrow"),
        ("pairs.csv -o s --append --pair-column second", "only one has pairs"),
        ("b.conllu -o s --pool first --model {bert}", "give --append"),
    ],
)
def test_refusals_change_nothing(extract, cli, write, bert, arguments, names):
    write("pairs.csv", "text,second\nthe cat,a fish\n")
    before = snapshot(extract("a.conllu", pool="first").path)
    result = cli("extract", *arguments.format(bert=bert).split())
    assert (result.code, names in result.err) == (2, True), result.err
    assert (snapshot(Path("s")), Path("absent").exists()) == (before, False)


def test_stores_that_differ_are_not_joined(extract, tiny):
    one = extract("a.conllu")
    with pytest.raises(layertap.InputError, match=r"--layers \(0-3 and 1\); --pool \(mean and max\)"):
        layertap.open([one, extract("b.conllu", "other", pool="max", layers=1)])
    with pytest.raises(layertap.InputError, match="differ in --model"):
        layertap.open([one, layertap.extract("b.conllu", "gpt", model=tiny("gpt2"))])
    with pytest.raises(layertap.InputError, match="given twice"):
        layertap.open(["s", "s"])


def test_a_repeated_train_reads_them_all(extract, cli):
    for name in "abc":
        extract(f"{name}.conllu", name)
    extract(["a.conllu", "b.conllu"], "whole")
    rest = "--test", "c", "--target", "upos", "--layers", 2, "--json"
    joined, whole = (
        json.loads(cli("probe", *train.split(), *rest).out) for train in ("--train a --train b", "--train whole")
    )
    assert (joined["examples"], joined["layers"]) == (whole["examples"], whole["layers"])
    nouns = layertap.open([layertap.open("a").select(upos="NOUN"), layertap.open("b").select(upos="NOUN")])
    np.testing.assert_array_equal(nouns.vectors(1), layertap.open("whole").select(upos="NOUN").vectors(1))
