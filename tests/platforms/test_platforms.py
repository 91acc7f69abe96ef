"""What can be checked on Linux about other platforms, and about the tests that run there."""

import os
import re
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from llvmlite import binding, ir

from layertap.benchmark import random_bert
from layertap_engine.models.loading.hub import locate
from layertap_engine.system.errors import InputError
from layertap_engine.system.files import publishing
from layertap_kernels import tiles
from platforms import smoke, windows_rules
from reference import word_vectors

ROOT = Path(__file__).parents[2]


def test_the_smoke_test_expects_the_vectors_of_transformers():
    blocks = smoke.TREEBANK.read_text().strip().split("\n\n")
    sentences = [re.findall(r"(?m)^\d+\t(\S+)", block) for block in blocks]
    np.testing.assert_allclose(np.load(smoke.EXPECTED), word_vectors(smoke.MODEL, sentences), atol=1e-5)


def test_the_workflow_runs_the_oldest_and_the_newest_python_that_we_claim():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    claimed = re.findall(r"Python :: (3\.\d+)", " ".join(project["classifiers"]))
    assert project["requires-python"] == f">={claimed[0]}"
    assert f'python: ["{claimed[0]}", "{claimed[-1]}"]' in (ROOT / ".github/workflows/platforms.yml").read_text()


def test_a_draft_that_ends_in_the_end_of_file_mark_is_published_whole(tmp_path, monkeypatch):
    """Windows's C library deletes a final 0x1A from a file that it opens as text, for reading and writing."""
    binary, real_open = 1 << 30, os.open

    def open_as_on_windows(path, flags, *arguments, **keywords):
        descriptor = real_open(path, flags & ~binary, *arguments, **keywords)
        if flags & os.O_RDWR and not flags & binary and Path(path).read_bytes().endswith(b"\x1a"):
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - 1)
        return descriptor

    monkeypatch.setattr(os, "O_BINARY", binary, raising=False)
    monkeypatch.setattr(os, "open", open_as_on_windows)
    with publishing(tmp_path / "sums") as draft:
        draft.write_bytes(b"\x07\x1a")
    assert (tmp_path / "sums").read_bytes() == b"\x07\x1a"


@pytest.mark.parametrize("name", [r"C:\models\bert", "C:/bert", r"models\bert", r"\\server\bert", "/bert", "a/b/c"])
def test_a_missing_folder_is_not_looked_for_on_the_hub(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="is not a folder"):
        locate(name, None)


@pytest.mark.skipif(not tiles.usable_tiles(), reason="needs AVX2")
@pytest.mark.parametrize("tile", tiles.TILES, ids=lambda tile: tile.name)
def test_a_tile_saves_the_registers_that_windows_expects_it_to(tile):
    """On Windows a function must keep xmm6 to xmm15. On Linux and macOS it need keep none."""
    module = ir.Module()
    tiles._define(ir.Function(module, tiles._SIGNATURE, "tile"), tile, tiles.assembly(tile, tile.rows))
    binding.initialize_native_asmparser()
    features = ",".join(f"+{name}" for name in tile.features)
    machine = binding.Target.from_triple("x86_64-pc-windows-msvc-elf").create_target_machine("", features, opt=0)
    code = machine.emit_assembly(binding.parse_assembly(str(module)))
    saved, restored = (re.findall(pattern, code) for pattern in (r"%xmm(\d+), \d*\(%rsp\)", r"\(%rsp\), %xmm(\d+)"))
    assert sorted(map(int, saved)) == sorted(map(int, restored)) == list(range(6, 16))


@pytest.fixture
def as_on_windows(tmp_path, monkeypatch):
    """The working folder has a tiny model and its inputs, and no file that is in use can be deleted or replaced."""
    monkeypatch.chdir(shutil.copytree(smoke.MODEL.parent, tmp_path / "work"))
    return windows_rules.enforce(monkeypatch)


EXTRACT = "extract treebank.conllu -o new --model model --backend onnx --part-rows 60"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "commands",
    [
        [EXTRACT, f"{EXTRACT} --overwrite --format parquet", f"{EXTRACT} --overwrite"],
        [f"{EXTRACT} --shard 0/2", EXTRACT, "extract written.conllu -o new --append"],
        [
            EXTRACT,
            "label new sizes.csv --on word",
            "label new sizes.csv --on word --overwrite",
            f"{EXTRACT} --overwrite",
        ],
        *([f"convert stores/arrow -o out --to {to} --layers 1 --overwrite"] * 2 for to in ("projector", "saelens")),
        *([f"convert stores/arrow -o out.{to} --to {to} --overwrite"] * 2 for to in ("npz", "arrow", "parquet")),
        ["convert stores/arrow -o out.hdf5 --to neurox", "convert stores/token -o out.jsonl --to bert-jsonl"],
        ["probe stores/arrow --target upos --layers 0 -o probe.json --predictions words.parquet --table table.csv"],
        ["export-onnx model -o graph --overwrite"] * 2,
        *([f"bench --model random --seconds 0.1 --threads 1 --backend {name}"] for name in ("onnx", "auto")),
        ["finetune treebank.conllu --target upos --model model --epochs 1 -o tuned --overwrite"] * 2,
    ],
    ids=lambda commands: commands[-1],
)
def test_no_command_deletes_or_replaces_a_file_that_it_is_using(as_on_windows, cli, monkeypatch, commands):
    for size, value in {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 1}.items():
        monkeypatch.setitem(random_bert.CONFIG, size, value)
    for command in commands:
        result = cli(*command.split())
        assert (result.code, as_on_windows) == (0, []), result.err
