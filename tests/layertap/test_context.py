"""--context, against transformers run on each row's own input."""

import functools
import math

import numpy as np
import pytest
import torch
import transformers

import layertap
from reference import TEXTS, all_layers, random_lines
from tiny import fed_ids

LONG = " ".join(random_lines(12))
"""It is longer than the tiny models' 50 positions."""


@functools.cache
def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def run(folder, ids):
    """Return the hidden states as (layers, tokens, width), and the surprisal of each token but the first."""
    with torch.no_grad():
        output = load(folder)(torch.tensor([ids]), output_hidden_states=True)
    bits = -output.logits[0].log_softmax(1)[range(len(ids) - 1), ids[1:]].numpy() / math.log(2)
    return torch.cat(output.hidden_states).numpy(), bits


def row_error(found, expected):
    return (np.linalg.norm(found - expected, axis=2) / np.linalg.norm(expected, axis=2)).max()


def expected_rows(folder, text, plain, context):
    """Yield each row's states and surprisal. `plain` has the rows' places, in a store whose record is not windowed."""
    ids, scored = fed_ids(folder, text), 1
    for first, count in zip(plain["position"].to_pylist(), plain["n_tokens"].to_pylist(), strict=True):
        stop = first + count
        states, _ = run(folder, [ids[0], *ids[max(1, first - context) : stop]])
        _, bits = run(folder, [ids[0], *ids[max(1, scored - context) : stop]])  # a lone space counts for the next word
        yield states[:, -count:], bits[scored - stop :].sum()
        scored = stop


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("unit", ["word", "token"])
@pytest.mark.parametrize("context", [0, 1, 5])
def test_a_row_sees_the_start_token_and_just_so_many_tokens(tiny, family, unit, context):
    folder, text = tiny(family), "the mouse ran and the otters eat fishes in the well"
    options = {"unit": unit, "precision": "exact"}
    plain = layertap.Encoder(folder, **options).encode(text).rows
    store = layertap.Encoder(folder, context=context, score="surprisal", **options).encode(text)
    states, bits = zip(*expected_rows(folder, text, plain, context), strict=True)
    assert row_error(all_layers(store), np.stack([one.mean(axis=1) for one in states], axis=1)) < 1e-4
    np.testing.assert_allclose(store.rows["surprisal"], bits, atol=1e-3)
    assert store.rows["position"].to_pylist() == [min(first, context + 1) for first in plain["position"].to_pylist()]


def test_a_record_that_is_longer_than_the_model_has_no_sawtooth(tiny, write, tmp_path, monkeypatch):
    monkeypatch.setattr("layertap_engine.pipeline.batching._CONTEXT_TOKENS", 200)
    folder = tiny("gpt2", gain=0.5)
    corpus = write("a.txt", f"{LONG}\nyes\n{LONG}")
    store = layertap.extract(corpus, tmp_path / "store", model=folder, unit="token", context=8, score="surprisal")
    ids = fed_ids(folder, LONG)
    assert len(ids) > 50
    runs = [run(folder, [ids[0], *ids[max(1, at - 8) : at + 1]]) for at in range(1, len(ids))]
    for record in (store.select(record=0), store.select(record=2)):
        assert row_error(all_layers(record), np.stack([states[:, -1] for states, _ in runs], axis=1)) < 1e-2
        np.testing.assert_allclose(record.rows["surprisal"], [bits[-1] for _, bits in runs], atol=0.1)
    info = layertap.info(store, audit=True)
    assert (info.counts.windowed, info.audit.faults, info.options["context"]) == (0, [], 8)


@pytest.mark.parametrize(
    "options",
    [{"special": "keep"}, {"pool": "endpoints"}, {"pool": "last", "prompt": "Read: "}, {"boundary": "corrected"}],
    ids=str,
)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_context_that_holds_the_whole_record_changes_nothing(tiny, family, options):
    options = options | {"precision": "exact", "score": "surprisal"}
    texts = ["the mouse ran.", "", "yes", "an otter  eats"]
    found, expected = (layertap.Encoder(tiny(family), context=one, **options).encode(texts) for one in (30, None))
    assert found.rows.drop_columns("surprisal") == expected.rows.drop_columns("surprisal")
    np.testing.assert_allclose(all_layers(found), all_layers(expected), atol=1e-4)
    np.testing.assert_allclose(found.rows["surprisal"], expected.rows["surprisal"], atol=1e-3)


def test_a_filter_keeps_the_context_of_its_rows(tiny, write, tmp_path):
    corpus, options = write("a.txt", LONG), {"model": tiny("gpt2"), "context": 3, "precision": "exact"}
    whole = layertap.extract(corpus, tmp_path / "whole", **options).select(text="mouse")
    filtered = layertap.extract(corpus, tmp_path / "filtered", words="mouse", **options)
    assert len(filtered) > 1
    np.testing.assert_allclose(all_layers(filtered), all_layers(whole), atol=1e-4)


def test_stores_with_other_contexts_are_not_mixed(tiny):
    stores = [layertap.Encoder(tiny("gpt2"), context=context).encode(TEXTS) for context in (0, None)]
    with pytest.raises(layertap.InputError, match="--context"):
        layertap.open(stores)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("roberta", {"context": 3}, "--context is for causal models"),
        ("gpt2", {"context": 49}, "must fit into 50 tokens"),
        ("gpt2", {"context": 47}, "has a word that takes 5. tokens with its context, and the limit is 50"),
        ("gpt2", {"context": 3, "unit": "sentence"}, "nothing precedes a whole record"),
        ("gpt2", {"context": 3, "ablate": "order"}, "--ablate order moves them"),
        ("gpt2", {"context": 0, "special": "none", "score": "surprisal"}, "nothing predicts a row"),
    ],
)
def test_what_cannot_be_done_is_refused_before_a_store_is_begun(tiny, write, tmp_path, family, options, message):
    with pytest.raises(layertap.InputError, match=message):
        layertap.extract(write("a.txt", f"{LONG} zzzzzz"), tmp_path / "store", model=tiny(family), **options)
    assert not (tmp_path / "store/manifest.json").exists()
