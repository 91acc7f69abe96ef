"""Tables with a word on each row."""

import pandas as pd
import pytest

import layertap
from reference import read_corpus, words_of

WORDS = ["The", "otter", "swam", "home.", "Elks", "ran."]
TABLE = pd.DataFrame({"word": WORDS, "zone": [1, 2, 3, 4, 1, 2], "item": [1, 1, 1, 1, 2, 2], "rt": range(6)})


@pytest.mark.parametrize("writer", ["csv", "excel", "parquet", "json"])
def test_runs_of_rows_are_records_and_other_columns_label_the_words(tmp_path, writer):
    path = tmp_path / f"a.{writer.replace('excel', 'xlsx')}"
    getattr(TABLE, f"to_{writer}")(path, **{"orient": "records"} if writer == "json" else {"index": False})
    first, second = read_corpus(path, group_by="Item")
    assert (first.content, second.content) == (WORDS[:4], WORDS[4:])
    assert (int(second.columns["item"]), list(map(int, second.labels["rt"]))) == (2, [4, 5])
    with pytest.raises(layertap.InputError, match="--group-by item"):
        read_corpus(path, text_column="word")
    assert [record.content for record in read_corpus(path, group_by="none")] == WORDS


def test_a_frame_in_memory(bert):
    assert words_of(layertap.Encoder(bert).encode(TABLE, group_by=["item"])) == [WORDS[:4], WORDS[4:]]


def test_a_file_of_an_unknown_kind_is_not_read_as_prose(write):
    with pytest.raises(layertap.InputError, match="--group-by item"):
        read_corpus(write("a.tok", TABLE.to_csv(sep="\t", index=False)))


def test_the_refusal_names_the_columns_that_end_a_text(write):
    with pytest.raises(layertap.InputError, match=r"--group-by item\."):
        read_corpus(write("a.csv", TABLE.assign(corpus="mine").to_csv(index=False)), text_column="word")


def test_a_bad_row_between_two_texts_spoils_both(bert, write, tmp_path):
    file = write("a.csv", "word,item\nThe,1\notter,1\nElks,2,3\nran,2\nhome,2\nIt,3\nhid,3")
    store = layertap.extract(file, tmp_path / "a", model=bert, group_by="item", on_error="skip")
    assert store.records["text"].to_pylist() == ["It hid"]


def test_an_append_remembers_that_words_stand_alone(bert, write, tmp_path):
    layertap.extract(write("a.csv", TABLE.to_csv(index=False)), tmp_path / "a", model=bert, group_by="none")
    assert len(layertap.extract(write("b.csv", TABLE.to_csv()), tmp_path / "a", append=True).records) == 12


def test_a_text_may_be_named_only_on_its_first_row(write):
    records = read_corpus(write("a.csv", "story,word\na,Elks\n,ran\nb,Otters\n,swam"), group_by="story")
    assert [(one.columns["story"], one.content) for one in records] == [
        ("a", ["Elks", "ran"]),
        ("b", ["Otters", "swam"]),
    ]


def test_a_list_of_words_that_stand_alone_is_read(write):
    assert len(read_corpus(write("a.csv", "id,text,rating\n1,otter,3\n2,elk,1\n3,cat,4\n4,mouse,4"))) == 4


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE.iloc[[0, 2, 1, 3]], {}, 'line 4.* has the "zone" 2 after 3'),
        (TABLE.iloc[[0, 1, 1, 2]], {}, "keep one row for each word"),
        (TABLE.iloc[[0, 1, 3]], {}, "lacks a word"),
        (TABLE.iloc[[0, 1, 2, 0, 1, 2]], {}, "comes twice"),
        (TABLE.iloc[[0, 1, 4, 5, 2, 3]], {}, "goes on with an earlier text"),
        (TABLE.iloc[[0, 4, 1, 5]], {}, "each word would stand alone"),
        (TABLE.replace("swam", ""), {}, 'line 4.* has no word in "word"'),
        (TABLE, {"group_by": "story"}, 'no column named "story".*--group-by'),
        (TABLE, {"group_by": "word"}, "holds the words"),
        (TABLE, {"pair_column": "rt"}, "has no pairs"),
    ],
)
def test_what_would_give_another_text_is_refused(write, table, options, message):
    with pytest.raises(layertap.InputError, match=message):
        read_corpus(write("a.csv", table.to_csv(index=False)), **{"group_by": "item"} | options)
