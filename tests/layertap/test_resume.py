import json
import os
import subprocess
import sys

import pytest

import layertap
from reference import random_lines, snapshot

KILLER = """
import multiprocessing, os, random, signal, sys, time
import layertap.running.extract, layertap.stores.info, onnxruntime, pyarrow

corpus, model, *outputs = sys.argv[1:]
pyarrow.array([])

def run(output, seconds=None, kill=signal.SIGKILL):
    options = {"model": model, "part_rows": 300, "quiet": True}
    child = multiprocessing.get_context("fork").Process(target=layertap.extract, args=(corpus, output), kwargs=options)
    start = time.monotonic()
    child.start()
    child.join(seconds)
    if stopped := child.is_alive():
        os.kill(child.pid, kill)
        child.join()
    assert stopped or child.exitcode == 0
    return stopped, time.monotonic() - start

run(outputs[0] + "-warm-up")
_, whole = run(outputs[0])
rng, kills, output = random.Random(0), 0, 0
while kills < 20:
    kill = rng.choice([signal.SIGKILL] * 3 + [signal.SIGINT])
    stopped, _ = run(f"{outputs[1]}{output}", rng.uniform(0, whole / 2), kill)
    kills, output = kills + stopped, output + (not stopped)
run(f"{outputs[1]}{output}")
"""


def contents(path):
    return {name: content for name, content in snapshot(path).items() if not name.startswith("tmp")}


@pytest.fixture
def extract(bert, write, tmp_path):
    corpus = write("corpus.txt", "\n".join(random_lines(300)))
    return lambda **options: layertap.extract(corpus, tmp_path / "store", model=bert, quiet=True, **options).path


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_twenty_kills_at_random_moments_change_no_byte(bert, write, tmp_path):
    corpus = write("corpus.txt", "\n".join(random_lines(3000)))
    command = [sys.executable, "-c", KILLER, corpus, bert, tmp_path / "whole", tmp_path / "killed"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    resumed = list(tmp_path.glob("killed*"))
    assert resumed
    for path in resumed:
        assert contents(path) == contents(tmp_path / "whole")


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_verify_finds_damage_and_a_rerun_repairs_it(extract, cli, format):
    path = extract(part_rows=300, format=format)
    expected = contents(path)
    assert cli("info", path, "--verify").code == 0
    flip(path / f"rows/part-00000000.{format}")
    flip(path / "stats/part-00000001.arrow")
    flip(path / f"records/part-00000002.{format}")
    (path / f"rows/part-00000003.{format}").unlink()
    (path / "done/part-00000004.json").write_text("[]")
    (path / "done/part-00000005.json").unlink()
    (path / f"records/part-00000005.{format}").unlink()
    result = cli("info", path, "--verify", "--json")
    assert (result.code, json.loads(result.out)["damaged_parts"]) == (1, [0, 1, 2, 3, 4, 5])
    assert "0-5" in result.err
    assert contents(extract(format=format)) == expected


def test_changed_filters_and_objects_are_refused(bert, extract, tmp_path):
    extract(words="cat")
    with pytest.raises(layertap.InputError, match=r"--words cat \(now cat,the\)"):
        extract(words="the,cat")
    for _ in range(2):
        layertap.extract(iter(["a", "b"]), tmp_path / "other", model=bert)
    with pytest.raises(layertap.InputError, match="other contents"):
        layertap.extract(iter(["a", "c"]), tmp_path / "other", model=bert)
