"""The native back end's accuracy check, and the precisions that it chooses for the blocks."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import layertap
from layertap_engine.corpus.sample import calibrating_texts, checking_texts
from layertap_kernels.tiles import usable_tiles
from reference import TEXTS, all_layers, random_lines, save_tiny_bert, snapshot, worst_error

pytestmark = pytest.mark.skipif(not usable_tiles(), reason="needs AVX2")

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def delicate(tmp_path_factory):
    def add_two_huge_neurons_that_cancel(model):
        block = model.encoder.layer[1]
        block.intermediate.dense.weight[:2] = 1e6 * block.intermediate.dense.weight[0].clone()
        block.intermediate.dense.bias[:2] = 0
        block.output.dense.weight[:, 0] *= 100
        block.output.dense.weight[:, 1] = -block.output.dense.weight[:, 0]

    return save_tiny_bert(tmp_path_factory.mktemp("delicate"), edit=add_two_huge_neurons_that_cancel)


def error_of(model, texts, **options):
    found, expected = (layertap.Encoder(model, precision=one, **options).encode(texts) for one in ("fast", "exact"))
    return layertap.info(found), worst_error(all_layers(found), all_layers(expected))


def test_the_sample_that_checks_is_not_the_one_that_calibrates():
    assert not set(checking_texts()) & set(calibrating_texts())


def test_the_error_is_measured_once_and_printed(bert, cli, write, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERTAP_CACHE", str(tmp_path / "cache"))
    flags = write("a.txt", "the cat"), "--model", bert
    first = cli("extract", *flags, "-o", tmp_path / "first", "--layers", "1,3")
    assert "Checking" in first.err
    assert "Checking" not in cli("extract", *flags, "-o", tmp_path / "second", "--layers", "2").err
    assert f"{max(json.loads((tmp_path / 'first/manifest.json').read_text())['error']):.1e}" in first.out


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"unit": "token", "long": "truncate"},
        {"unit": "sentence", "pool": "cls", "long": "truncate"},
        {"special": "none"},
        {"ablate": "context"},
        {"dtype": "float32"},
    ],
    ids=str,
)
def test_the_recorded_error_is_that_of_the_rows_that_are_stored(bert, options):
    info, error = error_of(bert, checking_texts(), layers=3, **options)
    assert info.error == pytest.approx([error], rel=0.08)


def test_a_constant_huge_dimension_is_centred_away(tmp_path):
    def add_one_that_nothing_reads(model):
        block = model.encoder.layer[1]
        block.intermediate.dense.bias[0], block.output.dense.weight[:, 0] = 1e4, 0

    info, error = error_of(save_tiny_bert(tmp_path, edit=add_one_that_nothing_reads), TEXTS)
    assert (info.backend, info.mix, error < 1e-3) == ("native", None, True)


def test_only_the_blocks_that_need_it_get_more_precision(delicate):
    assert error_of(delicate, TEXTS, layers="0-1")[0].mix is None
    info, error = error_of(delicate, random_lines(50))
    assert (info.backend, info.mix["mlp_out_2"]) == ("native", "float32")
    assert {name[-1] for name, precision in info.mix.items() if precision == "float32"} == {"2"}
    assert max(error, *info.error) < 1e-3


def test_a_model_that_fails_on_the_sample_alone_runs_in_float32(cli, write, tmp_path):
    def spoil_the_unknown_token(model):
        model.embeddings.word_embeddings.weight[1] = np.nan

    model = save_tiny_bert(tmp_path / "model", edit=spoil_the_unknown_token)
    result = cli("extract", write("a.txt", "the cat"), "-o", tmp_path / "store", "--model", model, "--json")
    assert "NaN or infinity on the built-in sample" in result.err
    assert (json.loads(result.out)["error"], set(json.loads(result.out)["mix"].values())) == (None, {"float32"})


def test_mixed_precision_gives_the_same_bits_in_any_batch(delicate):
    texts = random_lines(40)
    together, alone = (layertap.Encoder(delicate, dtype="float32", threads=threads) for threads in (3, 1))
    expected = np.hstack([all_layers(alone.encode(text)) for text in texts])
    np.testing.assert_array_equal(all_layers(together.encode(texts)), expected)


def test_another_machine_finds_the_same_mix_and_resumes_to_the_same_bytes(delicate, write, tmp_path, monkeypatch):
    corpus, path = write("a.txt", "\n".join(TEXTS)), tmp_path / "store"
    expected = snapshot(layertap.extract(corpus, path, model=delicate).path)
    shutil.rmtree(path / "rows")
    monkeypatch.setenv("LAYERTAP_CACHE", str(tmp_path / "another machine"))
    assert snapshot(layertap.extract(corpus, path, model=delicate, threads=1).path) == expected
    assert layertap.info(path).mix


def test_a_native_store_that_the_first_release_began_is_finished(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TESTS / "released/d54b843", tmp_path / "release"))
    shutil.copytree(TESTS / "stores/unfinished-native-of-format-1", "store")
    assert (layertap.info("store").backend, layertap.info("store").missing_parts) == ("native", (1,))
    result = cli("extract", "treebank.conllu", "-o", "store", "--model", "model")
    assert result.code == 0
    assert layertap.open("store").rows == layertap.open("stores/arrow").rows
    info = layertap.info("store", verify=True, audit=True)
    assert (info.complete, info.audit.error < 1e-3) == (True, True)


@pytest.mark.slow
def test_gpt2s_last_layer_is_not_left_at_the_edge_of_the_limit(pretrained):
    """With only its last block in float32, it passes the plain check, and has rows that are off by 9e-3."""
    encoder = layertap.Encoder(pretrained("openai-community/gpt2"), start_token="template")
    assert set(layertap.info(encoder.encode("yes")).mix.values()) == {"float32"}
