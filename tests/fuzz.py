"""Feed the readers damaged files. Each must be read or refused, with no other error and no hang.

python tests/fuzz.py ROUNDS [SEED]
"""

import datetime
import faulthandler
import gzip
import io
import json
import logging
import random
import sys
import tempfile
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet

from layertap_engine.config.flags import InputFlags
from layertap_engine.corpus.block import BlockSchema, block_of, groups_of
from layertap_engine.corpus.corpus import open_corpus
from layertap_engine.corpus.spacing import as_written, multiwords_of
from layertap_engine.system.errors import InputError

INSERTIONS = [
    *(bytes([mark]) for mark in b"\"'\t\n\r,;|#[]{}\\/_ 01-.:\0\xff"),
    b"\n\n",
    b'""',
    b"text",
    b"words",
    b"null",
]
INSERTIONS += [b"\xef\xbb\xbf", b"\xc2\xb2", b"\xe2\x80\xa8", b"\\ud800", b"9" * 30, b"1e999", b"# global.columns = "]
FLAGS = [{}] * 8 + [{"input_format": name} for name in InputFlags.declared["input_format"].choices]
FLAGS += [{"records": name} for name in ("sentence", "paragraph", "file")]
FLAGS += [{"columns": names} for names in ("text", "label,text", "_,word,tag", "a,b,text", "id,form")]
FLAGS += [{"text_column": "2"}, {"text_column": "text", "pair_column": "label"}, {"encoding": "utf-16"}]
FLAGS += [{"group_by": names} for names in ("item", "label", "none")]
OURS = Path(sys.modules["layertap_engine"].__file__).parent


def samples():
    rows = [{"words": ["Élks", "ran"], "tag": ["B-X", "O"], "text": "Élks ran", "label": "a", "n": 1.5}] * 2
    table = pa.Table.from_pylist([row | {"day": datetime.datetime(2020, 1, 2)} for row in rows])
    book = openpyxl.Workbook()
    for row in (["text", "label"], ["Elks ran", 1], ["It hid", datetime.date(2020, 1, 2)]):
        book.active.append(row)
    book.save(workbook := io.BytesIO())
    pa.parquet.write_table(table, parquet := io.BytesIO(), compression="none")
    pa.feather.write_feather(table, arrow := io.BytesIO(), compression="uncompressed")
    cases = sorted(file for file in Path(__file__).with_name("cases").rglob("*.*") if file.stat().st_size < 5000)
    return {file.name: file.read_bytes() for file in cases if file.name != "expected.json"} | {
        "a.xlsx": workbook.getvalue(),
        "a.parquet": parquet.getvalue(),
        "a.arrow": arrow.getvalue(),
        "a.json": json.dumps(rows, indent=1).encode(),
        "a.faa": b";a remark\n>P1 A protein\nMKTAYIAKQR QISF\nvk-s*\n\n>P2\nMKT\n",
        "sharegpt.json": b'[{"conversations": [{"from": "human", "value": [{"type": "text", "text": "Hi"}], "n": 1}]}]',
        "lists.csv": b"""tokens,tags\n"['a', 'b']",[1 2]\n"[""c""]",[3]\n""",
        "a.conll09": b"1 a a a N N _ _ 0 0 R R Y a.01 A0\n".replace(b" ", b"\t"),
    }


def damage(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        start, other = rng.randint(0, len(data)), rng.randint(0, len(data))
        new = rng.choice([b"", rng.choice(INSERTIONS), rng.choice(INSERTIONS), data[other:][:40], rng.randbytes(1)])
        data[start : start + rng.choice([0, 1, len(new), len(new), 20])] = new
    return bytes(data)


def damage_inside(archive, rng):
    """Damage to a zip archive's own bytes would only ever fail its checksum."""
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(result := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, damage(old.read(name), rng) if "sheet1" in name else old.read(name))
    return result.getvalue()


def is_read(path, flags):
    """Bad records are skipped, so that what follows them is tried too."""
    try:
        with open_corpus(path, InputFlags(**flags)) as corpus:
            schema = BlockSchema()
            for group in groups_of(corpus.records(lambda skipped: None)):
                block = block_of(group, "punctuation")
                block = as_written(block, multiwords_of(group, block))
                schema.add(block)
                schema.conform(block).validate(full=True)
    except InputError as error:
        if "Cannot read" in str(error) and is_our_bug(error.__cause__):
            raise
        return False
    return True


def is_our_bug(cause):
    """A library's complaint is rightly passed on as "Cannot read". An error in a line of ours must not hide there."""
    trace = cause.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    return Path(trace.tb_frame.f_code.co_filename).is_relative_to(OURS) and not isinstance(cause, OSError | EOFError)


def fuzz(folder, rounds, seed):
    """Returns how many of the files could be read. After a failure, the file is still in `folder`."""
    rng, files, read = random.Random(seed), list(samples().items()), 0
    for _ in range(rounds):
        (name, data), flags = rng.choice(files), rng.choice(FLAGS)
        data = damage_inside(data, rng) if name.endswith(".xlsx") else damage(data, rng)
        name = name if rng.random() < 0.8 else rng.choice(files)[0]
        (path := folder / name).write_bytes(gzip.compress(data) if rng.random() < 0.05 else data)
        try:
            read += is_read(path, flags)
        except Exception as error:
            error.add_note(f"Reading {path} with {flags}")
            raise
    return read


if __name__ == "__main__":
    logging.disable()
    rounds, seed, folder = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0, Path(tempfile.mkdtemp())
    for first in range(0, rounds, 1000):
        faulthandler.dump_traceback_later(60, exit=True)
        print(f"{first + 1000:,} files, {fuzz(folder, 1000, f'{seed}/{first}')} of the last 1,000 read", flush=True)
