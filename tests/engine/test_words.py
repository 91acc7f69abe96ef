"""The fast ways to read words give what the plain ways do."""

from pathlib import Path
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given, settings, strategies as st
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from layertap_engine.corpus.block import blocks_of
from layertap_engine.corpus.readers import conllu, sentences
from layertap_engine.corpus.readers.columns import Columns
from layertap_engine.corpus.readers.source import Source
from layertap_engine.corpus.record import Fault
from layertap_engine.corpus.words import locate_all_words, locate_words
from layertap_engine.models.loading.load import load_model
from layertap_engine.tokenize import word_cache
from reference import TREEBANK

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


@settings(max_examples=400)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 3 * len(TREEBANK)), st.integers(0, 2), st.text("\t\n #_19-.\0\ufeff\u00a0", max_size=2)
        )
    ),
    st.sampled_from([300, 1 << 18]),
)
def test_reading_conllu_by_the_sentence_equals_reading_it_by_the_line(tmp_path_factory, edits, chunk):
    text = (TREEBANK + "\n") * 3
    for place, cut, new in edits[:3]:
        text = text[:place] + new + text[place + cut :]
    (path := Path(tmp_path_factory.getbasetemp(), "edited.conllu")).write_text(text)
    source = Source(path, "a", None)
    with mock.patch("layertap_engine.corpus.readers.source._CHUNK_CHARACTERS", chunk):
        both = conllu.read_conllu(source, Columns()), sentences.read_sentences(source.lines(), conllu.Parser("a").parse)
        fast, plain = ([item.args if isinstance(item, Fault) else item for item in own] for own in both)
    assert fast == plain


def test_a_tidy_treebank_takes_the_fast_way():
    assert all(conllu._parse_tidy(sentence, 1) for sentence in TREEBANK.strip().split("\n\n"))


def test_a_block_of_tidy_sentences_equals_any_other(write):
    source = Source(write("a.conllu", TREEBANK + "\n"), "a", None)
    both = conllu.read_conllu(source, Columns()), sentences.read_sentences(source.lines(), conllu.Parser("a").parse)
    fast, plain = (next(blocks_of(records, "punctuation")) for records in both)
    assert fast.equals(plain)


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
    assert word_cache.parts_at_spaces(inner)
    change(inner)
    assert not word_cache.parts_at_spaces(inner)
