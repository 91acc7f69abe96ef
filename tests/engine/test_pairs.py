import numpy as np
import pytest
import torch

import layertap
from reference import all_layers, load, worst_error

PAIRS = [("The otters eat.", "yes"), ("cat", "the mouse ran, and ran"), ("a b c d e", "f g h i j"), ("a b c d e f", "")]


def encode(bert, **options):
    rows = [{"Premise": first, "hypothesis": second} for first, second in PAIRS]
    encoder = layertap.Encoder(bert, **{"precision": "exact"} | options)
    return encoder.encode(rows, text_column="premise", pair_column="hypothesis")


def reference(bert, **options):
    """Each pair's encoding and states."""
    tokenizer, model = load(bert)
    for first, second in PAIRS:
        encoding = tokenizer([first], [second], return_tensors="pt", **options)
        with torch.no_grad():
            yield encoding[0], torch.cat(model(**encoding, output_hidden_states=True).hidden_states).numpy()


@pytest.mark.parametrize("backend", ["onnx", "auto", "transformers"])
@pytest.mark.parametrize("max_length", [48, 8, 9])
def test_tokens_equal_transformers(bert, backend, max_length):
    store = encode(
        bert, unit="token", special="keep", long="truncate", max_length=max_length, backend=backend, precision="fast"
    )
    encodings, states = zip(*reference(bert, truncation=True, max_length=max_length), strict=True)
    assert store.rows["token_id"].to_pylist() == [number for encoding in encodings for number in encoding.ids]
    assert store.rows["segment"].to_pylist() == [kind for encoding in encodings for kind in encoding.type_ids]
    assert worst_error(all_layers(store), np.concatenate(states, axis=1)) < 2e-3


@pytest.mark.parametrize("max_length", [48, 6])
def test_words_have_offsets_into_their_own_text(bert, max_length):
    store = encode(bert, max_length=max_length)
    assert store.records["text_pair"].to_pylist() == [second for _, second in PAIRS]
    for row in store.rows.to_pylist():
        assert PAIRS[row["record"]][row["segment"]][row["start"] : row["end"]] == row["text"]
    assert store.select(record=0).rows["n_tokens"].to_pylist() == [1, 2, 1, 1, 1]
    assert store.valid.all()
    kept = encode(bert, special="keep").select(record=0).rows["text"].to_pylist()
    assert kept == ["[CLS]", "The", "otters", "eat", ".", "[SEP]", "yes", "[SEP]"]


@pytest.mark.parametrize(("pool", "function"), [("mean", np.mean), ("max", np.max), ("last", lambda x, axis: x[:, -1])])
def test_a_sentence_pools_both_texts_and_no_separator(bert, pool, function):
    expected = [function(states[:, np.equal(one.special_tokens_mask, 0)], axis=1) for one, states in reference(bert)]
    assert worst_error(all_layers(encode(bert, unit="sentence", pool=pool)), np.stack(expected, axis=1)) < 1e-5
