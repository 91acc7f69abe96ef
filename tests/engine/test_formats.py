import datetime
import gzip
import io
import json
import sys
import tracemalloc
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from layertap_engine.corpus.record import MAX_RECORD_BYTES
from layertap_engine.system.errors import InputError
from reference import read_corpus

ROWS = [{"id": "1", "text": 'Otters, "eat"; fish.', "label": "a"}, {"id": "2", "text": "Café\tprices", "label": None}]
TABLE = pa.Table.from_pylist(ROWS)
CSV = 'id,text,label\n1,"Otters, ""eat""; fish.",a\n2,Café\tprices,\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def saved(write):
    sink = io.BytesIO()
    write(sink)
    return sink.getvalue()


def ipc(new):
    def write(sink):
        with new(sink, TABLE.schema) as writer:
            writer.write_table(TABLE)

    return saved(write)


def rows_of(records):
    return [
        {"text": record.content} | {name.lower(): value for name, value in record.columns.items()} for record in records
    ]


SAME_ROWS = {
    "plain.csv": CSV,
    "no-suffix": CSV,
    "semicolons.csv": "sep=;\r\nMy survey;;\r\n;;\r\nID; Text ;LABEL;\r\n"
    '1;"Otters, ""eat""; fish.";a;\r\n;;\r\n2;Café\tprices\r\n',
    "title.csv": "Text\n" + CSV,
    "joined.csv": CSV.replace("\n2,", "\n\ufeffid,text,label\n2,"),
    "pipes.csv": 'id|text|label\n1|Otters, "eat"; fish.|a\n2|Café\tprices|\n',
    "script.tsv": 'id\ttext\tlabel\n1\tOtters, "eat"; fish.\ta\n2\t"Café\tprices"\t\n',
    "excel.csv": 'id\ttext\tlabel\n1\t"Otters, ""eat""; fish."\ta\n2\t"Café\tprices"\t\n'.encode("utf-16"),
    "quoted.tsv": '"id"\t"text"\t"label"\n"1"\t"Otters, ""eat""; fish."\t"a"\n"2"\t"Café\tprices"\t""\n',
    "plain.jsonl": "\n" + JSONL,
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "case.jsonl": JSONL.replace('"text"', '"Text"', 1),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "pretty.json": "".join(json.dumps(row, indent=1) for row in ROWS),
    "a.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "misnamed.csv": gzip.compress(CSV.encode()),
    "a.parquet": saved(lambda sink: pq.write_table(TABLE, sink)),
    "a.parquet.gz": gzip.compress(saved(lambda sink: pq.write_table(TABLE, sink))),
    "file.arrow": ipc(pa.ipc.new_file),
    "stream.arrow": ipc(pa.ipc.new_stream),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_way_to_save_a_table_gives_the_same_rows(write, name):
    assert rows_of(read_corpus(write(name, SAME_ROWS[name]))) == ROWS


@pytest.mark.parametrize("name", ["plain.csv", "plain.jsonl", "a.jsonl.zst", "a.parquet"])
def test_standard_input(write, monkeypatch, name):
    with write(name, SAME_ROWS[name]).open("rb") as file:
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=file))
        records = read_corpus("-")
    assert (rows_of(records), records[0].source) == (ROWS, "<stdin>")


def test_python_tables_and_iterables():
    import datasets
    import pandas

    for corpus in (
        ROWS,
        iter(ROWS),
        TABLE,
        pandas.DataFrame(ROWS),
        datasets.Dataset.from_list(ROWS).with_format("numpy"),
    ):
        assert rows_of(read_corpus(corpus)) == ROWS
    assert [record.content for record in read_corpus(["See a.txt", ("two", "words")])] == [
        "See a.txt",
        ["two", "words"],
    ]
    with pytest.raises(InputError, match=r"missing\.txt does not exist"):
        read_corpus(["missing.txt"])
    with pytest.raises(InputError, match="one split"):
        read_corpus({"train": ROWS})


def test_folders_and_globs(write, tmp_path, caplog):
    for folder in ("sub", "old.store/records"):
        (tmp_path / folder).mkdir(parents=True)
    files = {"b.txt": "b", "a.txt": "a", "sub/c.jsonl": '"c"', ".hidden.txt": "x", "README.md": "x", "none.txt": ""}
    for name, content in (files | {"old.store/manifest.json": "{}"}).items():
        write(name, content)
    assert [(record.number, record.content) for record in read_corpus(tmp_path)] == [(0, "a"), (1, "b"), (2, "c")]
    assert "README.md" in caplog.text
    assert "none.txt holds no text" in caplog.text
    assert [record.content for record in read_corpus([f"{tmp_path}/**/*.jsonl", f"{tmp_path}/?.txt"])] == [
        "c",
        "a",
        "b",
    ]


def test_a_json_array_is_streamed_with_true_line_numbers(write):
    rows = [{"text": "x" * (n % 997), "n": n * 1.5} for n in range(3000)]
    records = read_corpus(write("a.json", "[\n" + ",\n".join(map(json.dumps, rows)) + "]"))
    assert (rows_of(records), records[-1].line) == (rows, 3001)


@pytest.mark.parametrize("characters", [1, 7, 1 << 18])
def test_a_json_array_keeps_its_values_wherever_a_read_ends(write, monkeypatch, characters):
    monkeypatch.setattr("layertap_engine.corpus.readers.jsons._READ_CHARACTERS", characters)
    row = {"text": 'A long "text", with \\ and \U0001f600 in it', "id": 2**70, "x": 0.1, "y": float("nan"), "z": -1e999}
    records = read_corpus(write("a.json", json.dumps([row] * 20)))
    assert repr(rows_of(records)) == repr([row] * 20)


def test_lists_as_long_as_the_words_are_labels(write):
    rows = [
        {"text": "A b", "words": ["A", "b"], "tag": [1, 2], "topics": ["x", "y"], "spans": [{"a": 1}, {"a": 2}]},
        {"words": ["c"], "tag": [3], "topics": ["x", "y"]},
        {"words": ["d"], "tag": None, "topics": []},
    ]
    first, _, third = read_corpus(write("a.jsonl", "\n".join(map(json.dumps, rows))))
    assert (first.content, first.labels, list(first.columns)) == (
        ["A", "b"],
        {"tag": [1, 2]},
        ["text", "topics", "spans"],
    )
    assert (third.labels, third.columns) == ({}, {"topics": []})


@pytest.mark.parametrize(
    ("name", "content", "labels"),
    [
        (
            "train.txt",
            "-DOCSTART- -X- O\n\n#1 NN B-X\nb  VB O \n\nc NN O\n",
            {"column_2": ("NN", "VB"), "tag": ("B-X", "O")},
        ),
        ("a.tsv", "#1\tB-X\nb\tO\n\t\nc\tO", {"tag": ("B-X", "O")}),
        (
            "a.conll",
            "word\ttag\n# sent_id=1\n# text = x\n1\t#1\tA\n2\tb\tB\n\n1\tc\tA\n",
            {"column_1": ("1", "2"), "tag": ("A", "B")},
        ),
    ],
    ids=range(3),
)
def test_column_files(write, name, content, labels):
    first, second = read_corpus(write(name, content))
    assert (first.content, first.labels, second.content) == (("#1", "b"), labels, ("c",))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nok,a\none, two,b\n", "line 3 has more cells"),
        ("a.csv", 'text,label\n"never closed,a\nnext,b\n', "line 2 has a quote"),
        ("a.csv", "Title\nq;a\n1;2;3\n", "It has: q, a. Choose one with --text-column"),
        ("a.csv", "id,body,type\n1,hello,image\n2,good,text\n3,bad,text", "It has: id, body, type"),
        ("a.csv", "text,label,note\nok,a,b\nHello, world,pos,", "line 3 has more cells"),
        ("a.json", '{"version": "1.1", "data": [{"title": "x"}]}', "It has: version, data"),
        ("a.csv", "text,Text\na,b\n", "twice"),
        ("a.tsv", 'id\ttext\tlabel\n1\t"two\nli"nes"\ta\n', "line 2 has too few cells"),
        ("a.conll", "a O\nb O\nNew York O\n", "line 3 has 3 columns"),
        ("a.jsonl", '{"text": "a"}\n{"txet": "b"}', 'line 2 has no field "text"'),
        ("a.jsonl", '{"text": "a"}\n{"text": 7}', 'line 2 has, in "text", 7'),
        ("a.jsonl", '{"text": "a", "x": ' + "[" * 100 + "]" * 100 + "}", "line 1 nests"),
        ("a.json", '[\n{"text": "a", "x": ' + "[" * 10**5, "line 2 nests"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2 is not valid JSON"),
        ("a.json", '[{"text": "a"},\n{"text": "\xe9"}]'.encode("latin-1"), "line 2 is not utf-8"),
        ("a.json", '{"data": [], "version": 1}', "It has: data, version"),
        ("a.parquet", "text", "Cannot read"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "save it as text, CSV or .xlsx"),
    ],
    ids=range(18),
)
def test_a_bad_file_is_named_with_its_cause(write, name, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read_corpus(write(name, content))
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.txt", "", "word "),
        ("a.jsonl", '{"text": "', "word "),
        ("a.json", '[{"text": "', "word "),
        ("a.csv", 'text\n"', "word " * 99 + "\n"),
        ("a.conll", "", "w" * 499 + " O\n"),
    ],
    ids=range(5),
)
def test_a_huge_record_is_refused_in_bounded_memory(write, name, start, filler):
    member = gzip.compress(filler.encode() * (MAX_RECORD_BYTES // len(filler)), 1)
    path = write(f"{name}.gz", gzip.compress(start.encode()) + member * 30)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="over 10 MB"):
            read_corpus(path)
        assert tracemalloc.get_traced_memory()[1] < 8 * MAX_RECORD_BYTES
    finally:
        tracemalloc.stop()


def test_values_that_disagree_in_type_are_kept_as_text(bert, monkeypatch):
    import layertap
    from layertap_engine.corpus import block

    day = datetime.date(2020, 1, 2)
    rows = [
        {"words": ["a"], "tag": [1], "score": 1, "id": 7, "meta": {"k": [1]}, "day": day, "big": 2**70},
        {"words": ["b"], "tag": ["X"], "score": 0.5, "id": "x", "meta": ["y", "z"], "late": True},
    ]
    for characters in (1, 1000):  # in two blocks, and in one
        monkeypatch.setattr(block, "BLOCK_CHARACTERS", characters)
        store = layertap.Encoder(bert, layers=0).encode(rows)
        assert store.rows["tag"].to_pylist() == ["1", "X"]
        assert store.records.drop_columns(["record", "text", "source", "line"]).to_pydict() == {
            "score": [1, 0.5],
            "id": ["7", "x"],
            "meta": ['{"k": [1]}', '["y", "z"]'],
            "day": [day, None],
            "big": [str(2**70), None],
            "late": [None, True],
        }


def test_a_path_given_to_an_encoder_is_sent_to_extract(bert, tmp_path):
    import layertap

    with pytest.raises(layertap.InputError, match=r"corpus.txt is a path.*layertap.extract"):
        layertap.Encoder(bert).encode(tmp_path / "corpus.txt")
