import json
import logging
import shutil

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import layertap
from layertap_engine.backends import guard
from layertap_engine.backends.native import backend
from layertap_engine.backends.native.backend import NativeBackend
from layertap_kernels.tiles import VARIANTS, best_variant
from reference import TEXTS, WORDS, all_layers, random_lines, save_tiny_bert, snapshot, worst_error

pytestmark = pytest.mark.skipif(best_variant() is None, reason="needs AVX2")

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
def test_a_sentence_has_the_same_bits_in_any_company(encoders, sentence, others, data):
    place, encoder = data.draw(st.integers(0, len(others))), encoders[data.draw(st.sampled_from([1, 2, 5]))]
    encoder._extractor.backend.batch_tokens = data.draw(st.integers(1, 1000))
    together = encoder.encode([*others[:place], sentence, *others[place:]])
    assert layertap.info(together).backend == "native"
    np.testing.assert_array_equal(bits(together.select(record=place)), bits(encoders[1].encode(sentence)))


def test_every_instruction_set_and_choice_of_layers_gives_the_same_bits(wide, encoders, monkeypatch):
    texts = random_lines(30)
    expected = bits(encoders[1].encode(texts))
    for variant in VARIANTS.values():
        monkeypatch.setattr(backend, "best_variant", lambda variant=variant: variant)
        found = layertap.Encoder(wide, dtype="float32", layers="0-1").encode(texts)
        np.testing.assert_array_equal(bits(found), expected[:2])


def test_a_repeated_sentence_runs_once_and_keeps_its_rows(bert, monkeypatch):
    encoder, fed, run = layertap.Encoder(bert), [], NativeBackend.run
    monkeypatch.setattr(NativeBackend, "run", lambda self, batch: fed.append(len(batch.ids)) or run(self, batch))
    store = encoder.encode(["the cat", "yes", "The  cat", "the cat"])
    assert (sum(fed), store.stats[1].rows) == (4 + 3, 7)
    assert store.rows["text"].to_pylist() == ["the", "cat", "yes", "The", "cat", "the", "cat"]
    np.testing.assert_array_equal(store.vectors(3), store.vectors(3)[[0, 1, 2, 0, 1, 0, 1]])


def test_the_error_is_measured_once_recorded_and_printed(bert, cli, write, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERTAP_CACHE", str(tmp_path / "cache"))
    corpus = write("a.txt", "\n".join(guard.sample_texts()))
    flags = corpus, "--model", bert, "--unit", "token", "--long", "truncate", "--layers", "1,3"
    first = cli("extract", *flags, "-o", tmp_path / "first")
    assert "Checking" in first.err
    assert "Checking" not in cli("extract", *flags, "-o", tmp_path / "second").err
    cli("extract", *flags, "-o", tmp_path / "exact", "--precision", "exact")
    recorded = json.loads((tmp_path / "first/manifest.json").read_text())["error"]
    found, expected = (all_layers(layertap.open(tmp_path / name)) for name in ("first", "exact"))
    assert recorded == pytest.approx([worst_error(found[[n]], expected[[n]]) for n in (0, 1)], rel=0.05)
    assert f"{max(recorded):.1e}" in first.out


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_a_model_past_the_limit_falls_back_to_float32(tmp_path, caplog, backend):
    def add_a_huge_dimension_that_nothing_reads(model):
        block = model.encoder.layer[1]
        block.intermediate.dense.bias[0], block.output.dense.weight[:, 0] = 1e4, 0

    model = save_tiny_bert(tmp_path, edit=add_a_huge_dimension_that_nothing_reads)
    assert layertap.info(layertap.Encoder(model, layers="0-1").encode("yes")).backend == "native"
    store = layertap.Encoder(model, backend=backend).encode(TEXTS)
    (warning,) = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert "float32 instead" in warning.getMessage()
    assert (layertap.info(store).backend, layertap.info(store).error) == ("onnx", None)
    assert worst_error(all_layers(store), all_layers(layertap.Encoder(model, precision="exact").encode(TEXTS))) < 3e-4


def test_other_processors_get_onnx_runtime(bert, monkeypatch):
    monkeypatch.setattr(backend, "best_variant", lambda: None)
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


def test_special_rows_need_more_room(bert, monkeypatch):
    monkeypatch.setattr("layertap_engine.backends.choose.native_errors", lambda *_: [8e-4])
    stores = (layertap.Encoder(bert, layers=1, special=special).encode("yes") for special in ("drop", "keep"))
    assert [layertap.info(store).backend for store in stores] == ["native", "onnx"]
