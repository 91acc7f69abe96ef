import os
import shutil
import subprocess
import sys
from pathlib import Path

import layertap_engine
import layertap_kernels

KEY = """
from layertap_engine.backends.cache import release_key
print(release_key())
"""


def test_an_edit_at_any_depth_or_in_the_built_in_sample_changes_the_key(tmp_path):
    for package in (layertap_engine, layertap_kernels):
        shutil.copytree(Path(package.__file__).parent, tmp_path / package.__name__)

    def key():
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.run([sys.executable, "-c", KEY], env=environment, capture_output=True, check=True).stdout

    keys = [key()]
    assert key() == keys[0]  # although the first run has left byte code behind
    for name in ("checking.txt", "tokenizer.py", "bert.py", "quantise.py"):
        (file,) = tmp_path.rglob(name)
        file.write_text(file.read_text() + "\n")
        keys.append(key())
    assert len(set(keys)) == 5
