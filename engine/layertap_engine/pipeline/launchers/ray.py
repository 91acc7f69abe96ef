"""Run a store's parts on Ray. Only part numbers travel: workers read and write the store themselves."""

import os
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

from layertap_engine.backends.choose import BACKENDS
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.pipeline.compute import Advance
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.pipeline.waits import Stage, Waits
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.manifest import Manifest
from layertap_engine.system.errors import InputError, LayertapError, first_line, log
from layertap_engine.system.extras import require
from layertap_engine.system.gpus import device_kind
from layertap_engine.system.hardware import usable_threads
from .ray_readers import ray_readers
from .worker import Assignment, Worker

ATTEMPTS = 4
_LOADING = -1  # where failures are counted by part, this stands for loading the model
_MOST_THREADS = 8
_PARTS_FOR_A_GPU = 32  # a GPU finishes a part in a moment, and needs several to keep its lanes busy
_PATIENCE_SECONDS = 60
_LOCK_SECONDS = 600  # on a network file system, a dead node's lock lasts until its lease runs out
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0"}
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # despite its name, this holds on Linux too


@contextmanager
def connect(address: str, threads: int | None = None) -> Iterator["RayLauncher"]:
    """Start Ray on this machine, or join the cluster at `address`. Ray that is running already is used as it is."""
    for name, value in (_PRIVATE | (_ON_LOOPBACK if address == "local" else {})).items():
        os.environ.setdefault(name, value)
    ray = require("ray", "--ray runs on a Ray cluster", "ray")
    if ray.is_initialized():
        yield RayLauncher(ray, threads)
        return
    local = {"num_cpus": usable_threads(), "include_dashboard": False, "object_store_memory": 80 << 20}
    try:
        # Even with the dashboard and reporting off, Ray's API server asks cloud metadata services where it runs.
        with mock.patch("ray._private.node.Node.start_api_server", create=True):
            ray.init(address, logging_level="ERROR", log_to_driver=False, **(local if address == "local" else {}))
    except Exception as error:  # it raises many kinds
        if address == "local":
            remedy = "Try again when the machine is less busy, or see Ray's logs in the temporary folder."
            raise LayertapError(f"Cannot start Ray: {first_line(error)}. {remedy}") from error
        raise InputError(
            f"Cannot use Ray at {address}: {first_line(error)}. Give local, auto, or the head node's HOST:PORT."
        ) from error
    try:
        yield RayLauncher(ray, threads)
    finally:
        ray.shutdown()


class _Actor:
    """Its errors come back as values, so that Ray does not wrap them in a traceback."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._worker: Worker | None = None

    def run(self, parts: Sequence[int]) -> tuple[int, dict[Stage, float]] | LayertapError | OSError:
        """Returns how many tokens it ran, and what it waited for."""
        tokens, waits = list[int](), Waits()
        try:
            self._worker = self._worker or Worker(self._assignment)
            left, deadline = list(parts), time.monotonic() + _LOCK_SECONDS
            while left := self._worker.run(left, lambda rows, count: tokens.append(count), waits):
                if time.monotonic() > deadline:
                    raise LayertapError(f"Another process holds part {left[0]}. Stop it, and run the command again.")
                time.sleep(1)
            return sum(tokens), waits.seconds
        except (LayertapError, OSError) as error:
            return error


class RayLauncher:
    def __init__(self, ray: Any, threads: int | None) -> None:
        """`threads` count for each worker."""
        self._ray, self._threads = ray, threads
        self._nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self.readers = partial(ray_readers, ray, int(sum(node.get("CPU", 0) for node in self._nodes)))

    def extractor(self, flags: ExtractFlags, planned: Manifest | None) -> Extractor:
        """`--device auto` takes the cluster's GPUs, if it has any and the store can use them."""
        kind, has_gpus = device_kind(flags.device), any(node.get("GPU") for node in self._nodes)
        if ":" in flags.device:
            raise InputError("Ray chooses among its GPUs itself. Give --device cuda, without numbers.")
        if kind == "auto":
            usable = has_gpus and (flags.backend == "auto" or BACKENDS[flags.backend].gpu)
            kind = planned.device if planned else "cuda" if usable else "cpu"
        if kind == "cuda" and not has_gpus:
            raise InputError("The store needs a GPU, and the Ray cluster has none. Add one, or use --device cpu.")
        return Extractor.of(flags.but(device=kind), planned=planned, remote=True)

    def describe(self, extractor: Extractor, store: StoreFolder, parts: Sequence[int]) -> tuple[str, int]:
        count, threads = self._workers(store)
        count, kind = min(count, len(parts)), "GPU" if store.manifest.device == "cuda" else "CPU"
        return f"Ray, {count} {kind} worker{'s' * (count > 1)}", threads

    def _workers(self, store: StoreFolder) -> tuple[int, int]:
        """How many there is room for, and the threads of each."""
        on_gpus, threads = store.manifest.device == "cuda", self._threads
        nodes = [node for node in self._nodes if node.get("CPU", 0) >= 1 and (node.get("GPU") or not on_gpus)]
        if not nodes:  # the cluster may yet grow
            return 1, threads or 1
        shares = [int(node["CPU"] // (node["GPU"] if on_gpus else 1)) for node in nodes]
        if threads and threads > max(node["CPU"] for node in nodes):
            raise InputError(f"--threads counts for each worker, and no node has {threads} cores. Give fewer.")
        threads = threads or max(1, min(*shares, _MOST_THREADS))
        room = (min(node["CPU"] // threads, node["GPU"] if on_gpus else node["CPU"]) for node in nodes)
        return int(sum(room)), threads

    def run(self, extractor: Extractor, store: StoreFolder, parts: Sequence[int], advance: Advance) -> Waits:
        """Each worker has one task at a time, and none until it has loaded the model. A dead worker is replaced."""
        ray, on_gpus = self._ray, store.manifest.device == "cuda"
        count, threads = self._workers(store)
        assignment = Assignment.of(store, extractor, store.manifest.device, threads)
        hire = ray.remote(_Actor).options(num_cpus=threads, num_gpus=int(on_gpus)).remote
        size = max(1, min(_PARTS_FOR_A_GPU, len(parts) // count)) if on_gpus else 1
        waiting, failures, unfinished = deque(parts), Counter[int](), set(parts)
        busy: dict[Any, tuple[Any, list[int]]] = {}
        idle, waits = list[Any](), Waits()

        def give(actor: Any, task: list[int]) -> None:
            busy[actor.run.remote(task)] = actor, task

        def retry(task: Sequence[int], reason: str) -> None:
            failures.update(task or [_LOADING])
            if any(failures[part] >= ATTEMPTS for part in task) or failures[_LOADING] >= ATTEMPTS * count:
                raise LayertapError(
                    f"Ray's workers keep failing: {reason}. Check that every node has layertap and enough memory. "
                    "Finished parts are kept."
                )
            log.warning("Trying again, because %s.", reason)
            waiting.extend(task)

        try:
            for _ in range(min(count, len(parts))):
                give(hire(assignment), [])
            while unfinished:
                if not (ready := ray.wait(list(busy), timeout=_PATIENCE_SECONDS)[0]):
                    if not any(task for _, task in busy.values()):
                        log.info("Waiting for Ray to start a worker. `ray status` shows what is free.")
                    continue
                actor, task = busy.pop(ready[0])
                try:
                    outcome = ray.get(ready[0])
                except ray.exceptions.RayError as error:
                    ray.kill(actor)
                    retry(task, f"a worker died ({first_line(getattr(error, 'cause', None) or error)})")
                    give(hire(assignment), [])
                else:
                    if isinstance(outcome, Exception):
                        raise outcome
                    idle.append(actor)
                    unfinished -= set(task)
                    advance(sum(store.manifest.parts[part].rows for part in task), outcome[0])
                    waits.add(outcome[1], min(count, len(parts)))
                while idle and waiting:
                    give(idle.pop(), [waiting.popleft() for _ in range(min(size, len(waiting)))])
        finally:
            for actor in (*idle, *(actor for actor, _ in busy.values())):
                ray.kill(actor)
        return waits
