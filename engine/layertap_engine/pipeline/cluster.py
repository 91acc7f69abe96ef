"""Plan and compute a store on Ray. No vectors travel through Ray: the workers read and write the store themselves."""

import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Generic
from unittest import mock

from layertap_engine.backends.choose import BACKENDS
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.store.folder import StoreFolder
from layertap_engine.system.cpus import usable_threads
from layertap_engine.system.errors import InputError, LayertapError, first_line, log, require
from layertap_engine.system.gpus import device_kind
from .extractor import Extractor
from .launch import PartWorker
from .processes import Item, Worker
from .progress import Advance, Waits
from .scan import Readers

ATTEMPTS = 4
_MAX_THREADS = 8
_MAX_READERS = 32
_PARTS_PER_GPU_CALL = 32
"""A GPU finishes a part in a moment, and is kept busy only if several are tokenized and written at once."""
_NOTICE_SECONDS = 60
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0"}
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # despite its name, this holds on Linux too


@contextmanager
def connect(address: str, threads: int | None = None) -> Iterator["RayLauncher"]:
    """Start Ray on this machine, or join the cluster at `address`. If the program has done so already, use that."""
    is_local = address == "local"
    for name, value in (_PRIVATE | _ON_LOOPBACK if is_local else _PRIVATE).items():
        os.environ.setdefault(name, value)
    ray = require("ray", "--ray runs on a Ray cluster", "ray")
    if ray.is_initialized():
        yield RayLauncher(ray, threads)
        return
    local_options = {"num_cpus": usable_threads(), "include_dashboard": False, "object_store_memory": 80 << 20}
    try:
        # Even with the dashboard and reporting off, Ray's API server asks cloud metadata services where it runs.
        with mock.patch("ray._private.node.Node.start_api_server", create=True):
            ray.init(address, logging_level="ERROR", log_to_driver=False, **(local_options if is_local else {}))
    except Exception as error:  # Ray raises many kinds
        if is_local:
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
    """Holds a copy of the worker in one of Ray's processes."""

    def __init__(self, worker: object) -> None:
        self._worker = worker

    def ping(self) -> None:
        """Answer as soon as Ray has found room for the actor and started it."""

    def call(self, method: Callable[[Any, Any], Iterable[Item]], argument: Any) -> list[Item] | LayertapError | OSError:
        """Errors that trying again would not mend are returned, so that Ray does not wrap them in a traceback."""
        try:
            return list(method(self._worker, argument))
        except (LayertapError, OSError) as error:
            return error


class RayPool(Generic[Worker]):
    """An `Executor` on up to `count` Ray actors. An actor that dies is replaced, and its call is tried again."""

    def __init__(self, ray: Any, worker: Worker, count: int, *, cpus: int = 1, gpus: int = 0) -> None:
        self._ray = ray
        self._count = count
        self._new_actor = partial(ray.remote(_Actor).options(num_cpus=cpus, num_gpus=gpus).remote, ray.put(worker))
        self._actors: set[Any] = set()
        self._busy: set[Any] = set()
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._is_closed = False
        self._actors_lock = threading.Lock()
        self._waiting_lock = threading.Lock()

    def call(self, method: Callable[[Worker, Any], Iterable[Item]], argument: Any) -> Iterator[Item]:
        failures = 0
        while True:
            actor = self._take_actor()
            try:
                result: list[Item] | Exception = self._ray.get(actor.call.remote(method, argument))
                break
            except self._ray.exceptions.RayError as error:
                if self._is_closed:
                    raise CancelledError from error
                self._discard(actor)
                failures += 1
                reason = f"a worker died ({first_line(getattr(error, 'cause', None) or error)})"
                if failures == ATTEMPTS:
                    raise LayertapError(
                        f"Ray's workers keep failing: {reason}. Check that every node has layertap and enough memory. "
                        "Finished parts are kept."
                    ) from error
                log.warning("Trying again, because %s.", reason)
        self._busy.discard(actor)
        self._idle.put(actor)
        if isinstance(result, Exception):
            raise result
        return iter(result)

    def close(self) -> None:
        with self._actors_lock:
            self._is_closed = True
            for actor in self._actors:
                self._ray.kill(actor)
        self._idle.put(None)  # this wakes the thread that is waiting for an actor

    def _take_actor(self) -> Any:
        """Wait for an idle actor. No call goes to one that has not started, since a busy cluster may never start it."""
        with self._actors_lock:
            if not self._is_closed and self._idle.empty() and len(self._actors) < self._count:
                new = self._new_actor()
                self._actors.add(new)
                new.ping.remote().future().add_done_callback(lambda _: self._idle.put(new))
        with self._waiting_lock:  # threads take turns, so that only one of them logs
            while not self._is_closed:
                try:
                    actor = self._idle.get(timeout=_NOTICE_SECONDS)
                except queue.Empty:
                    if not self._busy:
                        log.info("Waiting for Ray to start a worker. `ray status` shows what is free.")
                    continue
                if not self._is_closed:
                    self._busy.add(actor)
                    return actor
        raise CancelledError

    def _discard(self, actor: Any) -> None:
        self._busy.discard(actor)
        with self._actors_lock:
            self._actors.discard(actor)
            self._ray.kill(actor)


class RayLauncher:
    """A `Launcher` with one worker for each of the cluster's GPUs, or else as many as its cores allow."""

    def __init__(self, ray: Any, threads: int | None) -> None:
        """`threads` is the number for each worker."""
        self._ray = ray
        self._threads = threads
        self._nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cores = int(sum(node.get("CPU", 0) for node in self._nodes))
        self.readers = Readers(max(1, min(cores, _MAX_READERS)), partial(RayPool, ray), is_remote=True)

    def extractor(self, flags: ExtractFlags, store_device: str | None) -> Extractor:
        """`--device auto` takes the cluster's GPUs, if it has any and the store can use them."""
        device = device_kind(flags.device)
        has_gpus = any(node.get("GPU") for node in self._nodes)
        if ":" in flags.device:
            raise InputError("Ray chooses among its GPUs itself. Give --device cuda, without numbers.")
        if device == "auto":
            can_use_gpus = has_gpus and (flags.backend == "auto" or BACKENDS[flags.backend].gpu)
            device = store_device or ("cuda" if can_use_gpus else "cpu")
        if device == "cuda" and not has_gpus:
            raise InputError("The store needs a GPU, and the Ray cluster has none. Add one, or use --device cpu.")
        return Extractor.of(flags.but(device=device), remote=True)

    def prepare(self, extractor: Extractor, store: StoreFolder, parts: Sequence[int]) -> tuple[str, int]:
        count, threads = self._size_workers(store, parts)
        kind = "GPU" if store.manifest.device == "cuda" else "CPU"
        return f"Ray, {count} {kind} {'worker' if count == 1 else 'workers'}", threads

    def compute(self, extractor: Extractor, store: StoreFolder, parts: Sequence[int], advance: Advance) -> Waits:
        """Give each worker one call at a time: a part, or for a GPU several parts."""
        on_gpus = store.manifest.device == "cuda"
        count, threads = self._size_workers(store, parts)
        size = min(_PARTS_PER_GPU_CALL, len(parts) // count) if on_gpus else 1
        groups = [list(parts[start : start + size]) for start in range(0, len(parts), size)]
        worker = PartWorker.of(store, extractor, store.manifest.device, threads)
        waits = Waits()
        with (
            ThreadPoolExecutor(count, "layertap-ray") as callers,
            closing(RayPool(self._ray, worker, count, cpus=threads, gpus=1 if on_gpus else 0)) as pool,
        ):
            calls = {callers.submit(pool.call, PartWorker.compute_all, group): group for group in groups}
            for call in as_completed(calls):
                reports = list(call.result())
                rows = sum(store.manifest.parts[part].rows for part in calls[call])
                advance(rows, sum(report.tokens for report in reports))
                for report in reports:
                    waits.add(report.seconds_waited, count)
        return waits

    def _size_workers(self, store: StoreFolder, parts: Sequence[int]) -> tuple[int, int]:
        """Return how many workers to start for these parts, and how many threads each one gets."""
        on_gpus, threads = store.manifest.device == "cuda", self._threads
        nodes = [node for node in self._nodes if node.get("CPU", 0) >= 1 and (node.get("GPU") or not on_gpus)]
        if not nodes:  # the cluster may yet grow
            return 1, threads or 1
        if threads and threads > max(node["CPU"] for node in nodes):
            raise InputError(f"--threads counts for each worker, and no node has {threads} cores. Give fewer.")
        cores_per_worker = [int(node["CPU"] // (node["GPU"] if on_gpus else 1)) for node in nodes]
        threads = threads or max(1, min(*cores_per_worker, _MAX_THREADS))
        room = sum(min(node["CPU"] // threads, node["GPU"] if on_gpus else node["CPU"]) for node in nodes)
        return min(int(room), len(parts)), threads
