"""Vertical files and bracketed trees are read. Other markup, and a table's margins, never pass for text."""

import html
import json

import pytest
from hypothesis import given, strategies as st

import layertap
from layertap_engine.config.flags import InputFlags
from layertap_engine.corpus.corpus import open_corpus
from reference import read_corpus

WORDS = st.text(st.sampled_from("ab1é水<>&\"'/=#()[]{}*.;-"), min_size=1, max_size=5)
SENTENCES = st.lists(
    st.lists(st.tuples(WORDS, st.sampled_from(["NN", ".", "PRP$"])), min_size=1, max_size=5), min_size=1, max_size=4
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("markup")

    def records(name, text, **flags):
        (folder / name).write_text(text, encoding="utf-8")
        return read_corpus(folder / name, **flags)

    return records


def tagged(records, name):
    return [list(zip(one.content, one.labels[name], strict=True)) for one in records]


@given(SENTENCES, WORDS, st.sampled_from(["a.vrt", "a.txt"]), st.sampled_from(["\n", "\r\n", "\n\n"]))
def test_a_vertical_file_gives_back_what_was_written(read, sentences, title, name, ending):
    lines = ["<!-- #vrt positional-attributes: word pos -->", f'<text title="{html.escape(title)}">']
    for number, sentence in enumerate(sentences):
        lines += [f"<s n='{number}'>", *(f"{html.escape(word)}\t{tag}" for word, tag in sentence), "</s>"]
    records = read(name, ending.join([*lines, "</text>"]))
    assert tagged(records, "pos") == sentences
    assert [one.columns for one in records] == [{"text_title": title, "s_n": str(n)} for n in range(len(sentences))]


@given(
    SENTENCES, st.sampled_from(["a.mrg", "a.txt"]), st.sampled_from(["", " ", "\n  "]), st.sampled_from(["ROOT", ""])
)
def test_trees_give_back_what_was_written(read, sentences, name, gap, root):
    def leaf(word, tag):
        escaped = word.replace("(", "-LRB-").replace(")", "-RRB-").replace("/", "\\/")
        return f"(NP{gap}({tag} {escaped}){gap}(-NONE- *T*-1))"

    trees = (f"({root}{gap}(S{gap}{gap.join(leaf(*one) for one in sentence)}))\n" for sentence in sentences)
    assert tagged(read(name, "".join(trees)), "tag") == sentences


def test_other_treebanks_and_corpora(read):
    historical = "( (CODE <P_1>))\n( (IP (NP *con*) (VBD ran) (C 0) (NP *T*-1) (. .))\n  (ID A,26.4))"
    unindented = "<S ID=1>\n(ROOT\n(S\n(VBD ran) (. .)))\n</S>"
    paragraph = '<text id="b"\ttitle="x">\n<p>\nran\n<name>\n<unk>\n</name>\n</p>\n</text>'
    found = [read(name, text) for name, text in (("a.psd", historical), ("a.txt", unindented), ("a.vrt", paragraph))]
    assert [one.content for (one,) in found] == [["ran", "."], ["ran", "."], ["ran", "<unk>"]]


def test_markup_inside_a_sentence_labels_its_words(read):
    text = '<doc id="d">\n<s>\n<ne type="PER">\nAl\tNP\n</ne>\n<\tSYM\n<g/>\n.\tSENT\n</s>\n<p>\nBy\tIN\n</p>\n</doc>'
    first, second = read("a.vert", text, columns="word,tag")
    assert (first.content, first.columns, second.content) == (["Al", "<", "."], {"doc_id": "d"}, ["By"])
    assert (first.labels["ne_type"], first.labels["misc"]) == (["PER", None, None], [None, "SpaceAfter=No", None])


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("a.vrt", "<s>\na\tX\nb\n</s>\n<s>\nc\tX\n</s>", 3),
        ("a.mrg", "(S (X a)\n(S (X c))", 1),
        ("a.mrg", "(S (X a b))\n(S (X c))", 1),
    ],
)
def test_a_bad_sentence_spoils_no_other(write, name, text, line):
    skipped = []
    with open_corpus(write(name, text), InputFlags()) as corpus:
        assert [one.content for one in corpus.records(skipped.append)] == [["c"]]
    assert [one.line for one in skipped] == [line]


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ('<corpus lang="en">\n<wf pos="DET">An</wf>\n</corpus>', "XML"),
        ("<TEI>\n<text><p>An otter swam.</p></text>\n</TEI>", "XML"),
        ("<!doctype html>\n<p>An otter swam.", "HTML"),
        ("@read1\nGATTACAGATTACA\n+\nIIIIIIIIIIIIII", "FASTQ"),
        ("1\n00:00:01,000 --> 00:00:02,000\nAn otter swam.", "subtitles"),
        ("An/DT otter/NN swam/VBD ./.", "word/TAG"),
    ],
)
def test_what_is_not_prose_stops_the_run_unless_it_is_asked_for(read, text, kind):
    with pytest.raises(layertap.InputError, match=f"{kind}.*--input-format text"):
        read("a.txt", text)
    assert [one.content for one in read("a.txt", text, input_format="text")] == text.splitlines()


@pytest.mark.parametrize(
    "text",
    [
        "> I think so.\nNO WAY, he said.",
        "<unk> swam home.\nElks ran.",
        "(An otter (or two) swam.)",
        "{sic} it swam",
        "<unk>\nthe\nof\nand",
        "<poem>\n床前明月光\n疑是地上霜\n</poem>",
        "((Laughs quietly))\n((Door opens))",
        "水獭游泳。\n麋鹿跑了。\n\n水獭吃鱼。\n麋鹿回家。",
        "水獭游泳,麋鹿跑了。\n水獭吃鱼,麋鹿回家。",
        "I love NYC\nHe joined IBM\nShe visited UCLA",
        "It cost 20,000 dollars.\nAbout 1,500 people came.",
        "<s> <unk> cat sat </s>\n<s> it ran </s>\n<s> yes </s>",
        "<br><br>It was great. <i>Really</i>.",
        '<a href="x">Ann</a> said hello',
        ">be me\nHAHAHAHAHAHA",
        "@john\nLOL\n+1 to that",
        "(he / she) went home.",
        '{"a": 1} is how JSON looks.',
    ],
)
def test_prose_with_odd_beginnings_is_prose(read, text):
    assert [one.content for one in read("a.txt", text)] == list(filter(None, text.splitlines()))


def test_nested_json_is_named_under_any_name(read):
    nested = json.dumps({"meta": {"name": "a"}, "items": [{"regions": ["b"]}]}, indent=1)
    for name in ("a.json", "a.txt"):
        with pytest.raises(layertap.InputError, match='nested: "items"'):
            read(name, nested)


@pytest.mark.parametrize("units", ["", ",-,", ",(ms),[n]"])
@pytest.mark.parametrize("totals", ["", ",500,3", "Total,500,3", "Sum,500,"])
def test_units_and_totals_are_no_records(read, units, totals):
    records = read("a.csv", f"text,rt,n\n{units}\nAn otter,200,1\nAn elk,300,2\n{totals}\n")
    assert [one.content for one in records] == ["An otter", "An elk"]


@pytest.mark.parametrize("last", ["total,7,3", ",250,3", "An ant,500,3", "average,250,", "mean,,7", "total,,"])
def test_a_last_row_of_data_stays(read, last):
    assert len(read("a.csv", f"text,rt,n\nAn otter,200,4\nAn elk,300,2\n{last}\n")) == 3


def test_a_first_row_of_data_stays(read):
    assert len(read("a.csv", "text,label\n[deleted],-\nA nice post,1")) == len(read("a.csv", "text\nyear\n1984")) == 2


def test_a_table_may_have_a_thousand_columns(bert, write, tmp_path):
    names = ["text", *(f"c{number}" for number in range(999))]
    store = layertap.extract(write("a.csv", f"{','.join(names)}\nyes{',x' * 999}"), tmp_path / "a", model=bert)
    assert store.records["c998"].to_pylist() == ["x"]


@pytest.mark.parametrize(
    ("row", "spans"),
    [({"at": "4:7; 8:11"}, "at"), ({"at": [[4, 7], [8, 11]]}, "at"), ({"Start": 4, "end": "7"}, "start, end")],
)
def test_offsets_as_usage_tables_give_them(bert, row, spans):
    store = layertap.Encoder(bert, unit="span", spans=spans).encode([{"text": "the cat ran", **row}])
    assert store.rows["text"].to_pylist() == ["cat", "ran"][: 2 if spans == "at" else 1]
