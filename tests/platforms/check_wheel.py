"""Build the wheel, install it with no extras in a new environment of this Python, and run the smoke test there.

Any arguments go to `pip install`, such as `-c constraints.txt`.
"""

import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def check_contents(wheel):
    """The wheel must hold every file of the three packages, such as the sample texts and the report's assets."""
    listed = subprocess.check_output(["git", "ls-files", "python", "engine", "kernels"], cwd=ROOT, text=True)
    wanted = {path.partition("/")[2] for path in listed.splitlines()}
    with zipfile.ZipFile(wheel) as archive:
        if missing := wanted - set(archive.namelist()):
            sys.exit(f"{wheel.name} lacks {', '.join(sorted(missing))}.")
    print(f"{wheel.name} holds all {len(wanted)} files")


def main(pip_arguments):
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pip = [sys.executable, "-m", "pip", "--quiet"]
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
        (wheel,) = folder.glob("*.whl")
        check_contents(wheel)

        venv.create(folder / "venv", symlinks=os.name != "nt")
        programs = folder / "venv" / ("Scripts" if os.name == "nt" else "bin")
        python = programs / ("python.exe" if os.name == "nt" else "python")
        install = ["install", "--no-compile", "--only-binary", ":all:", wheel, *pip_arguments]
        subprocess.run([*pip, "--python", python, *install], check=True)

        subprocess.run([programs / "layertap", "--help"], cwd=folder, stdout=subprocess.DEVNULL, check=True)
        subprocess.run([python, HERE / "smoke.py"], cwd=folder, check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
