import json
from collections import Counter

import numpy as np
import pytest

import layertap
from reference import TREEBANK, all_layers, random_lines

LINES = ["The Mouse ran.", "no hits in mousetraps", "", "STRASSE cafe\u0301, mouse", "a cat"]


@pytest.fixture
def extract(bert, tmp_path):
    return lambda inputs, **options: layertap.extract(
        inputs, tmp_path / "store", model=bert, overwrite=True, quiet=True, precision="exact", **options
    )


def identities(store):
    return list(zip(*(store.rows[name].to_pylist() for name in ("record", "index", "text")), strict=True))


def test_kept_rows_are_those_of_the_whole_store(bert, extract, write, caplog):
    whole = layertap.Encoder(bert, precision="exact").encode(LINES)
    store = extract(
        LINES, words=f"@{write('words.txt', 'mouse' + chr(10) + 'Straße' + chr(10) + 'café' + chr(10) + 'c++')}"
    )
    assert identities(store) == [(0, 1, "Mouse"), (3, 0, "STRASSE"), (3, 1, "cafe\u0301"), (3, 3, "mouse")]
    expected = whole.select(text=store.rows["text"].to_pylist())
    assert store.rows == expected.rows
    np.testing.assert_allclose(all_layers(store), all_layers(expected), atol=1e-5)
    assert store.records["record"].to_pylist() == [0, 3]
    assert (store.stats[1].rows, len(store.select(source=None))) == (4, 4)
    assert layertap.info(store).unmatched_words == ("c++",)
    assert "No hits for: c++" in caplog.text
    store.vectors(1, transform="zscore")
    assert "is filtered" in caplog.text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"words": "otters,the", "match": "casefold"}, [(0, 0, "Otters"), (1, 0, "The")]),
        ({"words": ["Otters", "the"], "match": "exact"}, [(0, 0, "Otters")]),
        ({"words": "run", "match": "lemma"}, [(1, 3, "ran")]),
        ({"where": "feats"}, [(0, 0, "Otters")]),
        ({"where": ["UPOS=NOUN", "upos=VERB", "sent_id=two"]}, [(1, 2, "mouse"), (1, 3, "ran")]),
        ({"where": {"head": 0}, "words": "eat,do"}, [(0, 3, "eat")]),
        ({"where": "feats", "unit": "token"}, [(0, 0, "otter"), (0, 1, "##s")]),
        ({"words": "eat", "special": "keep"}, [(0, 4, "eat")]),
        ({"words": "mouse", "unit": "sentence"}, [(1, 0, "The \u00ad mouse ran")]),
        ({"where": "input_text", "unit": "sentence"}, [(0, 0, "Otters do n't eat .")]),
    ],
    ids=str,
)
def test_filters_never_renumber(extract, write, options, expected):
    assert identities(extract(write("a.conllu", TREEBANK), **options)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"words": "zebra"}, "no hits for zebra"),
        ({"where": "pos"}, 'named "pos"'),
        ({"words": "a", "match": "lemma"}, "lemma"),
    ],
)
def test_filters_that_keep_nothing(extract, options, message):
    with pytest.raises(layertap.InputError, match=message):
        extract(LINES, **options)


def test_a_sample_of_each_word_is_seeded_and_spread_over_the_corpus(extract):
    lines = [*random_lines(600), "rare"]

    def sample(words="cat,the,rare", **options):
        return identities(extract(lines, words=words, max_per_word=40, layers=0, **options))

    first = sample()
    assert Counter(text for _, _, text in first) == {"cat": 40, "the": 40, "rare": 1}
    assert first == sorted(first) == sample() != sample(seed=1)
    assert 220 < np.mean([record for record, _, _ in first]) < 380
    assert sample("cat") == [row for row in first if row[2] == "cat"]


def test_skipped_records_are_listed_and_keep_their_numbers(extract, write, cli):
    lines = [b'{"text": "yes"}', b"{oops", b"", b'{"text": "\xff"}', b'"' + b"x" * 10**7 + b'"', b'{"text": "cat"}']
    inputs = [write("a.jsonl", b"\n".join(lines)), write("b.conllu", "1\tbroken\n\n" + TREEBANK)]
    store = extract(inputs, on_error="skip")
    assert store.records["record"].to_pylist() == [0, 4, 6, 7]
    assert store.skipped.select(["record", "line"]).to_pydict() == {"record": [1, 2, 3, 5], "line": [2, 4, 5, 1]}
    assert "not valid JSON" in store.skipped["reason"][0].as_py()
    assert json.loads(cli("info", store.path, "--json").out)["counts"]["skipped"] == 4
    with pytest.raises(layertap.InputError, match="No record can be read"):
        extract(write("c.jsonl", "{oops"), on_error="skip")
    assert len(extract(["yes"]).skipped) == 0
    assert not (store.path / "skipped.jsonl").exists()


def test_damage_that_hides_the_next_row_is_never_skipped(extract, write):
    with pytest.raises(layertap.InputError, match="line 3"):
        extract(write("a.csv", 'id,text\n1,ok\n2,"open\n3,c\n4,"d, e"\n5,f'), on_error="skip")


def test_a_bad_row_of_several_lines_is_skipped_whole(extract, write):
    store = extract(write("a.csv", b'text,label\nok,a\n"caf\xe9\nsecond line\nthird",b\nlast,c'), on_error="skip")
    assert identities(store) == [(0, 0, "ok"), (2, 0, "last")]


def test_where_sees_the_inputs_own_source_and_looks_inside_lists(extract):
    rows = [{"text": "a", "source": "wiki", "tags": ["x"]}, {"text": "b c", "source": "wiki", "tags": ["x", "y"]}]
    assert identities(extract(rows, where=["source=wiki", "tags=y", "Text=c"])) == [(1, 1, "c")]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("feats", "Number=Plur", ["a", "b"]),
        ("feats.Number", "Plur", ["a", "b"]),
        ("FEATS.number", "Plur", ["a", "b"]),
        ("feats", "Number=Plur|Case=Nom", ["b"]),
        ("feats.PronType", "Rel", ["c"]),
        ("feats.Number", ..., ["a", "b", "c"]),
    ],
)
def test_a_feature_is_matched_whatever_else_its_cell_holds(bert, write, tmp_path, name, value, expected):
    cells = {"a": "Number=Plur", "b": "Case=Nom|Number=Plur", "c": "Number=Sing|PronType=Int,Rel"}
    cells |= {"d": "Number[psor]=Plur", "e": "_"}
    lines = [f"{at}\t{word}\t_\tX\t_\t{cells[word]}\t0\troot\t_\t_\n" for at, word in enumerate(cells, 1)]
    file = write("a.conllu", "".join(lines))
    whole, kept = (
        layertap.extract(file, tmp_path / str(len(where)), model=bert, where=where) for where in ({}, {name: value})
    )
    assert kept.rows["text"].to_pylist() == whole.select(**{name: value}).rows["text"].to_pylist() == expected
    assert whole.features(0, target="feats.Number").y.tolist() == ["Plur", "Plur", "Sing"]
    with pytest.raises(layertap.InputError, match=r'has the feature "Tense".*Case, Number'):
        whole.select(**{"feats.Tense": "Past"})
