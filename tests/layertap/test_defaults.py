"""Default settings on pretrained models. The right values are those of float32 transformers and minicons."""

from pathlib import Path

import numpy as np
import pytest

import layertap
from reference import TEXTS, hidden_states, load, random_lines, words_of

CASES = Path(__file__).parents[1] / "cases/defaults"
GPT2, CHAT = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def scored(pretrained, tmp_path):
    def extract(name, model=GPT2, **options):
        options = {"score": "surprisal", "layers": 0, "no_vectors": True, "backend": "onnx"} | options
        store = layertap.extract(CASES / name, tmp_path / "store", model=pretrained(model), **options)
        return words_of(store), store.rows["surprisal"].to_numpy()

    return extract


def test_a_continuation_follows_a_space(scored):
    _, bits = scored("continuation.csv", text_column="context", pair_column="target")
    assert bits[[6, 13]] == pytest.approx([5.58, 3.16], abs=0.01)


def test_a_word_on_each_row_keeps_its_context(scored):
    words, bits = scored("word-per-row.tok", group_by="item")
    assert words == [["The", "otter", "swam", "home."], ["Elks", "ran."]]
    assert bits[2] == pytest.approx(13.56, abs=0.01)


def test_a_treebank_is_scored_as_it_was_written(scored):
    words, bits = scored("space-after.conllu")
    assert words == [["The", "otter", "did", "n't", "swim", ",", "it", "slept", "."]]
    assert [bits[2] + bits[3], bits[5], bits[8]] == pytest.approx([10.31, 3.98, 3.03], abs=0.01)


def test_white_space_is_paid_for(scored):
    """transformers gives the text's tokens 104.94 bits, of which 10.72 are the second space's."""
    assert scored("two-spaces.txt", boundary="corrected")[1].sum() == pytest.approx(104.93, abs=0.01)


def test_a_text_from_a_chat_template_has_its_control_tokens(scored):
    assert scored("templated.jsonl", CHAT)[1][1:].sum() == pytest.approx(106.7, abs=0.05)


def test_the_first_word_is_no_attention_sink(pretrained):
    options = {"layers": 3, "backend": "onnx", "unit": "token"}
    fed, bare = (
        layertap.Encoder(pretrained(GPT2), special=one, **options).encode(TEXTS[0]) for one in ("drop", "none")
    )
    assert np.linalg.norm(fed.vectors(3)[0]) < 100 < 1000 < np.linalg.norm(bare.vectors(3)[0])
    expected = hidden_states(GPT2, load(GPT2)[0](TEXTS[0]).input_ids)[3]
    np.testing.assert_allclose(bare.vectors(3), expected, rtol=2e-3, atol=2e-3)


def test_a_dimension_that_float16_barely_holds_is_z_scored_rightly(pretrained):
    store = layertap.Encoder(pretrained("sentence-transformers/all-MiniLM-L6-v2"), layers=6).encode(random_lines(100))
    scores = store.vectors(6, transform="zscore")
    assert store.stats[6].std.min() < 1e-7
    assert np.abs(scores.mean(axis=0)).max() < 1e-3
    assert scores.std(axis=0).max() < 1.001


def test_eighty_records_are_cross_validated(pretrained, tmp_path):
    options = {"model": pretrained(CHAT), "unit": "sentence", "pool": "last", "layers": "10,15,30", "backend": "onnx"}
    result = layertap.probe(layertap.extract(CASES / "capitals.jsonl", tmp_path / "store", **options), target="label")
    assert (result.folds, result.examples.test) == (5, 80)
    assert np.all(np.array([layer.accuracy for layer in result.layers]) >= [0.65, 0.9, 0.7])
