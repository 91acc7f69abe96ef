"""FASTA files, as people save them, give the clean file's records or a message that names the place."""

import gzip

import pytest

import layertap
from layertap_engine.config.flags import InputFlags
from layertap_engine.corpus.corpus import open_corpus
from reference import all_layers, read_corpus, worst_error

LONG = "MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQAPILSRVGDGTQDNLSG"
CLEAN = f">sp|P1|A_HUMAN A protein OS=Homo sapiens\n{LONG}\n>P2\nMKT\n"
EXPECTED = [("sp|P1|A_HUMAN", "A protein OS=Homo sapiens", LONG), ("P2", None, "MKT")]


@pytest.fixture
def read(write):
    def sequences(name, content, skip=None, **flags):
        with open_corpus(write(name, content), InputFlags(**flags)) as corpus:
            return [(*one.columns.values(), "".join(one.content)) for one in corpus.records(skip)]

    return sequences


@pytest.mark.parametrize("name", ["a.fasta", "a.fa", "a.FAA", "a.txt", "a"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(LONG, f"{LONG[:20]}\n{LONG[20:40]}\n{LONG[40:]}"),
        CLEAN.replace("\n", "\r\n"),
        "\ufeff\n" + CLEAN.replace("\n", " \n\n").rstrip(),
        CLEAN.replace(LONG, LONG.lower()),
        CLEAN.replace("G\n", "G*\n") + "*\n",
        "; from UniProt\n" + CLEAN.replace("\nMK", "\n;a remark\nMK"),
        CLEAN.replace("MKT", "--MK.T-"),
        CLEAN.replace(">P2", "> P2").replace("HUMAN A", "HUMAN\tA").replace("\nMKT\n", "\nM K\tT\n"),
    ],
)
def test_untidy_files_give_the_clean_result(read, name, text):
    assert read(name, text) == EXPECTED


def test_compressed_and_named_by_the_flag(read):
    assert read("a.faa.gz", gzip.compress(CLEAN.encode())) == read("a.gz", gzip.compress(CLEAN.encode())) == EXPECTED
    assert read("a.txt", ">a\nMK", input_format="fasta") == [("a", None, "MK")]


def test_gaps_and_empty_sequences_get_a_warning(read, caplog):
    assert read("a.fa", ">a\n>b\nM-K\n>\n--\n") == [("a", None, ""), ("b", None, "MK"), (None, None, "")]
    assert (
        "2 sequences with gaps, which are left out, so `index` counts residues. The first is at line 2" in caplog.text
    )
    assert "2 sequences with no residues. The first is at line 1" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("MKT\nAYI\n", "line 1 comes before any header"),
        (">a\nMKT\nA*YI\n", r"line 3 has a stop \(\*\) inside"),
        (">a\nMKT*\nAYI\n", r"line 2 has a stop \(\*\) inside"),
        (">a protein of\nHomo sapiens\nMKT\n", "line 2 looks like words"),
        (">a\n1 mktayi\n", "line 2 has '1', which is not a residue"),
        (">a\nMKT>b\nAYI\n", "line 2 has '>', which is not a residue"),
    ],
)
def test_a_bad_sequence_is_named_and_spoils_no_other(read, text, message):
    with pytest.raises(layertap.InputError, match=message):
        read("a.fa", text + CLEAN)
    skipped = []
    assert read("a.fa", text + CLEAN, skipped.append) == EXPECTED
    assert len(skipped) == 1


def test_an_unreadable_line_stops_the_run_since_it_may_be_a_header(read):
    with pytest.raises(layertap.InputError, match="line 3 is not utf-8"):
        read("a.fa", b">a\nMKT\n>b caf\xe9\nAYI\n", [].append)


def test_persian_text_is_not_fasta(write):
    assert [one.content for one in read_corpus(write("train.fa", "سلام دنیا\n"))] == ["سلام دنیا"]


@pytest.mark.parametrize(("family", "text"), [("roberta", "M K T A"), ("gpt2", "MKTA")])
def test_each_residue_has_a_row(tiny, write, tmp_path, family, text):
    options = {"model": tiny(family), "precision": "exact"}
    store = layertap.extract(write("a.faa", ">a b c\nmk\nTA*\n>empty\n>one\nM\n"), tmp_path / "a", **options)
    assert store.rows["text"].to_pylist() == [*"MKTAM"]
    assert store.records.select(["id", "description", "text"]).to_pylist()[0] == {
        "id": "a",
        "description": "b c",
        "text": text,
    }
    tokens = layertap.Encoder(unit="token", **options).encode(text)
    assert worst_error(all_layers(store)[:, :1], all_layers(tokens)[:, :1]) < 1e-5
