"""The two ways to run the pipeline: into a store, or into memory. `run_to_store` is the outline of `extract`."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import pairwise
from typing import NamedTuple

from rich import filesize

from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.layers import format_layers
from layertap_engine.config.options import Reading
from layertap_engine.corpus.corpus import Corpus, open_corpus
from layertap_engine.storage.storage import Storage, storage_at
from layertap_engine.store.contents import MemoryContents
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.manifest import Part
from layertap_engine.store.writing import abandon_append, claim, commit_append, worker_lock
from layertap_engine.system.errors import InputError, LayertapError, counted, first_line, log
from .compute import compute_blocks
from .extractor import Extractor
from .launch import Launcher, LocalLauncher
from .plan import plan_store, restore_records, restore_skipped
from .progress import ShowProgress, Waits
from .resume import (
    Settings,
    Target,
    changes_since_release,
    check_chat_template,
    check_repeatable,
    take_over_backend,
    take_over_flags,
    target_to_append,
    target_to_resume,
    warn_before_append,
)
from .scan import CorpusScan, Readers

_FIXED_ROW_BYTES = 33  # record, index, start, end, segment, position, n_tokens and the text's offset


def run_to_store(flags: ExtractFlags, reading: Reading, show_progress: ShowProgress) -> StoreFolder:
    """Create a store, or resume one, or append to one. Returns the store as readers see it.

    Planning reads the whole corpus, and writes the manifest and each part's records. Computing reads only those
    records, so resuming, shards, several GPUs and Ray are all the same step. Each part is committed as soon as it is
    written, and an append is committed after its last part.
    """
    shard = _parse_shard(flags.shard)
    storage = storage_at(flags.output)
    _check_flags(flags)
    settings = take_over_flags(storage, flags, reading)
    with open_corpus(flags.inputs, settings.flags, settings.optional_flags) as corpus, _launcher(flags) as launcher:
        run = _Run(storage, settings, shard, corpus, launcher)
        if run.has_work():
            with run.locked():
                store, parts = run.plan()
                run.compute(store, parts, show_progress)
                run.commit(store)
            if shard or flags.plan:
                run.report(store, parts)
    return StoreFolder.open(storage)


def run_in_memory(extractor: Extractor, corpus: Corpus, reading: Reading) -> MemoryContents:
    """Plan and compute a store of one part, without writing anything."""
    scan = CorpusScan(extractor, extractor.request(reading), Readers())
    scanned = list(scan.read(corpus))
    blocks = [
        scan.schema.conform(counted.records)[start:stop]
        for counted in scanned
        for start, stop in pairwise([*counted.block_starts, len(counted.records)])
    ]
    part = Part(sum(map(len, blocks)), sum(int(counted.rows.sum()) for counted in scanned), records_xxh3_128="")
    rows, summary = compute_blocks(extractor, blocks)
    return MemoryContents(scan.manifest([part], corpus, part_rows=None), blocks, rows, summary)


class _Shard(NamedTuple):
    number: int
    total: int


def _parse_shard(shard: str | tuple[int, int] | None) -> _Shard | None:
    if shard is None:
        return None
    text = "/".join(map(str, shard)) if isinstance(shard, tuple) else str(shard)
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard cannot be {shard!r}. Write I/N, with I from 0: the shards of four are 0/4 to 3/4.")
    return _Shard(int(match[1]), int(match[2]))


def _check_flags(flags: ExtractFlags) -> None:
    if flags.shard and flags.overwrite:
        raise InputError(
            "--shard cannot --overwrite: each would delete the others' work. Run --plan --overwrite first."
        )
    if flags.plan and (flags.shard or flags.ray):
        raise InputError("--plan computes nothing. Run it first by itself, and then --shard or --ray.")
    if flags.ray and not isinstance(flags.model, str | os.PathLike):
        raise InputError("Ray's workers load the model themselves. Save the module, and give its folder.")


def _launcher(flags: ExtractFlags) -> AbstractContextManager[Launcher]:
    if not flags.ray:
        return nullcontext(LocalLauncher())
    from .cluster import connect

    return connect(flags.ray, flags.threads)


class _Run:
    """The steps of `run_to_store`, in the order in which it calls them."""

    def __init__(
        self, storage: Storage, settings: Settings, shard: _Shard | None, corpus: Corpus, launcher: Launcher
    ) -> None:
        self._storage = storage
        self._path = storage.path
        self._settings = settings
        self._flags = settings.flags
        self._shard = shard
        self._corpus = corpus
        self._launcher = launcher
        self._extractor = launcher.extractor(settings.flags, settings.store_device)
        self._waits = Waits()
        self._locks = ExitStack()
        self._damaged_parts: list[int] = []
        self._store_exists = False

    def has_work(self) -> bool:
        """Look at the output, without locking it. If nothing is left to do there, say so and return False."""
        store, parts, _ = self._find_target(overwrite=self._flags.overwrite)
        if not store:
            return True
        self._store_exists = True
        check_chat_template(store.manifest, self._extractor)
        is_done = bool(parts) and self._check_planned_parts(store, parts)
        if not is_done:
            check_repeatable(store, self._extractor)
        changes = (
            "" if self._flags.append else changes_since_release(store, self._extractor, self._settings.given_flags)
        )
        if changes and is_done:
            raise InputError(
                f"{self._path} is complete, but an earlier release made it. It and today's store would differ "
                f"in {changes}. It still opens. For today's, add --overwrite."
            )
        if changes:
            log.warning(
                "%s goes on as an earlier release began it. It and a new store differ in %s.", self._path, changes
            )
        if is_done:
            self.report(store, parts)
        return not is_done

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers on this machine out of the store, and explain any failure to write it."""
        try:
            with self._locks:
                self._locks.enter_context(claim(self._storage, shared=self._shard is not None))
                yield
        except OSError as error:
            remedy = "Fix this, and run the command again."
            if self._store_exists:
                remedy = "Finished parts are kept: fix this, and run the command again without --overwrite."
            raise LayertapError(f"Cannot write {self._path}: {first_line(error)}. {remedy}") from error

    def plan(self) -> tuple[StoreFolder, Sequence[int]]:
        """Plan the inputs unless somebody has. Returns the store, and the parts that hold them.

        The lock does not bind other machines, so one of their plans may win. The output is therefore looked at again
        after each attempt.
        """
        overwrite, plan_is_ours = self._flags.overwrite, False
        while True:
            store, parts, new_inputs = self._find_target(overwrite=overwrite)
            if store and not plan_is_ours:
                self._extractor = take_over_backend(self._extractor, store)
            if store and parts:
                break
            if store and not new_inputs.inputs:  # --append --overwrite, with nothing new to add
                if abandon_append(store):
                    log.warning("The unfinished append to %s has been given up.", self._path)
                continue
            if store:
                warn_before_append(store, self._corpus, new_inputs)
            plan_is_ours = plan_store(
                self._storage,
                new_inputs,
                self._extractor,
                self._extractor.request(self._settings.reading, self._flags.format),
                self._flags.part_rows,
                append_to=store,
                overwrite=overwrite,
                readers=self._launcher.readers,
                waits=self._waits,
            )
            overwrite = False
        self._store_exists = True
        if self._shard:
            self._admit_other_shards()
        return store, parts

    def compute(self, store: StoreFolder, parts: Sequence[int], show_progress: ShowProgress) -> None:
        """Compute this run's share of the parts, as far as they are missing or damaged."""
        share = self._own_share(parts)
        missing = self._repair(store, share)
        if not missing:
            return
        where, threads = self._launcher.prepare(self._extractor, store, missing)
        rows = sum(store.manifest.parts[part].rows for part in missing)
        size = _expected_bytes(store, missing, rows, self._extractor)
        _warn_if_no_room(store, size)
        resuming = f"Resuming with {len(missing)} of {len(share)} parts left: " if len(missing) < len(share) else ""
        heading = (
            f"{resuming}{counted(rows, 'row')}, about {filesize.decimal(size)} on disk "
            f"({store.manifest.backend} back end, {where}, {counted(threads, 'thread')})"
        )
        with show_progress(heading, rows, self._waits) as advance:
            waits = self._launcher.compute(self._extractor, store, missing, advance)
            self._waits.add(waits.seconds)

    def commit(self, store: StoreFolder) -> None:
        """Show an append to readers, if all its parts are committed. A new store needs only its parts' own commits."""
        if store.plans[-1].is_pending and commit_append(store):
            log.info("Appended %s to %s.", counted(store.plans[-1].manifest.rows, "row"), self._path)

    def report(self, store: StoreFolder, parts: Sequence[int]) -> None:
        """Say where the store stands, after a run that only planned, was one shard, or had nothing to do."""
        path, share, appends = self._path, self._own_share(parts), len(store.plans) - 1
        if self._flags.append and not (store.plans[-1].is_pending or self._shard):
            log.warning("The input is already in %s, so nothing changes.", path)
        elif self._flags.plan:
            where = "GPUs" if store.manifest.device == "cuda" else "CPUs (for GPUs, plan with --device cuda)"
            log.info("%s is planned for %s. It has %d parts, and each part can go to a shard.", path, where, len(parts))
        elif self._shard:
            if taken := store.missing_parts(share):
                raise LayertapError(
                    f"Another process is computing parts {format_layers(taken)}. Run each shard only once."
                )
            log.info("Shard %d/%d has finished its %d of the %d parts.", *self._shard, len(share), len(parts))
        elif appends:
            log.info("%s is already complete, with %d %s.", path, appends, "append" if appends == 1 else "appends")
        else:
            log.info("%s is already complete.", path)

    def _find_target(self, *, overwrite: bool) -> Target:
        storage, corpus, placement = self._storage, self._corpus, self._extractor.placement
        request = self._extractor.request(self._settings.reading, self._flags.format)
        if self._flags.append:
            given = self._settings.given_reading
            return target_to_append(storage, request, corpus, placement, given, overwrite=overwrite)
        if overwrite:
            return Target(None, (), corpus)
        return target_to_resume(storage, request, corpus, placement)

    def _own_share(self, parts: Sequence[int]) -> Sequence[int]:
        """Return those of the parts that this run is to compute."""
        if self._flags.plan:
            return ()
        return parts[self._shard.number :: self._shard.total] if self._shard else parts

    def _check_planned_parts(self, store: StoreFolder, parts: Sequence[int]) -> bool:
        """Note which of this run's parts are damaged. Returns whether there is nothing to compute, repair or commit."""
        if self._flags.part_rows not in (None, *(plan.manifest.part_rows for plan in store.plans)):
            log.warning("%s is planned already, so --part-rows does nothing without --overwrite.", self._path)
        share = self._own_share(parts)
        missing = store.missing_parts(share)
        if self._storage.is_local or not missing:  # a remote store is not downloaded each time it is resumed
            self._damaged_parts = store.damaged_parts(share)
        return not (self._damaged_parts or missing or store.damaged_skips() or store.plans[-1].is_pending)

    def _admit_other_shards(self) -> None:
        """Exchange the claim for a worker's lock. That lets other shards in, and still keeps out any other run."""
        with self._locks.pop_all():
            self._locks.enter_context(worker_lock(self._storage.drafts))

    def _repair(self, store: StoreFolder, share: Sequence[int]) -> list[int]:
        """Mark damaged parts as missing, and restore any lost files of the plan. Returns the missing parts."""
        if self._damaged_parts:
            listed = format_layers(self._damaged_parts)
            log.warning("These parts of %s are damaged, and will be computed again: %s.", store.path, listed)
            self._storage.delete(store.file("done", part) for part in self._damaged_parts)
        for plan_number in store.damaged_skips():
            log.warning("The list of skipped records in %s is damaged, and will be written again.", store.path)
            restore_skipped(store, plan_number, self._corpus, self._extractor)
        missing = store.missing_parts(share)
        without_records = set(store.damaged_records(missing))
        for plan_number, parts in enumerate(store.parts_by_plan):
            if lost := without_records.intersection(parts):
                restore_records(store, plan_number, lost, self._corpus, self._extractor)
        return missing


def _expected_bytes(store: StoreFolder, parts: Sequence[int], rows: int, extractor: Extractor) -> int:
    sizes = store.storage.sizes("records")
    records_bytes = sum(sizes.get(store.file("records", part), 0) for part in parts)
    row_bytes = _FIXED_ROW_BYTES + (0 if extractor.options.no_vectors else extractor.vector_bytes)
    return rows * row_bytes + 2 * records_bytes  # the rows repeat the records' words and labels


def _warn_if_no_room(store: StoreFolder, size: int) -> None:
    if store.storage.is_local and size > (free := shutil.disk_usage(store.path).free):
        log.warning(
            "%s needs about %s, and its disk has %s free. Make room, or choose fewer --layers.",
            store.path,
            filesize.decimal(size),
            filesize.decimal(free),
        )
