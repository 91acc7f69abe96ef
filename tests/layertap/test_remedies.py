"""An error that suggests a command is tested by running that command, and then the one that failed."""

import json
import shlex
from pathlib import Path

import pytest

from reference import random_treebank, save_tiny_bert

NEUROX, JSONL = "convert {} --to neurox -o a.hdf5", "convert {} --to bert-jsonl -o out.jsonl"
SPANS = json.dumps({"words": ["the", "cat", "ran"], "tag": ["B-X", "I-X", "O"]})


@pytest.fixture(scope="module")
def long_bert(tmp_path_factory):
    """As GPT-2 does, it takes more than 512 tokens."""
    return save_tiny_bert(tmp_path_factory.mktemp("long"), max_position_embeddings=1024, num_hidden_layers=2)


@pytest.mark.parametrize(
    ("made", "wanted", "changed"),
    [
        ("a.conllu --unit token --max-length 512 --format parquet", NEUROX, {"unit": "word"}),
        ("tagged.txt --input-format text --encoding cp1252 --unit token", NEUROX, {"unit": "word"}),
        ("a.conllu --unit token --pool max --no-vectors", NEUROX, {"unit": "word", "no_vectors": False}),
        (
            "a.conllu --unit sentence --pool cls",
            "probe {} --probe structural --layers 0",
            {"unit": "word", "pool": "mean"},
        ),
        ("a.conllu --unit token --words cat,fish,ran", "geometry {} --wordsim ratings.tsv", {"unit": "word"}),
        (
            "a.jsonl --unit span --spans tag --where label=X --pool endpoints",
            JSONL,
            {"unit": "token", "special": "keep", "spans": None, "pool": "mean", "where": []},
        ),
        (
            "'it is.csv' --text-column first --pair-column second --precision exact --dtype float16 --layers -1",
            JSONL,
            {"unit": "token", "special": "keep"},
        ),
        (
            "a.conllu --ablate order,head-zero:1.0 --seed 3 --where upos=NOUN --where upos=VERB --on-error skip",
            "stats {} --sites neurons",
            {"sites": ["layer", "neurons"]},
        ),
        ("a.conllu --layers 0", "stats {} --sites mlp_out", {"sites": ["layer", "mlp_out"], "layers": [0, 1, 2]}),
    ],
)
def test_the_suggested_store_works_and_differs_only_as_it_must(
    cli, long_bert, write, monkeypatch, tmp_path, made, wanted, changed
):
    def recorded(store):
        manifest = json.loads(Path(store, "manifest.json").read_text())
        whole = {name: manifest[name] for name in ("model", "inputs", "file_format")}
        return whole | manifest["options"] | manifest["reading"]

    monkeypatch.chdir(tmp_path)
    write("a.conllu", random_treebank(20))
    write("tagged.txt", "café O\nthe B-X\ncat I-X\n".encode("cp1252"))
    write("a.jsonl", SPANS)
    write("it is.csv", "first,second\nthe cat,ran\n")
    write("ratings.tsv", "cat\tfish\t1\ncat\tran\t2\nfish\tran\t3\n")
    assert cli("extract", *shlex.split(made), "-o", "old.store", "--model", long_bert, "--backend", "onnx").code == 0
    refused = cli(*wanted.format("old.store").split())
    assert refused.code == 2
    assert cli(*shlex.split(refused.err.partition(" with: layertap ")[2])).code == 0
    assert recorded("new.store") == recorded("old.store") | changed
    assert cli(*wanted.format("new.store").split()).code == 0
