"""Stores, inputs and results in object storage, against a real server."""

import logging
import pickle
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import s3fs
import torch

import layertap
import object_storage
from layertap_engine.pipeline import cluster, compute, run
from layertap_engine.storage.storage import storage_at
from layertap_engine.store import state, writing
from reference import assert_same_store, random_lines, random_treebank, save_tiny_bert, snapshot

KILLER = """
import multiprocessing, os, random, sys, tempfile, time
import layertap.running.extract, onnxruntime, pyarrow, s3fs

corpus, model, url, scratch = sys.argv[1:]
pyarrow.array([])

def shard(number, output):
    tempfile.tempdir = tempfile.mkdtemp(dir=scratch)  # as on a new machine
    layertap.extract(corpus, output, model=model, part_rows=300, shard=(number, 3), threads=1, quiet=True)

def start(*arguments):
    (child := multiprocessing.get_context("fork").Process(target=shard, args=arguments)).start()
    return child

start(0, f"{scratch}/warm-up").join()
began = time.monotonic()
for child in [start(number, f"{url}/undisturbed") for number in range(3)]:
    child.join()
whole, rng, kills, store = time.monotonic() - began, random.Random(0), 0, 0
while kills < 50:
    running = {number: start(number, f"{url}/killed-{store}") for number in range(3)}
    while running:
        time.sleep(rng.uniform(0, whole / 3))
        for number in [number for number, child in running.items() if not child.is_alive()]:
            assert running.pop(number).exitcode == 0
        if running and kills < 50:
            running[number := rng.choice(list(running))].kill()
            running[number].join()
            kills += running[number].exitcode == -9
            running[number] = start(number, f"{url}/killed-{store}")
    store += 1
"""


@pytest.fixture(autouse=True)
def _here(monkeypatch, tmp_path, write):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("ab"):
        write(f"{name}.conllu", random_treebank(60, seed))


@pytest.fixture
def relay(bucket, s3_port, monkeypatch):
    with object_storage.relay(s3_port) as front:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{front.server_port}")
        yield front


@pytest.fixture
def url(bucket):
    return f"{bucket.url}/deep/s"


@pytest.fixture
def extract(bert, url):
    def extract(inputs="a.conllu", output=url, **options):
        return layertap.extract(inputs, output, **{"model": bert, "part_rows": 100, "quiet": True} | options)

    return extract


def files(bucket, url):
    return {key.removeprefix(url[5:] + "/"): bucket.client.cat(key) for key in bucket.client.find(url)}


def local_files(path):
    return {name: content for name, content in snapshot(Path(path)).items() if content and name[:3] != "tmp"}


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_it_is_the_local_store(extract, bucket, url, format):
    for output in (url, "local"):
        extract(output=output, format=format)
        layertap.extract("b.conllu", output, append=True)
        layertap.label(output, {"text": ["cat"], "animal": [1]}, on="text")
    remote, local = pickle.loads(pickle.dumps(layertap.open(url + "/"))), layertap.open("local")
    assert (files(bucket, url), remote.path, Path("s3:").exists()) == (local_files("local"), url, False)
    assert_same_store(remote, local)
    assert vars(layertap.info(url, verify=True)) | {"path": ""} == vars(layertap.info("local", verify=True)) | {
        "path": ""
    }
    ours, theirs = (
        next(one.select(animal=None).batches(2, 99, shuffle=True, transform="zscore")) for one in (remote, local)
    )
    np.testing.assert_array_equal(ours.vectors[2], theirs.vectors[2])
    np.testing.assert_array_equal(remote.features(1, "deprel").X, local.features(1, "deprel").X)


def test_forked_workers_read_it(extract):
    store = extract()
    loader = torch.utils.data.DataLoader(
        store.dataset(1, 50), batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    rows, vectors = map(torch.cat, zip(*((one["row_numbers"], one["layer_1"]) for one in loader), strict=True))
    np.testing.assert_array_equal(vectors[rows.argsort()], store.vectors(1))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_fifty_kills_among_three_shards_change_no_byte(extract, bert, bucket, write, tmp_path):
    corpus = write("corpus.txt", "\n".join(random_lines(1500)))
    result = subprocess.run(
        [sys.executable, "-c", KILLER, corpus, bert, bucket.url, tmp_path], capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stderr[-3000:]
    expected = local_files(extract(corpus, "whole", part_rows=300).path)
    stores = bucket.client.ls(bucket.url)
    assert len(stores) > 1
    for store in stores:
        assert {name: one for name, one in files(bucket, f"s3://{store}").items() if name[:3] != "tmp"} == expected


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_one_layer_costs_about_its_own_bytes(extract, relay, url, tmp_path, format):
    wide = save_tiny_bert(tmp_path / "wide", hidden_size=256)
    extract(random_lines(1200), model=wide, part_rows=4000, format=format, backend="onnx")
    for options in ({}, {"shuffle": True}):
        relay.requests.clear()
        rows = sum(len(batch.row_numbers) for batch in layertap.open(url).batches(2, **options))
        assert 1 <= sum(request.bytes for request in relay.requests) / (rows * 256 * 2) < 1.1


def test_long_listings_are_paged(extract, bucket, url, monkeypatch):
    monkeypatch.setattr(state, "_FEW_PARTS", 0)
    extract()
    bucket.client.pipe({f"{url}/done/a-users-file-{number}": b"" for number in range(1001)})
    assert layertap.info(url).complete
    bucket.client.rm(f"{url}/rows/part-00000001.arrow")
    assert layertap.info(url).missing_parts == (1,)
    assert len(extract().vectors(1)) == len(layertap.open(url))


def test_timeouts_errors_and_lost_replies_are_outlasted(extract, relay, bucket, url, monkeypatch):
    monkeypatch.setattr(s3fs.S3FileSystem, "read_timeout", 1)
    rng, spoilt = random.Random(0), set()
    planned = {"manifest.json": "hang up", "done/part-00000001.json": "stall", "rows/part-00000002.arrow": "hang up"}
    planned |= {"00000001.json": "hang up", "stats/part-00000000.arrow": (409, "ConditionalRequestConflict")}

    def spoil(request):
        if (key := (request.method, request.path)) not in spoilt:
            spoilt.add(key)
            fault = next((one for name, one in planned.items() if key[0] == "PUT" and key[1].endswith(name)), None)
            return fault or rng.choice([(500, "InternalError"), (503, "SlowDown"), *[None] * 14])
        return None

    relay.spoil = spoil
    for output in (url, "local"):
        extract(output=output)
        layertap.extract("b.conllu", output, append=True)
        layertap.label(output, {"record": [0], "first": [True]})
    assert_same_store(layertap.open(url), layertap.open("local"))
    assert files(bucket, url) == local_files("local")


def test_an_outage_is_no_damage(extract, relay, cli, url, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    relay.spoil = lambda request: (
        (500, "InternalError") if "rows/part-00000002" in request.path and request.method == "PUT" else None
    )
    with pytest.raises(layertap.LayertapError, match="finished parts are kept"):
        extract()
    relay.spoil = lambda request: (500, "InternalError")
    result = cli("info", url)
    assert (result.code, "Check the connection" in result.err, "damaged" in result.err) == (1, True, False)
    relay.spoil = lambda request: None
    assert layertap.info(url).missing_parts[0] == 2
    assert_same_store(extract(), extract(output="local"))


def test_a_server_that_ignores_the_condition_is_refused(extract, relay, bucket):
    relay.spoil = lambda request: "unconditional" if "If-None-Match" in request.headers else None
    with pytest.raises(layertap.InputError, match="ignores conditional writes"):
        extract()
    assert not bucket.client.find(bucket.url)


def on_another_machine(monkeypatch, tmp_path, owner, name, work):
    """Just before the first call of `owner.name`, do some work with locks of its own."""
    real = getattr(owner, name)

    def interleaved(*arguments, **keywords):
        monkeypatch.setattr(owner, name, real)
        with monkeypatch.context() as patch:
            (other := tmp_path / "other").mkdir()
            patch.setattr("tempfile.tempdir", str(other))
            work()
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, name, interleaved)


def test_of_two_planners_one_wins(extract, monkeypatch, tmp_path, url):
    on_another_machine(monkeypatch, tmp_path, run, "plan_store", lambda: extract("b.conllu"))
    with pytest.raises(layertap.InputError, match=r"made with the input b\.conllu"):
        extract()
    assert layertap.info(url, verify=True).complete


def test_two_appends_at_once_both_land(extract, monkeypatch, tmp_path, url):
    extract()
    on_another_machine(monkeypatch, tmp_path, run, "plan_store", lambda: extract(["the cat"], append=True))
    assert extract(["a fish"], append=True).records["text"].to_pylist()[-2:] == ["the cat", "a fish"]


def test_an_append_that_is_committed_meanwhile_is_not_given_up(extract, monkeypatch, tmp_path):
    extract()
    extract(["the cat"], append=True, plan=True)
    on_another_machine(monkeypatch, tmp_path, run, "plan_store", lambda: extract(["the cat"], append=True))
    assert extract(["a fish"], append=True, overwrite=True).records["text"].to_pylist()[-2:] == ["the cat", "a fish"]


def test_two_workers_on_one_part_leave_it_whole(extract, monkeypatch, tmp_path, url, bucket):
    def commit_other_bytes():
        extract()
        bucket.client.pipe(rows, bucket.client.cat(rows).replace(b"NOUN", b"nOUN"))  # as if it had replaced ours

    rows = f"{url}/rows/part-00000000.arrow"
    on_another_machine(monkeypatch, tmp_path, writing, "_publish_file", commit_other_bytes)
    assert_same_store(extract(threads=1), extract(output="local"))
    assert layertap.info(url, verify=True).complete


def test_a_worker_never_writes_into_a_store_that_replaced_its_own(extract, monkeypatch, tmp_path, url):
    on_another_machine(
        monkeypatch, tmp_path, compute, "commit_part", lambda: extract(pool="max", overwrite=True, plan=True)
    )
    with pytest.raises(layertap.InputError, match="has been replaced"):
        extract(threads=1)
    opened = extract(pool="max")
    assert_same_store(opened, extract(output="local", pool="max"))
    extract(overwrite=True)
    with pytest.raises(layertap.InputError, match="has been replaced"):
        opened.vectors(1)


def test_damage_is_repaired_and_strangers_are_left_alone(extract, bucket, url, cli):
    expected = files(bucket, extract().path)
    bucket.client.pipe(f"{url}/rows/part-00000001.arrow", bytes(len(expected["rows/part-00000001.arrow"])))
    assert "Cannot read" in cli("stats", url, "--transform", "zscore").err
    assert files(bucket, extract().path) == expected
    bucket.client.rm(f"{url}/manifest.json")
    with pytest.raises(layertap.InputError, match="--overwrite"):
        extract()
    assert files(bucket, extract(overwrite=True).path) == expected
    with pytest.raises(layertap.InputError, match="not a layertap store, and holds s"):
        extract(output=f"{bucket.url}/deep", overwrite=True)
    with pytest.raises(layertap.InputError, match="is a file"):
        extract(output=f"{url}/manifest.json")


def test_inputs(extract, bucket, cli, bert, caplog):
    for name in ("a.conllu", "b.conllu"):
        bucket.client.put(name, f"{bucket.url}/in/{name}")
    bucket.client.pipe({f"{bucket.url}/in/README.md": b"Not text", f"{bucket.url}/l.csv": b"record,n\n0,1\n"})
    expected, sources = (
        extract(["a.conllu", "b.conllu"], "whole"),
        (f"{bucket.url}/in/a.conllu", f"{bucket.url}/in/b.conllu"),
    )
    for given in (f"{bucket.url}/in", f"{bucket.url}/in/", f"{bucket.url}/in/*.conllu", list(sources)):
        store = extract(given, "s", overwrite=True)
        assert (store.rows.equals(expected.rows), layertap.info(store).inputs) == (True, sources)
    assert "already complete" in cli("extract", *sources, "-o", "s", "--model", bert).err
    assert layertap.label("s", f"{bucket.url}/l.csv").columns == {"n": "int64"}
    assert len(extract(["see", "http://127.0.0.1:1/a.txt"], "texts").records) == 2


def test_a_hub_data_set(extract, monkeypatch):
    """The hub's client is given one made-up repository."""
    from fsspec.implementations.memory import MemoryFileSystem
    from fsspec.registry import _registry, get_filesystem_class

    class Hub(MemoryFileSystem):
        protocol, store, pseudo_dirs = "hf", {}, [""]
        _strip_protocol = classmethod(lambda cls, path: "/" + path.removeprefix("hf://").strip("/"))
        unstrip_protocol = staticmethod(lambda path: "hf:/" + path)

    assert get_filesystem_class("hf").__name__ == "HfFileSystem"
    monkeypatch.setitem(_registry, "hf", Hub)
    Hub().pipe("hf://datasets/some/one@v1/train.txt", b"the cat\n")
    assert layertap.info(extract("hf://datasets/some/one@v1/*.txt", "s")).inputs == (
        "hf://datasets/some/one@v1/train.txt",
    )
    with pytest.raises(layertap.InputError, match="has no conditional writes"):
        extract(output="hf://datasets/some/one@v1/store")
    assert len(Hub.store) == 1


def test_a_conflict_is_retried_though_the_upload_cannot_be_aborted(relay, bucket, url, write, monkeypatch):
    monkeypatch.setattr("s3fs.core.calculate_chunksize", lambda size, chunksize: 5 << 20)
    faults = {"POST": (409, "ConditionalRequestConflict"), "DELETE": (404, "NoSuchUpload")}
    relay.spoil = lambda request: faults.pop(request.method, None) if "uploadId" in request.path else None
    storage_at(url).create("large", write("large", bytes(11 << 20)))
    assert (faults, bucket.client.size(f"{url}/large")) == ({}, 11 << 20)


def test_results(extract, bucket, url, cli, bert):
    store, out = extract(), f"{bucket.url}/out"
    assert cli("convert", url, "--to", "parquet", "-o", f"{out}/a.parquet").out == f"{out}/a.parquet\n"
    assert "--overwrite" in cli("convert", url, "--to", "parquet", "-o", f"{out}/a.parquet").err
    assert (
        "own files" in cli("convert", url, "--to", "arrow", "-o", f"{url}/rows/part-00000000.arrow", "--overwrite").err
    )
    assert pq.read_table(f"{out[5:]}/a.parquet", filesystem=bucket.client)["text"] == store.rows["text"]
    layertap.geometry(url, layers=1, output=f"{out}/g.json", plot=f"{out}/g.png")
    layertap.report(url, f"{out}/r.html", layers=1, results=[f"{out}/g.json"])
    layertap.export_onnx(bert, f"{out}/onnx")
    layertap.finetune(
        [{"text": f"the cat {n}", "label": n % 2} for n in range(40)],
        output=f"{out}/tuned",
        model=bert,
        target="label",
        epochs=1,
    )
    assert {"g.png", "r.html", "onnx/model.onnx", "tuned/config.json", "tuned/finetune.json"} < files(
        bucket, out
    ).keys()
    for to in ("projector", "saelens"):
        assert files(bucket, layertap.convert(url, f"{out}/{to}", to=to)) == local_files(
            layertap.convert(url, to, to=to)
        )


def test_no_secret_is_shown_or_stored(extract, bucket, url, cli, s3_port, caplog):
    caplog.set_level(logging.DEBUG, "layertap")
    bucket.client.put("a.conllu", f"{bucket.url}/a.conllu")
    signed = bucket.client.url(f"{bucket.url}/a.conllu")
    assert layertap.info(extract(signed)).inputs == (signed.partition("?")[0],)
    said = [cli("extract", f"http://me:hunter2@127.0.0.1:{s3_port}/absent/a.txt?token=hunter2", "-o", "s").err]
    said.append(cli("info", f"s3://me:a/hunter2@{url[5:]}").err)
    said.append(cli("extract", f"s3://me:hunter2@{url[5:]}", "-o", "s").err)
    said.append(cli("extract", "a.conllu", "-o", "s", "--labels", f"http://127.0.0.1:{s3_port}/a?key=hunter2").err)
    assert ("Cannot read" in said[0], "with a login" in said[1]) == (True, True)
    everything = repr((files(bucket, url), said, caplog.text, pickle.dumps(layertap.open(url))))
    assert not [one for one in (object_storage.KEY, object_storage.SECRET, "Signature", "hunter2") if one in everything]


@pytest.mark.parametrize(
    ("output", "names"),
    [
        ("s3://no-such-bucket/s", "Check the URL"),
        ("s4://a/s", "no kind of URL"),
        ("s3://", "names nothing"),
        (Path("s3://a/s"), "lost a slash"),
    ],
)
def test_mistakes_make_no_local_folder(extract, output, names):
    with pytest.raises(layertap.InputError, match=names):
        extract(output=output)
    assert sorted(path.name for path in Path().iterdir()) == ["a.conllu", "b.conllu"]


def test_missing_credentials_and_clients_are_named(url, monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(layertap.InputError, match="Check the credentials"):
        layertap.open(url)
    with pytest.raises(layertap.InputError, match=r'pip install "fsspec\[gcs\]"'):
        storage_at("gs://a/s")


def test_a_file_url_is_a_path(extract, tmp_path):
    assert extract((tmp_path / "a.conllu").as_uri(), (tmp_path / "my store").as_uri()).path == tmp_path / "my store"


def test_two_ray_nodes_share_no_disk(extract, bucket, url, write, monkeypatch, tmp_path):
    corpus = write("corpus.txt", "\n".join(random_lines(1500)))
    monkeypatch.setattr("tempfile.tempdir", None)  # Ray's sockets need a short path
    for name, value in (cluster._PRIVATE | cluster._ON_LOOPBACK).items():
        monkeypatch.setenv(name, value)
    from ray.cluster_utils import Cluster

    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *given, **named: None)  # as `connect` does
    nodes, disks = Cluster(), [tmp_path / "first", tmp_path / "second"]
    try:
        for disk in disks:
            disk.mkdir()
            with monkeypatch.context() as patch:
                patch.setenv("RAY_TMPDIR", tempfile.gettempdir())
                patch.setenv("TMPDIR", str(disk))
                nodes.add_node(num_cpus=1, object_store_memory=80 << 20, include_dashboard=False)
        assert nodes.address.startswith("127.0.0.1:")
        extract(corpus, ray=nodes.address, part_rows=50)
    finally:
        nodes.shutdown()
    assert all(list(disk.glob("layertap-drafts-*/*")) for disk in disks)  # each has worked, in a folder of its own
    assert files(bucket, url) == local_files(extract(corpus, "whole", part_rows=50).path)
