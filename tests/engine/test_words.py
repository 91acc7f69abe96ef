"""The fast ways to read words give what the plain ways do."""

from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given, settings, strategies as st
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from layertap_engine.corpus.control_tokens import begin_with, hold_any
from layertap_engine.corpus.values import code_point_counts
from layertap_engine.corpus.words import locate_all_words, locate_words
from layertap_engine.models.loading.load import load_model
from layertap_engine.tokenize import word_cache

AWKWARD = "a1 .\n\u0301\u200d\u00ad\u0e33\uff9e\u0600\u0d4e\u4e2d\u1100\u1161\u0915\u094d\U0001f1e9\U0001f3fd\U0001f600"
TEXT = st.text(st.sampled_from(AWKWARD) | st.characters(codec="utf-8"), max_size=8)


def assert_same_words(contents, rule):
    texts, counts, spans = locate_all_words(contents, rule)
    expected = [locate_words(content, rule) for content in contents]
    assert (texts, counts.tolist()) == ([text for text, _ in expected], [len(own) for _, own in expected])
    assert spans.tolist() == [list(span) for _, own in expected for span in own]


@settings(max_examples=400)
@given(st.lists(TEXT | st.lists(TEXT, max_size=3), max_size=6), st.sampled_from(["punctuation", "whitespace"]))
def test_splitting_on_arrays_equals_the_rule(contents, rule):
    assert_same_words(contents, rule)


@pytest.mark.parametrize("form", ["a{}a", ".{}."])
def test_every_character_of_the_first_two_planes_splits_alike(form):
    assert_same_words([form.format(chr(point)) for point in (*range(0xD800), *range(0xE000, 0x20000))], "punctuation")


@given(st.lists(TEXT, min_size=1))
def test_counting_code_points_equals_len(texts):
    assert code_point_counts(pa.array(texts)[1:]).tolist() == list(map(len, texts[1:]))


@given(st.lists(st.text("[a]\u00e9 ", max_size=5), min_size=1), st.sets(st.sampled_from(["[a]", "\u00e9a"])).map(tuple))
def test_searching_for_control_tokens_equals_python(texts, tokens):
    array, texts = pa.array(texts)[1:], texts[1:]
    assert hold_any(array, tokens).tolist() == [any(token in text for token in tokens) for text in texts]
    assert begin_with(array, tokens).tolist() == [text.lstrip().startswith(tokens) for text in texts]


TOKENIZERS = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2", "google-t5/t5-small"
WORDS = st.sampled_from(["the", "Caf\u00e9s", "[SEP]", "</s>", "\u03a3", "'s", "\u2581", "\u200b", "\u00a8", "12"])


@pytest.fixture(scope="module", params=[*TOKENIZERS, "electra", "roberta", "xlm-roberta", "gpt_neox"])
def tokenizer(request, tiny, pretrained):
    return load_model(pretrained(request.param) if "/" in request.param else tiny(request.param)).tokenizer


@settings(max_examples=200)
@given(st.lists(st.lists(TEXT | WORDS | WORDS, max_size=6).map(" ".join), min_size=1))
def test_tokenizing_each_word_once_changes_nothing(tokenizer, texts):
    with mock.patch.object(word_cache, "_MOST_WORDS", 100):
        for fast, plain in zip(tokenizer._by_word(pa.array(texts)), tokenizer._encode(texts), strict=True):
            assert fast.tolist() == plain.tolist()


@pytest.mark.parametrize(
    "change",
    [
        lambda inner: setattr(inner, "pre_tokenizer", None),
        lambda inner: setattr(inner, "pre_tokenizer", pre_tokenizers.Metaspace(split=False)),
        lambda inner: setattr(inner, "pre_tokenizer", pre_tokenizers.ByteLevel(use_regex=False)),
        lambda inner: setattr(inner, "normalizer", normalizers.Replace("a b", "c")),
        lambda inner: inner.add_tokens(["new york"]),
        lambda inner: inner.add_tokens([AddedToken("new", rstrip=True)]),
    ],
)
def test_a_tokenizer_that_reaches_across_spaces_gets_whole_texts(bert, change):
    inner = Tokenizer.from_str(load_model(bert).tokenizer.to_json())
    assert word_cache.splits_at_spaces(inner)
    change(inner)
    assert not word_cache.splits_at_spaces(inner)
