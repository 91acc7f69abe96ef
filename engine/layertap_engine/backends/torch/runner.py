"""Send a batch to the device, run the forward pass with torch, and fetch the results."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch

from layertap_engine.backends.device import NO_MEMORY, OutOfMemory, Outputs, Results, outputs_of
from layertap_engine.backends.risk import Watch
from layertap_engine.config.choices import BackendName
from layertap_engine.config.options import Options
from layertap_engine.models.network import Network
from layertap_engine.system.cpus import torch_threads
from layertap_engine.system.errors import LayertapError, first_line, log
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Ints
from layertap_kernels.ragged import offsets_of, places
from .ops import DeviceBatch, TorchOps, TorchWeights, indices_of

_LONG, _WIDEST_WINDOW = 600, 8192
"""`check_long_inputs` tests an input that is `_LONG` tokens longer than any window of up to `_WIDEST_WINDOW`."""


class TorchRunner:
    """The `Runner` for torch. One thread at a time queues a batch's kernels, while others copy on separate streams."""

    name: BackendName = "torch"

    def __init__(
        self, network: Network, options: Options, gpu: int | None, *, half: bool, watch: Watch | None = None
    ) -> None:
        self._options, self._watch = options, watch or {}
        self._device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
        dtype, attention = torch.float16 if half else torch.float32, network.attention(1)
        with self._on_device():
            self._weights = TorchWeights(network, max(options.layers), self._device, dtype, self._watch)
            self._transfer = CpuTransfer() if gpu is None else CudaTransfer(self._device)
        packable = gpu is not None and half and _has_flash_attention(self._device)
        packable = packable and attention.head_width % 8 == 0 and attention.head_width <= 256 and not attention.cap
        self.ops = TorchOps
        self.packed = packable and not attention.relative_bias  # FlashAttention takes no bias
        if gpu is not None:
            self.check_long_inputs()
            self.fuse(packed=self.packed or (packable and bool(attention.relative_bias)))  # Triton takes a bias

    def fuse(self, *, packed: bool) -> None:
        """Switch to the Triton kernels, if they compile here and agree with torch's own operations on a small batch."""
        batch = self._synthetic_batch([40, 1])
        unfused = self.ops, self.packed
        spans = np.arange(len(batch.starts))
        try:
            from .fused import FusedOps

            expected = self(batch, spans, spans).results
            self.ops, self.packed = FusedOps, packed
            if not all(map(_agree, self(batch, spans, spans).results, expected)):
                raise ArithmeticError("its results differ from torch's")
        except Exception as error:  # it may also come from the import, the C compiler or Triton's compiler
            log.warning("Triton cannot be used, so the GPU will be slower: %s.", first_line(error.__cause__ or error))
            self.ops, self.packed = unfused

    def check_long_inputs(self) -> None:
        """Compare packed attention with a grid, on inputs longer than any window. If they differ, use the grid."""
        if not self.packed:
            return
        windows = (block.attention.window or 0 for block in self._weights.network.blocks)
        batch = self._synthetic_batch(
            [_LONG + max(window for window in (0, *windows) if window <= _WIDEST_WINDOW), _LONG // 2]
        )
        spans = np.arange(len(batch.starts))
        try:
            found = self._run_or_raise(batch, spans, spans, packed=True).results
            if not all(map(_agree, found, self._run_or_raise(batch, spans, spans, packed=False).results)):
                raise ArithmeticError("its results differ from those with padding")
        except OutOfMemory:  # there is nothing to compare with, and the accuracy check has a long input of its own
            return
        except Exception as error:
            cause = first_line(error.__cause__ or error)
            log.warning("Attention without padding cannot be used, so the GPU will be slower: %s.", cause)
            self.packed = False

    def _synthetic_batch(self, lengths: list[int]) -> PackedBatch:
        """Make a batch of inputs of up to these lengths. The last 64 tokens of each input are its rows."""
        sizes = np.minimum(lengths, self._options.max_length)
        ids = np.arange(sizes.sum()) % self._weights.network.embeddings.words.shape[0]
        rows = np.flatnonzero(np.repeat(sizes, sizes) - places(sizes) <= 64)
        targets = ids[rows] if self._options.is_scoring else None
        return PackedBatch(ids, places(sizes), 0 * ids, offsets_of(sizes), rows, rows + 1, targets)

    def __call__(self, batch: PackedBatch, whole: Ints, partials: Ints) -> Outputs:
        return self._run_or_raise(batch, whole, partials, packed=self.packed)

    def _run_or_raise(self, batch: PackedBatch, whole: Ints, partials: Ints, *, packed: bool) -> Outputs:
        """Run a batch, and turn torch's errors into `OutOfMemory` or a message for the user."""
        try:
            with self._on_device(), torch.inference_mode():
                indices = indices_of(self._weights.network.embeddings, batch, whole, partials, packed=packed)
                return self._run(batch, indices, len(whole))
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or NO_MEMORY.search(str(error))):
                raise LayertapError(
                    f"torch failed on {self._device}: {first_line(error)}. Try --backend onnx, in a new store."
                ) from error
        with self._on_device():  # outside the handler, whose traceback holds the batch's tensors
            torch.cuda.empty_cache()
        raise OutOfMemory

    def _on_device(self) -> Any:
        """Make the runner's GPU the current one. Every thread starts on GPU 0, and would take memory there."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def _run(self, batch: PackedBatch, indices: Mapping[str, Any], whole: int) -> Outputs:
        # All indices go in one copy. Each array starts on a multiple of 16 bytes, since Triton would otherwise
        # compile each kernel for both aligned and unaligned arrays.
        padded = [np.pad(values, (0, -len(values) % 4)) for values in indices.values()]
        sent = self._transfer.send(np.concatenate(padded)).split(list(map(len, padded)))
        on_device = {name: own[: len(values)] for (name, values), own in zip(indices.items(), sent, strict=True)}
        inputs = DeviceBatch(on_device, int(np.diff(batch.offsets).max()), whole)
        with self._transfer.computing():
            copies = self._transfer.start_fetching(self.ops(self._weights, inputs, self._options).run())
        return outputs_of(self._transfer.wait_for(copies), self._options, self._watch)


def _has_flash_attention(device: Any) -> bool:
    """Return whether FlashAttention can run here. Some CUDA builds of torch lack it, such as those for Windows."""
    return bool(
        torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)
    )


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turn TF32 off, and restore the caller's choice afterwards.

    torch has three settings for this, and refuses to read them if they disagree. So each is restored as it was.
    """
    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    if cuda.fp32_precision != "tf32":
        yield
        return
    on_the_cpu, overall = cpu.fp32_precision, "highest"
    with suppress(RuntimeError):  # raised if TF32 was chosen through the newest setting alone
        overall = "high" if cuda.allow_tf32 else overall
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        cuda.fp32_precision, cpu.fp32_precision = "tf32", on_the_cpu


def _agree(found: Results, expected: Results) -> bool:
    """Return whether two results agree roughly. The accuracy check measures the error, and deals with overflow."""
    fields = zip(vars(found).values(), vars(expected).values(), strict=True)
    pairs = ((np.float64(ours), np.float64(theirs)) for ours, theirs in fields if theirs is not None)
    return all(np.linalg.norm(a - b) <= 0.05 * np.linalg.norm(b) or not np.isfinite(b).all() for a, b in pairs)


class CpuTransfer:
    """Stands in for `CudaTransfer` on the CPU, where nothing is copied and batches run side by side."""

    def send(self, values: Ints) -> Any:
        return torch.from_numpy(values)

    def computing(self) -> AbstractContextManager[None]:
        return torch_threads(1)

    def start_fetching(self, tensors: Sequence[Any]) -> Any:
        return tensors

    def wait_for(self, copies: Any) -> list[Any]:
        return [tensor.numpy() for tensor in copies]


class CudaTransfer:
    """Copies to and from a GPU on streams of its own, through pinned buffers that torch keeps and reuses."""

    _lock = threading.Lock()  # shared by all instances, since torch has one TF32 setting for the process

    def __init__(self, device: Any) -> None:
        self._device = device
        self._upload, self._compute, self._download = (torch.cuda.Stream(device) for _ in range(3))
        torch.cuda.synchronize(device)  # the weights were copied on another stream

    def send(self, values: Ints) -> Any:
        with torch.cuda.stream(self._upload):
            sent = torch.from_numpy(values).pin_memory().to(self._device, non_blocking=True)
        sent.record_stream(self._compute)
        return sent

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Queue kernels on the compute stream, with TF32 off whatever the caller's program has chosen."""
        with self._lock, torch.cuda.stream(self._compute), without_tf32():
            self._compute.wait_stream(self._upload)
            yield

    def start_fetching(self, tensors: Sequence[Any]) -> Any:
        self._download.wait_stream(self._compute)
        buffers = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True) for tensor in tensors]
        with torch.cuda.stream(self._download):
            for buffer, tensor in zip(buffers, tensors, strict=True):
                buffer.copy_(tensor, non_blocking=True)
                tensor.record_stream(self._download)
        return buffers, self._download.record_event(torch.cuda.Event(blocking=True))

    def wait_for(self, copies: Any) -> list[Any]:
        buffers, copied = copies
        copied.synchronize()
        return [buffer.numpy() for buffer in buffers]
