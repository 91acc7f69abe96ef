"""However a corpus is cut into raw blocks, and whoever reads them, the plan is that of reading it record by record."""

import gzip
import json
import queue
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import layertap
from layertap_engine.corpus import block, fast_path, inputs as corpus_inputs, raw_blocks
from layertap_engine.corpus.corpus import Tally, read_records
from layertap_engine.corpus.inputs import FileInput
from layertap_engine.corpus.readers.columns import Columns
from layertap_engine.corpus.readers.source import Source
from layertap_engine.corpus.spacing import multiwords_of
from layertap_engine.pipeline import scan
from reference import TREEBANK, assert_same_store, random_lines, random_treebank, snapshot

EDITS = [
    "\t",
    "\n",
    "\n\n",
    "\r",
    "\r\n",
    " ",
    "_",
    "#",
    "=",
    "0",
    "9",
    "-",
    "\u00a0",
    "\ufeff",
    "\0",
    "\u00e9",
    "\x1c",
    "",
]


def both_ways(text, kind):
    """Check that the fast path agrees with the general reader. Returns None if it declines the text."""
    piece = FileInput(
        Source(text.encode(errors="surrogateescape"), "a", first_line=7, is_cut=True), kind, Columns(), "line", {}
    )
    with mock.patch.object(block, "BLOCK_CHARACTERS", 60), mock.patch.object(fast_path, "BLOCK_CHARACTERS", 60):
        if not (fast := fast_path.parse_in_kernels(piece, "punctuation")):
            return None
        blocks = list(block.blocks_of(read_records([piece], tally := Tally(), None), "punctuation"))
        assert (fast.block_starts[: len(blocks)], fast.blank_lines) == (
            [one["record"][0].as_py() for one in blocks],
            tally.blank_lines,
        )
    ours, theirs = block.BlockSchema(), block.BlockSchema()
    for schema, own in ((ours, [fast.records]), (theirs, blocks)):
        for one in own:
            schema.add(one)
    assert [record for one in blocks for record in theirs.conform(one).to_pylist()] == fast.records.to_pylist()
    assert not blocks or ours.conform(fast.records).schema == theirs.conform(blocks[0]).schema
    records = list(read_records([piece], Tally(), None))
    assert list(fast.multiwords) == list(multiwords_of(records, fast.records))
    return fast


@settings(max_examples=600)
@given(st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 2), st.sampled_from([*EDITS, "\udcff"])), max_size=3))
def test_the_treebank_kernel_agrees_or_declines(edits):
    text = TREEBANK + "\n" + random_treebank(3)
    for place, length, new in edits:
        text = text[: place % len(text)] + new + text[place % len(text) + length :]
    assert both_ways(text, "conllu") or edits


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*EDITS, "the cat", "\u4e2d\u0301"]) | st.characters(codec="utf-8"), min_size=1)
    .map("".join)
    .filter(len)
)
def test_plain_text_agrees_or_declines(text):
    assert both_ways(text, "text") or "\0" in text or "\ufeff" in text


def test_every_space_makes_a_blank_line():
    spaces = [chr(point) for point in range(1, 0x3100) if chr(point) not in "\r\n"]
    assert both_ways("\n".join(spaces), "text").blank_lines == sum(map(str.isspace, spaces))


@pytest.fixture
def plan(bert, write, tmp_path, monkeypatch):
    """Extract several files, with some faults in them if they are `bad`. With no `threads` it is one raw block."""
    monkeypatch.chdir(tmp_path)

    def plan(output, threads, bad=False, inputs=("a.txt", "b.conllu.gz", "c.jsonl", "d", "e.conllu"), **options):
        lines, trees = random_lines(600), random_treebank(120).split("\n\n")
        kinds = 10 if "words" in options else 70  # past 64, a filter has a say in which come first
        trees[40:110] = [f"# key{number % kinds} = x\n{tree}" for number, tree in enumerate(trees[40:110])]
        if bad:
            lines[400], trees[70] = "a \0", trees[70].replace("\tPUNCT", "")
        write("a.txt", "\ufeff" + "\r\n\r\n".join(lines[:300]) + "\r" + "\n".join(lines[300:]))
        write("b.conllu.gz", gzip.compress("\n\n".join(trees).encode(), mtime=0))
        write("c.jsonl", "\n".join(json.dumps({"text": line, "n": 1}) for line in random_lines(200, seed=1)))
        write("e.conllu", random_treebank(30) + "# global.columns = ID FORM X\n1\tcat\ty\n\n" + "1\tfish\tz\n\n" * 400)
        Path("d").mkdir(exist_ok=True)
        for number in range(12):
            write(f"d/{number}.txt", "\n".join(random_lines(number, seed=number)))
        with monkeypatch.context() as patch:
            patch.setattr(raw_blocks, "RAW_BLOCK_BYTES", {"text": 3000, "conllu": 5000})
            patch.setattr(raw_blocks, "SMALL_BYTES", 500)
            patch.setattr(scan, "MIN_BYTES_FOR_PROCESSES", 0)
            if not threads:
                patch.setattr(scan, "raw_blocks_of", lambda inputs, stack: [list(inputs)])
            elif threads > 1 and sys.platform == "linux":  # the other processes must have done it
                read_by_record = scan.RawBlockReader.read_by_record
                patch.setattr(
                    scan.RawBlockReader,
                    "read_by_record",
                    lambda self, own: read_by_record(self, own) if own[0].name == "e.conllu" else 1 / 0,
                )
            return layertap.extract(
                list(map(Path, inputs)), output, model=bert, threads=threads or 1, part_rows=900, **options
            )

    return plan


@pytest.mark.parametrize("options", [{}, {"unit": "token"}, {"words": "cat,zebra", "where": "upos"}], ids=str)
def test_parts_numbers_and_skips_are_those_of_a_serial_plan(plan, caplog, options):
    stores, warnings = {}, {}
    for threads in (None, 1, 3):
        caplog.clear()
        stores[threads] = plan(str(threads), threads, bad=True, on_error="skip", **options)
        warnings[threads] = {record.getMessage() for record in caplog.records if record.levelname == "WARNING"}
    assert snapshot(Path("1")) == snapshot(Path("3"))
    assert warnings[None] == warnings[1] == warnings[3]
    assert_same_store(stores[3], stores[None], exact=False)
    ours, theirs = (json.loads(Path(name, "manifest.json").read_text()) for name in ("3", "None"))
    assert [ours[key] == theirs[key] for key in ("rows_hash", "blank_lines", "next_record")] == [True] * 3
    np.testing.assert_array_equal(*([part["rows"] for part in one["parts"]] for one in (ours, theirs)))
    assert len(stores[3].skipped) == 2


@pytest.mark.parametrize("inputs", [("c.jsonl", "a.txt", "b.conllu.gz"), ("b.conllu.gz", "a.txt")])
def test_the_first_error_is_the_same(plan, inputs):
    errors = set()
    for threads in (None, 1, 3):
        with pytest.raises(layertap.InputError, match=r", line \d+ ") as caught:
            plan("store", threads, bad=True, inputs=inputs)
        errors.add(str(caught.value))
    assert len(errors) == 1


def test_the_first_kinds_of_comment_keep_every_value_in_later_raw_blocks(bert, write, tmp_path, monkeypatch):
    monkeypatch.setattr(raw_blocks, "RAW_BLOCK_BYTES", {"conllu": 3500})
    file = write("a.conllu", "".join(f"# k{n % 100} = x\n1\tcat" + "\t_" * 8 + "\n\n" for n in range(1000)))
    rows = layertap.extract(file, tmp_path / "store", model=bert, layers=0).records
    kept = {name: len(rows) - rows[name].null_count for name in rows.column_names if name[1:].isdigit()}
    assert kept == {f"k{n}": 10 for n in range(64)}


def test_an_error_does_not_wait_for_the_hashes(bert, write, tmp_path, monkeypatch):
    hashers, done = queue.SimpleQueue(), threading.Event()
    monkeypatch.setattr(
        corpus_inputs, "_sha256", lambda source: hashers.put(threading.current_thread()) or done.wait(60)
    )
    with pytest.raises(layertap.InputError, match="line 2"):
        layertap.extract(write("a.txt", b"good\nbad \xff\n"), tmp_path / "store", model=bert, threads=2)
    hasher = hashers.get(timeout=60)
    assert (hasher.is_alive(), hasher.daemon) == (True, True)
    done.set()


def test_a_child_process_ignores_modules_in_the_working_folder(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/random.py").write_text("raise SystemExit('the user's own file')")
    (tmp_path / "script.py").write_text(
        "from layertap_engine.pipeline.processes import ProcessPool\n"
        "pool = ProcessPool('a b', 1)\nprint(*pool.call(str.split, ' '))\npool.close()"
    )
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], cwd=tmp_path / "work").strip() == b"a b"
