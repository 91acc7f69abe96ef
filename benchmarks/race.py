"""Race layertap against its peers. docs/speed.md gives the method.

Each contender lives in a process of its own, so that no library's threads disturb another's, and they take turns.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from contenders import CONTENDERS, Reference, Setup, export_stock_onnx

LIBRARIES = ["layertap", "torch", "transformers", "sentence-transformers", "onnxruntime-gpu", "openvino", "neurox"]
contender = None  # in a contender's process


def start(name: str, setup: Setup, warm_up: Path):
    global contender
    contender = CONTENDERS.get(name, Reference)(setup)
    lap(warm_up, None)


def lap(corpus: Path, reference: Path | None):
    """Seconds from file to file, seconds in the model alone, and the worst layer's error."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        compute = contender.run(corpus, Path(folder))
        seconds = time.perf_counter() - began
        if reference is None:
            return seconds, compute, None
        found = contender.read(Path(folder))
    if not reference.exists():
        np.save(reference, found)
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, np.load(reference), strict=False)]
    return seconds, compute, float(max(errors))


def process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def stock_export(model: str) -> Path:
    """Return the file of the model's stock ONNX export, which is made once."""
    from layertap_kernels.cache import cache_root

    stock = cache_root() / "benchmarks" / f"{model.replace('/', '--')}.onnx"
    if not stock.exists():
        stock.parent.mkdir(parents=True, exist_ok=True)
        with process() as exporter:
            exporter.submit(export_stock_onnx, model, stock).result()
    return stock


def launch(name: str, setup: Setup, warm_up: Path):
    (worker := process()).submit(start, name, setup, warm_up).result()
    return worker


def gain_from_all_cores(threads: int) -> float:
    """How many times as much all the cores multiply as one does. Two threads of one physical core give about 1."""
    matrix = np.ones((1024, 1024), np.float32)

    def seconds(count: int) -> float:
        with threadpool_limits(1), ThreadPoolExecutor(count) as pool:
            began = time.perf_counter()
            list(pool.map(lambda _: [len(matrix @ matrix) for _ in range(10)], range(count)))
            return time.perf_counter() - began

    return statistics.median(threads * seconds(1) / seconds(threads) for _ in range(5))


def summarise(laps: dict, tokens: int):
    """Speeds are medians. A ratio is the median, over rounds, of the first contender's speed over this one's."""
    ours = [seconds for seconds, _, _ in next(iter(laps.values()))]

    def speed(times):
        if times[0] is None:
            return None
        ratios = [theirs / own for theirs, own in zip(times, ours, strict=False)]
        return {
            "tokens_per_second": tokens / statistics.median(times),
            "ratio": statistics.median(ratios),
            "seconds": times,
        }

    results = {}
    for name, own in laps.items():
        seconds, compute, errors = zip(*own, strict=True)
        results[name] = {"end_to_end": speed(seconds), "model_alone": speed(compute), "error": max(errors)}
    return results


def show(name: str, workload: dict):
    def cells(speed):
        return f"{speed['tokens_per_second']:,.0f} | {speed['ratio']:.2f}" if speed else " | "

    print(f"\n{name}: {workload['records']:,} records, {workload['tokens']:,} tokens\n")
    print("| Contender | End to end, tokens/s | Lead | Model alone, tokens/s | Lead | Error |")
    print("|---|--:|--:|--:|--:|--:|")
    for who, result in workload["contenders"].items():
        speeds = f"{cells(result['end_to_end'])} | {cells(result['model_alone'])}"
        print(f"| {who} | {speeds} | {result['error']:.1e} |", flush=True)


def main():
    from chart import draw
    from layertap_engine.config.choices import DEFAULT_MODEL
    from layertap_engine.system.cpus import processor_name, usable_threads
    from workloads import sample

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", type=Path, help="CoNLL-U or text files, one workload each")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=20000, help="how much of each corpus to sample")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-tokens", type=int, default=256, help="the peers' batch size")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), metavar="CONTENDER")
    parser.add_argument("--json", type=Path, help="save every measurement here")
    parser.add_argument("--chart", type=Path, help="draw the result here, as SVG or PNG")
    arguments = parser.parse_args()

    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONWARNINGS": "ignore"}
    needs_export = any(name.startswith(("ONNX", "OpenVINO")) for name in arguments.only)
    stock = stock_export(arguments.model) if needs_export else ""
    setup = Setup(arguments.model, usable_threads(), arguments.batch_tokens, str(stock))
    report = {"model": setup.model, "processor": processor_name(), "threads": setup.threads}
    report |= {"versions": {name: version(name) for name in LIBRARIES}, "workloads": {}}
    report["gain_from_all_cores"] = gain = gain_from_all_cores(setup.threads)
    print(f"{report['processor']}: {setup.threads} cores multiply {gain:.2f} times as fast as one.")

    with tempfile.TemporaryDirectory() as scratch:
        warm_up, corpus = Path(scratch, "warm-up.txt"), Path(scratch, "corpus.txt")
        warm_up.write_text("The mouse ran .\n")
        referee = launch("reference", setup, warm_up)
        workers = {name: launch(name, setup, warm_up) for name in arguments.only}
        for number, path in enumerate(arguments.corpora):
            lines, tokens = sample(path, setup.model, arguments.tokens)
            corpus.write_text("\n".join(lines))
            reference = Path(scratch, f"reference-{number}.npy")
            referee.submit(lap, corpus, reference).result()
            laps = {name: [] for name in workers}
            for turn in range(arguments.rounds):
                for name in reversed(workers) if turn % 2 else workers:
                    workers[name].submit(lap, warm_up, None).result()  # an idle process's pages may have been evicted
                    laps[name].append(workers[name].submit(lap, corpus, reference).result())
                    print(f"{path.name}, round {turn + 1}: {name} {laps[name][-1][0]:.1f} s", file=sys.stderr)
            workload = {"records": len(lines), "tokens": tokens, "contenders": summarise(laps, tokens)}
            report["workloads"][path.name] = workload
            show(path.name, workload)
        for worker in (referee, *workers.values()):
            worker.shutdown()
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    if arguments.chart:
        draw(report, arguments.chart)


if __name__ == "__main__":
    main()
