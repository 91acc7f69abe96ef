import bz2
import gzip
import lzma
from functools import partial

import pyarrow as pa
import pytest

from layertap_engine.config.flags import CorpusFlags
from layertap_engine.corpus.block import blocks_of
from layertap_engine.corpus.corpus import open_corpus
from layertap_engine.corpus.fast_path import parse_in_kernels
from layertap_engine.corpus.inputs import FileInput
from layertap_engine.corpus.readers.columns import Columns
from layertap_engine.corpus.readers.source import Source
from layertap_engine.corpus.record import Record
from layertap_engine.corpus.words import locate_words
from layertap_engine.system.errors import InputError
from reference import TREEBANK, read_corpus

PLAIN = "Otters eat fish.\nCafé prices rose\n"
WORD = "{}\tword\t_\t_\t_\t_\t{}\t_\t_\t_\n"


@pytest.mark.parametrize(
    ("text", "rule", "words"),
    [
        ("a well-fed cat's 3rd", "punctuation", ["a", "well", "-", "fed", "cat", "'", "s", "3rd"]),
        ("cafe\u0301 soft\u00adware", "punctuation", ["cafe\u0301", "soft\u00adware"]),
        ("猫が好きです 👩\u200d🔬ok", "punctuation", ["猫", "が", "好", "きです", "👩\u200d🔬", "ok"]),
        ("मराठी भाषा?!", "punctuation", ["मराठी", "भाषा", "?", "!"]),
        ("🇩🇪🇫🇷\ufe0f🇩!", "punctuation", ["🇩🇪", "🇫🇷\ufe0f", "🇩", "!"]),
        (" well-fed\u00a0cat. ", "whitespace", ["well-fed", "cat."]),
    ],
)
def test_word_rules(text, rule, words):
    same, spans = locate_words(text, rule)
    assert same == text
    assert [text[start:end] for start, end in spans] == words


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("crlf.txt", "\ufeffOtters eat fish.\r\n \r\nCafé prices rose".encode()),
        ("cr.txt", PLAIN.replace("\n", "\r").encode()),
        ("utf16.txt", PLAIN.encode("utf-16")),
        ("utf32", PLAIN.encode("utf-32")),
        ("a.txt.gz", gzip.compress(PLAIN.encode())),
        ("a.TXT.BZ2", bz2.compress(PLAIN.encode("utf-16"))),
        ("a.xz", lzma.compress(PLAIN.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_reads_the_same_however_it_was_saved(write, name, content):
    assert [record.content for record in read_corpus(write(name, content))] == PLAIN.splitlines()


def test_only_line_feeds_and_returns_end_a_record(write):
    records = read_corpus(write("a.txt", "one\u2028two\x85three\ffour\n\nsix\n"))
    assert [(one.content, one.line, one.number) for one in records] == [
        ("one\u2028two\x85three\ffour", 1, 0),
        ("six", 3, 1),
    ]


def test_another_encoding_must_be_named(write):
    path = write("legacy.txt", PLAIN.encode("cp1252"))
    with pytest.raises(InputError, match=r"legacy.txt, line 2 .*--encoding"):
        read_corpus(path)
    assert read_corpus(path, encoding="cp1252")[1].content == "Café prices rose"


@pytest.mark.parametrize("name", ["a.conllu", "a.txt", "a.conll"])
def test_conllu_gives_syntactic_words_with_labels(write, name):
    first, second = read_corpus(write(name, TREEBANK))
    assert list(first.content) == ["Otters", "do", "n't", "eat", "."]
    assert first.columns == {"newdoc_id": "river", "sent_id": "one", "text": "Otters don't eat."}
    assert first.labels["head"] == [4, 4, 4, 0, 4]
    assert first.labels["feats"] == ["Number=Plur", None, None, None, None]
    assert (first.line, second.line) == (4, 12)


def test_conllu_skips_empty_nodes_and_keeps_odd_forms(write):
    rest = "\t_" * 8
    (record,) = read_corpus(
        write("a.conllu", f"0.1\tis{rest}\n1\t12 500{rest}\n2\t_{rest}\n2.1\tx{rest}\n3\t#tag{rest}")
    )
    assert list(record.content) == ["12 500", "_", "#tag"]


def test_comments_cannot_make_endless_columns(write, caplog):
    records = read_corpus(write("a.conllu", "\n".join(f"# key{n} = 1\n" + WORD.format(1, 0) for n in range(100))))
    assert len(records) == 100
    assert sum(len(record.columns) for record in records) == 64
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conllu", "1 word _ _\n", "line 1 has 1 tab-separated fields"),
        ("a.conllu", WORD.format(1, 0) + WORD.format(1, 0), "line 2 has the word ID '1' where 2 is due"),
        ("a.conllu", WORD.format(1, 2), "line 1 has the head '2'"),
        ("a.conllu", "# only = comments\n", "holds no text"),
        ("a.txt", " \n\n", "holds no text"),
        ("a.txt", "ab".encode("utf-16-le"), "line 1 holds a NUL"),
        ("a.txt.gz", gzip.compress(b"text\n" * 99)[:-9], "Cannot read"),
    ],
    ids=range(7),
)
def test_bad_input_names_the_place(write, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}|{message}.*{name}"):
        read_corpus(write(name, content))


def test_colliding_names_get_a_prefix():
    record = Record(["a"], columns={"text": 1, "input_text": 2, "layer_3": 3, "year": 4}, labels={"start": [5]})
    (block,) = blocks_of([record], "punctuation")
    row = block.to_pylist()[0]
    assert [row[name] for name in ("text", "input_text", "input_input_text", "input_layer_3", "year")] == [
        "a",
        1,
        2,
        3,
        4,
    ]
    assert row["words"] == [{"start": 0, "end": 1, "input_start": 5}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("gzip.txt", gzip.compress(PLAIN.encode())),
        ("joined.txt.gz", b"".join(gzip.compress(line.encode()) for line in PLAIN.splitlines(True))),
        ("pzstd.txt.zst", b"\x50\x2a\x4d\x18\x04\0\0\0\0\0\0\0" + pa.compress(PLAIN.encode(), "zstd", asbytes=True)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_compressed_files_as_other_programs_write_them(write, name, content):
    assert [record.content for record in read_corpus(write(name, content))] == PLAIN.splitlines()


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, partial(pa.compress, codec="zstd")])
@pytest.mark.parametrize("cut", [False, True])
def test_damaged_compression_is_one_error(write, pack, cut):
    packed = bytes(pack(" ".join(map(str, range(2000))).encode()))
    with pytest.raises(InputError, match=r"Cannot read .*a\.txt"):
        read_corpus(write("a.txt", packed[:-20] if cut else packed[:12] + b"\xff" * 40 + packed[52:]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    ("name", "layout", "line"),
    [
        ("a.txt", "{}\n{}\n{}\n", 2),
        ("a.json", '[\n"{}",\n"{}",\n"{}"]', 3),
        ("a.csv", "text\n{}\n{}\n{}\n", 3),
        ("a.conllu", "\n".join([WORD.format(1, 0).replace("word", "{}")] * 3), 3),
    ],
)
def test_undecodable_bytes_cost_only_their_record(write, encoding, name, layout, line):
    path, skipped = write(name, layout.format("é", "\ud83d", "\ufffd").encode(encoding, "surrogatepass")), []
    with open_corpus(path, CorpusFlags(encoding=encoding)) as corpus:
        assert ["".join(record.content) for record in corpus.records(skipped.append)] == ["é", "\ufffd"]
    assert [(one.record, one.line, "--encoding" in one.reason) for one in skipped] == [(1, line, True)]


def test_a_file_that_is_only_named_as_compressed_is_refused(write):
    with pytest.raises(InputError, match=r"Cannot read .*plain\.txt\.gz"):
        read_corpus(write("plain.txt.gz", PLAIN))


def test_reading_a_whole_file_drops_its_byte_order_mark(write):
    assert Source.named(write("a.json", "{}".encode("utf-8-sig"))).read() == "{}"


def test_the_fast_path_gives_a_multiword_token_to_its_own_sentence():
    """Its line comes after its words here, so the next word is another sentence's."""
    sentence = WORD.format(1, 0) + WORD.format(2, 1)
    text = sentence + WORD.format("1-2", "_") + "\n" + sentence
    file = FileInput(Source(text.encode(), "a", is_cut=True), "conllu", Columns(), "line", {})
    first, second = file.read()
    assert (list(parse_in_kernels(file, "punctuation").multiwords), second.multiwords) == (first.multiwords, [])
    assert len(first.multiwords) == 1


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("name", "text", "kept"), [("a.txt", PLAIN, 2), ("a.conllu", TREEBANK + "\n", 2)])
def test_utf16_that_ends_within_a_character_loses_its_last_line(write, name, text, kept, pack):
    skipped = []
    with open_corpus(write(name, pack((text + "more").encode("utf-16") + b"\n")), CorpusFlags()) as corpus:
        assert len(list(corpus.records(skipped.append))) == kept
    assert [one.line for one in skipped] == [text.count("\n") + 1]
