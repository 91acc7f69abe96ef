"""Bring a store into being: plan it if nobody has, repair it, and compute the parts that are this run's."""

import os
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext

from rich import filesize

from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.layers import format_layers
from layertap_engine.config.options import Reading
from layertap_engine.corpus.corpus import Corpus, open_corpus
from layertap_engine.storage.choose import storage_at
from layertap_engine.storage.protocol import Storage
from layertap_engine.store.claim import abandon_append, claim, existing_store
from layertap_engine.store.commit import commit_append
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.locks import working
from layertap_engine.store.manifest import Request
from layertap_engine.system.errors import InputError, LayertapError, first_line, log
from .append import announce, append_target, as_in_store, store_to_extend
from .compute import Advance
from .extractor import Extractor
from .launchers.launcher import Launcher
from .launchers.local import LocalLauncher
from .plan import plan_store, restore_records, restore_skips
from .resume import Target, as_planned, check_repeatable, inherited, outdated, resumed_target
from .waits import Waits

_FIXED_ROW_BYTES = 33  # record, index, start, end, segment, position, n_tokens and the text's offset

ShowProgress = Callable[[str, int, Waits], AbstractContextManager[Advance]]
"""Given a heading, how many rows there are to do, and what the run will have waited for by its end."""


def fill_store(flags: ExtractFlags, reading: Reading, progress: ShowProgress) -> StoreFolder:
    """Returns the store as readers see it."""
    shard, storage = _parse_shard(flags.shard), storage_at(flags.output)
    if shard and flags.overwrite:
        raise InputError(
            "--shard cannot --overwrite: each would delete the others' work. Run --plan --overwrite first."
        )
    if flags.plan and (shard or flags.ray):
        raise InputError("--plan computes nothing. Run it first by itself, and then --shard or --ray.")
    if flags.ray and not isinstance(flags.model, str | os.PathLike):
        raise InputError("Ray's workers load the model themselves. Save the module, and give its folder.")
    optional, typed, as_given = set[str](), reading, flags
    if flags.append:
        previous: StoreFolder | None = (extended := store_to_extend(storage))
        flags, reading, optional = as_in_store(flags, reading, extended)
    else:
        previous = existing_store(storage, overwrite=flags.overwrite)
    if planned := previous.manifest if previous and (flags.append or not flags.overwrite) else None:
        flags = inherited(flags, planned)
    with open_corpus(flags.inputs, flags, optional) as corpus, _launcher(flags) as launcher:
        extractor = launcher.extractor(flags, planned)
        request = extractor.request(reading, flags.format)
        _Extraction(storage, flags, corpus, request, typed, launcher, progress).run(extractor, as_given)
    return StoreFolder.open(storage)


def _launcher(flags: ExtractFlags) -> AbstractContextManager[Launcher]:
    if not flags.ray:
        return nullcontext(LocalLauncher())
    from .launchers.ray import connect

    return connect(flags.ray, flags.threads)


def _parse_shard(shard: str | tuple[int, int] | None) -> tuple[int, int] | None:
    if shard is None:
        return None
    match = re.fullmatch(
        r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", "/".join(map(str, shard)) if isinstance(shard, tuple) else str(shard)
    )
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard cannot be {shard!r}. Write I/N, with I from 0: the shards of four are 0/4 to 3/4.")
    return int(match[1]), int(match[2])


class _Extraction:
    def __init__(
        self,
        storage: Storage,
        flags: ExtractFlags,
        corpus: Corpus,
        request: Request,
        typed: Reading,
        launcher: Launcher,
        progress: ShowProgress,
    ) -> None:
        self._storage, self._flags, self._corpus, self._request = storage, flags, corpus, request
        self._typed, self._launcher, self._progress = typed, launcher, progress
        self._path, self._shard = storage.path, _parse_shard(flags.shard)
        self._waits = Waits()

    def run(self, extractor: Extractor, as_given: ExtractFlags) -> None:
        """`as_given` are the flags before they took anything over from the store."""
        store, parts, _ = self._find(extractor, overwrite=self._flags.overwrite)
        damaged: list[int] = []
        if store and parts:
            if self._flags.part_rows not in (None, *(plan.manifest.part_rows for plan in store.plans)):
                log.warning("%s is planned already, so --part-rows does nothing without --overwrite.", self._path)
            missing = store.missing_parts(share := self._share(parts))
            if self._storage.is_local or not missing:  # a remote store is not downloaded each time it is resumed
                damaged = store.damaged_parts(share)
            if not (damaged or missing or store.damaged_skips() or store.plans[-1].is_pending):
                if not self._flags.append and (found := outdated(store, extractor, as_given)):
                    raise InputError(
                        f"{self._path} is complete, but an earlier release made it. It and today's store would differ "
                        f"in {found}. It still opens. For today's, add --overwrite."
                    )
                self._report(store, parts)
                return
        if store:
            check_repeatable(store, extractor)
            if not self._flags.append and (found := outdated(store, extractor, as_given)):
                log.warning(
                    "%s goes on as an earlier release began it. It and a new store differ in %s.", self._path, found
                )
        try:
            with ExitStack() as presence, ExitStack() as claimed:
                claimed.enter_context(claim(self._storage, shared=self._shard is not None))
                store, parts, extractor = self._planned(extractor)
                if self._shard:
                    presence.enter_context(working(self._storage.drafts))
                    claimed.close()
                if missing := self._repair(store, self._share(parts), damaged, extractor):
                    self._compute(store, missing, len(self._share(parts)), extractor)
                if store.plans[-1].is_pending and commit_append(store):
                    log.info("Appended %s rows to %s.", f"{store.plans[-1].manifest.rows:,}", self._path)
        except OSError as error:
            kept = "Finished parts are kept: fix this, and run the command again without --overwrite."
            remedy = kept if store else "Fix this, and run the command again."
            raise LayertapError(f"Cannot write {self._path}: {first_line(error)}. {remedy}") from error
        if self._shard or self._flags.plan:
            self._report(store, parts)

    def _find(self, extractor: Extractor, *, overwrite: bool) -> Target:
        asked = self._storage, self._request, self._corpus, extractor.placement
        if self._flags.append:
            return append_target(*asked, self._typed, overwrite=overwrite)
        return Target(None, (), self._corpus) if overwrite else resumed_target(*asked)

    def _planned(self, extractor: Extractor) -> tuple[StoreFolder, Sequence[int], Extractor]:
        """Under the claim, so that nobody on this machine can replace it. A plan from another one may still win."""
        overwrite, is_ours = self._flags.overwrite, False
        while True:
            store, parts, new = self._find(extractor, overwrite=overwrite)
            if store and not is_ours:
                extractor = as_planned(extractor, store)
            if store and parts:
                return store, parts, extractor
            if store and not new.inputs:
                if abandon_append(store):
                    log.warning("The unfinished append to %s has been given up.", self._path)
                continue
            if store:
                announce(store, self._corpus, new)
            asked = self._storage, new, extractor, self._request, self._flags.part_rows
            readers = self._launcher.readers
            is_ours = plan_store(*asked, after=store, overwrite=overwrite, readers=readers, waits=self._waits)
            overwrite = False

    def _share(self, parts: Sequence[int]) -> Sequence[int]:
        """Those that are this run's."""
        first, step = self._shard or (0, 1)
        return () if self._flags.plan else parts[first::step]

    def _report(self, store: StoreFolder, parts: Sequence[int]) -> None:
        path, share, added = self._path, self._share(parts), len(store.plans) - 1
        if self._flags.append and not (store.plans[-1].is_pending or self._shard):
            log.warning("The input is already in %s, so nothing changes.", path)
        elif self._flags.plan:
            where = "GPUs" if store.manifest.device == "cuda" else "CPUs (for GPUs, plan with --device cuda)"
            log.info("%s is planned for %s. It has %d parts, so as many shards have work.", path, where, len(parts))
        elif not self._shard:
            log.info("%s is already complete%s.", path, f", with {added} append{'s' * (added > 1)}" * bool(added))
        elif taken := store.missing_parts(share):
            raise LayertapError(f"Another process is computing parts {format_layers(taken)}. Run each shard only once.")
        else:
            log.info("Shard %d/%d has finished its %d of the %d parts.", *self._shard, len(share), len(parts))

    def _repair(
        self, store: StoreFolder, share: Sequence[int], damaged: Sequence[int], extractor: Extractor
    ) -> list[int]:
        """Make damaged parts missing, and see that every missing part has its records. Returns the missing ones."""
        if damaged:
            log.warning(
                "These parts of %s are damaged, and will be computed again: %s.", store.path, format_layers(damaged)
            )
            self._storage.delete(store.file("done", part) for part in damaged)
        for number in store.damaged_skips():
            log.warning("The list of skipped records in %s is damaged, and will be written again.", store.path)
            restore_skips(store, number, self._corpus, extractor)
        lost = set(store.damaged_records(missing := store.missing_parts(share)))
        for number, parts in enumerate(store.parts_by_plan):
            if own := lost.intersection(parts):
                restore_records(store, number, own, self._corpus, extractor)
        return missing

    def _compute(self, store: StoreFolder, missing: Sequence[int], share: int, extractor: Extractor) -> None:
        where, threads = self._launcher.describe(extractor, store, missing)
        rows = sum(store.manifest.parts[part].rows for part in missing)
        resuming = f"Resuming with {len(missing)} of {share} parts left: " if len(missing) < share else ""
        heading = (
            f"{resuming}{rows:,} rows, about {_expected_size(store, missing, rows, extractor)} on disk "
            f"({store.manifest.backend} back end, {where}, {threads} thread{'s' * (threads > 1)})"
        )
        with self._progress(heading, rows, self._waits) as advance:
            self._waits.add(self._launcher.run(extractor, store, missing, advance).seconds)


def _expected_size(store: StoreFolder, parts: Sequence[int], rows: int, extractor: Extractor) -> str:
    """Warns if the disk cannot take it."""
    sizes = store.storage.sizes("records")
    records_bytes = sum(sizes.get(store.file("records", part), 0) for part in parts)
    row_bytes = _FIXED_ROW_BYTES + (0 if extractor.options.no_vectors else extractor.vector_bytes)
    expected = rows * row_bytes + 2 * records_bytes  # the rows repeat the records' words and labels
    if store.storage.is_local and expected > (free := shutil.disk_usage(store.path).free):
        log.warning(
            "%s needs about %s, and its disk has %s free. Make room, or choose fewer --layers.",
            *(store.path, filesize.decimal(expected), filesize.decimal(free)),
        )
    return filesize.decimal(expected)
