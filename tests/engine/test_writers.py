"""Random corpora, saved by the usual writers, are read back with the same words and labels."""

import csv
import json
import tempfile
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings, strategies as st

from reference import read_corpus

AWKWARD = ["text", "Words", "#", "NA", "null", "1", "1/2", "_", "n't", '"', '5"', '"a"', ",", ";", "|", "[", "]", "\\"]
WORDS = st.sampled_from(AWKWARD) | st.text(st.characters(categories=["L", "N", "P", "So"]), min_size=1, max_size=6)
TAGS = ["O", "B-X", "I-X"]
SENTENCES = st.lists(st.lists(st.tuples(WORDS, st.sampled_from(TAGS)), min_size=1, max_size=6), min_size=1, max_size=6)
TEXTS = st.builds(
    lambda gap, words: gap.join([*words, "end"]), st.sampled_from([" ", ", ", "\t", "\n"]), st.lists(WORDS, max_size=5)
)
ROWS = st.lists(st.builds(lambda text, label: {"text": text, "label": label}, TEXTS, WORDS), min_size=1, max_size=6)


def with_csv(rows, path, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)


def with_openpyxl(rows, path):
    book = openpyxl.Workbook()
    for row in [rows[0].keys(), *(row.values() for row in rows)]:
        book.active.append(list(map(str, row)))
    book.save(path)


def with_json(rows, path):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")


WRITERS = {
    "csv.csv": with_csv,
    "csv-semicolons.csv": lambda rows, path: with_csv(rows, path, delimiter=";"),
    "csv.tsv": lambda rows, path: with_csv(rows, path, delimiter="\t"),
    "csv-quoted.tsv": lambda rows, path: with_csv(rows, path, delimiter="\t", quoting=csv.QUOTE_ALL),
    "json.jsonl": with_json,
    "openpyxl.xlsx": with_openpyxl,
    "pandas.csv.gz": lambda rows, path: pd.DataFrame(rows).to_csv(path),
    "pandas.tsv": lambda rows, path: pd.DataFrame(rows).to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "pandas.xlsx": lambda rows, path: pd.DataFrame(rows).to_excel(path),
    "pandas.json": lambda rows, path: pd.DataFrame(rows).to_json(path, orient="records"),
    "pandas.parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
    "pyarrow.parquet": lambda rows, path: pa.parquet.write_table(pa.Table.from_pylist(rows), path, row_group_size=2),
    "pyarrow.feather": lambda rows, path: pa.feather.write_feather(pa.Table.from_pylist(rows), path),
    "datasets.csv": lambda rows, path: datasets.Dataset.from_list(rows).to_csv(path),
    "datasets.jsonl": lambda rows, path: datasets.Dataset.from_list(rows).to_json(path),
    "datasets": lambda rows, path: datasets.DatasetDict(a=datasets.Dataset.from_list(rows)).save_to_disk(path),
}
FLAT_WRITERS = WRITERS | {"pyarrow.csv": lambda rows, path: pa.csv.write_csv(pa.Table.from_pylist(rows), path)}


def read_back(name, save, **flags):
    with tempfile.TemporaryDirectory() as folder:
        save(path := Path(folder, name))
        return read_corpus(path, **flags)


def tagged_words(records, name):
    return [list(zip(record.content, record.labels[name], strict=True)) for record in records]


@pytest.mark.parametrize("name", FLAT_WRITERS)
@settings(max_examples=40)
@given(rows=ROWS)
def test_texts_and_their_labels(name, rows):
    records = read_back(name, lambda path: FLAT_WRITERS[name](rows, path))
    assert [{"text": record.content, "label": record.columns["label"]} for record in records] == rows


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=40)
@given(sentences=SENTENCES)
def test_lists_of_words_and_tags(name, sentences):
    rows = [{"tokens": [word for word, _ in one], "tags": [tag for _, tag in one]} for one in sentences]
    assert tagged_words(read_back(name, lambda path: WRITERS[name](rows, path)), "tags") == sentences


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@settings(max_examples=40)
@given(rows=ROWS)
def test_tables_without_a_header(name, rows):
    rows = [{"text": "The first row is plainly no header.", "label": "1"}, *rows]

    def save(path):
        pd.DataFrame(rows).to_csv(path, sep="\t" if name == "a.tsv" else ",", header=False, index=False)

    records = read_back(name, save, columns="text,label")
    assert [{"text": record.content, "label": record.columns["label"]} for record in records] == rows


LINES = {
    "a.conllu": ("", "{number}\t{word}\t_\t{tag}\t_\t_\t0\t_\t_\t_", "upos"),
    "a.conllup": ("# global.columns = FORM NER\n", "{word}\t{tag}", "ner"),
    "a.conll": ("", "{word} {tag}", "tag"),
    "a.bio": ("", "{word}\tNN\t{tag}", "tag"),
    "a.conll09": ("", "{number}\t{word}\t_\t_\t{tag}\t_\t_\t_\t0\t0\tROOT\t_\t_\t_", "pos"),
    "a.gold_conll": ("#begin document (d); part 000\n", "d  0  {index}  {word}  {tag}  *  -  -  -  -  *  -", "pos"),
}


@pytest.mark.parametrize("name", LINES)
@settings(max_examples=60)
@given(sentences=SENTENCES, ending=st.sampled_from(["\n", "\r\n"]))
def test_a_word_on_each_line(name, sentences, ending):
    text, line, label = LINES[name]
    for sentence in sentences:
        words = (line.format(index=n, number=n + 1, word=word, tag=tag) for n, (word, tag) in enumerate(sentence))
        text += "\n".join(words) + "\n\n"
    assert (
        tagged_words(read_back(name, lambda path: path.write_text(text, "utf-8", newline=ending)), label) == sentences
    )


@given(sentences=SENTENCES)
def test_tagged_text(sentences):
    text = "\n".join(" ".join(map("/".join, sentence)) for sentence in sentences)
    records = read_back("a.pos", lambda path: path.write_text(text, "utf-8"), input_format="tagged")
    assert tagged_words(records, "tag") == sentences


@given(sentences=SENTENCES)
def test_parallel_labels(sentences):
    with tempfile.TemporaryDirectory() as folder:
        words, tags = paths = Path(folder, "a.word"), Path(folder, "a.label")
        for place, path in enumerate(paths):
            path.write_text("\n".join(" ".join(pair[place] for pair in one) for one in sentences), "utf-8")
        assert tagged_words(read_corpus(words, labels={"tag": tags}, input_format="text"), "tag") == sentences


@pytest.mark.parametrize("records", ["line", "sentence", "paragraph", "file"])
@given(texts=st.lists(TEXTS, min_size=1, max_size=5))
def test_prose_keeps_every_character(records, texts):
    text = ".\n\n".join(texts)
    found = read_back("a.txt", lambda path: path.write_text(text, "utf-8"), input_format="text", records=records)
    assert "".join(word for record in found for word in record.content.split()) == "".join(text.split())
