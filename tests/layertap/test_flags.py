import inspect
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
