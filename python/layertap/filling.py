"""Bring a store into being: plan it if nobody has, repair it, and compute the parts that are this run's."""

import logging
import os
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from layertap.progress import extraction_progress
from layertap.sizes import readable_size
from layertap_engine.corpus.corpus import Corpus
from layertap_engine.devices import device_kind
from layertap_engine.errors import InputError, LayertapError, first_line
from layertap_engine.options import format_layers
from layertap_engine.pipeline.cluster import Cluster
from layertap_engine.pipeline.compute import Advance
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.pipeline.plan import plan_store, restore_records
from layertap_engine.pipeline.processes import run_with_children
from layertap_engine.store.claim import claim, existing_store
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.locks import working
from layertap_engine.store.manifest import Request

_FIXED_ROW_BYTES = 33  # record, index, start, end, segment, position, n_tokens and the text's offset

log = logging.getLogger("layertap")


def parse_shard(shard: str | tuple[int, int] | None) -> tuple[int, int] | None:
    if shard is None:
        return None
    match = re.fullmatch(
        r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", "/".join(map(str, shard)) if isinstance(shard, tuple) else str(shard)
    )
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard cannot be {shard!r}. Write I/N, with I from 0: the shards of four are 0/4 to 3/4.")
    return int(match[1]), int(match[2])


@dataclass(frozen=True)
class Filling:
    path: Path
    corpus: Corpus
    extractor: Extractor
    request: Request
    part_rows: int | None
    overwrite: bool
    plan_only: bool
    shard: tuple[int, int] | None
    cluster: Cluster | None
    threads: int | None
    """As asked. On a cluster it counts for each worker."""
    quiet: bool

    def run(self) -> StoreFolder:
        store = self._matching_store()
        if store and self.part_rows not in (None, store.manifest.part_rows):
            log.warning("%s is planned already, so --part-rows does nothing without --overwrite.", self.path)
        damaged = store.damaged_parts(self._own(store)) if store else []
        if store and not damaged and not store.missing_parts(self._own(store)):
            self._report(store)
            return store
        try:
            with ExitStack() as presence, ExitStack() as claimed:
                claimed.enter_context(claim(self.path, shared=self.shard is not None))
                if store := self._matching_store():  # again, now that nobody else can replace it
                    extractor = self.extractor.as_planned(store)
                else:
                    extractor = self.extractor
                    store = plan_store(self.path, self.corpus, extractor, self.request, self.part_rows)
                if self.shard:
                    presence.enter_context(working(self.path))
                    claimed.close()
                if missing := self._repair(store, damaged, extractor):
                    self._compute(store, missing, extractor)
        except OSError as error:
            kept = "Finished parts are kept: fix this, and run the command again without --overwrite."
            raise LayertapError(
                f"Cannot write {self.path}: {os.strerror(error.errno) if error.errno else first_line(error)}. "
                + (kept if store else "Fix this, and run the command again.")
            ) from error
        if self.shard or self.plan_only:
            self._report(store)
        return store

    def _matching_store(self) -> StoreFolder | None:
        store = None if self.overwrite else existing_store(self.path)
        asked = self.request, self.extractor.asked_backend, device_kind(self.extractor.device)
        if store and (differences := store.manifest.differences(*asked)):
            found = "; ".join(differences)
            raise InputError(f"{self.path} holds a store made with {found}. Choose another -o, or add --overwrite.")
        return store

    def _own(self, store: StoreFolder) -> range:
        first, step = self.shard or (0, 1)
        return range(first, 0 if self.plan_only else len(store.manifest.parts), step)

    def _report(self, store: StoreFolder) -> None:
        count = len(store.manifest.parts)
        if self.plan_only:
            where = "GPUs" if store.manifest.device == "cuda" else "CPUs (for GPUs, plan with --device cuda)"
            log.info("%s is planned for %s. It has %d parts, so as many shards have work.", self.path, where, count)
        elif not self.shard:
            log.info("%s is already complete.", self.path)
        elif taken := store.missing_parts(self._own(store)):
            raise LayertapError(f"Another process is computing parts {format_layers(taken)}. Run each shard only once.")
        else:
            log.info("Shard %d/%d has finished its %d of the %d parts.", *self.shard, len(self._own(store)), count)

    def _repair(self, store: StoreFolder, damaged: Sequence[int], extractor: Extractor) -> list[int]:
        """Make damaged parts missing, and see that every missing part has its records. Returns the missing ones."""
        if damaged:
            log.warning(
                "These parts of %s are damaged, and will be computed again: %s.", store.path, format_layers(damaged)
            )
        for part in damaged:
            store.file("done", part).unlink(missing_ok=True)
        missing = store.missing_parts(self._own(store))
        if lost := store.damaged_records(missing):
            restore_records(store, set(lost), self.corpus, extractor)
        return missing

    def _compute(self, store: StoreFolder, missing: Sequence[int], extractor: Extractor) -> None:
        run: Callable[[Advance], None]
        if self.cluster:
            count, threads = self.cluster.workers(store, self.threads)
            count, kind = min(count, len(missing)), "GPU" if store.manifest.device == "cuda" else "CPU"
            where = f"Ray, {count} {kind} worker{'s' * (count > 1)}"
            run = partial(self.cluster.run, extractor, store, missing, self.threads)
        else:
            extractor.check_fits(store)
            gpus, threads = extractor.choice.gpus[: len(missing)], extractor.threads
            where = f"GPU {','.join(map(str, gpus))}" if gpus else "GPU" if store.manifest.device == "cuda" else "CPU"
            run = partial(run_with_children, extractor, store, missing, [f"cuda:{gpu}" for gpu in gpus[1:]])
        rows, own = sum(store.manifest.parts[part].rows for part in missing), len(self._own(store))
        resuming = f"Resuming with {len(missing)} of {own} parts left: " if len(missing) < own else ""
        heading = (
            f"{resuming}{rows:,} rows, about {_expected_size(store, missing, rows, extractor)} on disk "
            f"({store.manifest.backend} back end, {where}, {threads} thread{'s' * (threads > 1)})"
        )
        with extraction_progress(heading, rows, quiet=self.quiet) as advance:
            run(advance)


def _expected_size(store: StoreFolder, parts: Sequence[int], rows: int, extractor: Extractor) -> str:
    """Warns if the disk cannot take it."""
    records_bytes = sum(store.file("records", part).stat().st_size for part in parts)
    row_bytes = _FIXED_ROW_BYTES + (0 if extractor.options.no_vectors else extractor.vector_bytes)
    expected = rows * row_bytes + 2 * records_bytes  # the rows repeat the records' words and labels
    if expected > (free := shutil.disk_usage(store.path).free):
        log.warning(
            "%s needs about %s, and its disk has %s free. Make room, or choose fewer --layers.",
            *(store.path, readable_size(expected), readable_size(free)),
        )
    return readable_size(expected)
