"""However the parts are shared out, the store is that of a single process, byte for byte."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import closing

import pytest

import layertap
from layertap_engine.pipeline import cluster, launch
from layertap_engine.store.writing import lock_part, worker_lock
from layertap_engine.system.files import discard_lock
from reference import random_lines, snapshot


def contents(path):
    return {name: content for name, content in snapshot(path).items() if not name.startswith("tmp")}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    (file := tmp_path_factory.mktemp("corpus") / "a.txt").write_text("\n".join(random_lines(1500)))
    return file


@pytest.fixture(scope="module")
def expected(bert, corpus):
    options = {"part_rows": 300, "threads": 1, "device": "cpu"}
    return contents(layertap.extract(corpus, corpus.with_name("store"), model=bert, **options).path)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def extract(bert, corpus, store):
    return lambda **options: layertap.extract(corpus, store, **{"model": bert, "part_rows": 300} | options)


@pytest.fixture
def start(bert, corpus, store):
    command = [sys.executable, "-m", "layertap", "extract", corpus, "-o", store, "--model", bert, "--part-rows", "300"]
    return lambda *flags: subprocess.Popen(
        [*command, *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def test_several_parts_at_once(extract, expected):
    assert contents(extract(threads=12).path) == expected


def test_three_shards_start_together_and_one_plans(start, store, expected):
    shards = [start("--shard", f"{number}/3") for number in range(3)]
    errors = [shard.communicate()[1] for shard in shards]
    assert [shard.returncode for shard in shards] == [0, 0, 0], errors
    assert contents(store) == expected


def test_plan_and_then_shards_one_by_one(extract, store, cli, expected):
    parts = layertap.info(planned := extract(plan=True)).parts
    assert not list((store / "rows").iterdir())
    with pytest.raises(layertap.InputError, match="is unfinished"):
        planned.vectors(0)
    extract(shard="2/3")
    extract(shard=(0, 3))
    assert json.loads(cli("info", store, "--json").out)["missing_parts"] == list(range(1, parts, 3))
    assert "missing parts 1,4,7" in cli("info", store).out

    (store / "rows/part-00000000.arrow").write_bytes(b"another shard's")
    extract(shard="1/3")
    assert layertap.info(store).missing_parts == (0,)
    extract(shard="0/3")
    extract(shard="900/1000")
    assert contents(store) == expected


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"shard": "0/2", "overwrite": True}, "--plan --overwrite"),
        ({"shard": "2/2"}, "I from 0"),
        ({"shard": "1"}, "I/N"),
        ({"shard": "0/2", "plan": True}, "by itself"),
        ({"shard": "0/2", "layers": 1}, "--layers"),
    ],
)
def test_mistakes_touch_nothing(extract, store, options, names):
    extract(plan=True)
    before = snapshot(store)
    with pytest.raises(layertap.InputError, match=names):
        extract(**options)
    assert snapshot(store) == before


def test_a_live_shard_keeps_its_store_and_its_part(extract, store, expected):
    extract(plan=True)
    with worker_lock(store / "tmp"):
        for options in ({}, {"overwrite": True}):
            with pytest.raises(layertap.InputError, match="Another process"):
                extract(**options)
        lock = lock_part(store / "tmp", 2)
        with pytest.raises(layertap.LayertapError, match="computing parts 2"):
            extract(shard="0/2")
        discard_lock(lock)
    assert contents(extract().path) == expected


@pytest.mark.parametrize("device", ["cpu", "cuda:7"])
def test_a_child_for_another_device_shares_the_work_or_leaves_it(extract, store, expected, monkeypatch, caplog, device):
    compute_parts, by_child = launch.compute_parts, []

    def dawdle(*arguments):
        deadline = time.monotonic() + 120
        while (
            not (any((store / "done").iterdir()) or "Going on without" in caplog.text) and time.monotonic() < deadline
        ):
            time.sleep(0.01)
        by_child.append(any((store / "done").iterdir()))
        return compute_parts(*arguments)

    def with_child(launcher, extractor, folder, parts, advance):
        def count_rows(rows, tokens):
            reported.append(rows)

        return launch.compute_with_children(extractor, folder, parts, count_rows, [device])

    reported = []
    monkeypatch.setattr(launch, "compute_parts", dawdle)
    monkeypatch.setattr(launch.LocalLauncher, "compute", with_child)
    assert contents(extract().path) == expected
    assert sum(reported) == pytest.approx(len(layertap.open(store)))
    assert by_child[0] == (device == "cpu") == ("Going on without cuda:7" not in caplog.text)


class TestRay:
    @pytest.fixture(scope="class")
    def ray(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cluster, "usable_threads", lambda: 2)
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            with cluster.connect("local"):
                import ray

                yield ray

    def test_it_stays_on_loopback_with_no_dashboard(self, ray):
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        assert "dashboard" not in ray._private.worker._global_node.all_processes

    def test_a_killed_worker_is_replaced(self, ray, extract, store, expected, caplog):
        def kill_one():
            while not (any(store.glob("done/*")) and any(store.glob("tmp/part-*.lock"))) and not finished.is_set():
                time.sleep(0.001)
            workers = [one["Pid"] for one in ray._private.state.actors().values() if one["State"] == "ALIVE"]
            os.kill(workers[0], signal.SIGKILL)

        finished, killer = threading.Event(), threading.Thread(target=kill_one)
        killer.start()
        try:
            extract(ray="local", threads=1)
        finally:
            finished.set()
            killer.join()
        assert "a worker died" in caplog.text
        assert contents(store) == expected

    def test_a_call_that_keeps_killing_its_worker_is_given_up(self, ray, caplog):
        with closing(cluster.RayPool(ray, "worker", 1)) as pool:
            with pytest.raises(layertap.LayertapError, match="keep failing"):
                pool.call(lambda worker, code: os._exit(code), 1)
            assert list(pool.call(str.split, "k")) == ["wor", "er"]
        assert caplog.text.count("Trying again") == cluster.ATTEMPTS - 1

    def test_a_worker_that_the_cluster_cannot_start_holds_up_nothing(self, ray):
        with ThreadPoolExecutor(3) as callers, closing(cluster.RayPool(ray, "a b", 3, cpus=2)) as pool:
            results = callers.map(pool.call, [str.split] * 3, [" "] * 3, timeout=300)
            assert list(map(list, results)) == [["a", "b"]] * 3

    def test_closing_ends_the_calls_that_wait_for_a_worker(self, ray):
        with ThreadPoolExecutor(2) as callers:
            with closing(cluster.RayPool(ray, "a b", 2, cpus=100)) as pool:
                calls = [callers.submit(pool.call, str.split, " ") for _ in range(2)]
                assert not wait(calls, timeout=0.5).done
            assert [type(call.exception(60)) for call in calls] == [CancelledError] * 2

    def test_it_outwaits_the_lock_of_a_dead_node(self, ray, extract, store, expected, monkeypatch):
        run = cluster.RayLauncher.compute

        def with_a_part_held(*arguments):
            def release(lock):
                while not (store / "done/part-00000000.json").exists():
                    time.sleep(0.01)
                time.sleep(0.5)
                discard_lock(lock)

            threading.Thread(target=release, args=[lock_part(store / "tmp", 1)], daemon=True).start()
            return run(*arguments)

        monkeypatch.setattr(cluster.RayLauncher, "compute", with_a_part_held)
        assert contents(extract(ray="local").path) == expected

    def test_its_workers_plan(self, ray, extract, bert, corpus, store, monkeypatch, tmp_path):
        monkeypatch.setattr("layertap_engine.corpus.raw_blocks.RAW_BLOCK_BYTES", {"text": 5000})
        monkeypatch.setattr("layertap_engine.pipeline.scan.MIN_BYTES_FOR_PROCESSES", 0)
        alone = layertap.extract(corpus, tmp_path / "alone", model=bert, part_rows=300, threads=1)
        monkeypatch.setattr("layertap_engine.pipeline.scan.count_rows", None)  # in this process
        assert contents(extract(ray="local").path) == contents(alone.path)

    def test_another_process_joins_by_address(self, ray, start, store, expected):
        run = start("--ray", ray.get_runtime_context().gcs_address, "--json")
        out, err = run.communicate()
        assert json.loads(out)["complete"], err
        assert "Ray, 1 CPU worker, 2 threads" in err
        assert contents(store) == expected

    def test_mistakes(self, ray, extract, monkeypatch):
        with pytest.raises(layertap.InputError, match="cluster has none"):
            extract(ray="local", device="cuda")
        of = launch.PartWorker.of
        monkeypatch.setattr(
            launch.PartWorker, "of", lambda *given: dataclasses.replace(of(*given), store_path="/absent")
        )
        with pytest.raises(layertap.InputError, match="shared file system"):
            extract(ray="local")
