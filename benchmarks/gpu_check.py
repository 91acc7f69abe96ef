"""Run the GPU tests and benchmarks, and write one report to attach to a bug. It needs no network.

    make gpu-check

It takes under eight minutes: a step that outlasts its share is stopped, and the report says so.
"""

import argparse
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
SECONDS = 460
PACKAGES = "layertap", "torch", "triton", "transformers", "onnxruntime-gpu", "onnxruntime", "numba", "pyarrow", "pytest"
TORCH = (
    "import torch; print('CUDA', torch.version.cuda, 'cuDNN', torch.backends.cudnn.version(), 'usable',"
    " torch.cuda.is_available(), 'FlashAttention', torch.backends.cuda.is_flash_attention_available())"
)


def steps(device, corpus):
    """Return the steps, each with its share of the time. Unused time goes to later steps, so the longest is last."""
    python, is_real = [sys.executable], device != "cpu"
    bench = [*python, "-m", "layertap", "bench", "--device", device, "--model", "random", "--seconds", "8"]
    race = [*python, "benchmarks/race_gpu.py", corpus, "--device", device, "--rounds", "2" if is_real else "1"]
    race += ["--words", "300000" if is_real else "200", "--batch-tokens", "16384" if is_real else "256"]
    tests = [
        *python,
        "-m",
        "pytest",
        "-m",
        "gpu",
        "-q",
        "--tb=short",
        "-rfEs",
        "-p",
        "no:cacheprovider",
        *(str(file) for file in sorted(ROOT.glob("tests/*/test_*.py")) if b"mark.gpu" in file.read_bytes()),
    ]
    return [
        (
            "The cards",
            1,
            ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap,memory.total,memory.used", "--format=csv"],
        ),
        ("torch", 2, [*python, "-c", TORCH]),
        ("Statistics only", 9, [*bench, "--no-vectors"]),
        ("With vectors", 6, bench),
        ("Against transformers", 8, race),
        ("Tests", 20, tests),
    ]


def run(command, seconds):
    """Run one step, and return whether it passed, how it ended, and what it printed."""
    if not shutil.which(command[0]):
        return False, "not installed", ""
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(command, cwd=ROOT, env=offline, start_new_session=True, **options) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(process.pid, signal.SIGKILL)
            if isinstance(stop, KeyboardInterrupt):
                raise
            return False, "stopped for lack of time", process.communicate()[0]
    return not process.returncode, f"failed with {process.returncode}" if process.returncode else "passed", output


def main():
    if not find_spec("layertap"):
        sys.exit(f"{sys.executable} has no layertap. Name a Python that has: make gpu-check PYTHON=.venv/bin/python")
    from layertap_engine.corpus.sample import english_texts
    from layertap_engine.system.cpus import processor_name, usable_threads
    from layertap_engine.system.gpus import gpu_count

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cpu checks this script")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    arguments, deadline, failed = parser.parse_args(), time.monotonic() + SECONDS, []
    versions = [f"{name} {found.version}" for name in PACKAGES for found in metadata.distributions(name=name)]
    with arguments.output.open("w", encoding="utf-8") as report, tempfile.TemporaryDirectory() as folder:
        machine = f"{platform.platform()}, {processor_name()}, {usable_threads()} cores, {gpu_count()} GPUs"
        print(f"# GPU check\n\n{machine}\n\nPython {platform.python_version()}, {', '.join(versions)}", file=report)
        # Numbers make the repeats differ, or each would run only once.
        lines = (f"{number} {text}\n" for number, text in enumerate(english_texts() * 200))
        (corpus := Path(folder, "corpus.txt")).write_text("".join(lines), encoding="utf-8")
        waiting = steps(arguments.device, str(corpus))
        while waiting:
            start, shares = time.monotonic(), sum(share for _, share, _ in waiting)
            title, share, command = waiting.pop(0)
            passed, ending, output = run(command, (deadline - start) * share / shares)
            print(heading := f"{title}: {ending}, in {time.monotonic() - start:.0f} s", flush=True)
            print(
                f"\n## {heading}\n\n````\n{output.replace(str(Path.home()), '~')[-20_000:]}\n````",
                file=report,
                flush=True,
            )
            failed += [title] * (not passed)
    print(f"The report is {arguments.output}.")
    sys.exit(f"These did not pass: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
