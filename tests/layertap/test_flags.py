import inspect
import json
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import layertap
from layertap.cli.commands import FLAGS, commands
from layertap_engine.config.flags import ExtractorFlags

CLASSES = layertap.Encoder, layertap.Vectorizer, layertap.Store, layertap.Features
FUNCTIONS = [one for one in map(layertap.__getattr__, layertap.__all__) if inspect.isfunction(one)]
FUNCTIONS += [layertap.Encoder.__init__, layertap.Vectorizer.__init__]
FUNCTIONS += [one for kind in CLASSES for name, one in vars(kind).items() if inspect.isfunction(one) and name[0] != "_"]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__qualname__)
def test_every_argument_is_documented(function):
    documented = set(re.findall(r"`(\w+)`|^ {4}(\w+): ", inspect.getdoc(function) or "", re.M))
    assert inspect.signature(function).parameters.keys() - {"self"} <= {"".join(names) for names in documented}


def test_numpys_integers_become_plain_ones():
    assert type(ExtractorFlags(max_length=np.int64(9)).max_length) is int


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"unit": "line"}, "--unit cannot be 'line'. Choose from: word, token"),
        ({"dtype": "int8"}, "--dtype cannot be 'int8'"),
        ({"max_per_word": 1.5}, "--max-per-word cannot be 1.5. Give a whole number, 1 or more"),
        ({"spans": False}, "--spans cannot be False"),
        ({"text_column": ""}, "--text-column cannot be ''"),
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


def test_numpys_strings_and_none_make_the_plain_store(bert, tmp_path):
    def manifest(**flags):
        layertap.extract(["the cat"], tmp_path / "a", overwrite=True, backend="onnx", **flags)
        return (tmp_path / "a/manifest.json").read_text()

    odd = {"model": np.str_(bert), "pool": np.str_("max"), "spans": None, "seed": None}
    assert manifest(**odd) == manifest(model=bert, pool="max")


def test_a_bad_flag_leaves_the_old_one_whole(bert, tmp_path):
    layertap.extract(["the cat"], tmp_path / "a", model=bert, backend="onnx")
    with pytest.raises(layertap.InputError, match="--text-column cannot be 1"):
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


@pytest.mark.parametrize("name", FLAGS)
def test_a_command_and_its_function_take_the_same_flags(name):
    options = {one.name for one in commands.commands[name.replace("_", "-")].params} - {"as_json"}
    assert options == inspect.signature(getattr(layertap, name)).parameters.keys() - {"tokenizer"}
    assert name == "cache" or {"threads", "quiet"} <= options


def test_help_lists_the_options_in_sections(cli):
    parts = re.split(r"(?m)^(\S.*):\n", cli("extract", "--help").out)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    assert "--shard" in sections["Several machines"]
    assert "--text-column" in sections["Reading the input"]
    assert max(len(re.findall(r"(?m)^  -", text)) for text in sections.values()) <= 12


def test_help_imports_nothing_heavy():
    program = "import sys, layertap.cli.main; print({'numpy', 'pyarrow', 'numba'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_threads_hold_while_a_command_works_and_no_longer(treebank, monkeypatch):
    usual, seen = pa.cpu_count(), []
    monkeypatch.setattr("layertap.studies.stats.stats.require_a_pair", lambda *_: seen.append(pa.cpu_count()))
    layertap.stats(treebank(), threads=usual + 1)
    assert (seen, pa.cpu_count()) == ([usual + 1], usual)


def test_a_flag_at_its_default_still_counts_as_given():
    flags = ExtractorFlags(special="drop", long=None).but(unit="token")
    assert [flags.is_given(name) for name in ("special", "unit", "long", "pool")] == [True, True, False, False]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: layertap.stats(None), layertap.InputError, "`store` cannot be None"),
        (lambda: layertap.Encoder(mask="no"), layertap.InputError, "--mask cannot be 'no'"),
        (lambda: layertap.stats("a.store", layer=3), TypeError, r"^stats\(\): .* keyword argument 'layer'"),
    ],
)
def test_a_wrong_call_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_none_leaves_out_the_transform_of_geometry(treebank):
    assert layertap.geometry(treebank(), layers=1, transform=None).transformed == {}
