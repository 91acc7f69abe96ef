import shutil

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import layertap
from layertap_engine.backends.native import backend, mixed_precision, ops, recording, tuning
from layertap_engine.backends.native.backend import NativeBackend
from layertap_engine.storage.storage import storage_at
from layertap_engine.store.folder import StoreFolder
from layertap_engine.tokenize.batch import longest_first
from layertap_kernels import team
from layertap_kernels.product import Variant
from layertap_kernels.tiles import usable_tiles
from reference import TEXTS, WORDS, all_layers, random_lines, save_tiny_bert, snapshot, worst_error

pytestmark = pytest.mark.skipif(not usable_tiles(), reason="needs AVX2")

SENTENCES = st.lists(st.sampled_from([*WORDS, "xyz", ","]), min_size=1, max_size=60).map(" ".join)


def bits(store):
    return all_layers(store).view(np.uint32)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Sizes that fill no register, and an MLP that spans two blocks of inputs."""
    sizes = {"hidden_size": 78, "num_attention_heads": 3, "intermediate_size": 900, "num_hidden_layers": 2}
    return save_tiny_bert(tmp_path_factory.mktemp("wide"), **sizes)


@pytest.fixture(scope="module")
def encoders(wide):
    return {
        threads: layertap.Encoder(wide, backend="native", dtype="float32", threads=threads) for threads in (1, 2, 5)
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pool": "max", "max_length": 9},
        {"pool": "last", "layers": "0,1"},
        {"layers": 0},
        {"unit": "token", "special": "keep"},
        {"unit": "sentence", "pool": "cls"},
    ],
    ids=str,
)
def test_native_equals_float32(wide, options):
    texts = TEXTS + random_lines(100, longest=40)
    found, expected = (layertap.Encoder(wide, backend=name, **options).encode(texts) for name in ("auto", "onnx"))
    assert (layertap.info(found).backend, layertap.info(expected).backend) == ("native", "onnx")
    assert found.rows == expected.rows
    assert worst_error(all_layers(found), all_layers(expected)) < 2e-3


@settings(max_examples=60)
@given(SENTENCES, st.lists(SENTENCES, max_size=30), st.data())
def test_a_sentence_has_the_same_bits_in_any_batch(encoders, sentence, others, data):
    place, encoder = data.draw(st.integers(0, len(others))), encoders[data.draw(st.sampled_from([1, 2, 5]))]
    encoder._extractor.backend.batch_tokens = data.draw(st.integers(1, 1000))
    together = encoder.encode([*others[:place], sentence, *others[place:]])
    assert layertap.info(together).backend == "native"
    np.testing.assert_array_equal(bits(together.select(record=place)), bits(encoders[1].encode(sentence)))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("roberta", {"sites": "all"}),
        ("roberta", {"score": "pll", "layers": 1}),
        ("llama", {"unit": "sentence"}),
        ("gpt2", {"score": "surprisal", "ablate": "head-zero:1.0"}),
    ],
    ids=str,
)
def test_cores_that_share_a_batch_change_no_byte(with_sink, family, options, monkeypatch, tmp_path):
    monkeypatch.setattr(backend, "_WORK_FOR_A_CORE", 1)
    monkeypatch.setattr(mixed_precision, "_LONGER_INPUTS", 0)
    most_cores, work = [], team._Job.work
    monkeypatch.setattr(team._Job, "work", lambda job, *own: most_cores.append(job.cores[0]) or work(job, *own))
    lines, model = random_lines(100, longest=30, seed=5), with_sink(family)
    alone, shared = (layertap.extract(lines, tmp_path / str(n), model=model, threads=n, **options) for n in (1, 16))
    assert max(most_cores) > 1
    assert layertap.info(shared).counts.recomputed
    assert snapshot(shared.path) == snapshot(alone.path)


@pytest.mark.parametrize("options", [{}, {"unit": "sentence"}, {"sites": "all", "layers": 2}], ids=str)
def test_a_shared_prefix_runs_once_for_vectors_and_changes_no_bit(with_sink, monkeypatch, options):
    monkeypatch.setattr(mixed_precision, "_LONGER_INPUTS", 0)
    texts = [f"the cat ran in the north and the {line}" for line in random_lines(100, longest=6, seed=5)]
    encoder, fed, bind = layertap.Encoder(with_sink("llama"), dtype="float32", **options), [], ops.Inputs.bind

    def counting(inputs, run, *given):
        bind(inputs, run, *given)
        fed.append(run.values[inputs.rows])

    monkeypatch.setattr(ops.Inputs, "bind", counting)
    shared, once = encoder.encode(texts), sum(fed)
    monkeypatch.setattr(recording, "_LEAST_SHARED", 2)
    plain = encoder.encode(texts)
    assert once < 0.8 * (sum(fed) - once)
    assert shared._view.contents.batches == plain._view.contents.batches


def test_a_large_model_runs_in_sections_with_the_same_bits(wide, encoders, monkeypatch):
    monkeypatch.setattr(ops.NativeOps, "section_weights", 1)
    found = layertap.Encoder(wide, dtype="float32").encode(TEXTS)
    np.testing.assert_array_equal(bits(found), bits(encoders[1].encode(TEXTS)))


def test_every_instruction_set_and_choice_of_layers_gives_the_same_bits(wide, encoders, monkeypatch):
    texts = random_lines(30)
    expected = bits(encoders[1].encode(texts))
    for tile in usable_tiles():
        monkeypatch.setattr(backend, "fastest_variant", lambda _, tile=tile: Variant(tile, 36))
        found = layertap.Encoder(wide, dtype="float32", layers="0-1").encode(texts)
        np.testing.assert_array_equal(bits(found), expected[:2])


def test_a_repeated_sentence_runs_once_and_keeps_its_rows(bert, monkeypatch):
    encoder, fed, run = layertap.Encoder(bert), [], NativeBackend.finish
    monkeypatch.setattr(NativeBackend, "finish", lambda *own: fed.append(len(own[1].ids)) or run(*own))
    store = encoder.encode(["the cat", "yes", "The  cat", "the cat"])
    assert (sum(fed), store.stats[1].rows) == (4 + 3, 7)
    assert store.rows["text"].to_pylist() == ["the", "cat", "yes", "The", "cat", "the", "cat"]
    np.testing.assert_array_equal(store.vectors(3), store.vectors(3)[[0, 1, 2, 0, 1, 0, 1]])


@pytest.mark.parametrize("file_format", ["arrow", "parquet"])
@pytest.mark.parametrize("max_length", [None, 16])
def test_a_long_input_runs_once_however_many_chunks_its_rows_fill(bert, tmp_path, monkeypatch, file_format, max_length):
    texts, fed, run = (
        ["yes", " ".join(np.random.default_rng(0).choice(WORDS[:7], 30)), "the cat"],
        [],
        NativeBackend.finish,
    )
    monkeypatch.setattr(NativeBackend, "finish", lambda *own: fed.append(len(own[1].ids)) or run(*own))
    options = {"model": bert, "unit": "token", "max_length": max_length, "format": file_format, "dtype": "float32"}
    expected, once = layertap.extract(texts, tmp_path / "whole", **options), sum(fed)
    monkeypatch.setattr("layertap_engine.pipeline.extractor.CHUNK_BYTES", 4 * 4 * 32 * 4)
    found = layertap.extract(texts, tmp_path / "pieces", **options)
    assert sum(fed) == 2 * once
    assert found.rows == expected.rows
    np.testing.assert_array_equal(bits(found), bits(expected))
    assert max(chunk.rows for chunk in StoreFolder.open(storage_at(found.path)).chunks()) == 4


def test_the_variants_are_timed_once_for_a_models_shapes(bert, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERTAP_CACHE", str(tmp_path))
    races = []
    monkeypatch.setattr(tuning, "_fastest_of", lambda run, variants: races.append(variants) or variants[-1])
    chosen = [layertap.Encoder(bert, layers=layers)._extractor.backend.variant for layers in (1, 2)]
    assert (len(races), chosen) == (2, [Variant(usable_tiles()[-1], 144)] * 2)


def test_the_faster_variant_wins(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(tuning.time, "perf_counter", lambda: clock[0])
    seconds = {"first": 0.1, "fast": 0.08, "slow": 0.2, "level": 0.0999}

    def run(variant):
        clock[0] += seconds[variant]

    assert [tuning._fastest_of(run, names) for names in (list(seconds), ["first", "level"])] == ["fast", "first"]


def test_other_processors_get_onnx_runtime(bert, monkeypatch):
    monkeypatch.setattr(backend, "usable_tiles", list)
    assert layertap.info(layertap.Encoder(bert).encode("yes")).backend == "onnx"
    with pytest.raises(layertap.InputError, match="AVX2"):
        layertap.Encoder(bert, backend="native")


def test_a_store_is_finished_by_the_back_end_that_began_it(bert, write, tmp_path):
    corpus, path = write("a.txt", "\n".join(TEXTS)), tmp_path / "store"
    expected = snapshot(layertap.extract(corpus, path, model=bert, backend="onnx").path)
    shutil.rmtree(path / "rows")
    with pytest.raises(layertap.InputError, match=r"--backend onnx \(now native\)"):
        layertap.extract(corpus, path, model=bert, backend="native")
    assert snapshot(layertap.extract(corpus, path, model=bert).path) == expected


@pytest.mark.parametrize("backend", ["native", "onnx"])
def test_a_damaged_cache_is_rebuilt(bert, tmp_path, monkeypatch, backend):
    monkeypatch.setenv("LAYERTAP_CACHE", str(tmp_path))
    expected = bits(layertap.Encoder(bert, backend=backend, dtype="float32").encode(TEXTS))
    for path in (*tmp_path.glob("*/*/*.bin"), *tmp_path.glob("*/*/*.json"), *tmp_path.glob("*/*/*.onnx")):
        content = path.read_bytes()
        path.write_bytes(bytes(len(content) // 2) + content[len(content) // 2 :])
    np.testing.assert_array_equal(
        bits(layertap.Encoder(bert, backend=backend, dtype="float32").encode(TEXTS)), expected
    )


def test_batches_shrink_towards_the_end_so_that_no_core_waits_long():
    groups = list(longest_first(np.arange(200), np.full(200, 10), 600, 200))
    assert [len(group) for group in groups] == [60, 60, 40, 20, 20]
    assert np.concatenate(groups).tolist() == list(range(200))
