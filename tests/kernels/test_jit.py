import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import layertap_kernels
from layertap_kernels.tiles import usable_tiles

PROGRAM = """
import numpy as np
from layertap_kernels import pooling
value = pooling.pool(np.array([[1], [3]], np.float32), np.array([0]), np.array([2]))[0, 0]
print(value, "cached" if pooling._pool.stats.cache_hits else "compiled")
"""


def run(cache, **environment):
    environment = os.environ | {"LAYERTAP_CACHE": str(cache)} | environment
    return subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True).split()


def test_code_is_cached_and_a_damaged_entry_is_rebuilt(tmp_path):
    assert run(tmp_path) == ["2.0", "compiled"]
    assert run(tmp_path) == ["2.0", "cached"]
    (entry,) = tmp_path.glob("kernels/*/*")
    entry.write_bytes(entry.read_bytes()[:-100])
    assert run(tmp_path) == ["2.0", "compiled"]


def test_an_edit_in_another_file_is_noticed(tmp_path):
    copy = shutil.copytree(Path(layertap_kernels.__file__).parent, tmp_path / "source/layertap_kernels")
    run(tmp_path, PYTHONPATH=str(copy.parent))
    (copy / "trees.py").write_text("# edited\n")
    assert run(tmp_path, PYTHONPATH=str(copy.parent)) == ["2.0", "compiled"]


def test_kernels_run_without_a_writable_cache(tmp_path):
    (tmp_path / "file").touch()
    assert run(tmp_path / "file/cache") == ["2.0", "compiled"]


def test_only_the_first_process_says_that_it_compiles(tmp_path):
    def notices(program):
        command = [sys.executable, "-c", f"import logging; logging.basicConfig(level='INFO'){program}"]
        environment = os.environ | {"LAYERTAP_CACHE": str(tmp_path)}
        return subprocess.run(command, env=environment, capture_output=True, check=True).stderr.count(b"Compiling")

    assert [notices(PROGRAM), notices(PROGRAM.replace("float32", "float64"))] == [1, 0]


@pytest.mark.slow
@pytest.mark.skipif(not usable_tiles(), reason="needs AVX2")
def test_what_is_compiled_ahead_is_what_a_run_needs(bert, tmp_path):
    """A kernel that was compiled for other types of array would be compiled twice."""
    program = f"""
import layertap
from layertap_engine.pipeline.precompile import compile_later_kernels
compile_later_kernels()
layertap.extract(["yes"], {str(tmp_path / "store")!r}, model={str(bert)!r}, threads=1)
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"LAYERTAP_CACHE": str(tmp_path)}, check=True)
    names = [entry.name.rpartition("-")[0] for entry in tmp_path.glob("kernels/*/*")]
    ahead = "attention._attend", "float_product._multiply", "norm._normalise", "pooling._finish_rows", "rows._embed"
    assert [names.count(f"layertap_kernels.{name}") for name in (*ahead, "product._strassen_product")] == [1] * 6
