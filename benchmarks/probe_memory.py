"""Train probes on a store that is larger than the memory that they may use. Linux only.

    python benchmarks/probe_memory.py STORE

The cap is a third of the store. It is set on the process's data segment, so an allocation past it fails. Peak
resident memory, which also counts the pages mapped from the store, must stay under it too.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time

import layertap


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--target", default="upos")
    arguments = parser.parse_args()
    size = layertap.info(arguments.store).bytes
    cap = size // 3
    print(f"The store has {size / 1e6:,.0f} MB, and the cap is {cap / 1e6:,.0f} MB.")
    for flags in (["--combine", "concat"], ["--layers", "-1", "--probe", "mlp", "--trials", "1"]):
        command = [sys.executable, "-m", "layertap", "probe", arguments.store, "--target", arguments.target, *flags]
        start = time.perf_counter()
        child = subprocess.Popen(
            [*command, "--json", "--quiet"],
            stdout=subprocess.PIPE,
            env=os.environ
            | {"ARROW_DEFAULT_MEMORY_POOL": "system"},  # its own reserves a gigabyte that it does not use
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
        )
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        if status or (peak := usage.ru_maxrss * 1024) > cap:
            sys.exit(f"{' '.join(flags)} failed, or passed the cap.")
        accuracy = json.loads(output)["layers"][0]["accuracy"]
        print(f"{' '.join(flags)}: {peak / 1e6:,.0f} MB, {time.perf_counter() - start:.0f} s, accuracy {accuracy:.4f}")


if __name__ == "__main__":
    main()
