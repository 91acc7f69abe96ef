import json
import re
import shlex
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
from neurox.data.loader import load_activations

import layertap
from layertap.exports import projector, selected
from reference import TREEBANK, all_layers, snapshot, words_of


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch, tmp_path):
    monkeypatch.setattr(selected, "BLOCK_VALUES", 500)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small(bert, write):
    """It has a word with no tokens, and nulls."""
    return layertap.extract(write("a.conllu", TREEBANK), "small", model=bert, backend="onnx")


def read_table(path, file_format):
    return pyarrow.dataset.dataset(path, format=file_format).to_table()


@pytest.mark.parametrize("to", ["arrow", "parquet"])
def test_a_table_holds_the_stores_rows(treebank, small, to):
    store = treebank()
    rows = read_table(store.path / "rows", "arrow")
    assert read_table(layertap.convert(store, "all", to=to), to).select(rows.column_names).equals(rows)

    layertap.convert(
        small, "some", to=to, layers="1-2", combine="sum", where="record=1", transform="zscore", fit_on=store
    )
    table, view = read_table("some", to), small.select(record=1)
    assert table.select(view.rows.column_names).equals(view.rows)
    assert table["vectors"].type.value_type == pa.float32()
    expected = sum(view.vectors(layer, transform="zscore", fit_on=store) for layer in (1, 2))
    np.testing.assert_allclose(table["vectors"].to_pylist(), expected, atol=1e-5)


@pytest.mark.parametrize("to", ["parquet", "npz", "projector"])
def test_the_records_columns_go_with_their_rows(bert, caplog, to):
    corpus = [{"words": ["a", "cat"], "genre": "news", "tag": "x"}, {"words": ["ran"], "genre": "web", "tag": ["V"]}]
    store = layertap.extract([row | {"notes": "n" * 5000} for row in corpus], "store", model=bert, backend="onnx")
    layertap.convert(store, path := Path(f"out.{to}"), to=to, layers=1, where="index=0")
    if to == "projector":
        found = pd.read_csv(path / "metadata.tsv", sep="\t")
    else:
        found = dict(np.load(path)) if to == "npz" else pd.read_parquet(path)
    assert (list(found["genre"]), found["record_tag"][0], found["tag"][1]) == (["news", "web"], "x", "V")
    assert ("notes" in found, "Leaving out the records' column notes" in caplog.text) == (False, True)


def test_npz_loads_without_pickle(small):
    with np.load(layertap.convert(small, "a.npz", to="npz", layers=[0, 3], dtype="float32")) as arrays:
        assert set(arrays) == {"layer_0", "layer_3", *small.rows.column_names, *small.records.column_names}
        np.testing.assert_array_equal(arrays["layer_3"], small.vectors(3), strict=True)
        for name, null in {"text": None, "xpos": "", "position": -1}.items():
            assert arrays[name].tolist() == small.rows[name].fill_null(null).to_pylist()


@pytest.mark.parametrize("special", ["drop", "keep"])
def test_neurox_reads_its_export(treebank, special):
    layertap.convert(treebank(special=special), "a.hdf5", to="neurox")
    activations, layers = load_activations("a.hdf5")
    store, sentences = treebank(), words_of(treebank())
    assert (layers, list(map(len, activations))) == (4, list(map(len, sentences)))
    np.testing.assert_allclose(
        np.concatenate(activations), np.hstack(all_layers(store)), atol=1e-2 * (special == "keep")
    )
    with h5py.File("a.hdf5") as file:
        assert set(file) == {"sentence_to_index", *map(str, range(150))}
        assert (file["0"].dtype, file["sentence_to_index"].shape) == (np.float32, (1,))


def test_neurox_numbers_repeats_and_warns_of_empty_records(bert, caplog):
    corpus = [["a"], ["a", "(Occurrence", "2)"], [], ["a"], ["a"]]
    layertap.convert(layertap.extract(corpus, "store", model=bert, backend="onnx"), "a.hdf5", to="neurox")
    with h5py.File("a.hdf5") as file:
        keys = ["a", "a (Occurrence 2)", "a (Occurrence 3)", "a (Occurrence 4)"]
        assert list(json.loads(file["sentence_to_index"][0]).items()) == list(zip(keys, "0123", strict=True))
    assert list(map(len, load_activations("a.hdf5")[0])) == [1, 3, 1, 1]
    assert "skipped or empty" in caplog.text


def test_the_command_in_the_error_makes_a_store_for_bert_jsonl(cli, bert, write):
    write("my file.csv", 'q,a\n"say ""100%b""",the cat\nyes,no\n')
    cli("extract", "my file.csv", "-o", "words", "--model", bert, "--text-column", "q", "--pair-column", "a")
    refusal = cli("convert", "words", "--to", "bert-jsonl", "-o", "a.json")
    assert refusal.code == 2
    assert cli(*shlex.split(refusal.err.partition("with: layertap ")[2])).code == 0
    assert cli("convert", "new.store", "--to", "bert-jsonl", "-o", "a.json").out == "a.json\n"

    store, lines = layertap.open("new.store"), list(map(json.loads, Path("a.json").read_text().splitlines()))
    assert [line["linex_index"] for line in lines] == [0, 1]
    assert [one["token"] for one in lines[1]["features"]] == ["[CLS]", "yes", "[SEP]", "n", "##o", "[SEP]"]
    assert [one["token"] for line in lines for one in line["features"]] == store.rows["text"].to_pylist()
    assert [layer["index"] for layer in lines[0]["features"][0]["layers"]] == [-3, -2, -1]
    np.testing.assert_allclose(
        np.concatenate(load_activations("a.json")[0]), np.hstack(all_layers(store)[1:]), atol=6e-7
    )
    assert "layer 0" in cli("convert", "new.store", "--to", "bert-jsonl", "-o", "b.json", "--layers", "0-1").err


def test_the_projector_gets_one_line_for_each_point(bert, monkeypatch):
    corpus = [{"words": ["a\tb", "\u00ad", "c\nd", "e"], "tag": ["x", "y", None, "z"]}]
    store = layertap.extract(corpus, "store", model=bert, backend="onnx")
    folder = layertap.convert(store, "board", to="projector")
    header, *lines = [line.split("\t") for line in (folder / "metadata.tsv").read_text().splitlines()]
    assert [(line[0], line[header.index("tag")]) for line in lines] == [("a b", "x"), ("c d", ""), ("e", "z")]
    np.testing.assert_allclose(np.loadtxt(folder / "vectors_layer_2.tsv"), store.vectors(2)[store.valid], atol=6e-7)

    monkeypatch.setattr(projector, "MAX_POINTS", 2)
    (folder / "notes.txt").touch()
    layertap.convert(store, "board", to="projector", layers=1, overwrite=True)
    assert set(snapshot(folder)) == {"metadata.tsv", "vectors.tsv", "projector_config.pbtxt", "notes.txt"}
    indices = np.loadtxt(folder / "metadata.tsv", int, delimiter="\t", skiprows=1, usecols=header.index("index"))
    assert len(indices) == 2
    np.testing.assert_allclose(np.loadtxt(folder / "vectors.tsv"), store.vectors(1)[indices], atol=6e-7)


def test_tensorboard_reads_the_projector_export(treebank):
    from tensorboard.plugins.base_plugin import TBContext
    from tensorboard.plugins.projector.projector_plugin import ProjectorPlugin
    from werkzeug.test import Client

    store = treebank()
    routes = ProjectorPlugin(TBContext(logdir=str(layertap.convert(store, "board", to="projector")))).get_plugin_apps()
    ask = lambda route: Client(routes[route]).get("/?run=.&name=layer_2")  # noqa: E731
    assert [one["tensorShape"] for one in ask("/info").json["embeddings"]] == [[len(store), 32]] * 4
    np.testing.assert_allclose(np.frombuffer(ask("/tensor").data, "<f4").reshape(-1, 32), store.vectors(2), atol=6e-7)
    assert [line.split("\t")[0] for line in ask("/metadata").text.splitlines()[1:]] == store.rows["text"].to_pylist()


@pytest.mark.parametrize(("unit", "dtype"), [("token", None), ("word", "float32")])
def test_saelens_reads_its_export(treebank, caplog, unit, dtype):
    from sae_lens import ActivationsStore, CacheActivationsRunnerConfig

    store = treebank(unit=unit)
    layertap.convert(store, "cache", to="saelens", layers=1, context_size=5)
    folder = layertap.convert(store, "cache", to="saelens", context_size=16, dtype=dtype, overwrite=True)
    assert f"last {len(store) % 16} rows" in caplog.text
    shape = {
        "hook_name": "layer_2",
        "d_in": 32,
        "context_size": 16,
        "model_batch_size": 1,
        "training_tokens": len(store),
    }
    config = CacheActivationsRunnerConfig(
        dataset_path="", model_name="", new_cached_activations_path=str(folder), device="cpu", **shape
    )
    reader = ActivationsStore.from_cache_activations(None, config)
    vectors, ids = zip(*(reader.get_raw_llm_batch(True) for _ in range(len(store) // 16)), strict=True)
    np.testing.assert_array_equal(np.concatenate(vectors), store.vectors(2)[: len(store) // 16 * 16])
    if unit == "token":
        assert np.concatenate(ids).tolist() == store.rows["token_id"].to_pylist()[: len(store) // 16 * 16]
    with pytest.raises(StopIteration):
        reader.get_raw_llm_batch(True)


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("--to saelens -o new", "Lower --context-size"),
        ("--to saelens -o small --context-size 1 --overwrite", "new or empty folder"),
        ("--to npz -o a.npz --context-size 1", "Leave out --context-size"),
        ("--to npz -o a.conllu", "--overwrite"),
        ("--to npz -o small --overwrite", "is a folder"),
        ("--to arrow -o small/rows/part-00000000.arrow --overwrite", "store's own files"),
        ("--to npz -o a.conllu/a.npz", "Cannot write into"),
        ("--to projector -o small/rows", "store's own files"),
        ("--to neurox -o a.h5", ".hdf5"),
        ("--to neurox -o a.hdf5 --dtype float16", "--dtype"),
        ("--to projector -o a.conllu", "is a file"),
        ("--to npz -o a.npz --where upos=none", "no rows"),
        ("--to npz -o a.npz --layers 9", "no layer 9"),
    ],
)
def test_a_mistake_touches_nothing(cli, small, tmp_path, arguments, names):
    before = snapshot(tmp_path)
    result = cli("convert", "small", *arguments.split())
    assert (result.code, names in result.err, snapshot(tmp_path)) == (2, True, before)


@pytest.mark.parametrize("to", ["parquet", "npz", "neurox", "projector"])
def test_a_failed_export_leaves_the_earlier_one(small, tmp_path, monkeypatch, to):
    def fill_the_disk(*arguments):
        raise OSError(28, "full")

    layertap.convert(small, "a.hdf5", to=to)
    before = snapshot(tmp_path)
    monkeypatch.setattr(selected.Selected, "read", fill_the_disk)
    with pytest.raises(layertap.LayertapError, match="No space left"):
        layertap.convert(small, "a.hdf5", to=to, overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("file_format", ["arrow", "parquet"])
def test_the_manuals_lines_read_every_format(treebank, tmp_path, monkeypatch, file_format):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    store = treebank(format=file_format)
    Path("dev.store").symlink_to(store.path)
    page = (Path(__file__).parents[2] / "docs/exports.md").read_text()
    tools = re.findall(r"^### (.+?)\n.*?```python\n(.*?)```", page, re.DOTALL | re.MULTILINE)
    assert [tool for tool, _ in tools] == ["pandas", "Polars", "datasets", "DuckDB", "NumPy", "NeuroX"]
    for to, name in {"arrow": "dev.arrow", "parquet": "dev.parquet", "npz": "dev.npz", "neurox": "dev.hdf5"}.items():
        layertap.convert(store, name, to=to)
    for tool, code in tools:
        if file_format == "arrow" and tool != "DuckDB":
            code = code.replace("parquet", {"pandas": "feather", "Polars": "ipc"}.get(tool, "arrow"), 1)
            code = code.replace("dev.parquet", "dev.arrow")
        for own in (code, re.sub(f"dev.{file_format}", "dev.store/rows/part-00000000." + file_format, code)):
            exec(own, names := {})
            assert len(names["X"]) > 200
            np.testing.assert_array_equal(names["X"], store.vectors(2)[: len(names["X"])], err_msg=tool)
