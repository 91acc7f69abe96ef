"""Score BLiMP's minimal pairs: for the accuracies, or with --race, for the speed against minicons.

python benchmarks/scores.py blimp/passive_1.jsonl --model google-bert/bert-base-cased --score pll
"""

import argparse
import json
import math
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import layertap
from layertap_engine.system.cpus import usable_threads

METRICS = {"pll": "original", "pll-l2r": "within_word_l2r"}


def sentences_of(path: Path):
    """Return the sentences, with each acceptable one followed by its unacceptable partner."""
    pairs = map(json.loads, path.read_text().splitlines())
    return [pair[key] for pair in pairs for key in ("sentence_good", "sentence_bad")]


class Minicons:
    """minicons, on sentences sorted by length. With `side_by_side`, each core runs one single-threaded batch."""

    def __init__(self, model: str, score: str):
        from minicons import scorer

        self.scorer = (scorer.MaskedLMScorer if score in METRICS else scorer.IncrementalLMScorer)(model, "cpu")
        self.scorer.tokenizer.batch_encode_plus = self.scorer.tokenizer.__call__  # transformers 5 has dropped it
        self.options = {"PLL_metric": METRICS[score]} if score in METRICS else {"bos_token": True}

    def __call__(self, texts, size: int, side_by_side: bool):
        import torch

        def score(batch):
            torch.set_num_threads(1 if side_by_side else usable_threads())
            return self.scorer.sequence_score([texts[at] for at in batch], lambda x: x.sum(0).item(), **self.options)

        order, bits = np.argsort(list(map(len, self.scorer.tokenizer(texts).input_ids))), np.zeros(len(texts))
        with ThreadPoolExecutor(usable_threads() if side_by_side else 1) as pool:
            bits[order] = np.concatenate(list(pool.map(score, np.split(order, range(size, len(order), size)))))
        return -bits / math.log(2)


def timed(call, *arguments):
    start = time.perf_counter()
    return call(*arguments), time.perf_counter() - start


def race(ours, peer: Minicons, texts):
    settings = [(size, side_by_side) for size in (4, 16, 48) for side_by_side in (False, True)]
    peer(texts[:8], 4, True)
    best = min(settings, key=lambda setting: timed(peer, texts[:96], *setting)[1])
    rounds = [(timed(ours, texts), timed(peer, texts, *best)) for _ in range(3)]
    (found, _), (expected, _) = rounds[0]
    own, theirs = (len(texts) / statistics.median(lap[side][1] for lap in rounds) for side in (0, 1))
    print(f"Sentences a second: layertap {own:.1f}, minicons {theirs:.1f} (batch size and side by side: {best})")
    print(f"Lead: {statistics.median(b[1] / a[1] for a, b in rounds):.2f}")
    gaps = abs(found - expected)
    print(f"A sentence's bits differ by {np.median(gaps):.4f}, and at most by {gaps.max():.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paradigms", nargs="+", type=Path)
    parser.add_argument("--model", default="google-bert/bert-base-cased")
    parser.add_argument("--score", default="pll")
    parser.add_argument("--race", type=int, metavar="N", help="on the first N sentences of each paradigm")
    arguments = parser.parse_args()
    encoder = layertap.Encoder(arguments.model, score=arguments.score, unit="sentence", layers=0)

    def ours(texts):
        return np.asarray(encoder.encode(texts).rows["surprisal"])

    if arguments.race:
        texts = [text for path in arguments.paradigms for text in sentences_of(path)[: arguments.race]]
        race(ours, Minicons(arguments.model, arguments.score), texts)
        return
    for path in arguments.paradigms:
        good, bad = ours(sentences_of(path)).reshape(-1, 2).T
        print(f"{path.stem}: {np.mean(good < bad):.3f}", flush=True)


if __name__ == "__main__":
    main()
