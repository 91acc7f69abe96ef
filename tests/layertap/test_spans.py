import json

import numpy as np
import pytest

import layertap
from reference import all_layers

WORDS = ["the", "otters", "eat", "well", "fed", "fish"]


@pytest.fixture
def extract(bert, tmp_path):
    def extract(corpus, **options):
        options = {"unit": "span", "spans": "spans", "precision": "exact"} | options
        return layertap.extract(corpus, tmp_path / f"{len(list(tmp_path.iterdir()))}.store", model=bert, **options)

    return extract


def spans_of(store):
    return list(zip(store.rows["text"].to_pylist(), store.rows["label"].to_pylist(), strict=True))


@pytest.mark.parametrize("max_length", [None, 6])
@pytest.mark.parametrize("pool", ["mean", "max", "first", "last", "endpoints"])
def test_nested_spans_pool_their_tokens(extract, pool, max_length):
    bounds = [(3, 6), (0, 6), (1, 2), (3, 5), (2, 3), (3, 6)]
    corpus = [{"words": ["yes"]}, {"words": WORDS, "spans": [{"start": a, "end": b, "label": "X"} for a, b in bounds]}]
    spans = extract(corpus, pool=pool, max_length=max_length)
    tokens = extract(corpus, unit="token", spans=None, max_length=max_length).select(record=1)
    words, states = np.asarray(tokens.rows["word_index"]), all_layers(tokens)
    pools = {
        "mean": lambda own: own.mean(axis=1),
        "max": lambda own: own.max(axis=1),
        "first": lambda own: own[:, 0],
        "last": lambda own: own[:, -1],
        "endpoints": lambda own: np.hstack([own[:, 0], own[:, -1]]),
    }
    expected = np.stack([pools[pool](states[:, (words >= a) & (words < b)]) for a, b in bounds], axis=1)
    np.testing.assert_allclose(all_layers(spans), expected, atol=1e-5)
    np.testing.assert_allclose(spans.stats[2].mean, expected[2].mean(axis=0), atol=1e-5)
    assert spans.width == layertap.info(spans).width == expected.shape[2]
    assert spans.rows["text"].to_pylist() == [" ".join(WORDS[a:b]) for a, b in bounds]
    assert spans.rows["index"].to_pylist() == list(range(6))


@pytest.mark.parametrize(
    "tags",
    ["B-A I-A O B-A B-B I-B", "I-A I-A O I-A I-B I-B", "B-A E-A O S-A B-B E-B", "B-A L-A O U-A B-B L-B"],
)
def test_tagging_schemes(extract, write, tags):
    lines = "".join(f"{word}\t{tag}\n" for word, tag in zip(WORDS, tags.split(), strict=True))
    store = extract(write("ner.conll", f"{lines}\nyes\tO\n"), spans="tag")
    assert spans_of(store) == [("the otters", "A"), ("well", "A"), ("fed fish", "B")]


def test_raw_text_counts_code_points_and_keeps_other_fields(extract, write):
    spans = [{"start": 2, "end": 7, "label": "A", "text": "mouse", "index": 7}, [8.0, 11.0, "B"]]
    cell = json.dumps(spans).replace('"', '""')
    store = extract(write("a.csv", f'text,spans\n\U0001f600 mouse ran,"{cell}"\nno spans,\n'))
    assert spans_of(store) == [("mouse", "A"), ("ran", "B")]
    assert store.rows["input_index"].to_pylist() == [7, None]
    assert store.records.column_names == ["record", "text", "source", "line", "spans"]


def test_a_span_does_not_cross_into_a_pairs_second_text(extract):
    store = extract([{"words": ["the", "cat"], "b": ["ran"], "spans": ["B-A", "I-A", "I-A"]}], pair_column="b")
    assert spans_of(store) == [("the cat", "A"), ("ran", "A")]
    assert store.rows["segment"].to_pylist() == [0, 1]


@pytest.mark.parametrize("options", [{"where": "label=B"}, {"words": "fish"}, {"where": "text=fed fish"}])
def test_filters_keep_the_index(extract, options):
    corpus = [{"words": WORDS, "spans": [[0, 2, "A"], [4, 6, "B"]]}, {"words": ["yes"], "spans": [[0, 1, "A"]]}]
    kept, whole = extract(corpus, **options), extract(corpus)
    assert kept.rows.equals(whole.rows[1:2])
    np.testing.assert_allclose(kept.vectors(3), whole.vectors(3)[1:2], atol=1e-5)


def test_a_span_past_the_cut_has_no_tokens(extract):
    store = extract([{"words": WORDS, "spans": [[0, 1], [5, 6]]}], pool="endpoints", long="truncate", max_length=4)
    assert store.valid.tolist() == store.vectors(1).any(axis=1).tolist() == [True, False]


@pytest.mark.parametrize(
    ("spans", "names"),
    [
        ([[4, 9, "A"]], "in a text of 6 words"),
        ([[2, 2, "A"]], "end is not included"),
        ([{"start": 0, "end": 1, "text": "the otters"}], "offsets cover 'the'"),
        ([{"begin": 0}], "Give BIO tags"),
        ([0, 1, 2, 0, 0, 0], "the tag 0"),
        (["B-A"], "6 words and 1 values"),
    ],
)
def test_a_bad_span_names_its_line_or_is_skipped(extract, write, spans, names):
    lines = [{"words": WORDS, "spans": [[0, 1, "A"]]}] * 2 + [{"words": WORDS, "spans": spans}]
    file = write("a.jsonl", "\n".join(map(json.dumps, lines)))
    with pytest.raises(layertap.InputError, match=f"a.jsonl, line 3 .*{names}"):
        extract(file)
    assert extract(file, on_error="skip").skipped["record"].to_pylist() == [2]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"spans": None}, "--spans"),
        ({"unit": "word"}, "--unit span"),
        ({"spans": "ner"}, "It has: spans"),
        ({}, "No record"),
    ],
)
def test_mistakes(extract, options, names):
    with pytest.raises(layertap.InputError, match=names):
        extract([{"words": ["yes"], "spans": ["O"]}], **options)
