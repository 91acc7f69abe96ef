import inspect
import json
import re

import numpy as np
import pytest

import layertap
from layertap_engine.config.flags import ExtractFlags

CLASSES = layertap.Encoder, layertap.Vectorizer, layertap.Store, layertap.Features
FUNCTIONS = [one for one in map(layertap.__getattr__, layertap.__all__) if inspect.isfunction(one)]
FUNCTIONS += [layertap.Encoder.__init__, layertap.Vectorizer.__init__]
FUNCTIONS += [one for kind in CLASSES for name, one in vars(kind).items() if inspect.isfunction(one) and name[0] != "_"]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__qualname__)
def test_every_argument_is_documented(function):
    documented = set(re.findall(r"`(\w+)`|^ {4}(\w+): ", inspect.getdoc(function) or "", re.M))
    assert inspect.signature(function).parameters.keys() - {"self"} <= {"".join(names) for names in documented}


def test_numpys_integers_become_plain_ones():
    assert type(ExtractFlags(max_length=np.int64(9)).max_length) is int


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"unit": "line"}, "--unit cannot be 'line'. Choose from: word, token"),
        ({"dtype": "int8"}, "--dtype cannot be 'int8'"),
        ({"max_per_word": 1.5}, "--max-per-word cannot be 1.5. Give a whole number, 1 or more"),
        ({"seed": "one"}, "--seed cannot be 'one'"),
    ],
)
def test_a_bad_value_is_refused_before_any_work(flags, message):
    with pytest.raises(layertap.InputError, match=message):
        layertap.extract("absent.txt", "absent.store", model="nobody/nothing", **flags)


def test_a_missing_flag_is_named(cli):
    assert "'-o'" in cli("extract", "a.txt").err
    assert "'--to'" in cli("convert", "a.store", "-o", "a.npz").err


def test_importing_everything_leaves_the_importers_version_alone():
    exec("from layertap import *", names := {"__version__": "mine"})
    assert (names["__version__"], names["extract"]) == ("mine", layertap.extract)
    assert re.match(r"\d+\.\d+", layertap.__version__)


def test_numpys_strings_and_false_values_make_the_plain_store(bert, tmp_path):
    def manifest(**flags):
        layertap.extract(["the cat"], tmp_path / "a", overwrite=True, backend="onnx", **flags)
        return (tmp_path / "a/manifest.json").read_text()

    odd = {"model": np.str_(bert), "pool": np.str_("max"), "spans": False, "text_column": 0, "dtype": "", "seed": None}
    assert manifest(**odd) == manifest(model=bert, pool="max")


def test_what_a_store_cannot_record_leaves_the_old_one_whole(bert, tmp_path):
    layertap.extract(["the cat"], tmp_path / "a", model=bert, backend="onnx")
    with pytest.raises(layertap.InputError, match="text_column"):
        layertap.extract(["yes"], tmp_path / "a", model=bert, text_column=1, overwrite=True)
    assert len(layertap.open(tmp_path / "a")) == 2


@pytest.mark.parametrize("arguments", [["-o", "\udcff"], ["-o", "a", "--where", "upos=\udcff"]])
def test_an_argument_that_is_not_utf8(cli, bert, write, monkeypatch, arguments):
    monkeypatch.chdir(write("a.txt", "yes").parent)
    result = cli("extract", "a.txt", "--model", bert, *arguments)
    assert (result.code, "is not UTF-8" in result.err) == (2, True)


def test_a_repeated_flag_is_not_dropped(cli, bert, treebank, write, tmp_path):
    result = cli("stats", treebank().path, "--layers", "0", "--layers", "1")
    assert (result.code, "--layers is given 2 times" in result.err) == (2, True)
    first, second = (write(f"{name}.csv", "text,label\n" + f"{name},{name}\n" * 4) for name in ("cat", "ran"))
    flags = "--dev", first, "--test", first, "--target", "label", "--model", bert, "--json", "-o", tmp_path / "a"
    assert json.loads(cli("finetune", "--train", first, "--train", second, *flags).out)["examples"]["train"] == 8


@pytest.mark.parametrize("command", ["stats", "senses --word cat", "probe --target upos"])
def test_transform_none_is_the_raw_vectors(cli, treebank, command):
    name, *flags = command.split()
    none, scored = (cli(name, treebank().path, *flags, "--transform", one, "--json") for one in ("none", "zscore"))
    assert (none.code, scored.code, none.out != scored.out) == (0, 0, True)
    assert "none" not in json.loads(none.out).values()


def test_word_and_words_are_taken_alike(cli, bert, treebank, tmp_path):
    one, other = (cli("senses", treebank().path, flag, "cat", "--layers", "1") for flag in ("--word", "--words"))
    assert (one.code, one.out) == (0, other.out)
    store = layertap.extract(["the cat , ran"], tmp_path / "a", model=bert, word=[",", "ran"], words="cat")
    assert store.rows["text"].to_pylist() == ["cat", ",", "ran"]


def test_stats_says_that_it_needs_no_seed(cli, treebank):
    assert "--seed changes nothing" in cli("stats", treebank().path, "--seed", "1").err
