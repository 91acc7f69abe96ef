import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import layertap
from layertap_engine.backends.onnx.builder import GraphBuilder
from layertap_engine.models.network import Tensor
from reference import hidden_states, load, save_tiny_bert, snapshot, worst_error

ENCODE = "import layertap, sys; print(layertap.Encoder(sys.argv[1], precision='exact').encode('yes').vectors(3).sum())"


def test_the_documented_example_runs_in_plain_onnx_runtime(bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layertap.export_onnx(bert, "bert-onnx")
    page = (Path(__file__).parents[2] / "docs/onnx.md").read_text()
    example = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], example)
    expected = [hidden_states(bert, load(bert)[0](text).input_ids) for text in example["texts"]]
    assert worst_error(np.stack(example["layers"]), np.concatenate(expected, axis=1)) < 1e-5


def test_the_graph_stops_after_the_last_layer(bert, tmp_path):
    path = layertap.export_onnx(bert, tmp_path, layers="0,2")
    onnx.checker.check_model(path)
    graph = onnx.load(path, load_external_data=False).graph
    assert [output.name for output in graph.output] == ["layer_0", "layer_2"]
    assert sum(node.op_type == "MultiHeadAttention" for node in graph.node) == 2


def test_an_export_replaces_nothing_unasked(bert, tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    with pytest.raises(layertap.InputError, match="--overwrite"):
        layertap.export_onnx(bert, tmp_path)
    assert snapshot(tmp_path) == {"tokenizer.json": b"mine"}


def test_every_choice_of_layers_shares_one_file_of_weights(bert, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERTAP_CACHE", str(tmp_path))
    few = layertap.Encoder(bert, layers=1, precision="exact").encode("the cat")
    every = layertap.Encoder(bert, precision="exact").encode("the cat")
    np.testing.assert_array_equal(few.vectors(1), every.vectors(1))
    assert [len(list(tmp_path.glob(f"onnx/*/*.{suffix}"))) for suffix in ("bin", "onnx")] == [1, 2]


def test_concurrent_first_runs_agree_and_need_no_torch(bert, tmp_path):
    environment = os.environ | {"LAYERTAP_CACHE": str(tmp_path)}
    command = [sys.executable, "-c", ENCODE + "; assert 'torch' not in sys.modules", bert]
    runs = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(3)]
    assert len({run.communicate()[0] for run in runs}) == 1
    assert [run.returncode for run in runs] == [0, 0, 0]
    assert not list(tmp_path.rglob("*.tmp"))


def test_it_runs_without_a_writable_cache(bert, write, monkeypatch, caplog):
    monkeypatch.setenv("LAYERTAP_CACHE", str(write("file", "") / "cache"))
    assert layertap.Encoder(bert).encode("yes").vectors(3).any()
    assert caplog.text.count("LAYERTAP_CACHE") == 1


def test_padding_stays_hidden_from_huge_attention_scores(tmp_path):
    def sharpen(model):
        model.encoder.layer[0].attention.self.query.weight.mul_(1e5)

    encoder = layertap.Encoder(save_tiny_bert(tmp_path, edit=sharpen), precision="exact")
    batched = encoder.encode(["the cat ran", "a b c d e f g"]).select(record=0)
    np.testing.assert_allclose(batched.vectors(1), encoder.encode("the cat ran").vectors(1), atol=1e-5)


def test_a_weight_that_blocks_share_is_stored_once():
    builder, tensor = GraphBuilder("weights.bin"), Tensor("shared", (4,), lambda: np.ones(4, np.float32))
    builder.node("Add", builder.weight(tensor), builder.weight(tensor))
    assert len(onnx.load_from_string(builder.serialise()).graph.initializer) == 1
