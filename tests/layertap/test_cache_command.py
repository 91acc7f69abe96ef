"""`layertap cache`, and the limit on the cache."""

import gc
import json
import os

import pytest

import layertap
from reference import save_tiny_bert


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERTAP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def run(tmp_path):
    def encoder(name):
        if not (tmp_path / name).exists():
            save_tiny_bert(tmp_path / name, seed=ord(name))
        return layertap.Encoder(tmp_path / name, backend="onnx")

    return encoder


def models():
    gc.collect()
    return [one.model[-1] for one in layertap.cache().entries if one.model]


def test_entries_are_listed_by_model(root, run, cli, tmp_path):
    assert json.loads(cli("cache", "--json").out)["entries"] == []
    run("a")
    listed = json.loads(cli("cache", "--json").out)
    (entry,) = (one for one in listed["entries"] if one["model"])
    (folder,) = (root / "onnx").iterdir()
    assert (entry["model"], entry["kind"], folder.name[:2]) == (str(tmp_path / "a"), "onnx", "a-")
    assert listed["bytes"] >= entry["bytes"] == sum(file.stat().st_size for file in folder.iterdir())
    assert str(tmp_path / "a") in cli("cache").out


def test_the_least_recently_used_go_first(root, run, monkeypatch):
    for name in "aba":
        run(name)
    assert models() == ["a", "b"]
    monkeypatch.setenv("LAYERTAP_CACHE_GB", f"{1.2 * layertap.cache().bytes / 1e9:.9f}")
    run("c")
    assert models() == ["c", "a"]


def test_what_a_job_is_using_and_what_is_not_ours_stay(root, run):
    running = run("a")
    run("b")
    (stranger := root / "onnx/my-export").mkdir()
    gc.collect()
    assert layertap.cache(clear=True).removed_bytes > 0
    assert (models(), stranger.exists(), len(running.encode("the cat"))) == (["a"], True, 2)


def test_entries_of_other_releases_are_removed(root, run):
    old, recent = (root / f"native/{digit * 24}-{'0' * 12}" for digit in "12")
    for folder in (old, recent):
        folder.mkdir(parents=True)
        (folder / "weights.bin").write_bytes(b"12345")
    for path in (old / "weights.bin", old):
        os.utime(path, (0, 0))
    run("a")
    assert (old.exists(), recent.exists()) == (False, True)
    assert (layertap.cache(prune=True).removed_bytes, recent.exists(), models()) == (5, False, ["a"])


def test_a_limit_that_is_no_number_is_refused(root, monkeypatch):
    monkeypatch.setenv("LAYERTAP_CACHE_GB", "lots")
    with pytest.raises(layertap.InputError, match="LAYERTAP_CACHE_GB cannot be 'lots'"):
        layertap.cache()
