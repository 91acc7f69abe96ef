"""Gemma with a small tokenizer of its own kind, and as a checkpoint that also takes images, against transformers."""

import json
import math

import numpy as np
import pytest
import torch
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import layertap
from reference import TEXTS, all_layers, hidden_states, random_lines, randomise, worst_error
from tiny import GEMMA

CONTROL = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
WHOLE = ["<mask>", "\n", "\n\n", "\t", "▁▁", "▁▁▁", "<b>", "</b>"]
"""SentencePiece's user-defined symbols. They are added tokens, and are not special."""
UNTIDY = [
    "the  cat   ran     and      fed",
    "  the cat ",
    "yes\nthe cat\n\n\nran \n and\r\n\teat",
    "In 1984, 12,345 otters ate 3.50",
    "the 🦦 and🦦🦦 👩‍👩‍👧 日本語 café Ġ",
    "<b>the</b> <b>cat</b> ▁▁ the▁cat the\u00a0cat",
    *TEXTS,
]


def save_tokenizer(folder):
    """Save BPE with byte fallback, which sees a whole text as one word. Return the size of the model's vocabulary."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(prepend_scheme="never"), pre_tokenizers.Digits(individual_digits=True)]
    )
    trainer = trainers.BpeTrainer(vocab_size=120, initial_alphabet=[*"0123456789<>/Ġ"], show_progress=False)
    trained.train_from_iterator([*TEXTS, *random_lines(50)], trainer)
    learnt = json.loads(trained.to_str())["model"]
    pieces = [*CONTROL, *WHOLE, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    merges = [*map(tuple, learnt["merges"]), ("▁", "▁"), ("▁▁", "▁")]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    inner = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    inner.normalizer = normalizers.Replace(" ", "▁")
    inner.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    inner.post_processor = processors.TemplateProcessing("<bos> $A", "<bos> $A <bos>:1 $B:1", [("<bos>", 2)])
    inner.add_tokens([AddedToken(piece, normalized=False) for piece in WHOLE])
    inner.add_special_tokens([*CONTROL, "<image_soft_token>"])  # the text models have no embedding for the last
    inner.save(str(folder / "tokenizer.json"))
    added = {token.pop("id"): token for token in json.loads(inner.to_str())["added_tokens"]}
    config = {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True, "added_tokens_decoder": added}
    config |= {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk")}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return len(pieces)


def save_gemma(folder, *, images=False, **settings):
    sizes = GEMMA | {"vocab_size": save_tokenizer(folder), "max_position_embeddings": 700} | settings
    config = transformers.Gemma3TextConfig(**sizes, layer_types=["sliding_attention", "full_attention"])
    if images:
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.Gemma3Config(text_config=config.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    randomise(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save_gemma(tmp_path_factory.mktemp("gemma"))


def logs_of(folder, ids):
    """Return the log probabilities after each token, in bits."""
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0]
    return logits.log_softmax(1).numpy() / math.log(2)


@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_tokens_and_words_equal_transformers(gemma, backend):
    tokenizer = transformers.AutoTokenizer.from_pretrained(gemma)
    assert type(tokenizer).__name__ == "GemmaTokenizer"
    expected = tokenizer(UNTIDY, return_offsets_mapping=True)
    options = {"precision": "exact", "backend": backend}
    tokens = layertap.Encoder(gemma, unit="token", special="keep", **options).encode(UNTIDY).rows.to_pydict()
    assert tokens["token_id"] == [token for ids in expected.input_ids for token in ids]
    assert [*zip(tokens["start"], tokens["end"], strict=True)] == [
        span for spans in expected.offset_mapping for span in spans
    ]
    assert {"<0xF0>", "▁▁", "\n\n", "<b>", "9", "▁cat"} <= set(tokens["text"])

    store = layertap.Encoder(gemma, **options).encode(UNTIDY)
    states, means = [hidden_states(gemma, ids) for ids in expected.input_ids], []
    for row in store.rows.to_pylist():
        starts, ends = np.array(expected.offset_mapping[row["record"]]).T
        means.append(states[row["record"]][:, (starts < row["end"]) & (ends > row["start"])].mean(axis=1))
    assert worst_error(all_layers(store), np.stack(means, axis=1)) < 1e-5


def test_the_scores_of_words_add_up_to_their_texts(gemma):
    inputs = transformers.AutoTokenizer.from_pretrained(gemma)(UNTIDY).input_ids
    expected = [-logs_of(gemma, ids)[np.arange(len(ids) - 1), ids[1:]].sum() for ids in inputs]
    rows = layertap.Encoder(gemma, score="surprisal", precision="exact").encode(UNTIDY).rows
    np.testing.assert_allclose(np.bincount(rows["record"], rows["surprisal"]), expected, atol=1e-3)


def test_a_multimodal_checkpoint_has_its_text_models_length_on_every_back_end(tmp_path):
    folder, text = save_gemma(tmp_path, images=True), "1234567890" * 60
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    module, ids = transformers.AutoModelForCausalLM.from_pretrained(folder), tokenizer(text).input_ids
    expected = -logs_of(folder, ids)[np.arange(600), ids[1:]]
    for model, given in ((folder, {}), (folder, {"backend": "transformers"}), (module, {"tokenizer": tokenizer})):
        store = layertap.Encoder(model, unit="token", score="surprisal", precision="exact", **given).encode(text)
        assert store.rows["position"].to_pylist() == [*range(1, 601)]
        np.testing.assert_allclose(store.rows["surprisal"], expected, atol=1e-3)


def test_only_the_mark_of_sentencepiece_is_a_space(gemma):
    """So nothing moves across the join in front of Ġ, which byte-level BPE would read as a space."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(gemma)
    ids, pieces = tokenizer("the,Ġ").input_ids, tokenizer.convert_ids_to_tokens(range(len(tokenizer) - 1))
    logs, is_boundary = logs_of(gemma, ids), [piece.startswith("▁") or piece == "<eos>" for piece in pieces]
    expected = [-logs[-3, ids[-2]], -logs[-2, ids[-1]] - np.logaddexp2.reduce(logs[-1, is_boundary])]
    store = layertap.Encoder(gemma, score="surprisal", boundary="corrected", precision="exact").encode("the,Ġ")
    np.testing.assert_allclose(store.rows["surprisal"][1:], expected, atol=1e-4)


def test_its_mask_token_does_not_make_it_a_masked_model(gemma):
    with pytest.raises(layertap.InputError, match="--mask is for masked models"):
        layertap.Encoder(gemma, mask=True)
