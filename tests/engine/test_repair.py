"""Tokens at risk: finding them, and computing them again in float32."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

import layertap
from layertap_engine.backends.native import mixed_precision
from layertap_engine.backends.native.repair import tokens_to_repair
from layertap_engine.backends.risk import NeuronReading, RepairRule, Specials
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.ragged import offsets_of, places
from layertap_kernels.tiles import usable_tiles
from reference import all_layers, random_lines, worst_row_error

pytestmark = pytest.mark.skipif(not usable_tiles(), reason="needs AVX2")

LINES = random_lines(300, longest=30, seed=5)


@pytest.fixture(params=["roberta", "gpt2", "llama"])
def model(request, with_sink):
    return with_sink(request.param)


@pytest.fixture(autouse=True)
def _repairs_cost_nothing(monkeypatch):
    """These models have so many tokens at risk that float32 would otherwise be chosen, and nothing repaired."""
    monkeypatch.setattr(mixed_precision, "_LONGER_INPUTS", 0)


def without_repair(backend):
    backend.repair = replace(backend.repair, limit=math.inf)


def test_the_neuron_is_found_from_the_weights_and_the_sample(model):
    watch = layertap.Encoder(model)._extractor.backend.repair.watch
    assert {layer: block.neurons for layer, block in watch.items()} == {2: [7]}


def test_an_ordinary_model_has_nothing_to_watch(bert):
    encoder = layertap.Encoder(bert)
    assert (encoder._extractor.backend.repair.watch, layertap.info(encoder.encode(LINES)).counts.recomputed) == ({}, 0)


@pytest.mark.parametrize("options", [{}, {"special": "keep"}, {"sites": "all"}, {"layers": 2}], ids=str)
def test_repair_removes_the_worst_errors(model, options):
    fast, exact = (
        layertap.Encoder(model, unit="token", dtype="float32", precision=one, **options) for one in ("fast", "exact")
    )
    expected, repaired = exact.encode(LINES), fast.encode(LINES)
    without_repair(fast._extractor.backend)
    counts = layertap.info(repaired).counts
    assert 0 < counts.recomputed < counts.computed / 2
    assert worst_row_error(repaired, expected) < 5e-3
    assert worst_row_error(repaired, expected) < worst_row_error(fast.encode(LINES), expected) / 1.5


def test_repair_gives_the_same_bits_in_any_batch(model):
    together, alone = (layertap.Encoder(model, dtype="float32", threads=threads) for threads in (3, 1))
    store = together.encode(LINES[:80])
    assert layertap.info(store).counts.recomputed
    np.testing.assert_array_equal(all_layers(store), np.hstack([all_layers(alone.encode(text)) for text in LINES[:80]]))


def test_a_causal_row_does_not_depend_on_what_follows(with_sink):
    encoder = layertap.Encoder(with_sink("gpt2"), dtype="float32", unit="token")
    for line in LINES[:60]:
        short, long = all_layers(encoder.encode(line)), all_layers(encoder.encode(f"{line} the cat ran"))
        if long.shape[1] < 49:
            np.testing.assert_array_equal(long[:, : short.shape[1]], short)


@pytest.mark.parametrize(("family", "score"), [("gpt2", "surprisal"), ("llama", "surprisal"), ("roberta", "pll")])
def test_scores_are_repaired_too(with_sink, family, score):
    # A causal model shares the prefixes of these lines.
    lines = [f"{line} {end}" for line in LINES[:100] for end in ("", "cat", "yes")]
    options = {"score": score, "unit": "token", "layers": 0}
    fast, exact = (layertap.Encoder(with_sink(family), precision=one, **options) for one in ("fast", "exact"))
    store, expected = fast.encode(lines), np.asarray(exact.encode(lines).rows["surprisal"])
    assert layertap.info(store).counts.recomputed
    np.testing.assert_allclose(store.rows["surprisal"], expected, atol=0.02)
    alone = np.concatenate([fast.encode(line).rows["surprisal"] for line in lines[:30]])
    np.testing.assert_array_equal(np.asarray(store.rows["surprisal"])[: len(alone)], alone)


def test_the_summary_and_the_store_give_the_share(with_sink, cli, write, tmp_path):
    store = tmp_path / "store"
    printed = cli("extract", write("a.txt", "\n".join(LINES)), "-o", store, "--model", with_sink("roberta")).out
    counts = layertap.info(store).counts
    assert f"{counts.recomputed / counts.computed:.2%} of the tokens, in float32" in printed
    assert 0 <= json.loads((store / "manifest.json").read_text())["recomputed"] < 1


class GivenGains:
    usual_length = 1.0

    def gains(self, reading):
        return reading.inputs


@pytest.mark.parametrize(
    ("causal", "token", "risk", "chosen", "used"),
    [
        (False, 50, 0.9, [], []),
        (False, 50, 1.05, [5, *range(38, 63), 104], None),
        (False, 50, 2.0, [5, *range(26, 75), 104], None),
        (False, 7, 1.05, [*range(5, 20), 104], None),
        (False, 104, 2.0, [], []),
        (True, 50, 2.0, range(5, 51), [50]),
        (True, 5, 99.0, [], []),
    ],
)
def test_which_tokens_run_again(causal, token, risk, chosen, used):
    lengths, none = np.array([5, 100, 5]), np.zeros(0, int)
    batch = PackedBatch(np.zeros(110, int), places(lengths), np.zeros(110, int), offsets_of(lengths), none, none)
    readings = {1: NeuronReading(risk * (np.arange(110) == token), np.ones(110))}
    repair = RepairRule({1: GivenGains()}, 1.0, Specials(1, 0 if causal else 1, have_rows=False))
    found = tokens_to_repair(repair, batch, readings, causal=causal)
    assert [one.tolist() for one in found] == [list(chosen), list(chosen if used is None else used)]
