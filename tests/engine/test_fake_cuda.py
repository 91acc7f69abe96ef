"""The CUDA path of the torch back end, on tensors that have a device, a type and a shape, but no values."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from layertap_engine.backends.risk import WatchedBlock
from layertap_engine.backends.torch import runner as torch_runner
from layertap_engine.config.flags import ExtractorFlags
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.tokenize.batch import PackedBatch
from layertap_engine.tokenize.scoring import token_classes
from layertap_kernels.ragged import offsets_of, places
from tiny import NEWER

PRODUCTS = ("mm", "addmm", "bmm", "linear", "matmul", "attention", "varlen")


class Watch(TorchDispatchMode):
    """Fake tensors refuse mixed devices, and results whose shape the host would wait for. This notes the rest."""

    def __init__(self):
        super().__init__()
        self.calls, self.copies = [], []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result, name = function(*arguments, **(keywords or {})), function.__name__.partition(".")[0]
        given, made = (
            [one for one in tree_leaves(own) if isinstance(one, torch.Tensor)]
            for own in ((arguments, keywords), result)
        )
        self.calls.append(name)
        if len({one.device.type for one in given + made if one.ndim}) > 1:
            self.copies.append(
                (
                    made[0].device.type,
                    bool((keywords or {}).get("non_blocking") or True in [one is True for one in arguments]),
                )
            )
        if any(part in PRODUCTS for part in name.split("_")):
            assert len({one.dtype for one in given if one.is_floating_point()}) == 1, name
        return result


class Unguarded(TorchFunctionMode):
    """Indexing and a few methods set the device first, which a CPU build of torch cannot. They get its rules here."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.copy_:
            return torch.ops.aten.copy_(*arguments, **(keywords or {}))
        tensors = [one for one in tree_leaves(arguments) if isinstance(one, torch.Tensor)]
        if function.__name__ not in ("__getitem__", "__setitem__", "contiguous") or not any(
            one.is_cuda for one in tensors
        ):
            return function(*arguments, **(keywords or {}))
        assert all(one.is_cuda for one in tensors), "an index on the host is copied, and waited for"
        assert not any(one.dtype == torch.bool for one in tensors[1:]), "the host waits for what a mask picks"

        def on(device):
            return lambda one: torch.empty_strided(one.shape, one.stride(), dtype=one.dtype, device=device)

        return tree_map_only(torch.Tensor, on("cuda:0"), function(*tree_map_only(torch.Tensor, on("cpu"), arguments)))


class Idle:
    """A stream or an event."""

    def __init__(self, *given, **named):
        self.wait_stream = self.record_event = lambda other: None


@pytest.fixture
def cuda(monkeypatch):
    """A card from Hopper, with no Triton. Its kernels are tested in their interpreter."""
    stubs = {
        "Stream": Idle,
        "Event": Idle,
        "synchronize": Idle,
        "get_device_capability": lambda device: (9, 0),
    }
    for name, stub in (stubs | dict.fromkeys(["stream", "device"], lambda which: contextlib.nullcontext())).items():
        monkeypatch.setattr(torch.cuda, name, stub)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, stream: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    monkeypatch.setattr(torch_runner.TorchRunner, "fuse", lambda self, packed: None)
    monkeypatch.setattr(torch_runner.TorchRunner, "check_long_inputs", lambda self: None)  # fake tensors hold no values
    monkeypatch.setattr(torch_runner.CudaTransfer, "wait_for", lambda self, copies: copies[0])

    def run(model, *, half=True, flash=True, **flags):
        monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: flash)
        extractor = Extractor.of(ExtractorFlags(**flags, model=model, device="cpu"))
        network, options, lengths, starts = (
            extractor.running.network,
            extractor.options,
            np.array([20, 5, 1]),
            np.arange(0, 24, 2),
        )
        if options.score:
            head = replace(
                extractor.model.head,
                classes=token_classes(extractor.tokenizer, sum(w.outputs for w in extractor.model.head.slices)),
            )
            network, options = replace(network, head=head), options.for_scoring(extractor.card.depth)
        batch = PackedBatch(
            np.arange(26),
            places(lengths),
            np.zeros(26, int),
            offsets_of(lengths),
            starts,
            starts + 1,
            starts if options.is_scoring else None,
        )
        watched = {max(options.layers): WatchedBlock(network, max(options.layers), [0, 3])}
        with FakeTensorMode(allow_non_fake_inputs=True), Unguarded():
            runner = torch_runner.TorchRunner(network, options, 0, half=half, watch=watched)
            runner(batch, np.arange(10), np.arange(10, 12))  # sends the tables that depend on the length
            with Watch() as watch:
                results, readings, _ = runner(batch, np.arange(10), np.arange(10, 12))
        fetched = [one for own in results for one in vars(own).values() if one is not None]
        fetched += [one for reading in readings.values() for one in reading]
        assert [len(reading.lengths) for reading in readings.values()] == [26]
        assert watch.copies == [("cuda", True), *[("cpu", True)] * len(fetched)]
        assert "_local_scalar_dense" not in watch.calls
        assert {one.device.type for one in fetched} == {"cpu"}
        return SimpleNamespace(results=results, calls=watch.calls, depth=len(network.blocks))

    return run


@pytest.mark.parametrize("half", [True, False])
@pytest.mark.parametrize("family", ["roberta", "electra", "gpt2", *NEWER])
def test_a_batch_is_one_copy_up_and_never_waits(cuda, tiny, family, half):
    first = cuda(tiny(family), half=half, sites="layer,neurons").results[0]
    assert (first.vectors.shape[1:], first.sums.dtype, first.partials.shape[1]) == ((10, 32), torch.float32, 2)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("roberta", {"pool": "max", "no_vectors": True}),
        ("roberta", {"ablate": "position,head-uniform:1.1,head-zero:2.0", "sites": "all"}),
        ("modernbert", {"score": "pll"}),
        ("qwen3", {"score": "surprisal", "boundary": "corrected"}),
    ],
)
def test_so_is_every_kind_of_run(cuda, tiny, family, flags):
    assert cuda(tiny(family), **flags).results


@pytest.mark.parametrize("flash", [True, False])
def test_flash_attention_is_used_only_if_torch_has_it(cuda, bert, flash):
    run = cuda(bert, flash=flash)
    assert any("varlen" in name for name in run.calls) == flash
    # Q, K and V take one product together, and the watched block's reading takes one more.
    assert sum(name in ("addmm", "linear") for name in run.calls) == 4 * run.depth + 1


def settings():
    def read(getter):
        try:
            return getter()
        except RuntimeError:
            return "refused"

    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    return (
        read(torch.get_float32_matmul_precision),
        read(lambda: cuda.allow_tf32),
        cuda.fp32_precision,
        cpu.fp32_precision,
    )


@pytest.mark.parametrize(
    "choose",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
)
def test_the_callers_choice_of_tf32_comes_back(choose):
    try:
        choose()
        before = settings()
        with torch_runner.without_tf32():
            assert settings()[:3] == ("highest", False, "ieee")
        assert settings() == before
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
