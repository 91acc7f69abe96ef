"""Time calls that have one input each: a single sentence, or a single long document.

layertap's time is that of `Encoder.encode` and of reading the last layer's vectors. A peer only tokenizes and runs its
model, on all the cores, and pools nothing. Each contender has a process of its own, and they take turns.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np

from contenders import INPUTS, Setup, StockOnnx, TransformersSorted
from race import process, stock_export

SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DOCUMENT_MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "answerdotai/ModernBERT-base"
call = None  # in a contender's process


def start(name: str, setup: Setup):
    global call
    if name.startswith("layertap"):
        import layertap

        encoder = layertap.Encoder(setup.model, unit=name.rpartition(" ")[2])
        last = encoder.encode("The mouse ran.").layers[-1]

        def call(text):
            return encoder.encode(text).vectors(last)
    else:
        peer = StockOnnx(setup, threads=setup.threads) if name == "ONNX Runtime" else TransformersSorted(setup)
        options = {} if name == "ONNX Runtime" else {"threads": setup.threads}

        def call(text):
            batch = peer.tokenizer(text, return_tensors="np")
            return peer.forward({name: batch[name] for name in INPUTS}, **options)


def lap(texts: list[str]) -> float:
    """Return the mean seconds for a call."""
    call("The mouse ran.")
    began = time.perf_counter()
    for text in texts:
        call(text)
    seconds = time.perf_counter() - began
    time.sleep(0.3)  # some libraries' threads spin for a while, and would slow the next contender
    return seconds / len(texts)


def race(heading: str, names: list[str], setup: Setup, rounds: list[list[str]]):
    """Print each contender's median time, and each of layertap's median leads. The first round is not counted."""
    workers, laps = {name: process() for name in names}, {name: [] for name in names}
    for name, worker in workers.items():
        worker.submit(start, name, setup).result()
    for turn, texts in enumerate(rounds):
        for name in reversed(names) if turn % 2 else names:
            laps[name].append(workers[name].submit(lap, texts).result())
    for name, worker in workers.items():
        worker.shutdown()
        peers = [peer for peer in names if name.startswith("layertap") and not peer.startswith("layertap")]
        leads = [f"{np.median(np.divide(laps[peer], laps[name])[1:]):.2f} over {peer}" for peer in peers]
        milliseconds = 1000 * np.median(laps[name][1:])
        print(f"| {heading} | {setup.model} | {name} | {milliseconds:,.1f} | {', '.join(leads)} |", flush=True)


def main():
    from transformers import AutoTokenizer

    from layertap_engine.system.cpus import usable_threads
    from workloads import sample

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", type=Path, help="a corpus of sentences")
    parser.add_argument("--document", type=Path, help="a text file, whose beginning is the document")
    parser.add_argument("--tokens", type=int, default=4000, help="the length of the document")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONWARNINGS": "ignore"}
    threads, rounds = usable_threads(), arguments.rounds + 1

    print("| Input | Model | Contender | Milliseconds | Lead |\n|---|---|---|--:|---|")
    if arguments.sentences:
        lines, tokens = sample(arguments.sentences, SENTENCE_MODEL, 4000 * rounds)
        names = ["layertap by word", "layertap by sentence", "transformers", "ONNX Runtime"]
        setup = Setup(SENTENCE_MODEL, threads, 0, str(stock_export(SENTENCE_MODEL)))
        race(f"{tokens / len(lines):.0f} tokens", names, setup, [lines[turn::rounds] for turn in range(rounds)])
    for model in DOCUMENT_MODELS if arguments.document else ():
        text = " ".join(arguments.document.read_text()[: 20 * arguments.tokens].split())
        spans = AutoTokenizer.from_pretrained(model)(text, return_offsets_mapping=True).offset_mapping
        document = text[: spans[arguments.tokens - 1][1]]
        names, setup = ["layertap by word", "transformers"], Setup(model, threads, 0, "")
        race(f"{arguments.tokens:,} tokens", names, setup, [[document]] * rounds)


if __name__ == "__main__":
    main()
