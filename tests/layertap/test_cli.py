import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import layertap
from layertap.benchmark import random_bert
from layertap.output import progress
from reference import TREEBANK, snapshot


@pytest.fixture
def folder(write, tmp_path, monkeypatch):
    write("a.conllu", TREEBANK)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_extract_then_info_and_stats(cli, bert, folder, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    extracted = cli("extract", "a.conllu", "-o", "[bold]store", "--model", bert, "--layers", "-1")
    assert extracted.code == 0
    assert "9 rows, about" in extracted.err
    assert "tokens/s, 0:00:00 left" in extracted.err
    assert "[bold]store (complete)" in extracted.out
    assert "9 (0 unknown, 1 dropped)" in extracted.out
    assert cli("info", "[bold]store").out == extracted.out
    assert json.loads(cli("info", "[bold]store", "--json").out)["counts"]["records"] == 2

    result = json.loads(cli("stats", "[bold]store", "--json").out)
    assert result["rows"] == 8
    assert result["layers"][0].keys() == {"layer", "anisotropy", "mean_norm", "top_dims", "site"}
    assert result["layers"][0]["top_dims"][0].keys() == {"dim", "share", "mean", "std"}
    assert f"{result['layers'][0]['anisotropy']:.4f}" in cli("stats", "[bold]store").out


def test_quiet_json(cli, bert, folder):
    result = cli("extract", "a.conllu", "-o", "store", "--model", bert, "--quiet", "--json")
    assert (json.loads(result.out)["rows"], result.err) == (9, "")


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("missing.txt -o new/store", "missing.txt"),
        ("a.conllu broken.conllu -o new/store", "broken.conllu, line 1"),
        ("a.conllu broken.conllu -o empty", "broken.conllu, line 1"),
        ("a.conllu -o new --model nobody/nothing", "nobody/nothing"),
        ("a.conllu -o new --model ./nowhere", "./nowhere"),
        ("a.conllu -o new --layers 4", "no layer 4"),
        ("a.conllu -o new --unit line", "--unit"),
        ("a.conllu -o new --pool cls", "--unit sentence"),
        ("a.conllu -o new --max-length 49", "3 to 48"),
        ("a.conllu -o new --long error --max-length 8", "a.conllu, line 4"),
        ("a.conllu -o new --backend native --precision exact", "--precision exact"),
        ("a.conllu -o new --threads 0", "--threads"),
        ("a.conllu -o new --encoding klingon", "--encoding"),
        ("a.conllu -o a.conllu", "is a file"),
        ("a.conllu -o a.conllu/store", "Cannot write"),
        ("a.conllu -o mine --overwrite", "not a layertap store"),
        ("a.conllu -o site --overwrite", "not a layertap store"),
    ],
)
def test_a_mistake_is_one_line_and_touches_nothing(cli, bert, folder, write, monkeypatch, arguments, names):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in ("mine/rows", "site", "empty"):
        (folder / name).mkdir(parents=True)
    write("site/manifest.json", '{"format": 1}')
    write("broken.conllu", "oops")
    before = snapshot(folder)
    result = cli("extract", "--model", bert, *arguments.split())
    assert (result.code, result.out) == (2, "")
    (line,) = result.err.splitlines()
    assert line.startswith("Error: ")
    assert names in line
    assert snapshot(folder) == before


def test_an_interruption_exits_with_130(cli, monkeypatch):
    def interrupt(**options):
        raise KeyboardInterrupt

    monkeypatch.setattr("layertap.info", interrupt)
    assert cli("info", "store").code == 130


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "layertap", "extract", "--help"], capture_output=True
    )
    assert b"--layers" in result.stdout
    assert b"click" in result.stderr
    assert b"numpy" not in result.stderr


@pytest.mark.parametrize("arguments", ["stats", "search --row 0", "senses --word the --method linkage"])
def test_a_study_starts_without_heavy_imports(bert, folder, arguments):
    layertap.extract(["the cat saw the dog", "the end"], "store", model=bert, quiet=True)
    program = "import sys, layertap.cli.main as cli; cli.main(); print({'sklearn', 'pandas'} & sys.modules.keys())"
    command = [sys.executable, "-c", program, *arguments.split(), "store"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.endswith("set()\n"), result.stderr


def test_the_results_of_every_release_print_without_heavy_imports():
    program = """
import pathlib, pickle, sys
from layertap.output.text import to_text
from layertap.reporting.saved import load_result

released = pathlib.Path(sys.argv[1])
results = [load_result(str(file)) for file in released.glob("*/results/*.json")]
for file in released.glob("*/pickles/results.pickle"):
    results += [result for result, _ in pickle.loads(file.read_bytes()).values()]
assert len(results) > 30 and all(to_text(result.sheet()) for result in results)
print({"matplotlib", "sklearn", "pandas"} & sys.modules.keys())
"""
    released = Path(__file__).parents[1] / "released"
    result = subprocess.run([sys.executable, "-c", program, released], capture_output=True, text=True)
    assert result.stdout == "set()\n", result.stderr


@pytest.mark.parametrize(
    ("mix", "score", "text"),
    [
        ({"mlp_in_1": "float32", "mlp_in_2": "float32"}, None, "2 of the blocks' 12 matrix products run in float32"),
        ({"attn_in_1": "fine"}, None, "1 of the blocks' 12 matrix products runs in fine int16"),
        (
            {"attn_in_1": "fine", "head_3": "float32"},
            "pll",
            "1 matrix product runs in float32, and 1 in fine int16",
        ),
    ],
)
def test_the_summary_says_which_products_need_more_precision(treebank, mix, score, text):
    info = layertap.info(treebank())
    assert replace(info, mix=mix, options=info.options | {"score": score}).sheet().facts["precision"] == text


def test_bench_states_speed_against_gemm(cli, bert):
    result = json.loads(cli("bench", "--model", bert, "--seconds", "0.2", "--threads", "1", "--json").out)
    assert [workload["name"] for workload in result["workloads"]] == ["sentences", "paragraphs"]
    for workload in result["workloads"]:
        linear, attention = 3 * 2 * (4 * 32 * 32 + 2 * 32 * 80), 3 * 4 * 32 * 48
        assert linear < 1e9 * workload["gflops"] / workload["tokens_per_second"] <= linear + attention + 1e-6
        assert workload["of_gemm"] == pytest.approx(workload["gflops"] / result["gemm_gflops"])
    if result["backend"] == "native":
        assert result["variant"].startswith("avx")
        assert result["of_peak"] == pytest.approx(result["product_gops"] / result["peak_gops"])


def test_bench_needs_no_network(cli, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("layertap.benchmark.bench.DEFAULT_MODEL", "nobody/nothing")
    for size, value in {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 1}.items():
        monkeypatch.setitem(random_bert.CONFIG, size, value)
    result = cli("bench", "--model", "nobody/nothing", "--seconds", "0.2", "--no-vectors", "--backend", "onnx")
    assert "random, onnx back end" in result.out
    assert "random weights" in result.err
