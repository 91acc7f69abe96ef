import json

import numpy as np
import pytest

import layertap
from layertap_engine.backends.onnx.backend import OnnxBackend
from layertap_engine.tokenize.scoring import Scoring
from reference import TEXTS, all_layers, load, random_lines, save_tiny_bert


@pytest.mark.parametrize(
    "options", [{}, {"unit": "token", "special": "keep"}, {"unit": "sentence"}, {"words": "cat"}], ids=str
)
def test_the_audit_states_the_true_errors(bert, write, tmp_path, options):
    corpus = write("a.txt", "\n".join(random_lines(60)))
    found, true = (
        all_layers(layertap.extract(corpus, tmp_path / name, model=bert, precision=name, **options)).astype(float)
        for name in ("fast", "exact")
    )
    layers, rows = (np.linalg.norm(found - true, axis=axis) / np.linalg.norm(true, axis=axis) for axis in ((1, 2), 2))
    audit = layertap.info(tmp_path / "fast", audit=True).audit
    assert audit.rows == found.shape[1]
    expected = [layers.max(), np.quantile(rows.max(axis=0), 0.99), rows.max()]
    assert [audit.error, audit.row_error_p99, audit.row_error_max] == pytest.approx(expected, rel=0.01)


def test_a_large_store_is_sampled_the_same_way_each_time(bert, cli, write, tmp_path):
    layertap.extract(write("a.txt", "\n".join(random_lines(500))), tmp_path / "store", model=bert)
    first, second = (json.loads(cli("info", tmp_path / "store", "--audit", "--json").out)["audit"] for _ in range(2))
    assert (first["records"], first["rows"]) == (200, second["rows"])
    assert f"{first['row_error_p99']:.1e}" in cli("info", tmp_path / "store", "--audit").out


def test_only_records_with_rows_are_drawn(bert, write, tmp_path):
    corpus = write("a.txt", "the dog\n" * 3000 + "the cat")
    audit = layertap.info(layertap.extract(corpus, tmp_path / "store", model=bert, words="cat"), audit=True).audit
    assert (audit.records, audit.rows, audit.error > 0) == (1, 1, True)


def test_vectors_that_are_not_the_models_fail(bert, cli, write, tmp_path, monkeypatch):
    run = OnnxBackend.run
    with monkeypatch.context() as patch:
        patch.setattr(OnnxBackend, "run", lambda self, batch: [1.01 * vectors for vectors in run(self, batch)])
        store = layertap.extract(write("a.txt", "\n".join(TEXTS)), tmp_path / "store", model=bert, backend="onnx")
    assert layertap.info(store, audit=True).audit.error == pytest.approx(0.01, rel=0.02)
    result = cli("info", store.path, "--audit")
    assert (result.code, "over the limit of 2e-03" in result.err) == (1, True)


def test_one_wrong_row_fails_though_its_layer_passes(bert, cli, write, tmp_path, monkeypatch):
    run, spoilt = OnnxBackend.run, []

    def spoil_one_row(self, batch):
        vectors = run(self, batch)
        if not spoilt:
            spoilt.append(True)
            vectors[2][0] *= 1.02
        return vectors

    with monkeypatch.context() as patch:
        patch.setattr(OnnxBackend, "run", spoil_one_row)
        store = layertap.extract(random_lines(100), tmp_path / "store", model=bert, backend="onnx", threads=1)
    result = cli("info", store.path, "--audit")
    assert result.code == 1
    assert result.err.startswith("Error: A single row is off by 2.0e-02, over the limit of 1e-02.")


@pytest.mark.parametrize("no_vectors", [False, True])
@pytest.mark.parametrize(
    ("family", "options"), [("gpt2", {"score": "surprisal", "special": "none"}), ("roberta", {"score": "pll"})]
)
def test_scores_are_audited(tiny, cli, tmp_path, monkeypatch, family, options, no_vectors):
    options = options | {"model": tiny(family), "unit": "token", "no_vectors": no_vectors}
    found, true = (layertap.extract(TEXTS, tmp_path / one, precision=one, **options) for one in ("fast", "exact"))
    audit = layertap.info(found, audit=True).audit
    expected = np.nanmax(np.abs(np.asarray(found.rows["surprisal"]) - np.asarray(true.rows["surprisal"])))
    assert (audit.score_error_max, audit.error is None, audit.faults) == (
        pytest.approx(expected, rel=0.05),
        no_vectors,
        [],
    )

    surprisals = Scoring.surprisals
    monkeypatch.setattr(Scoring, "surprisals", lambda self, scores: surprisals(self, scores) + 0.2)
    result = cli("info", found.path, "--audit")
    assert (result.code, "A score is off by 2.0e-01 bits a token" in result.err) == (1, True)


def test_a_live_module_cannot_be_loaded_again(bert):
    tokenizer, module = load(bert)
    with pytest.raises(layertap.InputError, match="was a live module"):
        layertap.info(layertap.Encoder(module, tokenizer=tokenizer).encode("yes"), audit=True)


def test_it_needs_vectors_and_the_same_model(write, tmp_path):
    corpus, model = write("a.txt", "the cat"), save_tiny_bert(tmp_path / "model")
    bare = layertap.extract(corpus, tmp_path / "bare", model=model, no_vectors=True).path
    with pytest.raises(layertap.InputError, match="needs stored vectors"):
        layertap.info(bare, audit=True)
    store = layertap.extract(corpus, tmp_path / "store", model=model)
    (tmp_path / "model").rename(tmp_path / "moved")
    with pytest.raises(layertap.InputError, match="give its folder with --model"):
        layertap.info(store, audit=True)
    with pytest.raises(layertap.InputError, match="not the model that made"):
        layertap.info(store, audit=True, model=save_tiny_bert(tmp_path / "other", num_hidden_layers=1))
    assert layertap.info(store, audit=True, model=tmp_path / "moved").audit.rows == 2
