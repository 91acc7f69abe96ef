"""--score and --boundary, against the logits of transformers."""

import functools
import math
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers

import layertap
from reference import TEXTS, all_layers, random_lines, save_tiny_bert
from tiny import FAMILIES, ids_of

EXACT = {"precision": "exact", "layers": 0}
BACKENDS = [({"backend": "onnx", **EXACT}, 1e-5), ({"backend": "torch", **EXACT}, 1e-5), ({"layers": 0}, 2e-3)]


@pytest.fixture(autouse=True)
def _several_slices(monkeypatch):
    monkeypatch.setattr("layertap_engine.models.families.head.SLICE", 70)


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    """No other test has these, since the cache must not mix two sizes of slice."""
    bert = save_tiny_bert(tmp_path_factory.mktemp("bert"), head=True, seed=7)
    return lambda family, **settings: bert if family == "bert" else tiny(family, gain=0.9, **settings)


@functools.cache
def with_head(folder):
    family = transformers.AutoConfig.from_pretrained(folder).model_type
    loader = transformers.AutoModelForMaskedLM if family == "bert" else FAMILIES[family][1]
    return loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def bits(folder, ids):
    """(tokens, vocabulary): the surprisal of everything, everywhere."""
    with torch.no_grad():
        return -with_head(folder)(torch.tensor([ids])).logits[0].double().log_softmax(1).numpy() / math.log(2)


def pseudo(folder, ids, words=None):
    """Of each token between the special ones. With `words`, a token's later ones in its word are masked too."""
    words, found = words or range(len(ids)), []
    for at in range(1, len(ids) - 1):
        masked = [4 if place >= at and words[place] == words[at] else one for place, one in enumerate(ids)]
        found.append(bits(folder, masked)[at, ids[at]])
    return found


def spaced_tokens(folder):
    tokens = transformers.AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(range(300))
    return np.array([token[0] == "Ġ" for token in tokens])


def scores(model, texts=TEXTS, **options):
    return np.array(layertap.Encoder(model, **options).encode(texts).rows["surprisal"].to_pylist(), float)


def assert_close(found, expected, limit=1e-5):
    assert found.shape == np.shape(expected)
    assert np.linalg.norm(found - expected) < limit * np.linalg.norm(expected)


@pytest.mark.parametrize(("options", "limit"), BACKENDS)
@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "qwen3", "gpt_neox", "gemma2", "gemma3_text", "olmo2"])
def test_surprisal_equals_transformers(models, family, options, limit):
    folder, expected = models(family), []
    texts = [*TEXTS, "The mouse ran in the north.", "The mouse"]  # these share their beginnings
    for ids in (ids_of(folder, text) for text in texts):
        ids = ids[:-1] if ids[0] == 0 else [2, *ids]
        expected += bits(folder, ids)[np.arange(len(ids) - 1), ids[1:]].tolist()
    assert_close(scores(folder, texts, score="surprisal", unit="token", **options), expected, limit)


@pytest.mark.parametrize(("options", "limit"), BACKENDS)
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "electra", "mpnet", "modernbert", "albert", "esm"])
def test_pll_equals_transformers(models, family, options, limit, caplog):
    expected = np.concatenate([pseudo(models(family), ids_of(models(family), text)) for text in TEXTS])
    assert_close(scores(models(family), score="pll", unit="token", **options), expected, limit)
    assert "NaN" not in caplog.text


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"score": "surprisal", "boundary": "corrected"}),
        ("gemma2", {"score": "surprisal"}),
        ("bert", {"score": "pll-l2r"}),
    ],
)
def test_transformers_and_live_modules_give_the_same_scores(models, family, options):
    folder = models(family)
    expected, tokenizer = scores(folder, **options, **EXACT), transformers.AutoTokenizer.from_pretrained(folder)
    assert_close(scores(folder, backend="transformers", **options, **EXACT), expected)
    assert_close(scores(with_head(folder), tokenizer=tokenizer, **options, **EXACT), expected)
    with pytest.raises(layertap.InputError, match="needs a head"):
        layertap.Encoder(with_head(folder).base_model, tokenizer=tokenizer, **options)


@pytest.mark.parametrize("backend", ["onnx", "transformers"])
def test_a_decoders_bias_that_was_trained_by_itself_is_used(models, tmp_path, backend):
    """Training albert-base-v2 further in transformers gives such a checkpoint."""
    model = transformers.AutoModelForMaskedLM.from_pretrained(models("albert"))
    model.predictions.decoder.bias = torch.nn.Parameter(torch.linspace(-2, 2, 300))
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(models("albert")).save_pretrained(tmp_path)
    assert not torch.equal(with_head(tmp_path).predictions.bias, with_head(tmp_path).predictions.decoder.bias)
    expected = np.concatenate([pseudo(tmp_path, ids_of(tmp_path, text)) for text in TEXTS])
    assert_close(scores(tmp_path, score="pll", unit="token", backend=backend, **EXACT), expected)


def test_a_live_module_with_both_heads_of_pretraining_is_scored(models):
    folder, options = models("bert"), {"score": "pll", **EXACT}
    module = transformers.AutoModelForPreTraining.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert_close(scores(module, tokenizer=tokenizer, **options), scores(folder, **options))


def test_another_architecture_is_scored(models):
    expected = np.concatenate([pseudo(models("rembert"), ids_of(models("rembert"), text)) for text in TEXTS])
    assert_close(scores(models("rembert"), score="pll", unit="token", **EXACT), expected)


def test_without_special_tokens_nothing_predicts_the_first(models):
    folder, texts, options = models("gpt2"), ["yes", "Otters eat"], {"score": "surprisal", "special": "none", **EXACT}
    ids = ids_of(folder, texts[1])
    expected = bits(folder, ids)[np.arange(len(ids) - 1), ids[1:]]
    tokens = scores(folder, texts, unit="token", **options)[-len(ids) :]
    assert np.isnan(tokens[0])
    assert_close(tokens[1:], expected)
    assert_close(scores(folder, texts, unit="sentence", **options)[1:], [expected.sum()])
    assert np.isnan(scores(folder, texts, **options)).tolist() == [True, True, False]


def test_the_scores_that_minicons_gives(pretrained):
    texts = [f"The keys to the cabinet {verb} on the table." for verb in ("are", "is")]
    found = scores(
        pretrained("distilbert/distilgpt2"), texts, score="surprisal", special="none", unit="sentence", **EXACT
    )
    assert found * math.log(2) == pytest.approx([39.8797, 42.7585], abs=1e-3)


def test_pll_l2r_masks_the_rest_of_the_word(models):
    encodings = [transformers.AutoTokenizer.from_pretrained(models("bert"))(text) for text in TEXTS]
    expected = np.concatenate([pseudo(models("bert"), one.input_ids, one.word_ids()) for one in encodings])
    assert_close(scores(models("bert"), score="pll-l2r", unit="token", **EXACT), expected)
    assert not np.allclose(scores(models("bert"), score="pll", unit="token", **EXACT), expected, atol=1e-3)


@pytest.mark.parametrize(("family", "score"), [("bert", "pll-l2r"), ("gpt2", "surprisal")])
def test_every_unit_sums_its_tokens_and_keeps_its_vectors(models, family, score):
    rows = [
        {"words": ["the", "xyzzy", "cat", "ran"], "tags": ["B-A", "I-A", "O", "B-B"]},
        {"words": ["yes"], "tags": ["O"]},
    ]
    tokens = layertap.Encoder(models(family), score=score, unit="token").encode(rows).rows.to_pandas()
    for options in ({}, {"pool": "first"}, {"unit": "span", "spans": "tags"}, {"unit": "sentence", "special": "keep"}):
        store = layertap.Encoder(models(family), score=score, **options).encode(rows)
        np.testing.assert_array_equal(
            all_layers(store), all_layers(layertap.Encoder(models(family), **options).encode(rows))
        )
        for row in store.rows.to_pylist():
            own = tokens[(tokens.record == row["record"]) & (tokens.end >= row["start"]) & (tokens.start < row["end"])]
            assert row["surprisal"] == pytest.approx(own.surprisal.sum(), rel=1e-6)


@pytest.mark.parametrize("text", ["the  cat ran ", " \n the\tcat", "the cat's well-fed...", "a 水獭 ran", "otter"])
def test_the_words_add_up_to_their_record(models, text):
    folder, options = models("gpt2"), {"score": "surprisal", **EXACT}
    ids, spaced = ids_of(folder, text), spaced_tokens(folder)
    whole = (table := bits(folder, [2, *ids]))[range(len(ids)), ids].sum()
    assert scores(folder, [text], unit="sentence", **options) == pytest.approx([whole], rel=1e-5)
    assert scores(folder, [text], **options).sum() == pytest.approx(whole, rel=1e-5)
    # The corrections between words cancel, and only those at the text's two ends are left.
    first, last = (
        -np.log2((2 ** -table[at])[own | (np.arange(300) == 2)].sum())
        for at, own in ((0, spaced == spaced[ids[0]]), (-1, spaced))
    )
    corrected = whole - first + last * (not text.endswith(" "))
    assert scores(folder, [text], boundary="corrected", **options).sum() == pytest.approx(corrected, rel=1e-5)


def test_a_token_that_two_words_share_counts_for_the_first(models):
    treebank = [{"words": ["ca", "t"], "misc": ["SpaceAfter=No", None]}]
    apart, whole = (scores(models("gpt2"), one, score="surprisal", **EXACT) for one in (treebank, ["cat"]))
    assert len(ids_of(models("gpt2"), "cat")) == 1
    assert apart.tolist() == [*whole, 0]


def test_rows_without_a_score_have_none(models):
    found = scores(models("bert"), [["the", "\u00ad"], ""], score="pll", special="keep", **EXACT)
    assert np.isnan(found).tolist() == [True, False, True, True, True, True]
    assert np.isnan(scores(models("gpt2"), [""], score="surprisal", unit="sentence", **EXACT)).all()


def test_a_long_record_gives_each_token_all_the_context_that_a_window_has(models):
    folder, text = models("gpt2"), " ".join(random_lines(6))
    ids, expected = ids_of(folder, text), []
    for at in range(len(ids)):  # windows of 10 tokens after the start token, 5 apart
        first = min(max(0, -(-(at - 10) // 5)) * 5, len(ids) - 10)
        expected.append(bits(folder, [2, *ids[first:at]])[-1, ids[at]])
    assert len(ids) > 30
    assert_close(
        scores(folder, ["yes", text], score="surprisal", unit="token", max_length=11, **EXACT)[-len(ids) :], expected
    )


def test_the_boundary_is_corrected_as_pimentel_and_meister_do(models):
    folder, text = models("gpt2"), "Otters ran, and 12 xyz."
    ids, spaced = ids_of(folder, text), spaced_tokens(folder)
    table, end = bits(folder, [2, *ids]), np.arange(300) == 2
    space, no_space = (-np.log2((2**-table)[:, own | end].sum(axis=1)) for own in (spaced, ~spaced))
    bounds = [0, *np.flatnonzero(spaced[ids]), len(ids)]
    expected = [
        table[range(a, b), ids[a:b]].sum() + space[b] - (space[a] if a else no_space[0]) for a, b in pairwise(bounds)
    ]
    for options, limit in BACKENDS:
        options = {"score": "surprisal", "boundary": "corrected", **options}
        assert_close(scores(folder, ["yes", text], word_rule="whitespace", **options)[1:], expected, limit)
        split = scores(folder, [text], **options)  # punctuation shares its word's
        assert_close(np.add.reduceat(split, [0, 1, 3, 4, 5]), expected, limit)


def test_a_store_keeps_scores_without_vectors_and_under_a_filter(models, tmp_path, cli):
    lines, options = random_lines(40), {"model": models("bert"), "score": "pll", "part_rows": 50}
    whole = layertap.extract(lines, tmp_path / "whole", **options).rows.to_pandas()
    cats = layertap.extract(lines, tmp_path / "cats", words="cat", no_vectors=True, **options).rows
    assert cats["surprisal"].to_pylist() == whole[whole.text == "cat"].surprisal.tolist() != []
    assert "--score pll" in cli("info", tmp_path / "whole", "--audit").out
    with pytest.raises(layertap.InputError, match=r"--score pll \(now unset\)"):
        layertap.extract(lines, tmp_path / "whole", model=models("bert"))


def test_a_column_of_the_same_name_is_kept(models):
    rows = layertap.Encoder(models("bert"), score="pll").encode([{"words": ["a", "cat"], "surprisal": [1.5, 2.5]}]).rows
    assert rows["input_surprisal"].to_pylist() == [1.5, 2.5] != rows["surprisal"].to_pylist()
    store = layertap.Encoder(models("bert"), score="pll").encode([{"text": "a cat", "surprisal": 3}])
    assert store.records["input_surprisal"].to_pylist() == [3]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("bert", {"score": "surprisal"}, "masked model.* Choose pll"),
        ("gpt2", {"score": "pll"}, "causal model.* Choose surprisal"),
        ("xlm-roberta", {"score": "pll"}, "needs a head"),
        ("t5", {"score": "pll"}, "needs a head"),
        ("rembert", {"score": "pll", "lens": True}, "transformers back end"),
        ("xlm-roberta", {"score": "pll", "backend": "transformers"}, "needs a head"),
        ("bert", {"lens": True}, "Add --score"),
        ("bert", {"score": "pll", "boundary": "corrected"}, "Add --score surprisal"),
        ("bert", {"score": "pll", "ablate": "order"}, "--ablate order moves them"),
        ("gpt2", {"score": "surprisal", "max_length": 1}, "choose from 2"),
    ],
)
def test_what_cannot_be_scored_is_refused(models, family, options, message):
    with pytest.raises(layertap.InputError, match=message):
        layertap.Encoder(models(family), **options)
