"""Input that is damaged, odd or too large is read or refused, and never gives a traceback."""

import datetime
import gzip
import io
import subprocess
import sys
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fuzz import fuzz
from layertap_engine.corpus.readers.source import Source
from layertap_engine.corpus.record import MAX_RECORD_BYTES, Blank
from layertap_engine.system.errors import InputError
from reference import read_corpus


@pytest.mark.parametrize("seed", range(2))
def test_damaged_files(tmp_path, seed):
    assert 400 < fuzz(tmp_path, 1500, seed) < 1400


def test_blank_lines_are_passed_over_in_runs(write):
    path = write("a.csv.gz", gzip.compress(b"text,label\n" + b"\n" * 10**6 + b"Elks,a\n"))
    blanks = [line.lines for _, line in Source.named(path).lines() if isinstance(line, Blank)]
    assert (sum(blanks), len(blanks) < 20) == (10**6, True)
    assert [(record.content, record.line) for record in read_corpus(path)] == [("Elks", 10**6 + 2)]


def test_an_endless_pipe_is_refused(monkeypatch):
    class Endless(io.RawIOBase):
        given = 0

        def read(self, count):
            self.given += count
            assert self.given < 5 * MAX_RECORD_BYTES
            return b"a" * count

    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=Endless()))
    with pytest.raises(InputError, match="<stdin>, line 1 is part of a record of over 10 MB"):
        read_corpus("-")


@pytest.mark.parametrize("column", ["text", "note"])
@pytest.mark.parametrize(("megabytes", "others"), [(11, 0), (11, 99), (120, 99)])
def test_one_huge_parquet_value(tmp_path, column, megabytes, others):
    columns = {"text": ["a"] * (others + 1), "note": ["b"] * (others + 1)}
    columns[column][0] = "a" * megabytes * 10**6
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", compression="zstd")
    with pytest.raises(InputError, match=r"row 1 .* over 10 MB"):
        read_corpus(tmp_path / "a.parquet")


def test_each_byte_of_a_parquet_footer(tmp_path):
    """Some of Arrow's getters abort the process where its readers raise."""
    pq.write_table(pa.table({"words": [["elks", "ran"]]}), path := tmp_path / "a.parquet", store_schema=False)
    data, outcomes = path.read_bytes(), set()
    for place in range(len(data) - 8 - pq.read_metadata(path).serialized_size, len(data) - 8):
        path.write_bytes(data[:place] + bytes([data[place] ^ 2]) + data[place + 1 :])
        try:
            outcomes.add(len(read_corpus(path)))
        except InputError:
            outcomes.add("refused")
    assert outcomes == {1, "refused"}


def test_nanoseconds_without_pandas(tmp_path):
    moment = pa.timestamp("ns")
    table = {"text": ["a"], "at": pa.array([1_000_001_999], moment), "all": pa.array([[1]], pa.list_(moment))}
    pq.write_table(pa.table(table | {"took": pa.array([1], pa.duration("ns"))}), tmp_path / "a.parquet")
    program = """import sys
class NoPandas:
    def find_spec(name, *_):
        if name == "pandas": raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoPandas)
from layertap_engine.config.flags import InputFlags
from layertap_engine.corpus.corpus import open_corpus
with open_corpus(sys.argv[1], InputFlags()) as corpus: print(next(corpus.records()).columns["at"])"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "a.parquet"], text=True)
    assert printed.strip() == str(datetime.datetime(1970, 1, 1, 0, 0, 1, 1))


@pytest.mark.parametrize("encoding", ["undefined", "hex", "rot13", "idna", "unicode_escape"])
def test_codecs_that_are_not_for_text(write, encoding):
    with pytest.raises(InputError, match="--encoding"):
        read_corpus(write("a.txt", b"\xff\\u"), encoding=encoding)
