"""Time every command and the main Python calls, on a small and a large input, beside what a user would otherwise write.

python benchmarks/everything.py wnut17train.conll --folder stores

The corpus has a word and its label on each line, and a blank line after each sentence. The inputs are its first
sentences. A function and its peer, from `by_hand.py`, run in this process with their libraries imported. The command is
a new process, so its time includes starting Python and importing, and it is run once. Caches are warm. The lead is the
peer's time over the function's, as the median over interleaved rounds.
"""

import argparse
import logging
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import pandas as pd
import torch
import transformers
from sentence_transformers import SentenceTransformer

import by_hand
import layertap
from layertap.cli.commands import FLAGS
from layertap_engine.config.declare import dashed
from layertap_engine.system.cpus import usable_threads

STUDIED, RUN, TRAINED, ONE = (100, 3400), (10, 300), (30, 100), (1,)
"""The sizes of the inputs, in sentences: for studying a store, running a model, training one, and taking no input."""
SHORTEST_TIMING = 0.05
"""A call that takes fewer seconds is repeated until it has taken this many."""


@dataclass
class Sample:
    """The first sentences of the corpus, in each form that a row needs. Stores are made once, and kept in `folder`."""

    sentences: list[str]
    model: str
    folder: Path
    target = "tag"

    @cached_property
    def lines(self):
        return [" ".join(line.split()[0] for line in sentence.splitlines()) for sentence in self.sentences]

    @cached_property
    def frequencies(self):
        return Counter(" ".join(self.lines).split())

    @cached_property
    def word(self):
        """The commonest word in lower case."""
        return next(word for word, _ in self.frequencies.most_common() if word.isalpha() and word.islower())

    @cached_property
    def text(self):
        return self._write("corpus.txt", "\n".join(self.lines))

    @cached_property
    def conll(self):
        return self._write("corpus.conll", "\n\n".join(self.sentences))

    @cached_property
    def counts(self):
        table = pd.DataFrame(self.frequencies.items(), columns=["text", "count"])
        return self._write("counts.csv", table.to_csv(index=False))

    @cached_property
    def store(self):
        return self._extract("plain.store")

    @cached_property
    def ablated(self):
        return self._extract("ablated.store", ablate="position")

    @cached_property
    def to_label(self):
        """A copy of the store, made of hard links, so that labelling it leaves the store as it was."""
        return self._link("labelled.store")

    @cached_property
    def dated(self):
        """A copy of the store in which the sentences take turns between two periods."""
        records = range(len(self.sentences))
        table = {"record": records, "period": [record % 2 for record in records]}
        layertap.label(copy := self._link("dated.store"), table, on="record", quiet=True)
        return copy

    def output(self, name):
        """Return a path to write to. Its folder is emptied before each timing."""
        return self.folder / "output" / name

    def _write(self, name, text):
        (path := self.folder / name).write_text(text + "\n", "utf-8")
        return path

    def _link(self, name):
        shutil.rmtree(copy := self.folder / name, ignore_errors=True)
        return shutil.copytree(self.store, copy, copy_function=os.link)

    def _extract(self, name, **flags):
        return layertap.extract(self.conll, self.folder / name, model=self.model, quiet=True, **flags).path


@dataclass(frozen=True)
class Row:
    """One job, and the ways to do it. Each way is a function of a `Sample`."""

    name: str
    sizes: tuple[int, ...]
    function: Callable
    peer_name: str = ""
    peer: Callable | None = None
    command: Callable | None = None


def command_row(name, sizes, arguments, peer_name="", peer=None):
    """Make the row of a command. `arguments(sample)` returns its positional arguments, and then its flags."""
    word = name.split()[0]

    def function(sample):
        *positional, flags = arguments(sample)
        quiet = {"quiet": True} if "quiet" in FLAGS[word.replace("-", "_")].declared else {}
        getattr(layertap, word.replace("-", "_"))(*positional, **flags, **quiet)

    def command(sample):
        *positional, flags = arguments(sample)
        options = [f"--{dashed(flag)}" + ("" if value is True else f"={value}") for flag, value in flags.items()]
        done = subprocess.run([sys.executable, "-m", "layertap", word, *positional, *options], capture_output=True)
        if done.returncode:
            sys.exit(f"layertap {name} failed: {done.stderr.decode()}")

    return Row(name, sizes, function, peer_name, peer, command)


def store_row(name, call, peer_name, peer):
    """Make the row of a method of `Store`. Its time includes opening the store."""
    return Row(name, STUDIED, lambda sample: call(layertap.open(sample.store), sample), peer_name, peer)


def writing(sample, name, **flags):
    return {"output": sample.output(name), "overwrite": True, **flags}


@cache
def loaded(load, model):
    """Return `load(model)`, which is called only once, in the call that is not counted."""
    return load(model)


def encode_by_hand(sample):
    loop = loaded(by_hand.sorted_loop, sample.model)
    return loop.word_vectors(sample.lines)


def vectorize_by_hand(sample):
    torch.set_num_threads(usable_threads())
    return loaded(SentenceTransformer, sample.model).encode(sample.lines)


PROBED = {"layers": "1,2", "folds": 1}
CHANGED = {"match": "exact", "min_count": by_hand.MIN_TEXTS, "permutations": by_hand.PERMUTATIONS}
COMMANDS = [
    (
        "extract",
        RUN,
        lambda s: (s.text, writing(s, "store", model=s.model, word_rule="whitespace")),
        "transformers",
        by_hand.extract,
    ),
    ("info", STUDIED, lambda s: (s.store, {})),
    ("info --verify", STUDIED, lambda s: (s.store, {"verify": True}), "xxhash", by_hand.verify),
    ("label", STUDIED, lambda s: (s.to_label, s.counts, {"on": "text", "overwrite": True}), "pandas", by_hand.label),
    ("stats", STUDIED, lambda s: (s.store, {}), "NumPy", by_hand.stats),
    ("stats --transform", STUDIED, lambda s: (s.store, {"transform": "zscore"}), "NumPy", by_hand.zscored_stats),
    ("probe", STUDIED, lambda s: (s.store, {"target": s.target, **PROBED}), "scikit-learn", by_hand.probe),
    ("geometry", STUDIED, lambda s: (s.store, {}), "NumPy", by_hand.geometry),
    (
        "senses",
        STUDIED,
        lambda s: (s.store, {"word": s.word, "match": "exact", "method": "linkage"}),
        "SciPy",
        by_hand.senses,
    ),
    ("change", STUDIED, lambda s: (s.dated, {"by": "period", **CHANGED}), "NumPy", by_hand.change),
    ("search", STUDIED, lambda s: (s.store, {"row": 0}), "FAISS", by_hand.search),
    ("compare", STUDIED, lambda s: (s.store, s.ablated, {}), "NumPy", by_hand.compare),
    ("position", (100, 300), lambda s: (s.store, PROBED), "scikit-learn", by_hand.position),
    ("attention", RUN, lambda s: (s.text, {"model": s.model}), "transformers", by_hand.attention),
    (
        "finetune",
        TRAINED,
        lambda s: (s.conll, writing(s, "tuned", model=s.model, target=s.target, epochs=1)),
        "transformers",
        by_hand.finetune,
    ),
    (
        "report",
        STUDIED,
        lambda s: (s.store, writing(s, "page.html", words=s.word, match="exact")),
        "Plotly",
        by_hand.report,
    ),
    (
        "convert --to parquet",
        STUDIED,
        lambda s: (s.store, writing(s, "all.parquet", to="parquet")),
        "pyarrow",
        by_hand.to_parquet,
    ),
    ("convert --to npz", STUDIED, lambda s: (s.store, writing(s, "all.npz", to="npz")), "NumPy", by_hand.to_npz),
    ("export-onnx", ONE, lambda s: (s.model, writing(s, "onnx")), "torch", by_hand.export_onnx),
    ("bench --seconds 1", ONE, lambda s: ({"model": s.model, "seconds": 1},)),
    ("cache", ONE, lambda s: ({},)),
]
STORE_CALLS = [
    ("Store.rows", lambda store, s: store.rows, "pyarrow", by_hand.rows),
    ("Store.vectors", lambda store, s: store.vectors(1), "pyarrow", by_hand.vectors),
    ("Store.select", lambda store, s: store.select(text=s.word).vectors(1), "pyarrow", by_hand.select),
    ("Store.batches", lambda store, s: store.batches(), "pyarrow", by_hand.batches),
    ("Store.dataset", lambda store, s: iter(store.dataset(1)), "torch", by_hand.shuffled_batches),
    (
        "Store.features",
        lambda store, s: tuple(store.features(1, s.target, transform="zscore")),
        "NumPy",
        by_hand.features,
    ),
    ("Store.to_pandas", lambda store, s: store.to_pandas(1), "pyarrow", by_hand.to_pandas),
    ("Store.with_labels", lambda store, s: store.with_labels(s.counts, on="text").rows, "pandas", by_hand.with_labels),
]
ROWS = [
    *(command_row(*row) for row in COMMANDS),
    *(store_row(*row) for row in STORE_CALLS),
    Row(
        "Encoder.encode",
        RUN,
        lambda s: loaded(layertap.Encoder, s.model).encode([line.split() for line in s.lines]),
        "transformers",
        encode_by_hand,
    ),
    Row(
        "Vectorizer.transform",
        RUN,
        lambda s: loaded(layertap.Vectorizer, s.model).transform(s.lines),
        "sentence-transformers",
        vectorize_by_hand,
    ),
]


def processor_time():
    """Return the processor's seconds so far, over all threads and all finished child processes."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def seconds_of(way, sample, clock):
    """Return the mean time of one call. If a call returns an iterator, running through that is part of it."""
    times = []
    while sum(times) < SHORTEST_TIMING:
        shutil.rmtree(sample.output(""), ignore_errors=True)
        sample.output("").mkdir()
        start = clock()
        if isinstance(result := way(sample), Iterator):
            deque(result, maxlen=0)
        times.append(clock() - start)
    return statistics.mean(times)


def race(row, sample, rounds, clock):
    """Return the table's cells for one row and one input."""
    ways = {name: way for name in ("function", "peer") if (way := getattr(row, name))}
    times = pd.DataFrame({name: seconds_of(way, sample, clock) for name, way in ways.items()} for _ in range(rounds))
    medians = {name: f"{seconds:.3f}" for name, seconds in times.median().items()}
    lead = f"{(times.peer / times.function).median():.2f}" if row.peer else ""
    words = "" if row.sizes == ONE else f"{sample.frequencies.total():,}"
    return [
        f"`{row.name}`",
        words,
        f"{seconds_of(row.command, sample, clock):.2f}" if row.command else "",
        medians["function"],
        row.peer_name,
        medians.get("peer", ""),
        lead,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="such as the training set of WNUT-17")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--folder", type=Path, help="keep the stores here between runs")
    parser.add_argument("--rounds", type=int, default=3)
    names = list(dict.fromkeys(row.name.split()[0] for row in ROWS))
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    parser.add_argument(
        "--cpu-time", action="store_true", help="count the processor's time, as a check on a busy machine"
    )
    arguments = parser.parse_args()
    if missing := set(map(dashed, FLAGS)) - set(names):
        sys.exit(f"These commands have no row yet: {', '.join(sorted(missing))}.")
    logging.disable()
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    clock = processor_time if arguments.cpu_time else time.perf_counter
    sentences = re.split(r"\n\s*\n", arguments.corpus.read_text("utf-8").strip())

    with tempfile.TemporaryDirectory() as scratch:

        @cache
        def sample_of(size):
            (folder := Path(arguments.folder or scratch, str(size))).mkdir(parents=True, exist_ok=True)
            return Sample(sentences[:size], arguments.model, folder)

        print("| Call | Words | Command, s | Function, s | Peer | Peer, s | Lead |\n|---|--:|--:|--:|---|--:|--:|")
        for row in ROWS:
            if row.name.split()[0] in arguments.only:
                for sample in map(sample_of, row.sizes):
                    # An uncounted call makes the inputs. On the small input it also warms the caches of both sides.
                    seconds_of(row.function, sample, clock)
                    if row.peer and sample is sample_of(row.sizes[0]):
                        seconds_of(row.peer, sample, clock)
                    print("|", " | ".join(race(row, sample, arguments.rounds, clock)), "|", flush=True)


if __name__ == "__main__":
    main()
