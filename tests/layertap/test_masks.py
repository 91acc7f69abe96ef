"""--mask and --control-tokens."""

import numpy as np
import pytest

import layertap
from layertap_engine.backends.onnx.backend import OnnxBackend
from reference import TEXTS, VOCABULARY, all_layers, hidden_states, load, random_lines, words_of, worst_error

MASK, EXACT = VOCABULARY.index("[MASK]"), {"precision": "exact"}


def masked(bert, words, hidden):
    """(layers, tokens, width), of the tokens of the `hidden` words."""
    encoding = load(bert)[0](words, is_split_into_words=True)
    own = np.array([word in hidden for word in encoding.word_ids()])
    return hidden_states(bert, np.where(own, MASK, encoding.input_ids).tolist())[:, own]


@pytest.mark.parametrize(("precision", "limit"), [("exact", 1e-5), ("fast", 2e-3)])
@pytest.mark.parametrize("pool", ["mean", "first", "endpoints"])
def test_each_word_is_masked_by_itself(bert, precision, limit, pool):
    store = layertap.Encoder(bert, mask=True, pool=pool, precision=precision).encode([*TEXTS, TEXTS[0]])
    pooled = {
        "mean": lambda x: x.mean(axis=1),
        "first": lambda x: x[:, 0],
        "endpoints": lambda x: np.hstack([x[:, 0], x[:, -1]]),
    }
    expected = [pooled[pool](masked(bert, words, [at])) for words in words_of(store) for at in range(len(words))]
    assert worst_error(all_layers(store), np.stack(expected, axis=1)) < limit
    assert store.rows.equals(layertap.Encoder(bert).encode([*TEXTS, TEXTS[0]]).rows)


def test_a_span_is_masked_whole(bert):
    words, tags = ["the", "xyz", "cat", "ran"], ["O", "B-A", "I-A", "B-B"]
    store = layertap.Encoder(bert, mask=True, unit="span", spans="tags", **EXACT).encode(
        [{"words": words, "tags": tags}]
    )
    expected = np.stack([masked(bert, words, hidden).mean(axis=1) for hidden in ([1, 2], [3])], axis=1)
    assert worst_error(all_layers(store), expected) < 1e-5


def test_across_windows_a_word_is_as_if_masks_had_been_typed(bert):
    words = ["the", "xyzzyx", "cat", "ran", "xyzxyzxyz", "in", "the", "qq"]
    store = layertap.Encoder(bert, mask=True, max_length=8, **EXACT).encode([words])
    typing = layertap.Encoder(bert, control_tokens="feed", max_length=8, **EXACT)
    for at, count in enumerate(store.rows["n_tokens"].to_pylist()):
        typed = typing.encode([[*words[:at], "[MASK]" * count, *words[at + 1 :]]])
        assert worst_error(all_layers(store)[:, at : at + 1], all_layers(typed)[:, at : at + 1]) < 1e-5


def test_only_the_rows_that_are_kept_cost_anything(bert, tmp_path, monkeypatch):
    run, inputs = OnnxBackend.run, []
    monkeypatch.setattr(
        OnnxBackend, "run", lambda self, batch: inputs.append(len(batch.offsets) - 1) or run(self, batch)
    )
    store = layertap.extract(sorted({*random_lines(30)}), tmp_path / "a", model=bert, mask=True, words="cat", **EXACT)
    assert 0 < sum(inputs) <= len(store)
    assert layertap.info(store, audit=True).audit.error < 1e-5


def test_a_typed_mask_is_the_real_token_and_one_word(bert, tmp_path):
    store = layertap.extract(["the [MASK], it ran", "[MASK]."], tmp_path / "a", model=bert, words="[MASK]", **EXACT)
    assert store.rows.select(["text", "index", "n_tokens"]).to_pydict() == {
        "text": ["[MASK]"] * 2,
        "index": [1, 0],
        "n_tokens": [1, 1],
    }
    expected = hidden_states(bert, load(bert)[0]("the [MASK], it ran").input_ids)[:, 2:3]
    assert worst_error(all_layers(store)[:, :1], expected) < 1e-5


def test_what_cannot_be_masked_is_refused(bert):
    with pytest.raises(layertap.InputError, match="whole sentence"):
        layertap.Encoder(bert, mask=True, unit="sentence")
    with pytest.raises(layertap.InputError, match="--ablate context"):
        layertap.Encoder(bert, mask=True, ablate="context")


@pytest.mark.parametrize("options", [{"mask": True}, {"score": "pll"}, {"score": "pll", "unit": "sentence"}])
def test_parts_are_cut_by_their_work_and_can_be_restored(tiny, tmp_path, monkeypatch, options):
    """So that a kill loses no more than without the copies. Lost records come back, whatever rule cut them."""
    lines, common = random_lines(40), {"model": tiny("roberta"), "no_vectors": True, "plan": True, **EXACT}
    with monkeypatch.context() as patch:
        patch.setattr("layertap_engine.pipeline.plan.PART_CHARACTERS", 2000)
        plain, copied = (
            layertap.extract(lines, tmp_path / name, **common, **own) for name, own in (("a", {}), ("b", options))
        )
    assert layertap.info(plain).parts == 1 < 4 < layertap.info(copied).parts
    (tmp_path / "b/records/part-00000002.arrow").unlink()
    assert layertap.info(layertap.extract(lines, tmp_path / "b", **common | options | {"plan": False})).complete
