"""layertap and its peers, each set up to turn a text file into every layer's word vectors on disk.

A contender's `run(corpus, folder)` returns the seconds that its model alone took, or None if that cannot be told
apart. Its `read(folder)` returns what it wrote, as (layers, words, width).
"""

import contextlib
import io
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
INPUTS = ["input_ids", "attention_mask"]


@dataclass(frozen=True)
class Setup:
    model: str
    threads: int
    batch_tokens: int
    stock_onnx: str


class Layertap:
    """The code path of `layertap.extract`, with the model already loaded: plan, statistics, checksums and fsync."""

    def __init__(self, setup: Setup, **options):
        import layertap

        options |= {"word_rule": "whitespace", "control_tokens": "feed"}  # as the peers read WikiText's <unk>
        options |= {"start_token": "template"}  # and they feed none of their own
        encoder = layertap.Encoder(setup.model, threads=setup.threads, **options)
        self.extractor = encoder._extractor

    def run(self, corpus: Path, folder: Path):
        from layertap.benchmark.bench import extract_with

        extract_with(self.extractor, corpus, folder / "store")

    def read(self, folder: Path):
        import layertap

        store = layertap.open(folder / "store")
        words = np.asarray(store.rows["end"]) > np.asarray(store.rows["start"])  # special tokens have empty spans
        return np.stack([store.vectors(layer)[words] for layer in store.layers])


class Loop:
    """What a careful researcher writes around a model: tokenize, batch, run, average by word, and save."""

    def __init__(self, setup: Setup):
        from transformers import AutoTokenizer

        self.setup = setup
        self.tokenizer = AutoTokenizer.from_pretrained(setup.model, padding_side="right")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def run(self, corpus: Path, folder: Path):
        vectors, seconds = self.word_vectors(corpus.read_text().splitlines())
        np.save(folder / "vectors.npy", vectors)
        return seconds

    def word_vectors(self, lines):
        """Return an array of (layers, words, width), and the seconds spent inside the model."""
        encodings = self.tokenizer(lines, return_offsets_mapping=self.tokenizer.is_fast)
        states, seconds = self.compute(lines, encodings.input_ids)
        if not self.tokenizer.is_fast:  # ESM's gives no offsets, but each of its residues is one token
            residues = [np.stack(states[number])[:, 1 : len(ids) - 1] for number, ids in enumerate(encodings.input_ids)]
            return np.concatenate(residues, axis=1), seconds
        pooled = []
        for number, line in enumerate(lines):
            sizes = np.array([len(word) for word in line.split(" ")])[:, None]
            ends, spans = np.cumsum(sizes + 1, axis=0) - 1, np.array(encodings.offset_mapping[number])
            weights = ((spans[:, 0] < ends) & (spans[:, 1] > ends - sizes)).astype(np.float32)
            weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1)
            pooled.append(np.stack([weights @ layer[: len(spans)] for layer in states[number]]))
        return np.concatenate(pooled, axis=1), seconds

    def read(self, folder: Path):
        return np.load(folder / "vectors.npy")

    def compute(self, lines, ids):
        """Return each record's token vectors in each layer, and the seconds spent inside the model."""
        groups = self.group([len(one) for one in ids])
        batches = [
            dict(self.tokenizer.pad({"input_ids": [ids[n] for n in group]}, return_tensors="np")) for group in groups
        ]
        start = time.perf_counter()
        outputs = self.forward_all(batches)
        seconds = time.perf_counter() - start
        states = {}
        for group, layers in zip(groups, outputs, strict=True):
            states |= {number: [layer[row] for layer in layers] for row, number in enumerate(group)}
        return states, seconds

    def group(self, lengths):
        """Group the records into batches, longest first, within a budget of padded tokens."""
        queue, groups = sorted(range(len(lengths)), key=lambda number: -lengths[number]), []
        while queue:
            size = max(1, self.setup.batch_tokens // lengths[queue[0]])
            groups.append(queue[:size])
            queue = queue[size:]
        return groups

    def forward_all(self, batches):
        """Run one single-threaded batch on each core."""
        with ThreadPoolExecutor(self.setup.threads) as pool:
            return list(pool.map(self.forward, batches))


class TransformersSorted(Loop):
    def __init__(self, setup: Setup):
        import torch
        from transformers import AutoModel

        super().__init__(setup)
        model = AutoModel.from_pretrained(setup.model, dtype=torch.float32).eval()
        model.config.use_cache = False
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model

    def forward(self, batch, threads=1):
        import torch

        torch.set_num_threads(threads)
        with torch.inference_mode():
            output = self.model(**{name: torch.from_numpy(batch[name]) for name in INPUTS}, output_hidden_states=True)
        return [layer.numpy() for layer in output.hidden_states]


class TransformersInOrder(TransformersSorted):
    """The usual loop: batches of 32 in file order, on torch's own threads."""

    def group(self, lengths):
        return [range(first, min(first + 32, len(lengths))) for first in range(0, len(lengths), 32)]

    def forward_all(self, batches):
        return [self.forward(batch, self.setup.threads) for batch in batches]


class SentenceTransformers(Loop):
    """This library sorts its inputs itself. Its batch size is the token budget over the mean length."""

    def __init__(self, setup: Setup):
        import torch
        from sentence_transformers import SentenceTransformer

        super().__init__(setup)
        torch.set_num_threads(setup.threads)
        self.model = SentenceTransformer(setup.model, device="cpu", config_kwargs={"output_hidden_states": True})
        self.model.max_seq_length = self.model[0].auto_model.config.max_position_embeddings
        self.outputs = []
        self.model[0].register_forward_hook(self.keep)

    def keep(self, module, inputs, features):
        self.outputs.append((features["input_ids"], features["attention_mask"], features["all_layer_embeddings"]))

    def compute(self, lines, ids):
        size = max(1, round(self.setup.batch_tokens * len(ids) / sum(map(len, ids))))
        self.outputs, start = [], time.perf_counter()
        self.model.encode(lines, batch_size=size)
        seconds = time.perf_counter() - start
        states = {
            tuple(row_ids[mask.bool()].tolist()): [layer[row].numpy() for layer in layers]
            for batch_ids, masks, layers in self.outputs
            for row, (row_ids, mask) in enumerate(zip(batch_ids, masks, strict=True))
        }
        return [states[tuple(one)] for one in ids], seconds


class StockOnnx(Loop):
    def __init__(self, setup: Setup, quantised=False, threads=1):
        import onnxruntime

        super().__init__(setup)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        path = setup.stock_onnx + (".int8" if quantised else "")
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def forward(self, batch):
        return self.session.run(None, {name: batch[name] for name in INPUTS})


class OpenVino(Loop):
    """The stock export, with one stream on each core."""

    def __init__(self, setup: Setup, precision: str = "f32"):
        import openvino

        super().__init__(setup)
        config = {
            "PERFORMANCE_HINT": "THROUGHPUT",
            "NUM_STREAMS": setup.threads,
            "INFERENCE_NUM_THREADS": setup.threads,
            "INFERENCE_PRECISION_HINT": precision,
        }
        model = openvino.Core().compile_model(setup.stock_onnx, "CPU", config)
        self.queue = openvino.AsyncInferQueue(model, setup.threads)

    def forward_all(self, batches):
        outputs = [None] * len(batches)

        def keep(request, number):
            outputs[number] = [tensor.data.copy() for tensor in request.output_tensors]

        self.queue.set_callback(keep)
        for number, batch in enumerate(batches):
            self.queue.start_async({name: batch[name] for name in INPUTS}, number)
        self.queue.wait_all()
        return outputs


class NeuroX:
    """The loop of its `extract_representations`, with the model loaded beforehand and its faster writer, HDF5."""

    def __init__(self, setup: Setup):
        import torch
        from neurox.data.extraction import transformers_extractor

        torch.set_num_threads(setup.threads)
        self.library = transformers_extractor
        self.model, self.tokenizer = self.library.get_model_and_tokenizer(setup.model)

    def run(self, corpus: Path, folder: Path):
        writer, counts = self.library.ActivationsWriter.get_writer(str(folder / "vectors.hdf5"), filetype="hdf5"), {}
        with contextlib.redirect_stdout(io.StringIO()):
            for number, line in enumerate(corpus.read_text().splitlines()):
                states, words = self.library.extract_sentence_representations(
                    line, self.model, self.tokenizer, aggregation="average", tokenization_counts=counts
                )
                writer.write_activations(number, words, states)
        writer.close()

    def read(self, folder: Path):
        import h5py

        with h5py.File(folder / "vectors.hdf5") as file:
            return np.concatenate([file[str(number)] for number in range(len(file) - 1)], axis=1)


class Reference(TransformersInOrder):
    """What errors are measured against: float32 transformers, one record at a time."""

    def group(self, lengths):
        return [[number] for number in range(len(lengths))]


def depth_of(model: str):
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(model).num_hidden_layers


CONTENDERS = {
    "layertap": Layertap,
    "ONNX Runtime": StockOnnx,
    "layertap on ONNX": lambda setup: Layertap(setup, backend="onnx"),
    "layertap, special tokens kept": lambda setup: Layertap(setup, special="keep"),
    "layertap, last layer left out": lambda setup: Layertap(setup, layers=range(depth_of(setup.model))),
    "OpenVINO": OpenVino,
    "OpenVINO bfloat16": lambda setup: OpenVino(setup, "bf16"),  # only with AMX or AVX-512 BF16
    "ONNX Runtime int8": lambda setup: StockOnnx(setup, quantised=True),
    "transformers sorted": TransformersSorted,
    "sentence-transformers": SentenceTransformers,
    "transformers in order": TransformersInOrder,
    "NeuroX": NeuroX,
}


def export_float32(model: str, path: Path):
    """Run `torch.onnx.export`, with every hidden state as an output."""
    import torch
    from transformers import AutoModel

    class HiddenStates(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModel.from_pretrained(model, attn_implementation="eager")

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids, attention_mask, output_hidden_states=True).hidden_states

    example = torch.full((2, 9), 1000), torch.tensor([[1] * 9, [1] * 6 + [0] * 3])
    axes = {name: {0: "batch", 1: "length"} for name in INPUTS}
    torch.onnx.export(HiddenStates().eval(), example, path, input_names=INPUTS, dynamic_axes=axes, dynamo=False)


def export_stock_onnx(model: str, path: Path):
    """Write the stock export, and beside it its dynamic int8 quantisation."""
    from onnxruntime.quantization import quantize_dynamic

    draft = path.with_suffix(".tmp")
    export_float32(model, draft)
    quantize_dynamic(draft, f"{path}.int8", op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
    draft.replace(path)
