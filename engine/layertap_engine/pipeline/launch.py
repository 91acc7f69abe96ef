"""Share a store's parts among workers. `LocalLauncher` does so on this machine, and `cluster.RayLauncher` on Ray."""

import multiprocessing
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from layertap_engine.backends.choose import Placement
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.models.loading.load import load_model
from layertap_engine.storage.storage import storage_at
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.writing import worker_lock
from layertap_engine.system.errors import InputError, LayertapError, first_line, log
from layertap_engine.system.gpus import device_kind, gpu_count
from .audit import check_finished_rows
from .compute import compute_parts
from .extractor import Extractor
from .processes import ProcessDied, ProcessPool, can_start_processes
from .progress import Advance, Stage, Waits
from .scan import Readers

_LOCK_SECONDS = 600
"""On a network file system, a dead machine's lock lasts until its lease runs out."""


class Launcher(Protocol):
    """Decides where the parts of a run are computed."""

    @property
    def readers(self) -> Readers | None:
        """The readers that scan the corpus for a plan, or None if this machine does."""

    def extractor(self, flags: ExtractFlags, store_device: str | None) -> Extractor:
        """Make an extractor for the devices that the workers have, which need not be this machine's."""

    def prepare(self, extractor: Extractor, store: StoreFolder, parts: Sequence[int]) -> tuple[str, int]:
        """Check that the parts can be computed. Returns a description of where, and the number of threads."""

    def compute(self, extractor: Extractor, store: StoreFolder, parts: Sequence[int], advance: Advance) -> Waits:
        """Compute and commit the parts."""


class WorkDone(NamedTuple):
    tokens: int
    seconds_waited: dict[Stage, float]


@dataclass(frozen=True)
class PartWorker:
    """Computes parts in another process or on another machine. It opens the store and loads the model on first use."""

    store_path: str
    plan_checksums: tuple[str, ...]
    model: str
    """A hub id, or an absolute path."""
    device: str
    threads: int
    progress: Connection | None = None
    """If there is one, the rows and tokens of each finished batch are sent through this pipe."""

    @classmethod
    def of(
        cls, store: StoreFolder, extractor: Extractor, device: str, threads: int, progress: Connection | None = None
    ) -> Self:
        card = extractor.model.card
        model = card.name if card.revision else str(Path(card.name).expanduser().absolute())
        return cls(str(store.path), tuple(plan.checksum for plan in store.plans), model, device, threads, progress)

    def compute_unlocked(self, parts: Sequence[int]) -> Iterator[WorkDone]:
        """Compute those of the parts that no other worker has locked."""
        store, extractor = self._store, self._extractor
        token_counts = []

        def advance(rows: float, tokens: int) -> None:
            token_counts.append(tokens)
            if self.progress:
                self.progress.send((rows, tokens))  # so short a message is written atomically

        with worker_lock(store.storage.drafts):
            waits = compute_parts(extractor, store, parts, advance)
        yield WorkDone(sum(token_counts), waits.seconds)

    def compute_all(self, parts: Sequence[int]) -> Iterator[WorkDone]:
        """Compute all the parts. If one is locked, wait for it, since its last worker may have died."""
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            yield from self.compute_unlocked(parts)
            parts = self._store.missing_parts(parts)
            if not parts:
                return
            if time.monotonic() > deadline:
                raise LayertapError(f"Another process holds part {parts[0]}. Stop it, and run the command again.")
            time.sleep(1)

    @cached_property
    def _store(self) -> StoreFolder:
        remedy = "Every worker must see the store under the same URL, or path on a shared file system."
        found = StoreFolder.open(storage_at(self.store_path), remedy=remedy).with_pending()
        store = StoreFolder(found.storage, found.plans[: len(self.plan_checksums)])
        if tuple(plan.checksum for plan in store.plans) != self.plan_checksums:
            raise InputError(f"A worker finds another store at {self.store_path}. {remedy}")
        return store

    @cached_property
    def _extractor(self) -> Extractor:
        manifest = self._store.manifest
        revision = None if Path(self.model).is_absolute() else manifest.model.revision
        model = load_model(self.model, revision, as_module=manifest.backend == "transformers")
        if model.card.matches(manifest.model):
            placement = Placement(manifest.backend, self.device, self.threads)
            extractor = Extractor(model, manifest.options, placement)
            if extractor.card.matches(manifest.model):  # this card covers the recipe too
                return extractor
        raise InputError(f"A worker finds other weights in {self.model}. Give every machine the same model.")


class LocalLauncher:
    """Computes parts in this process, and with several GPUs in one more process for each further GPU."""

    readers = None

    def extractor(self, flags: ExtractFlags, store_device: str | None) -> Extractor:
        plans_for_absent_gpus = flags.plan and device_kind(flags.device) == "cuda" and not gpu_count()  # a login node
        return Extractor.of(flags, remote=plans_for_absent_gpus)

    def prepare(self, extractor: Extractor, store: StoreFolder, parts: Sequence[int]) -> tuple[str, int]:
        check_finished_rows(extractor, store)
        gpus = ",".join(map(str, _gpus_to_use(extractor, parts)))
        where = f"GPU {gpus}".strip() if store.manifest.device == "cuda" else "CPU"
        return where, extractor.threads

    def compute(self, extractor: Extractor, store: StoreFolder, parts: Sequence[int], advance: Advance) -> Waits:
        if other_devices := [f"cuda:{gpu}" for gpu in _gpus_to_use(extractor, parts)[1:]]:
            return compute_with_children(extractor, store, parts, advance, other_devices)
        return compute_parts(extractor, store, parts, advance)


def _gpus_to_use(extractor: Extractor, parts: Sequence[int]) -> tuple[int, ...]:
    return extractor.choice.gpus[: len(parts) if can_start_processes() else 1]


def compute_with_children(
    extractor: Extractor, store: StoreFolder, parts: Sequence[int], advance: Advance, devices: Sequence[str]
) -> Waits:
    """Compute on the extractor's own device, together with a child process on each of the other `devices`.

    Every process is given all the parts, and takes one by locking it, so a faster GPU takes more of them. If a child
    fails, the others do its share.
    """
    threads = max(1, extractor.threads // (1 + len(devices)))
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def relay_progress() -> None:
        while message := receiver.recv():
            advance(*message)

    with receiver, sender, ThreadPoolExecutor(1 + len(devices), "layertap-child") as helpers, ExitStack() as stack:
        stack.callback(sender.send, None)  # this ends the relay, once the children have been stopped
        helpers.submit(relay_progress)
        children = []
        for device in devices:
            worker = PartWorker.of(store, extractor, device, threads, sender)
            pool = stack.enter_context(closing(ProcessPool(worker, 1, environment={})))
            children.append(helpers.submit(_run_child, pool, device, list(parts)))
        waits = compute_parts(extractor, store, parts, advance, threads)
        if missing := store.missing_parts(parts):  # children are still computing these, or have failed to
            wait(children)
            compute_parts(extractor, store, missing, advance)
    return waits


def _run_child(pool: ProcessPool[PartWorker], device: str, parts: Sequence[int]) -> None:
    try:
        list(pool.call(PartWorker.compute_unlocked, parts))
    except CancelledError:  # the work was finished without it, or is being interrupted
        pass
    except ProcessDied:
        log.warning("Going on without %s, whose process died.", device)
    except Exception as error:
        log.warning("Going on without %s. %s.", device, first_line(error))
