"""Race layertap on a GPU against sorted float16 transformers. It needs no network: the weights are random.

    python benchmarks/race_gpu.py en_ewt-ud-train.conllu

Both turn a text file into every layer's word vectors, as float16 Arrow files in `--sink`. With `--no-vectors`, both
keep only the sums that give each dimension's mean and variance, and the anisotropy.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import transformers

from layertap.benchmark.bench import disk_rate, extract_with
from layertap.benchmark.random_bert import save_random_bert
from layertap.benchmark.rates import GpuRates
from layertap_engine.config.flags import CorpusFlags, ExtractorFlags
from layertap_engine.corpus.corpus import open_corpus
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.store.tables import read_batches, to_column, to_matrix, write_batches

GROUP = 4096
"""How many sentences the peer sorts together and writes as one file."""


class Peer:
    """The peer pools and restores the order on the device, copies to pinned memory, and writes on other threads."""

    def __init__(self, model, device, no_vectors):
        self.dtype = torch.float32 if device == "cpu" else torch.float16
        self.device, self.no_vectors, self.batch_tokens = device, no_vectors, 0
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.model = transformers.AutoModel.from_pretrained(model, dtype=self.dtype, attn_implementation="sdpa")
        self.model.eval().to(device)

    def run(self, corpus, folder):
        sentences = [line.split(" ") for line in corpus.read_text().splitlines()]
        groups = [sentences[first : first + GROUP] for first in range(0, len(sentences), GROUP)]
        (folder / "rows").mkdir()
        with ThreadPoolExecutor(2) as readers, ThreadPoolExecutor(8) as writers:
            written = [
                writers.submit(self.write, folder / f"rows/{number:08d}.arrow", self.vectors(*prepared))
                for number, prepared in enumerate(readers.map(self.prepare, groups))
            ]
            for future in written:
                future.result()

    def prepare(self, sentences):
        """Return padded batches, longest first, with each token's row, and the row count. Padding gets a spare row."""
        encodings = self.tokenizer(sentences, is_split_into_words=True, truncation=False).encodings
        firsts, batches = np.cumsum([0, *map(len, sentences)]), []
        queue = sorted(range(len(sentences)), key=lambda number: -len(encodings[number]))
        while queue:
            longest = len(encodings[queue[0]])
            size = max(1, self.batch_tokens // longest)
            chosen, queue = queue[:size], queue[size:]
            ids, rows = np.zeros((len(chosen), longest), np.int64), np.full((len(chosen), longest), firsts[-1])
            for place, number in enumerate(chosen):
                own = encodings[number]
                ids[place, : len(own)], rows[place, 1 : len(own) - 1] = own.ids, firsts[number] + own.word_ids[1:-1]
            batches.append((ids, rows))
        return batches, int(firsts[-1])

    @torch.inference_mode()
    def vectors(self, batches, count):
        config = self.model.config
        sums = torch.zeros(
            config.num_hidden_layers + 1, count + 1, config.hidden_size, dtype=self.dtype, device=self.device
        )
        for ids, rows in batches:
            ids, rows = torch.from_numpy(ids).to(self.device), torch.from_numpy(rows).to(self.device)
            for total, states in zip(
                sums, self.model(ids, ids > 0, output_hidden_states=True).hidden_states, strict=True
            ):
                total.index_add_(0, rows.flatten(), states.flatten(0, 1))
        sizes = np.bincount(np.concatenate([rows.ravel() for _, rows in batches]), minlength=count + 1).clip(1)
        means = (sums / torch.from_numpy(sizes).to(self.device)[:, None])[:, :count]
        if self.no_vectors:
            units = torch.nn.functional.normalize(means := means.float(), dim=2)
            return torch.stack([moment for x in (means, units) for moment in torch.var_mean(x, dim=1)], 1).cpu().numpy()
        means = means.half()
        return torch.empty(means.shape, dtype=means.dtype, pin_memory=means.is_cuda).copy_(means).numpy()

    def write(self, path, layers):
        write_batches(path, "arrow", [pa.record_batch({f"layer_{n}": to_column(own) for n, own in enumerate(layers)})])


def lap(run, corpus, sink):
    """Return the seconds, the bytes written, and the last layer of the first rows."""
    with tempfile.TemporaryDirectory(dir=sink) as folder:
        start = time.perf_counter()
        run(corpus, Path(folder))
        seconds, files = time.perf_counter() - start, sorted(Path(folder).glob("rows/*"))
        return (
            seconds,
            sum(file.stat().st_size for file in files),
            read_batches(files[0].read_bytes())[0].columns[-1][:1000],
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="CoNLL-U, or text with one record on each line")
    parser.add_argument("--words", type=int, default=500_000, help="the corpus is repeated or cut to about this many")
    parser.add_argument("--device", default="cuda:0", help="cpu checks this script, in float32")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--sink", default="/dev/shm", help="by default, memory")
    parser.add_argument("--no-vectors", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--batch-tokens", type=int, nargs="+", default=[8192, 16384, 32768], help="the peer's best is used"
    )
    arguments = parser.parse_args()
    with open_corpus(arguments.corpus, CorpusFlags()) as opened:
        contents = (record.content for record in opened.records())
        sentences = [(content if isinstance(content, str) else " ".join(content)).split()[:100] for content in contents]
    sentences *= 1 + arguments.words // sum(map(len, sentences))
    lines = list(map(" ".join, sentences[: 1 + np.searchsorted(np.cumsum(list(map(len, sentences))), arguments.words)]))

    with tempfile.TemporaryDirectory() as scratch:
        model, corpus = save_random_bert(Path(scratch, "model"), lines), Path(scratch, "corpus.txt")
        corpus.write_text("\n".join(lines))
        options = {"device": arguments.device, "backend": arguments.backend, "word_rule": "whitespace"}
        flags = ExtractorFlags(**options, model=model, no_vectors=arguments.no_vectors)
        extractor, peer = Extractor.of(flags), Peer(model, arguments.device, arguments.no_vectors)
        tokens = int(extractor.model.tokenizer(lines, special=True).lengths.sum())

        def peers_time(batch_tokens):
            peer.batch_tokens = batch_tokens
            return min(lap(peer.run, corpus, arguments.sink)[0] for _ in range(2))

        peer.batch_tokens = min(arguments.batch_tokens, key=peers_time)
        runs = {"layertap": lambda file, folder: extract_with(extractor, file, folder), "transformers": peer.run}
        rounds = [[lap(run, corpus, arguments.sink) for run in runs.values()] for _ in range(arguments.rounds + 1)][1:]

    print(
        f"{tokens:,} tokens, on the {extractor.backend.name} back end. The peer's batches hold {peer.batch_tokens:,}."
    )
    for name, laps in zip(runs, zip(*rounds, strict=True), strict=True):
        seconds = statistics.median(one[0] for one in laps)
        print(f"{name}: {tokens / seconds:,.0f} tokens/s, {laps[0][1] / seconds / 1e9:.2f} GB/s")
    print(f"Lead: {statistics.median(b[0] / a[0] for a, b in rounds):.2f}")
    if not arguments.no_vectors:
        ours, theirs = (to_matrix(own[2]).astype(np.float32) for own in rounds[0])
        print(f"Their last layers differ by {np.linalg.norm(ours - theirs[: len(ours)]) / np.linalg.norm(ours):.1e}")
    tempfile.tempdir = arguments.sink
    print(f"The sink takes {disk_rate(extractor.parts_at_once, 2) / 1e9:.2f} GB/s")
    if extractor.choice.gpus:
        card = GpuRates(extractor.choice.gpus[0], half=True)
        print(
            f"The card multiplies at {card.rate(1) / 1e12:.0f} TFLOP/s, and copies {card.copy_rate(1) / 1e9:.1f} GB/s"
        )


if __name__ == "__main__":
    main()
