import errno
import importlib
import json
import re
import shutil
import time

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pytest
import safetensors.numpy
import xxhash

import layertap
from layertap_engine.corpus import block
from layertap_engine.pipeline import compute
from layertap_engine.storage.storage import LocalStorage, storage_at
from layertap_engine.store import writing
from layertap_engine.store.writing import claim
from reference import TREEBANK, all_layers, random_lines, save_tiny_bert, snapshot, word_vectors, words_of, worst_error


@pytest.fixture
def corpus(write):
    return write("corpus.txt", "\n".join(random_lines(200, longest=30)))


@pytest.fixture
def extract(bert, corpus, tmp_path):
    def extract(output="store", inputs=corpus, **options):
        return layertap.extract(inputs, tmp_path / output, **{"model": bert, "quiet": True} | options)

    return extract


@pytest.mark.parametrize(("format", "precision", "limit"), [("arrow", "exact", 1e-5), ("parquet", "fast", 2e-3)])
def test_many_blocks_chunks_and_parts_stay_in_order(bert, extract, corpus, monkeypatch, format, precision, limit):
    monkeypatch.setattr(block, "BLOCK_CHARACTERS", 900)
    monkeypatch.setattr("layertap_engine.pipeline.extractor.CHUNK_BYTES", 30_000)
    lines = random_lines(300)
    corpus.write_text("\n".join(lines))
    store = extract(format=format, precision=precision, part_rows=400, threads=3)
    assert words_of(store) == [line.split() for line in lines]
    assert worst_error(all_layers(store), word_vectors(bert, words_of(store))) < limit
    sizes = [part["rows"] for part in json.loads((store.path / "manifest.json").read_text())["parts"]]
    assert len(sizes) == 5
    assert max(sizes) - min(sizes) <= 24

    plain = pyarrow.dataset.dataset(store.path / "rows", format=format).to_table()
    assert plain.schema.field("layer_3").type.value_type == (pa.float32() if precision == "exact" else pa.float16())
    np.testing.assert_array_equal(np.stack(plain["layer_3"].to_numpy()), store.vectors(3))


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_labels_become_columns_and_mixed_inputs_share_a_schema(extract, write, format):
    inputs = [write("a.txt", "\nyes cat\n"), write("b.conllu", TREEBANK)]
    store = extract(inputs=inputs, format=format, part_rows=1)
    assert store.rows["upos"].to_pylist()[:4] == [None, None, "NOUN", "AUX"]
    assert store.rows["head"].to_pylist()[-4:] == [3, 3, 4, 0]
    assert store.rows.schema.field("deps").type == pa.string()
    assert store.records.select(["record", "text", "source", "line", "sent_id"]).to_pydict() == {
        "record": [0, 1, 2],
        "text": ["yes cat", "Otters do n't eat .", "The \u00ad mouse ran"],
        "source": [str(inputs[0]), str(inputs[1]), str(inputs[1])],
        "line": [2, 4, 12],
        "sent_id": [None, "one", "two"],
    }
    tokens = extract("tokens", inputs[1], unit="token", format=format)
    assert tokens.rows["upos"].to_pylist()[:3] == ["NOUN", "NOUN", "AUX"]
    sentences = extract("sentences", inputs[1], unit="sentence", format=format)
    assert sentences.rows["input_text"].to_pylist() == ["Otters don't eat.", None]


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_a_store_with_no_rows(extract, write, format):
    store = extract(inputs=write("a.txt", "\u200b\n"), unit="token", format=format)
    assert (len(store.rows), len(store.records), store.vectors(1).shape) == (0, 1, (0, 32))


def test_the_thread_count_changes_no_byte(extract):
    assert snapshot(extract("one", threads=1, part_rows=900).path) == snapshot(
        extract("many", threads=5, part_rows=900).path
    )


def test_statistics_come_from_float32_and_need_no_vectors(extract):
    exact = extract("exact", precision="exact", part_rows=500)
    bare = extract("bare", precision="exact", dtype="float16", no_vectors=True)
    vectors = exact.vectors(2).astype(np.float64)
    np.testing.assert_allclose(exact.stats[2].std, vectors.std(axis=0), rtol=1e-12)
    np.testing.assert_allclose(bare.stats[2].mean, vectors.mean(axis=0), atol=1e-6)
    assert bare.rows == exact.rows
    assert layertap.info(bare).bytes < layertap.info(exact).bytes / 5
    with pytest.raises(layertap.InputError, match="--no-vectors"):
        bare.vectors(2)


def test_the_rows_hash_follows_the_rows_alone(extract, monkeypatch, tmp_path):
    def rows_hash(**options):
        return json.loads((extract(overwrite=True, **options).path / "manifest.json").read_text())["rows_hash"]

    plain = rows_hash()
    monkeypatch.setattr(block, "BLOCK_CHARACTERS", 500)
    assert rows_hash(model=save_tiny_bert(tmp_path / "other", seed=1), pool="max", part_rows=99) == plain
    assert len({plain, rows_hash(unit="token"), rows_hash(special="keep")}) == 3


def test_markers_hold_counts_and_checksums(extract):
    store = extract()
    marker = json.loads((store.path / "done/part-00000000.json").read_text())
    assert marker["counts"]["rows"] == len(store)
    for folder, file in marker["files"].items():
        assert xxhash.xxh3_128_hexdigest(next(store.path.glob(f"{folder}/part-*")).read_bytes()) == file["xxh3_128"]


def test_a_full_disk_loses_only_the_part_in_hand(extract, monkeypatch, tmp_path):
    whole = extract("whole", part_rows=700)
    real = LocalStorage.put

    def fill_the_disk(storage, name, draft):
        if name == "stats/part-00000002.arrow":  # between a part's rows and its marker
            raise OSError(errno.ENOSPC, "No space left on device")
        real(storage, name, draft)

    with monkeypatch.context() as patch:
        patch.setattr(LocalStorage, "put", fill_the_disk)
        with pytest.raises(layertap.LayertapError, match="No space left"):
            extract(part_rows=700)
    assert layertap.info(tmp_path / "store").missing_parts == (2, 3, 4)
    with pytest.raises(layertap.InputError, match="unfinished: 3 of its 5 parts"):
        layertap.open(tmp_path / "store")

    committed = []
    monkeypatch.setattr(
        compute, "commit_part", lambda *given: (committed.append(given[1]), writing.commit_part(*given))
    )
    assert snapshot(extract(threads=1).path) == snapshot(whole.path)
    extract()
    assert committed == [2, 3, 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": "1-2"}, r"--layers 0-3 \(now 1-2\)"),
        ({"pool": "max"}, r"--pool mean \(now max\)"),
        ({"format": "parquet"}, "--format arrow"),
        ({"encoding": "latin-1"}, "--encoding"),
    ],
)
def test_other_options_are_refused_by_name(extract, change, message):
    path = extract().path
    before = snapshot(path)
    with pytest.raises(layertap.InputError, match=message):
        extract(**change)
    assert snapshot(path) == before


def test_another_model_or_corpus_is_refused(extract, corpus, tmp_path):
    extract()
    with pytest.raises(layertap.InputError, match="--model"):
        extract(model=save_tiny_bert(tmp_path / "other", seed=1))
    corpus.write_text("changed")
    with pytest.raises(layertap.InputError, match=r"other contents in .*corpus.txt"):
        extract()


def test_overwrite_replaces_the_store_alone_and_only_for_good_input(extract, write):
    path = extract(part_rows=500).path
    mine = [path / name for name in ("notes.txt", "stats/results.csv", "records/corpus.txt", "tmp/mine.tmp")]
    for file in mine:
        file.write_text("mine")
    before = snapshot(path)
    with pytest.raises(layertap.InputError, match="line 2"):
        extract(inputs=write("bad.txt", b"fine\n\xff\n"), overwrite=True)
    assert snapshot(path) == before
    assert len(extract(inputs=write("good.txt", "yes"), overwrite=True)) == 1
    assert len(list((path / "rows").iterdir())) == 1
    assert {file.read_text() for file in mine} == {"mine"}


def test_overwrite_keeps_the_old_store_if_the_model_cannot_run(bert, extract, tmp_path):
    path = extract().path
    before = snapshot(path)
    file = shutil.copytree(bert, tmp_path / "model") / "model.safetensors"
    weights = safetensors.numpy.load_file(file)
    safetensors.numpy.save_file({name: value.astype(np.int8) for name, value in weights.items()}, file)
    with pytest.raises(layertap.InputError, match="quantised"):
        extract(model=file.parent, overwrite=True)
    assert snapshot(path) == before


def test_deleted_folders_are_rebuilt(extract):
    path = extract(part_rows=700).path
    before = snapshot(path)
    for folder in ("rows", "records"):
        shutil.rmtree(path / folder)
    assert snapshot(extract().path) == before


def test_a_second_writer_is_refused(extract, tmp_path):
    with claim(storage_at(tmp_path / "store")), pytest.raises(layertap.InputError, match="Another process"):
        extract()


@pytest.mark.parametrize(("value", "message"), [(1e5, "layer_2 reaches .*--dtype float32"), (np.nan, "NaN .* layer_2")])
def test_values_that_cannot_be_stored_are_an_error(extract, tmp_path, value, message):
    def spoil(model):
        model.encoder.layer[1].output.LayerNorm.bias[5] = value

    with pytest.raises(layertap.InputError, match=message):
        extract(model=save_tiny_bert(tmp_path / "model", edit=spoil))
    assert not list((tmp_path / "store/rows").iterdir())


@pytest.mark.parametrize(
    ("stage", "step"),
    [
        ("planning", "scan.count_rows"),
        ("tokenizing", "batching.lay_out_rows"),
        ("the model", "chunk._BatchResult"),
        ("writing", "compute.commit_part"),
    ],
)
def test_the_summary_names_the_stage_that_was_waited_for(cli, bert, write, tmp_path, monkeypatch, stage, step):
    """That step moves the clock on by an hour, once someone waits for it."""
    module, name = step.split(".")
    module, clock, hours = importlib.import_module(f"layertap_engine.pipeline.{module}"), time.perf_counter, []
    real = getattr(module, name)

    def slow(*arguments):
        if stage == "writing":
            arguments = *arguments[:2], (chunk for chunk in arguments[2] if not hours.append(1)), *arguments[3:]
        else:
            time.sleep(0.2)
            hours.append(1)
        return real(*arguments)

    layertap.extract(["the cat"], tmp_path / "warm", model=bert, layers=1)
    monkeypatch.setattr(module, name, slow)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * len(hours))
    result = cli("extract", write("a.txt", "the cat"), "-o", tmp_path / "s", "--model", bert, "--layers", 1)
    assert f"Slowest stage: {stage} (100% of the time)" in result.err
    assert bool(re.search(r"after 360\d\.\d s of planning", result.err)) == (stage == "planning")
