"""The GPU back ends. Tests marked `gpu` use one. The others run the same code on the CPU, as far as it will go."""

import inspect
import multiprocessing
import os
import shutil
import subprocess
import sys
from itertools import pairwise, product
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import TensorProto, helper
from torch.nn.attention import varlen

import layertap
from layertap_engine.backends import gpu as gpu_backends
from layertap_engine.backends.device import DeviceBackend
from layertap_engine.backends.onnx import cuda as onnx_cuda
from layertap_engine.backends.onnx.backend import import_runtime, open_session
from layertap_engine.backends.onnx.cuda import trace_for_cuda
from layertap_engine.backends.risk import RepairRule
from layertap_engine.backends.torch import ops as torch_ops, runner as torch_runner
from layertap_engine.config.layers import taps_of
from layertap_engine.config.options import Options
from layertap_engine.models.loading.load import load_model
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.ragged import offsets_of, places
from reference import all_layers, random_lines, randomise, save_tiny_bert, worst_error, worst_row_error
from tiny import NEWER

LINES = [*random_lines(60), "the cat " * 40, "", "a"]
CASES = [{}, {"pool": "max", "unit": "sentence"}, {"pool": "endpoints", "layers": "0,2"}, {"unit": "token"}]
CASES += [{"sites": "all", "ablate": "position,context,head-uniform:1.1,head-zero:2.0", "unit": "sentence"}]
OPTIONS = Options((0, 3), "word", "mean", "drop", "punctuation", "window", 48, "fast", "float16", False)
FUSED = "layertap_engine.backends.torch.fused"

F16, F32, I32, I64 = TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64
CUDA_KERNELS = {
    **dict.fromkeys(["Add", "Div", "Max", "Min", "Mul", "Sub", "ReduceSum"], frozenset({F16, F32, I32, I64})),
    **dict.fromkeys(["Cast", "Concat", "Gather", "Identity", "Reshape"], frozenset({F16, F32, I32, I64})),
    **dict.fromkeys(["ScatterND", "Split", "Squeeze", "Unsqueeze"], frozenset({F16, F32, I32, I64})),
    **dict.fromkeys(["Gelu", "Gemm", "LayerNormalization", "Relu", "Sqrt"], frozenset({F16, F32})),
    **dict.fromkeys(["Cos", "ReduceMean", "Sigmoid", "Sin"], frozenset({F16, F32})),
    **dict.fromkeys(["MultiHeadAttention", "PackedMultiHeadAttention"], frozenset({F16, F32})),
}
"""Which of those four types each operator takes as its first input on CUDAExecutionProvider, at opset 20.
See docs/OperatorKernels.md in microsoft/onnxruntime.
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny):
    """Tiny models with smaller weights than in the other tests, so that float16 is accurate enough for them."""

    def soften(model):
        for weight in model.parameters():
            weight.mul_(0.4 if weight.ndim == 2 else 1)

    bert, gpt2 = save_tiny_bert(tmp_path_factory.mktemp("bert"), edit=soften), tmp_path_factory.mktemp("gpt2")
    config = transformers.GPT2Config(
        vocab_size=200, n_positions=48, n_embd=32, n_layer=3, n_head=4, bos_token_id=2, eos_token_id=3
    )
    with torch.no_grad():
        soften(model := randomise(transformers.GPT2Model(config)))
    model.save_pretrained(gpt2)
    transformers.AutoTokenizer.from_pretrained(bert).save_pretrained(gpt2)
    return {"bert": bert, "gpt2": gpt2} | {family: tiny(family, gain=0.4) for family in NEWER}


def plain_varlen(*arguments, signature=inspect.signature(varlen.varlen_attn), **keywords):  # noqa: B008
    """Compute what torch's variable-length attention promises, and check that it is called as it must be."""
    given = signature.bind(*arguments, **keywords).arguments
    query, key, value, offsets = (given[name] for name in ("query", "key", "value", "cu_seq_q"))
    assert (query.dtype, offsets.dtype, given["max_q"]) == (torch.float16, torch.int32, offsets.diff().max())
    (before, after), mixed = (far % (1 << 30) for far in given["window_size"]), []
    for a, b in pairwise(offsets):
        gaps, own = (
            torch.arange(b - a) - torch.arange(b - a)[:, None],
            (x[a:b].transpose(0, 1) for x in (query, key, value)),
        )
        seen = (-before <= gaps) & (gaps <= after)
        mixed.append(torch.nn.functional.scaled_dot_product_attention(*own, seen, scale=given["scale"]).transpose(0, 1))
    return torch.cat(mixed)


def unpacked(graph):
    """The CPU has no packed attention. This puts its definition in its place, from the same two index inputs."""
    model, nodes = onnx.load_from_string(graph), []

    def add(operator, *inputs, **attributes):
        nodes.append(helper.make_node(operator, inputs, [f"unpacked_{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def ints(*values):
        return add("Constant", value_ints=values)

    for node in model.graph.node:
        if node.op_type != "PackedMultiHeadAttention":
            nodes.append(node)
            continue
        *matrices, _, token_offset, offsets = node.input
        cells, tokens = add("Reshape", token_offset, ints(-1)), add("Shape", matrices[0], end=1)
        sources = add("TopK", cells, add("Shape", cells), largest=0)
        nodes[-1].output.append(sources := f"{sources}_places")
        to_grid = add("Reshape", add("Mod", sources, tokens), add("Shape", token_offset))
        lengths = add("Sub", add("Slice", offsets, ints(1), ints(2**62)), add("Slice", offsets, ints(0), ints(-1)))
        settings = {one.name: helper.get_attribute_value(one) for one in node.attribute}
        grids = [add("Gather", x, to_grid) for x in matrices]
        grid = add("MultiHeadAttention", *grids, "", lengths, domain="com.microsoft", **settings)
        add("Gather", add("Flatten", grid, axis=2), add("Slice", cells, ints(0), tokens))
        nodes[-1].output[0] = node.output[0]
    graph = helper.make_graph(nodes, "unpacked", model.graph.input, model.graph.output, model.graph.initializer)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=9).SerializeToString()


@pytest.fixture
def emulated(fake_gpus, monkeypatch):
    """`--device cuda` runs on the CPU, in float16 and with packed attention."""

    class OnTheCpu(torch_runner.TorchRunner):
        def __init__(self, network, options, gpu, *, half, watch):
            super().__init__(network, options, None, half=half, watch=watch)
            self.packed = half and not network.attention(1).relative_bias
            self.check_long_inputs()

    monkeypatch.setattr(torch_runner, "TorchRunner", OnTheCpu)
    monkeypatch.setattr(varlen, "varlen_attn", plain_varlen)
    monkeypatch.setattr("layertap_engine.backends.gpu.require_cuda_torch", lambda reason: None)
    monkeypatch.setattr(onnx_cuda, "check_runtime", lambda: None)
    monkeypatch.setattr(
        onnx_cuda, "open_cuda_session", lambda g, folder, _: (open_session(unpacked(g), folder), ("cpu", 0))
    )


def assert_matches_the_cpu(model, backend, precision, options, device="cuda", may_fall_back=False):
    expected = layertap.Encoder(model, precision="exact", device="cpu", **options).encode(LINES)
    found = layertap.Encoder(model, precision=precision, device=device, backend=backend, **options).encode(LINES)
    info, limit = layertap.info(found), 1e-5 if precision == "exact" else 2e-3
    assert (info.backend, info.device) == (backend, device)
    assert may_fall_back or (info.error is None) == (precision == "exact")
    assert found.rows.equals(expected.rows)
    for ours, theirs in ((found.at(site), expected.at(site)) for site in found.sites):
        assert worst_error(all_layers(ours), all_layers(theirs)) < limit
        for layer, name in product(ours.layers, ("rows", "mean", "std", "mean_norm", "contributions")):
            np.testing.assert_allclose(
                getattr(ours.stats[layer], name), getattr(theirs.stats[layer], name), rtol=limit, atol=limit
            )


@pytest.mark.parametrize("backend", ["torch", "onnx"])
@pytest.mark.parametrize("precision", ["fast", "exact"])
@pytest.mark.parametrize(("family", "options"), [("gpt2", {}), *(("bert", options) for options in CASES)])
class TestEqualsTheCpu:
    def test_emulated(self, emulated, models, family, backend, precision, options):
        assert_matches_the_cpu(models[family], backend, precision, options)

    @pytest.mark.gpu
    def test_on_a_gpu(self, models, family, backend, precision, options):
        if backend == "onnx" and onnx_cuda.PROVIDER not in import_runtime().get_available_providers():
            pytest.skip("this build of ONNX Runtime has no CUDA")
        assert_matches_the_cpu(models[family], backend, precision, options)


def interpreted_kernels():
    if "TRITON_INTERPRET" not in os.environ:
        pytest.skip("Triton compiles for the GPU in this process")
    return pytest.importorskip(FUSED)


@pytest.mark.parametrize("device", [None, pytest.param(0, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "half", "options"),
    [
        ("bert", True, {"sites": ("layer", "attn_out", "neurons")}),
        ("bert", False, {"pool": "max", "dtype": "float32"}),
        ("gpt2", True, {"no_vectors": True, "layers": (0, 2)}),
        *((family, True, {"layers": (1, 2)}) for family in ("modernbert", "t5", "mistral", "gpt_neox")),
    ],
)
def test_the_triton_kernels_equal_torch(models, family, half, options, device):
    """Without a GPU, Triton's interpreter runs the kernels."""
    fused = interpreted_kernels() if device is None else pytest.importorskip(FUSED)
    options = msgspec.structs.replace(OPTIONS, **options)
    runner = torch_runner.TorchRunner(load_model(models[family]).network, options, device, half=half)
    assert runner.ops is (torch_ops.TorchOps if device is None else fused.FusedOps)
    lengths, starts = np.array([41, 5, 1]), np.array([0, 1, 4, 5, *range(30, 44), 44, 46])
    ids, stops = np.random.default_rng(0).integers(5, 60, 47), np.array([1, 4, 5, 30, *range(31, 45), 46, 47])
    batch = PackedBatch(ids, places(lengths), ids % 2, offsets_of(lengths), starts, stops)
    results = []
    for runner.ops, runner.packed in ((torch_ops.TorchOps, False), (fused.FusedOps, half)):
        results.append(runner(batch, np.arange(19, 2, -1), np.arange(3)).results)
    for expected, found in zip(*results, strict=True):
        for name, values in vars(expected).items():
            if values is not None:
                error = np.linalg.norm(getattr(found, name) - values.astype(float)) / np.linalg.norm(
                    values.astype(float)
                )
                assert error < (1e-3 if half else 1e-6), name


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated")


@pytest.mark.parametrize("precision", ["fast", "exact"])
@pytest.mark.parametrize("family", NEWER)
def test_newer_families_equal_the_cpu(gpu, models, family, precision, monkeypatch):
    if family == "qwen3":  # it is at the edge of the check on the sample, and float16 is what this test should compare
        monkeypatch.setattr(gpu_backends, "FLOAT16_LIMIT", 2e-3)
        monkeypatch.setattr(gpu_backends, "ROW_LIMIT", 2e-2)
    is_rough = family in ("gemma2", "gemma3_text", "olmo2")  # their norms after each step magnify float16's errors
    assert_matches_the_cpu(models[family], "torch", precision, {"sites": "layer,neurons"}, may_fall_back=is_rough)


@pytest.mark.parametrize("family", ["modernbert", "t5", "mistral", "llama"])
def test_long_inputs_equal_the_cpu(gpu, tiny, family):
    model, text = tiny(family, gain=0.4, max_position_embeddings=1100), " ".join(LINES[:40])
    expected = all_layers(layertap.Encoder(model, precision="exact", device="cpu").encode([text, "yes"]))
    found = layertap.Encoder(model, device="cuda", backend="torch").encode([text, "yes"])
    assert layertap.info(found).error
    assert worst_error(all_layers(found), expected) < 2e-3


@pytest.mark.parametrize(
    ("family", "options"),
    [("modernbert", {"score": "pll-l2r", "mask": True}), ("qwen3", {"score": "surprisal", "boundary": "corrected"})],
)
def test_scores_and_masks_equal_the_cpu(gpu, models, family, options):
    found = layertap.Encoder(models[family], device="cuda", **options).encode(LINES)
    expected = layertap.Encoder(models[family], device="cpu", precision="exact", **options).encode(LINES)
    np.testing.assert_allclose(found.rows["surprisal"], expected.rows["surprisal"], rtol=2e-3)
    assert worst_error(all_layers(found), all_layers(expected)) < 2e-3


@pytest.mark.parametrize("backend", ["torch", "onnx"])
@pytest.mark.parametrize(
    ("family", "options"), [("roberta", {"sites": "layer,neurons"}), ("llama", {"max_length": 20})]
)
def test_inputs_with_a_token_at_risk_run_again_in_float32(gpu, with_sink, monkeypatch, backend, family, options):
    model, lines = with_sink(family), random_lines(200, longest=20, seed=5)
    expected = layertap.Encoder(model, device="cpu", precision="exact", **options).encode(lines)
    encoder = layertap.Encoder(model, device="cuda", backend=backend, **options)
    found = encoder.encode(lines)
    info = layertap.info(found)
    assert info.error
    assert 0 < info.counts.recomputed < info.counts.computed
    stored = found.vectors(3).astype(float)
    np.testing.assert_allclose(found.stats[3].mean, stored.mean(axis=0), atol=2e-4 * np.abs(stored).mean())
    np.testing.assert_allclose(found.stats[3].std, stored.std(axis=0), rtol=2e-4)
    monkeypatch.setattr(RepairRule, "excess", lambda self, batch, readings, causal: np.zeros(len(batch.ids)))
    assert worst_row_error(found, expected) < min(5e-3, worst_row_error(encoder.encode(lines), expected) / 1.5)


def test_scores_at_risk_run_again_on_the_cpu_if_float32_does_not_fit(emulated, with_sink, monkeypatch, caplog):
    load = torch_ops.TorchWeights.__init__

    def cramped(self, network, depth, device, dtype, watch):
        if dtype == torch.float32:
            raise torch.OutOfMemoryError("out of memory")
        load(self, network, depth, device, dtype, watch)

    monkeypatch.setattr(torch_ops.TorchWeights, "__init__", cramped)
    options = {"model": with_sink("gpt2"), "score": "surprisal", "unit": "token", "layers": 0}
    found = layertap.Encoder(device="cuda", backend="torch", **options).encode(LINES)
    expected = layertap.Encoder(device="cpu", precision="exact", **options).encode(LINES)
    assert "will run again on the CPU" in caplog.text
    assert layertap.info(found).counts.recomputed
    np.testing.assert_allclose(found.rows["surprisal"], expected.rows["surprisal"], atol=0.02)


@pytest.mark.parametrize("family", ["qwen3", "gpt_neox"])
def test_the_cuda_graph_rotates(emulated, models, family):
    assert_matches_the_cpu(models[family], "onnx", "fast", {})


def test_the_cuda_graph_refuses_a_window(emulated, models):
    with pytest.raises(layertap.InputError, match="Use --backend torch"):
        layertap.Encoder(models["modernbert"], device="cuda", backend="onnx")


@pytest.mark.parametrize("fault", [None, "missing", 1.0, float("nan")])
def test_triton_is_used_only_if_it_works(models, monkeypatch, caplog, fault):
    fused = interpreted_kernels()
    if fault == "missing":
        monkeypatch.setitem(sys.modules, fused.__name__, None)
    elif fault:
        monkeypatch.setattr(
            fused.FusedOps, "attention", lambda self, query, *others: torch_ops.Matrix(fault * query.values)
        )
    runner = torch_runner.TorchRunner(load_model(models["bert"]).network, OPTIONS, None, half=True)
    runner.fuse(packed=True)
    assert (runner.ops, runner.packed) == ((torch_ops.TorchOps, False) if fault else (fused.FusedOps, True))
    assert ("Triton cannot be used" in caplog.text) == bool(fault)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
def test_the_triton_kernels_compile_for_hopper():
    """The interpreter accepts code that the compiler does not. Compiling needs no GPU."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, Path(__file__).with_name("compile_triton.py")], env=environment, check=True)


@pytest.mark.parametrize("daemon", [False, True])
def test_other_processes_tokenize_alike(gpu, models, tmp_path, monkeypatch, daemon):
    """The corpus has several blocks, and a control token that is typed in the text."""
    monkeypatch.setattr("layertap_engine.corpus.block.BLOCK_CHARACTERS", 200)
    monkeypatch.setenv("LAYERTAP_CACHE", str(tmp_path / "cache"))  # the built-in sample is cut into blocks too
    lines, options = [*LINES, "the [SEP] cat"], {"model": models["bert"], "part_rows": 150, "precision": "exact"}
    expected = layertap.extract(lines, tmp_path / "cpu", device="cpu", **options)
    if daemon:
        monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    else:
        monkeypatch.setattr("layertap_engine.pipeline.batching.lay_out_rows", None)  # in this process
    found = layertap.extract(lines, tmp_path / "gpu", device="cuda:0", threads=3, **options)
    assert found.rows.equals(expected.rows)
    assert worst_error(all_layers(found), all_layers(expected)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"probe": "mlp", "trials": 1}])
def test_probes_on_a_gpu_equal_those_on_the_cpu(treebank, options):
    ours, theirs = (layertap.probe(treebank(), target="upos", layers=1, device=d, **options) for d in ("cuda", "cpu"))
    assert ours.layers[0].h_t_given_r == pytest.approx(theirs.layers[0].h_t_given_r, abs=0.02)


def test_torch_also_runs_on_the_cpu(bert):
    assert_matches_the_cpu(bert, "torch", "exact", {}, "cpu")


@pytest.mark.parametrize("half", [True, False])
@pytest.mark.parametrize("family", ["bert", "gpt2", "qwen3"])
def test_every_node_has_a_cuda_kernel(models, family, half, tmp_path):
    network = load_model(models[family]).network
    ops = trace_for_cuda(network, taps_of([0, network.depth]), OPTIONS, "weights", half=half)
    graph = onnx.load_from_string(ops.serialise()).graph
    types = {one.name: one.type.tensor_type.elem_type for one in graph.input} | {
        w.name: w.data_type for w in graph.initializer
    }
    for node in graph.node:
        assert types[node.input[0]] in CUDA_KERNELS[node.op_type], node.name
        types |= dict.fromkeys(node.output, node.attribute[0].i if node.op_type == "Cast" else types[node.input[0]])
        if node.op_type in ("Gemm", "LayerNormalization"):
            assert types[node.output[0]] == (F16 if half and node.op_type == "Gemm" else F32)
    if family == "bert":  # ONNX Runtime checks every type and shape before it looks for kernels
        ops.write_weights(tmp_path / "weights")
        with pytest.raises(Exception, match=r"NOT_IMPLEMENTED.*PackedMultiHeadAttention"):
            open_session(ops.serialise(), tmp_path)


@pytest.mark.parametrize("backend", ["torch", "onnx"])
def test_without_vectors_only_statistics_come_back(emulated, models, backend, tmp_path, monkeypatch):
    runner, sizes = torch_runner.TorchRunner if backend == "torch" else onnx_cuda.OnnxRunner, []
    call = runner.__call__
    monkeypatch.setattr(runner, "__call__", lambda *given: sizes.append(results := call(*given)) or results)
    options = {"model": models["bert"], "backend": backend, "device": "cuda:1"}
    bare = layertap.extract(LINES, tmp_path / "bare", no_vectors=True, **options)
    assert (sizes[-1].results[0].vectors, sizes[-1].results[0].partials.shape[1]) == (None, 1)
    np.testing.assert_array_equal(bare.stats[3].std, layertap.extract(LINES, tmp_path / "full", **options).stats[3].std)


def test_out_of_memory_halves_the_batch(emulated, models, monkeypatch, caplog, tmp_path):
    run, sizes, room = torch_runner.TorchRunner._run, [], 100

    def cramped(self, batch, *others):
        sizes.append(len(batch.ids))
        if len(batch.ids) > room:
            raise torch.OutOfMemoryError
        return run(self, batch, *others)

    monkeypatch.setattr(torch_runner.TorchRunner, "_run", cramped)
    assert_matches_the_cpu(models["bert"], "torch", "exact", {"unit": "sentence"})
    assert 0 < caplog.text.count("ran out of memory") == sum(size > room for size in sizes) < 8
    room = 2
    monkeypatch.setenv("LAYERTAP_CACHE", str(tmp_path))  # so that the search for neurons to watch runs too
    with pytest.raises(layertap.LayertapError, match="no memory for one input"):
        layertap.Encoder(models["bert"], device="cuda", backend="torch")


@pytest.mark.parametrize(("name", "most"), [("MAX_INPUTS", 7), ("MAX_ELEMENTS", 96 * 100)])
def test_no_batch_is_larger_than_the_kernels_can_index(emulated, models, monkeypatch, name, most):
    run, sizes = torch_runner.TorchRunner._run, []

    def noted(self, batch, *others):
        sizes.append(len(batch.offsets) - 1 if name == "MAX_INPUTS" else 96 * len(batch.ids))  # queries, keys, values
        return run(self, batch, *others)

    monkeypatch.setattr(torch_runner.TorchRunner, "_run", noted)
    monkeypatch.setattr(f"layertap_engine.backends.device.{name}", most)
    assert_matches_the_cpu(models["bert"], "torch", "exact", {})
    assert most / 2 < max(sizes) <= most


@pytest.mark.parametrize("fault", ["raises", "ignores the window"])
def test_padding_takes_over_if_the_kernel_for_long_inputs_fails(emulated, tiny, monkeypatch, caplog, fault):
    def faulty(*arguments, window_size, **keywords):
        if fault == "raises" and window_size[0] >= 0:
            raise RuntimeError("cuDNN does not support a window")
        return plain_varlen(*arguments, window_size=(-1, 0), **keywords)

    monkeypatch.setattr(varlen, "varlen_attn", faulty)
    model = tiny("mistral", gain=0.4, sliding_window=150, max_position_embeddings=1000)
    found, expected = (
        layertap.Encoder(model, **options).encode(" ".join(random_lines(40)))
        for options in ({"device": "cuda", "backend": "torch"}, {"device": "cpu", "precision": "exact"})
    )
    assert "Attention without padding cannot be used" in caplog.text
    assert worst_error(all_layers(found), all_layers(expected)) < 2e-3


def test_the_accuracy_check_has_long_inputs(emulated, tiny, monkeypatch):
    attend = torch_ops.TorchOps.attention

    def wrong_when_long(self, *arguments):
        return torch_ops.Matrix(attend(self, *arguments).values * (1 + (self._batch.longest > 600)))

    monkeypatch.setattr(torch_ops.TorchOps, "attention", wrong_when_long)
    with pytest.raises(layertap.LayertapError, match="differs from the CPU"):
        layertap.Encoder(tiny("qwen3", gain=0.4, max_position_embeddings=1000), device="cuda", backend="torch")


@pytest.mark.parametrize("backend", ["torch", "onnx"])
def test_float16_that_overflows_is_given_up(emulated, tmp_path, backend, caplog):
    def amplify(model):
        model.encoder.layer[1].intermediate.dense.weight.mul_(1e5)

    options = {"model": save_tiny_bert(tmp_path / "model", edit=amplify), "device": "cuda", "backend": backend}
    assert layertap.info(layertap.extract(LINES, tmp_path / "store", **options)).error is None
    assert "Computing in float32 instead" in caplog.text


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("kind", ["torch", "triton", "onnx"])
def test_a_maximum_hides_no_overflow(emulated, tiny, tmp_path, kind, place, value):
    """GPT-2's layer 0 is its embedding, with no norm to spread the value over its row."""
    model = transformers.AutoModel.from_pretrained(folder := shutil.copytree(tiny("gpt2"), tmp_path / "model"))
    model.wte.weight.data[7, 3] = value
    model.save_pretrained(folder)
    options, model = msgspec.structs.replace(OPTIONS, layers=(0,), pool="max"), load_model(folder)
    runner = gpu_backends._gpu_runner(model, options, "onnx" if kind == "onnx" else "torch", 0, False)
    if kind == "triton":
        runner.ops = interpreted_kernels().FusedOps
    ids, one = np.where(np.arange(3) == place, 7, 9), np.zeros(1, int)
    batch = PackedBatch(ids, np.arange(3), 0 * ids, np.array([0, 3]), one, one + 3)
    assert DeviceBackend(runner, 100, model.network).finish(batch, one) is None
    assert not np.isfinite(DeviceBackend(runner, 100, model.network).run(batch)[0][0, 3])


def test_a_value_too_large_to_store_is_named(emulated, tmp_path):
    model = save_tiny_bert(tmp_path, edit=lambda model: model.encoder.layer[2].output.LayerNorm.bias.fill_(1e5))
    with pytest.raises(layertap.InputError, match=r"layer_3 reaches 1e\+05 in record 0"):
        layertap.Encoder(model, device="cuda", precision="exact", dtype="float16").encode("yes")


def test_wrong_statistics_are_refused_and_auto_moves_on(emulated, models, monkeypatch, caplog):
    measure = torch_ops.measure
    monkeypatch.setattr(torch_ops, "measure", lambda rows: measure(rows * 1.1))
    with pytest.raises(layertap.LayertapError, match="differs from the CPU"):
        layertap.Encoder(models["bert"], device="cuda", backend="torch")
    with caplog.at_level("INFO", "layertap"):
        assert layertap.info(layertap.Encoder(models["bert"]).encode("yes")).backend == "onnx"
    assert "Using the onnx back end on GPU 0, in float16" in caplog.text


@pytest.mark.parametrize("command", ["extract a.txt -o store", "bench"])
def test_cuda_without_a_gpu_fails_clearly(cli, bert, write, monkeypatch, command):
    monkeypatch.chdir(folder := write("a.txt", "yes").parent)
    result = cli(*command.split(), "--model", bert, "--device", "cuda")
    assert (result.code, len(result.err.splitlines()), (folder / "store").exists()) == (2, 1, False)
    assert "needs an NVIDIA GPU and its driver" in result.err


class TestAGpuThatCannotBeUsed:
    @pytest.fixture(autouse=True)
    def _cpu_torch(self, fake_gpus, monkeypatch):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", None)
        self.runtime = import_runtime()
        monkeypatch.setattr(self.runtime, "get_available_providers", lambda: [onnx_cuda.PROVIDER])
        monkeypatch.setattr(self.runtime, "preload_dlls", lambda: print("Failed to load libcublas.so.13: absent"))

    def test_cuda_names_what_each_back_end_lacks(self, bert):
        with pytest.raises(layertap.InputError, match=r"built without CUDA.* Or: .*libcublas.so.13.*cuda extra"):
            layertap.Encoder(bert, device="cuda")
        with pytest.raises(layertap.InputError, match="no GPU 2"):
            layertap.Encoder(bert, device="cuda:0,2")

    def test_auto_says_so(self, bert, caplog):
        assert layertap.info(layertap.Encoder(bert, precision="exact").encode("yes")).device == "cpu"
        assert "There is a GPU, but this runs on the CPU" in caplog.text

    def test_so_does_a_store_that_was_planned_for_the_cpu(self, bert, tmp_path, caplog):
        layertap.extract(["yes"], tmp_path, model=bert, precision="exact", device="cpu", plan=True)
        layertap.extract(["yes"], tmp_path, model=bert, precision="exact", shard="0/1")
        assert "was planned for the CPU" in caplog.text

    def test_both_wheels(self, bert, monkeypatch):
        monkeypatch.setattr(self.runtime, "get_available_providers", lambda: ["CPUExecutionProvider"])
        monkeypatch.setattr(onnx_cuda.metadata, "distributions", lambda name: [name])
        with pytest.raises(layertap.InputError, match=r"onnxruntime has overwritten onnxruntime-gpu.*pip uninstall"):
            layertap.Encoder(bert, device="cuda", backend="onnx")

    @pytest.mark.filterwarnings("ignore:Specified provider")
    def test_the_real_runtime_does_not_fall_back(self, models, monkeypatch):
        """GPT-2's graph could run on the CPU."""
        monkeypatch.setattr(self.runtime, "preload_dlls", lambda: None)
        with pytest.raises(
            layertap.InputError, match=r"ONNX Runtime (cannot start on|has chosen the CPU in place of) GPU"
        ):
            layertap.Encoder(models["gpt2"], device="cuda", backend="onnx", precision="exact")


def test_a_plan_for_a_gpu_needs_none_and_binds_the_store(bert, tmp_path):
    options = {"model": bert, "backend": "torch"}
    info = layertap.info(layertap.extract(LINES, tmp_path, device="cuda", plan=True, **options))
    assert (info.device, info.backend, info.complete) == ("cuda", "torch", False)
    with pytest.raises(layertap.InputError, match=r"--device cuda \(now cpu\)"):
        layertap.extract(LINES, tmp_path, device="cpu", **options)
    with pytest.raises(layertap.InputError, match="begun for a GPU"):
        layertap.extract(LINES, tmp_path, shard="0/2", **options)


@pytest.mark.gpu
def test_transformers_on_a_gpu_equals_the_cpu(models):
    assert_matches_the_cpu(models["bert"], "transformers", "exact", {})
