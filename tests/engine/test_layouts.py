"""The layouts of well-known corpora, in invented words."""

import datetime
import json
import re

import openpyxl
import pytest

from layertap_engine.system.errors import InputError
from reference import read_corpus


def tabbed(text):
    return text.replace(" ", "\t").replace("~", " ")


def contents(records):
    return [one.content if isinstance(one.content, str) else list(one.content) for one in records]


def flat(records, name):
    return [label for record in records for label in record.labels[name]]


def advised(message):
    """The keywords that a message's first flags stand for."""
    flags = re.findall(r"--(input-format|columns|records|sheet|text-column) ([\w,]+)", message.partition("as prose")[0])
    return {name.replace("-", "_"): value.rstrip(",") for name, value in flags}


class TestColumnFiles:
    def test_cupt(self, write):
        header = "# global.columns = ID FORM LEMMA UPOS XPOS FEATS HEAD DEPREL DEPS MISC PARSEME:MWE\n"
        body = "1 Elks elk NOUN _ _ 2 nsubj _ _ *\n2-3 gaveup _ _ _ _ _ _ _ _ *\n"
        body += "2 gave give VERB _ _ 0 root _ _ 1:VPC\n3 up up ADP _ _ 2 prt _ _ 1\n\n"
        records = read_corpus(write("a.cupt", header + tabbed(body) + "# text = x\n" + tabbed(body)))
        assert contents(records) == [["Elks", "gave", "up"]] * 2
        assert (flat(records, "parseme_mwe"), flat(records, "head")) == (["*", "1:VPC", "1"] * 2, [2, 0, 2] * 2)

    def test_conll_x(self, write):
        records = read_corpus(write("a.conll", tabbed("1 Elks elk N NNS _ 2 SBJ _ _\n2 run run V VB _ 0 ROOT _ _\n")))
        assert (contents(records), flat(records, "deprel")) == ([["Elks", "run"]], ["SBJ", "ROOT"])

    def test_conll_2009(self, write):
        text = "1 Elks elk elk NNS NN _ _ 2 2 SBJ SBJ _ _ A0\n2 run run run VB VB _ _ 0 0 ROOT ROOT Y run.01 _\n\n"
        first, second = read_corpus(write("a.txt", tabbed(text + "1 Yes yes yes UH UH _ _ 0 0 ROOT ROOT _ _\n")))
        assert contents([first, second]) == [["Elks", "run"], ["Yes"]]
        assert [first.labels[name] for name in ("pos", "head", "apred_1")] == [["NNS", "VB"], [2, 0], ["A0", None]]

    def test_conll_2012(self, write):
        text = """#begin document (nw/a); part 000
nw/a  0  0    Otto  NNP (TOP(S(NP*    -  -  -  A  (PERSON*  (ARG0*  (1
nw/a  0  1     Elk  NNP         *)    -  -  -  A         *)      *)  1)
nw/a  0  2    runs  VBZ    (VP*)))  run 01  -  A         *     (V*)  -

nw/a  0  0       #  SYM     (TOP*)    -  -  -  B         *   -

#end document
"""
        first, second = records = read_corpus(write("a.v4_gold_conll", text))
        assert (contents(records), second.columns["document"]) == ([["Otto", "Elk", "runs"], ["#"]], "nw/a")
        assert flat(records, "pos") == ["NNP", "NNP", "VBZ", "SYM"]
        assert flat(records, "ner") == ["B-PERSON", "I-PERSON", "O", "O"]
        assert first.labels["arg_1"] == ["B-ARG0", "I-ARG0", "B-V"]

    @pytest.mark.parametrize("comment", ["#\thttp://a.example/b\t[2009-10-17]", "# a note", "#note"])
    def test_comments_above_numbered_words(self, write, comment):
        text = f"{comment}\n" + tabbed("1 Otto B-PER O\n2 # O O\n3 lacht O O\n\n")
        records = read_corpus(write("a.tsv", text * 2), columns="_,word,outer,inner")
        assert (contents(records), flat(records, "outer")[:2]) == ([["Otto", "#", "lacht"]] * 2, ["B-PER", "O"])


class TestTablesWithoutAHeader:
    @pytest.mark.parametrize(
        ("name", "text", "texts"),
        [
            ("a.txt", "tr\tPAST\tElks ran .\nte\tPRES\tOtters swim far .\n", ["Elks ran .", "Otters swim far ."]),
            ("a.tsv", 'gj04\t1\t\t"Run," he said.\ngj04\t0\t*\tElks the ran.\n', ['"Run," he said.', "Elks the ran."]),
            ("a.csv", 'An elk is running.,4.5\n"No, it is not.",0.2\n', ["An elk is running.", "No, it is not."]),
        ],
        ids=["SentEval", "CoLA", "STS-B"],
    )
    def test_the_advice_works(self, write, name, text, texts):
        with pytest.raises(InputError) as refusal:
            read_corpus(path := write(name, text))
        assert contents(read_corpus(path, **advised(str(refusal.value)))) == texts

    def test_a_table_is_not_read_as_conll(self, write):
        path = write("a.txt", "tr\tPAST\tThe elks ran .\ntr\tPAST\tThe fox hid .\nte\tPRES\tOtters swim .\n")
        with pytest.raises(InputError, match="has a text on each line") as caught:
            read_corpus(path, input_format="conll")
        assert contents(read_corpus(path, **advised(str(caught.value))))[2] == "Otters swim ."

    def test_pairs_and_skipped_columns(self, write):
        path = write("a.txt", "run\tV\t1-1\tElks run .\tTaps run .\n")
        (record,) = read_corpus(path, columns="target,_,_,text,other", pair_column="other")
        assert (record.content, record.pair, record.columns) == ("Elks run .", "Taps run .", {"target": "run"})

    def test_too_few_names(self, write):
        with pytest.raises(InputError, match="line 1 has 3 cells, and --columns names 2"):
            read_corpus(write("a.tsv", "a\tb\tc\n"), columns="label,text")


class TestLookAlikes:
    WRAPPED = (
        "The elk crossed the wide river. It was very cold and\nnobody saw it go over. Later on the fox came down to\n"
    )

    @pytest.mark.parametrize("comments", ["", "# Made in 2020\n#\n" * 150])
    @pytest.mark.parametrize(
        ("text", "first"),
        [
            ("The/DT elk/NN ran/VBD\nHalf/NN is/VBZ 1/2/CD\n", ["The", "elk", "ran"]),
            ("The_DT elk_NN ran_VBD\n", ["The", "elk", "ran"]),
            ("The DET\nelk NOUN\n\nIt PRON\nran VERB\n", ["The", "elk"]),
            ("1\tThe elk ran\n0\tIt hid\n", "The elk ran"),
            (WRAPPED * 4, "The elk crossed the wide river."),
        ],
        ids=range(5),
    )
    def test_the_refusal_names_the_flag(self, write, comments, text, first):
        with pytest.raises(InputError, match="--input-format text") as refusal:
            read_corpus(write("a.txt", comments + text))
        assert contents(read_corpus(write("b.txt", text), **advised(str(refusal.value))))[0] == first

    def test_a_table_with_a_header_keeps_it(self, write):
        with pytest.raises(InputError) as refusal:
            read_corpus(path := write("a.txt", "id\tclaim\n1\tThe elk ran\n2\tIt hid\n"))
        assert contents(read_corpus(path, **advised(str(refusal.value)))) == ["The elk ran", "It hid"]
        with pytest.raises(InputError, match="line 1 looks like a header"):
            read_corpus(path, columns="number,text")

    @pytest.mark.parametrize(
        "text",
        ["Yes, it ran.\nNo, it hid.\n", "and/or he/she\nkm/h is a unit\n", "Good day\nGood night\n", "elk\nfox\n"],
    )
    def test_prose_gets_none(self, write, caplog, text):
        assert (contents(read_corpus(write("a.txt", text))), caplog.text) == (text.splitlines(), "")


class TestParallelLabels:
    def test_for_words_and_for_lines(self, write):
        labels = {"tag": write("tags", "DT NN\n\nVB . X\n"), "mood": write("moods", "glad\n\nsad\n")}
        records = read_corpus(write("a.txt", "The elk's\n\nRun ! now\n"), labels=labels)
        assert (contents(records), flat(records, "tag")[1:3]) == ([["The", "elk's"], ["Run", "!", "now"]], ["NN", "VB"])
        assert [record.columns for record in records] == [{"mood": "glad"}, {"mood": "sad"}]

    @pytest.mark.parametrize(
        ("tags", "message"),
        [
            ("A B\nC D E\n", "line 2 has 2 words, and 3 labels"),
            ("A B\n", "a.txt, line 2 has nothing beside it"),
            ("A B\n\nC D\n", "a.txt, line 2 has nothing beside it"),
            ("A B\nC D\nE F\n", "tags, line 3 has nothing beside it"),
        ],
    )
    def test_a_shift_is_refused(self, write, tags, message):
        with pytest.raises(InputError, match=message):
            read_corpus(write("a.txt", "a b\nc d\n"), labels=f"tag={write('tags', tags)}")


class TestProse:
    TEXT = "Dr. Müller 🦌 paid 3.50 for it. He\n  left. “Why?” she asked.\n\n\n雨が降った。Elks ran.\n"

    @pytest.mark.parametrize(
        ("records", "texts", "lines"),
        [
            (
                "sentence",
                ["Dr. Müller 🦌 paid 3.50 for it.", "He left.", "“Why?” she asked.", "雨が降った。", "Elks ran."],
                [1, 1, 2, 5, 5],
            ),
            (
                "paragraph",
                ["Dr. Müller 🦌 paid 3.50 for it. He left. “Why?” she asked.", "雨が降った。Elks ran."],
                [1, 5],
            ),
            ("file", [TEXT.replace("\n\n\n", "\n\n").strip()], [1]),
        ],
    )
    def test_records(self, write, records, texts, lines):
        found = read_corpus(write("a.txt", self.TEXT), records=records)
        assert (contents(found), [record.line for record in found]) == (texts, lines)

    def test_a_paragraph_that_is_split_in_pieces(self, write):
        records = read_corpus(write("a.txt", "ran. The élk\n" * 5000), records="sentence")
        assert contents(records) == ["ran.", *["The élk ran."] * 4999, "The élk"]
        assert records[-1].line == 5000


class TestWorkbooks:
    @pytest.fixture
    def book(self, tmp_path):
        def save(**sheets):
            book = openpyxl.Workbook()
            for title, rows in sheets.items():
                sheet = book.create_sheet(title)
                for row in rows:
                    sheet.append(row)
            book.save(tmp_path / "a.xlsx")
            return tmp_path / "a.xlsx"

        return save

    def test_titles_blanks_and_types(self, book):
        rows = [["My items"], [], ["ID", "Text", "day", "ok"], [1, "Two\nlines", datetime.date(2020, 1, 2), True]]
        first, second = read_corpus(book(items=[*rows, [], [2.5, 1984]]))
        assert (first.content, first.columns) == ("Two\nlines", {"ID": "1", "day": "2020-01-02", "ok": "TRUE"})
        assert (second.content, second.line, second.columns["ok"]) == ("1984", 6, None)

    def test_several_sheets(self, book):
        path = book(Train=[["text"], ["a"]], Test=[["text"], ["b"]])
        for sheet in (None, "dev"):
            with pytest.raises(InputError, match=r"Give --sheet one of: .*Train, Test"):
                read_corpus(path, sheet=sheet)
        assert contents(read_corpus(path, sheet="test")) == ["b"]


class TestSavedDatasets:
    @pytest.fixture
    def saved(self, tmp_path):
        import datasets

        tags = datasets.List(datasets.ClassLabel(names=["O", "B-X", "I-X"]))
        features = datasets.Features(tokens=datasets.List(datasets.Value("string")), ner_tags=tags)
        train = datasets.Dataset.from_dict({"tokens": [["the", "cat", "ran"]], "ner_tags": [[1, 2, 0]]}, features)
        test = datasets.Dataset.from_dict({"tokens": [["fish"]], "ner_tags": [[1]]}, features)
        datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "saved")
        return tmp_path / "saved"

    def test_splits_and_class_names(self, saved, bert, tmp_path):
        import layertap

        store = layertap.extract(saved, tmp_path / "store", model=bert, unit="span", spans="ner_tags")
        assert store.records["split"].to_pylist() == ["train", "test"]
        assert (store.rows["text"].to_pylist(), store.rows["label"].to_pylist()) == (["the cat", "fish"], ["X", "X"])

    def test_one_split_keeps_its_numbers(self, saved):
        (record,) = read_corpus(saved / "train")
        assert record.labels == {"ner_tags": [1, 2, 0], "ner_tags_name": ["B-X", "I-X", "O"]}

    def test_metadata_is_never_text(self, saved, write, tmp_path):
        with pytest.raises(InputError, match="Give its folder"):
            read_corpus(f"{saved}/*.json")
        for name in ("README.txt", "LICENSE.txt", "metadata.json", "dataset_infos.json"):
            write(name, '{"text": "no"}')
        assert len(read_corpus(tmp_path)) == 2


class TestWhatWasOnceMisread:
    @pytest.mark.parametrize(
        "row",
        [
            """"['The', ""mouse's""]","[1, 2]\"""",
            '''"[""The"", ""mouse's""]","[1,2]"''',
            """"['The' ""mouse's""]",[1 2]""",
            """"[np.str_('The'), np.str_(""mouse's"")]","[np.int64(1), np.int64(2)]\"""",
        ],
        ids=["Python", "JSON", "NumPy", "scalars"],
    )
    def test_lists_in_cells(self, write, row):
        (record,) = read_corpus(write("a.csv", f"tokens,tags\n{row}\n"))
        assert (record.content, record.labels) == (["The", "mouse's"], {"tags": [1, 2]})

    def test_a_list_that_numpy_shortened(self, write):
        with pytest.raises(InputError, match=r"line 2 .* not a whole list"):
            read_corpus(write("a.csv", "tokens,id\n['a' 'b' ... 'z'],1\n"))

    def test_brackets_in_prose(self, write):
        assert contents(read_corpus(write("a.csv", "text\n[1]\n[sic] it ran\n"))) == ["[1]", "[sic] it ran"]

    @pytest.mark.parametrize(("header", "pair"), [("text,label", "text"), ("answer,label", "answer")])
    def test_a_label_is_not_a_first_text(self, write, header, pair):
        with pytest.raises(InputError, match="--text-column"):
            read_corpus(write("a.csv", f"{header}\nElks ran,good\n"), pair_column=pair)

    @pytest.mark.parametrize("second", ["Words, they said, fail.", "text; more", "Sentence|1"])
    def test_one_column(self, write, second):
        assert contents(read_corpus(write("a.tsv", f"text\n{second}\nGood day\n"))) == [second, "Good day"]

    def test_one_column_with_a_quoted_line_break(self, write):
        assert contents(read_corpus(write("a.tsv", 'text\r\n"Two\nlines"\r\nOne\r\n'))) == ["Two\nlines", "One"]

    def test_quotes_that_may_or_may_not_join_rows(self, write, caplog):
        assert contents(read_corpus(write("a.tsv", 'text\tlabel\n"Run\ta\nnow"\tb\n'))) == ['"Run', 'now"']
        assert "line 2: its quote is read as text" in caplog.text

    def test_an_array_of_sentences_on_one_line(self, write):
        assert contents(read_corpus(write("a.jsonl", '["Elks ran.", "It hid."]'))) == ["Elks ran.", "It hid."]
        assert contents(read_corpus(write("b.jsonl", '["Elks", "ran"]'))) == [["Elks", "ran"]]

    @pytest.mark.parametrize(("wrong", "count"), [(0, 1), (0, 3), (2, 3), (150, 300), (250, 300)])
    def test_a_label_list_of_another_length(self, write, wrong, count):
        rows = [{"words": ["a", "b", "c"], "tags": ["O"] * (2 if n == wrong else 3)} for n in range(count)]
        with pytest.raises(InputError, match=f'line {wrong + 1} has 3 words and 2 values in "tags"'):
            read_corpus(write("a.jsonl", "\n".join(map(json.dumps, rows))))


@pytest.mark.parametrize("flags", [{"sheet": "a"}, {"records": "sentence"}, {"columns": "text"}, {"labels": "a=b"}])
def test_a_flag_that_would_do_nothing_is_refused(write, monkeypatch, flags):
    monkeypatch.chdir(write("b", "x").parent)
    with pytest.raises(InputError, match=f"Leave out --{next(iter(flags))}"):
        read_corpus(write("a.jsonl", '{"text": "a"}'), **flags)


class TestNearLayouts:
    BLANKS = " _" * 8

    @pytest.mark.parametrize(
        ("name", "text"),
        [
            (
                "a.conll",
                f"#begin document\nd 0 0 Elks{BLANKS} (0)\nd 0 1 ran{BLANKS} _\n\nd 0 0 So{BLANKS} _\n",
            ),
            ("a.gold_conll", "d 0 0 Elks NNS (0)\nd 0 1 ran VBD -\n\nd 0 0 So RB -\n"),
            ("a.conll", tabbed("word pos\nElks NNS\nran VBD\n\nword pos\nSo RB\n")),
            ("a.tsv", tabbed("text label\nElks B-X\nran O\n\nSo O\n")),
            ("a.tsv", tabbed("word pos ner\nElks n x\nran v o\n\nSo r o\n")),
            ("a.tsv", tabbed("Elks NNS\nran VBD\n\nSo RB\n")),
            ("a.csv", "tokens,n\n\"('Elks', 'ran')\",1\n\"('So',)\",2\n"),
        ],
    )
    def test_two_sentences(self, write, name, text):
        assert contents(read_corpus(write(name, text))) == [["Elks", "ran"], ["So"]]

    def test_only_the_first_line_is_a_header(self, write):
        assert contents(read_corpus(write("a.conll", "The DT x\ntokens NNS label\n"))) == [["The", "tokens"]]

    def test_tags_that_are_not_last(self, write, caplog):
        read_corpus(write("a.iob2", tabbed("1 Otto B-PER -\n2 ran O -\n3 . O -\n")))
        assert "column_3 has BIO tags" in caplog.text

    def test_pairs_of_word_and_tag_in_a_cell(self, write):
        with pytest.raises(InputError, match="line 2"):
            read_corpus(write("a.csv", "tokens,n\n\"[('Elks', 'N'), ('ran', 'V')]\",1\n"))

    @pytest.mark.parametrize(
        ("text", "names"),
        [
            ("1\tElks ran\n2\tSo\tnote\tmore\n", "label,text,_,_"),
            ("# Made in 2020\n# by hand\n1\tElks ran\n2\tSo\n", "label,text"),
            ("1\tElks ran\t\n2\tSo\t\n", "label,text"),
            ("1, Elks ran\n2, So\n", "label,text"),
        ],
    )
    def test_named_columns(self, write, text, names):
        assert [one.strip() for one in contents(read_corpus(write("a.txt", text), columns=names))] == ["Elks ran", "So"]

    @pytest.mark.parametrize("text", ["1 a long , dull film\n0 bad , sad\n", "1 a long film\n0 a sad one\n"])
    def test_columns_between_spaces(self, write, text):
        with pytest.raises(InputError, match="Put a tab"):
            read_corpus(write("a.txt", text), columns="label,text")

    def test_a_title_as_wide_as_the_header(self, write):
        assert contents(read_corpus(write("a.csv", "Stimuli,Study 1\n\nid,sentence\n1,Elks ran\n"))) == ["Elks ran"]

    def test_formulas_without_values(self, tmp_path, caplog):
        book = openpyxl.Workbook()
        for row in (["a", "text"], ["Elks", '=A2&" ran"']):
            book.active.append(row)
        book.save(tmp_path / "a.xlsx")
        read_corpus(tmp_path / "a.xlsx")
        assert '"text" has formulas with no values' in caplog.text

    def test_more_metadata(self, write, tmp_path):
        for name in ("a.txt", "README_en.txt", "LICENSE-CC.txt", "config.json"):
            write(name, '{"name": "mine"}' if name == "config.json" else name)
        assert contents(read_corpus(tmp_path)) == ["a.txt"]
        with pytest.raises(InputError, match=r"matches LICENSE-CC\.txt"):
            read_corpus(tmp_path / "*.txt")
